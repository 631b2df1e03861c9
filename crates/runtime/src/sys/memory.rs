//! Anonymous mappings for stacks.

use std::io;
use std::ops::Range;
use std::ptr;

/// Makes a guard without splitting the mapping, from Linux 6.13.
const MADV_GUARD_INSTALL: libc::c_int = 102;

/// Address space whose pages become resident when touched. Unmapped on drop.
#[derive(Debug)]
pub(crate) struct Mapping {
    start: usize,
    len: usize,
}

impl Mapping {
    pub(crate) fn for_stacks(len: usize) -> io::Result<Mapping> {
        let access = libc::PROT_READ | libc::PROT_WRITE;
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE | libc::MAP_STACK;
        // SAFETY: K1; the kernel picks an unused address.
        let start = unsafe { libc::mmap(ptr::null_mut(), len, access, flags, -1, 0) };
        if start == libc::MAP_FAILED {
            return Err(io::Error::last_os_error());
        }
        // One huge page would make several stacks fully resident. This fails only on kernels that
        // have no huge pages.
        // SAFETY: K1; the advice changes no contents.
        unsafe { libc::madvise(start, len, libc::MADV_NOHUGEPAGE) };
        Ok(Mapping { start: start.expose_provenance(), len })
    }

    pub(crate) fn addresses(&self) -> Range<usize> {
        self.start..self.start + self.len
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: K1; this value owns the range.
        unsafe { libc::munmap(ptr::with_exposed_provenance_mut(self.start), self.len) };
    }
}

/// Makes every access to `pages` fault. With `splits`, or before Linux 6.13, that costs two of the
/// process's mappings.
///
/// # Safety
/// The pages belong to a [`Mapping`] and hold nothing.
pub(crate) unsafe fn install_guard(pages: Range<usize>, splits: bool) -> io::Result<()> {
    let start = ptr::with_exposed_provenance_mut(pages.start);
    // SAFETY: K1, and the caller gives up the pages.
    let split = || unsafe { libc::mprotect(start, pages.len(), libc::PROT_NONE) } == 0;
    // SAFETY: as above.
    let mark = || unsafe { libc::madvise(start, pages.len(), MADV_GUARD_INSTALL) } == 0;
    if (splits && split()) || mark() || split() { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// Returns the memory behind `pages` to the kernel. They read as zero afterwards.
///
/// # Safety
/// The pages belong to a [`Mapping`] and hold nothing.
pub(crate) unsafe fn discard(pages: Range<usize>) {
    let start = ptr::with_exposed_provenance_mut(pages.start);
    // SAFETY: K1, and the caller gives up the contents.
    unsafe { libc::madvise(start, pages.len(), libc::MADV_DONTNEED) };
}
