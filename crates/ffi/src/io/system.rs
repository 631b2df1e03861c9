//! The plain system calls that the rest of this module builds on.

use std::ffi::{c_int, c_short};
use std::io;

use arachne::internal::runner_number;

use crate::boundary::Errno;

/// Whether the caller runs on a worker. If not, blocking in the kernel holds up no other thread, so
/// it can make the ordinary system call.
pub(super) fn is_arachne_thread() -> bool {
    runner_number().is_some()
}

/// Converts the return value of a system call, reading `errno` if it is negative.
pub(super) fn checked(result: isize) -> io::Result<usize> {
    usize::try_from(result).map_err(|_| io::Error::from_raw_os_error(Errno::last().0))
}

pub(super) fn is_unix(fd: c_int) -> bool {
    option(fd, libc::SO_DOMAIN, 0).is_ok_and(|domain: c_int| domain == libc::AF_UNIX)
}

pub(super) fn is_stream(fd: c_int) -> bool {
    option(fd, libc::SO_TYPE, 0).is_ok_and(|kind: c_int| kind == libc::SOCK_STREAM)
}

/// Reads a socket option into `value`. `T` must be the option's type, and valid for any bytes.
pub(super) fn option<T>(fd: c_int, name: c_int, mut value: T) -> io::Result<T> {
    let mut size = size_of::<T>() as libc::socklen_t;
    // SAFETY: F2.
    checked(unsafe {
        libc::getsockopt(fd, libc::SOL_SOCKET, name, (&raw mut value).cast(), &mut size)
    } as isize)?;
    Ok(value)
}

pub(super) fn status_flags(fd: c_int) -> io::Result<c_int> {
    // SAFETY: F2.
    checked(unsafe { libc::fcntl(fd, libc::F_GETFL) } as isize).map(|flags| flags as c_int)
}

pub(super) fn set_status_flags(fd: c_int, flags: c_int) -> io::Result<()> {
    // SAFETY: F2.
    checked(unsafe { libc::fcntl(fd, libc::F_SETFL, flags) } as isize).map(drop)
}

/// Which of `events` have come, with any error or hang-up. Fails with `WouldBlock` if none has.
pub(super) fn probe(fd: c_int, events: c_short) -> io::Result<c_short> {
    let mut wanted = libc::pollfd { fd, events, revents: 0 };
    // SAFETY: F2.
    match checked(unsafe { libc::poll(&mut wanted, 1, 0) } as isize)? {
        0 => Err(io::ErrorKind::WouldBlock.into()),
        _ => Ok(wanted.revents),
    }
}

pub(super) fn has_unread_bytes(fd: c_int) -> bool {
    let mut count: c_int = 0;
    // SAFETY: F2.
    unsafe { libc::ioctl(fd, libc::FIONREAD, &mut count) == 0 && count > 0 }
}

/// Closes `fd`. If `SO_LINGER` makes that wait, only the calling thread blocks.
///
/// # Safety
/// F1: the program has asked for it to be closed.
pub(super) unsafe fn close(fd: c_int) -> io::Result<()> {
    // SAFETY: F1.
    let close = || checked(unsafe { libc::close(fd) } as isize).map(drop);
    let lingers = || {
        let linger = option(fd, libc::SO_LINGER, libc::linger { l_onoff: 0, l_linger: 0 });
        linger.is_ok_and(|linger| linger.l_onoff != 0 && linger.l_linger != 0)
    };
    if is_arachne_thread() && lingers() {
        arachne::shield(|| arachne::run_blocking(close))
    } else {
        close()
    }
}
