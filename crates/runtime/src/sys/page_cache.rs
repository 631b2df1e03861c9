//! Reading a file only if that needs no disk.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::sync::LazyLock;

use nix::fcntl::{FcntlArg, OFlag, fcntl};

/// Whether [`read`] can be trusted not to wait. A direct read waits for the disk even so.
pub(crate) fn can_read(file: &File) -> bool {
    // These two can report the end of a file where they would have had to wait.
    static IS_KERNEL_FAULTY: LazyLock<bool> = LazyLock::new(|| {
        let is_faulty =
            |release: &[u8]| release.starts_with(b"5.9.") || release.starts_with(b"5.10.");
        nix::sys::utsname::uname().is_ok_and(|it| is_faulty(it.release().as_encoded_bytes()))
    });
    let is_buffered = |flags| !OFlag::from_bits_retain(flags).contains(OFlag::O_DIRECT);
    !*IS_KERNEL_FAULTY && fcntl(file, FcntlArg::F_GETFL).is_ok_and(is_buffered) && is_regular(file)
}

/// Unlike `metadata`, it never asks a file server.
fn is_regular(file: &File) -> bool {
    /// The kernel's `statx`, which not every C library declares.
    #[repr(C, align(8))]
    struct Status([u16; 128]);
    const MODE_AT: usize = 14;
    const WANTS_TYPE: libc::c_uint = 1;
    const DO_NOT_SYNC: libc::c_int = 0x4000;
    let (mut status, flags) = (Status([0; 128]), libc::AT_EMPTY_PATH | DO_NOT_SYNC);
    // SAFETY: K1.
    unsafe {
        libc::syscall(
            libc::SYS_statx,
            file.as_raw_fd(),
            c"".as_ptr(),
            flags,
            WANTS_TYPE,
            &raw mut status,
        )
    };
    u32::from(status.0[MODE_AT]) & libc::S_IFMT == libc::S_IFREG
}

/// Reads at `offset`, or else at the cursor. It fails with `WouldBlock` if the first byte is not cached,
/// and stops short before any other that is not.
#[inline]
pub(crate) fn read(file: &File, buffer: &mut [u8], offset: Option<i64>) -> io::Result<usize> {
    let slice = libc::iovec { iov_base: buffer.as_mut_ptr().cast(), iov_len: buffer.len() };
    let (file, offset) = (file.as_raw_fd(), offset.unwrap_or(-1));
    // SAFETY: K1 and K2.
    let count = unsafe {
        libc::syscall(
            libc::SYS_preadv2,
            file,
            &raw const slice,
            1usize,
            offset,
            0usize,
            libc::RWF_NOWAIT,
        )
    };
    usize::try_from(count).map_err(|_| io::Error::last_os_error())
}
