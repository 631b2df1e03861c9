//! A descriptor that becomes readable when a process ends.

use std::io;
use std::os::fd::{FromRawFd, OwnedFd};

use nix::errno::Errno;

/// It needs Linux 5.3.
pub(crate) fn open(process: u32) -> io::Result<OwnedFd> {
    // SAFETY: K1; the call takes no pointers, and returns a descriptor that nobody else owns.
    unsafe {
        let fd = Errno::result(libc::syscall(libc::SYS_pidfd_open, process, 0))?;
        Ok(OwnedFd::from_raw_fd(fd as i32))
    }
}
