//! Anonymous mappings for stacks.

use std::ffi::c_void;
use std::num::NonZeroUsize;
use std::ops::Range;
use std::ptr::{self, NonNull};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::{fs, io};

use nix::errno::Errno;
use nix::sys::mman::{self, MapFlags, MmapAdvise, ProtFlags};
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};

/// The advice that makes pages a guard without splitting their mapping. It is new in Linux 6.13.
const MADV_GUARD_INSTALL: libc::c_int = 102;
/// That advice needs page tables for all that it covers, so it is given for no more than this.
const MOST_ADVISED: usize = 64 << 10;
const DEFAULT_MAX_MAP_COUNT: usize = 65_530;

/// How many guards in the process are mappings of their own. Each adds two to the count of mappings.
static SPLIT_GUARDS: AtomicUsize = AtomicUsize::new(0);

/// Address space whose pages become resident when touched. Unmapped on drop.
#[derive(Debug)]
pub(crate) struct Mapping {
    start: usize,
    len: usize,
    split_guards: usize,
}

impl Mapping {
    pub(crate) fn for_stacks(len: usize) -> io::Result<Mapping> {
        let length = NonZeroUsize::new(len).ok_or(Errno::EINVAL)?;
        let access = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        let flags = MapFlags::MAP_PRIVATE | MapFlags::MAP_NORESERVE | MapFlags::MAP_STACK;
        // SAFETY: K1; the kernel picks an unused address.
        let start = unsafe { mman::mmap_anonymous(None, length, access, flags) }?;
        // One huge page would make several stacks fully resident. The call fails only on kernels
        // that have no huge pages.
        // SAFETY: K1; the advice changes no contents.
        let _ = unsafe { mman::madvise(start, len, MmapAdvise::MADV_NOHUGEPAGE) };
        Ok(Mapping { start: start.as_ptr().expose_provenance(), len, split_guards: 0 })
    }

    pub(crate) fn addresses(&self) -> Range<usize> {
        self.start..self.start + self.len
    }

    /// Makes `pages` the guard of the stack above them.
    ///
    /// `mprotect` makes them all fault, and splits the mapping, which uses two more of the limited
    /// number that a process may have. `MADV_GUARD_INSTALL` works within the mapping, and leaves all but
    /// the highest pages as unused memory. `prefer_split` tries `mprotect` first. Otherwise it is only
    /// the fallback, for kernels before Linux 6.13.
    ///
    /// # Safety
    /// The pages belong to this mapping and hold nothing.
    pub(crate) unsafe fn install_guard(
        &mut self,
        pages: Range<usize>,
        prefer_split: bool,
    ) -> io::Result<()> {
        let (start, len) = (pointer_to(pages.start), pages.len());
        let mut split = || {
            may_split_another().then_some(()).ok_or(Errno::ENOMEM)?;
            // SAFETY: K1, and the caller gives up the pages.
            unsafe { mman::mprotect(start, len, ProtFlags::PROT_NONE) }?;
            if len > MOST_ADVISED {
                // SAFETY: as above. Under `mlockall`, the kernel has made the pages resident.
                unsafe { (_ = mman::munlock(start, len), discard(pages.clone())) };
            }
            self.split_guards += 1;
            SPLIT_GUARDS.fetch_add(1, Relaxed);
            Ok(())
        };
        let advised = len.min(MOST_ADVISED);
        let highest = pointer_to(pages.end - advised).as_ptr();
        // SAFETY: as above.
        let advise = || unsafe { libc::madvise(highest, advised, MADV_GUARD_INSTALL) } == 0;
        if (prefer_split && split().is_ok()) || advise() { Ok(()) } else { split() }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: K1; this value owns the range.
        let _ = unsafe { mman::munmap(pointer_to(self.start), self.len) };
        SPLIT_GUARDS.fetch_sub(self.split_guards, Relaxed);
    }
}

/// Whether another guard may split a mapping. An eighth of `vm.max_map_count` is left for the rest
/// of the program, since an allocation that cannot be mapped aborts the process.
fn may_split_another() -> bool {
    static ALLOWED: AtomicUsize = AtomicUsize::new(0);
    if SPLIT_GUARDS.load(Relaxed) >= ALLOWED.load(Relaxed) {
        // It is read again each time that it is reached, since an operator may have raised it.
        let text = fs::read_to_string("/proc/sys/vm/max_map_count").unwrap_or_default();
        let limit: usize = text.trim().parse().unwrap_or(DEFAULT_MAX_MAP_COUNT);
        ALLOWED.store((limit - limit / 8) / 2, Relaxed);
    }
    SPLIT_GUARDS.load(Relaxed) < ALLOWED.load(Relaxed)
}

pub(crate) fn page_size() -> usize {
    // SAFETY: K1; it takes no pointers.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

pub(crate) fn has_address_limit() -> bool {
    getrlimit(Resource::RLIMIT_AS).is_ok_and(|(soft, _)| soft != RLIM_INFINITY)
}

/// Returns the memory behind `pages` to the kernel. They read as zero afterwards.
///
/// # Safety
/// The pages belong to a [`Mapping`] and hold nothing.
pub(crate) unsafe fn discard(pages: Range<usize>) {
    let start = pointer_to(pages.start);
    // SAFETY: K1, and the caller gives up the contents.
    let _ = unsafe { mman::madvise(start, pages.len(), MmapAdvise::MADV_DONTNEED) };
}

fn pointer_to(address: usize) -> NonNull<c_void> {
    NonNull::new(ptr::with_exposed_provenance_mut(address))
        .expect("no mapping starts at address zero")
}
