//! Accepting, connecting and closing.

use std::ffi::c_int;
use std::time::Duration;

use libc::{O_NONBLOCK, sockaddr, socklen_t};

use super::system::{
    checked, close, is_arachne_thread, is_unix, option, probe, set_status_flags, status_flags,
};
use super::table;
use super::waiting::{Direction, Operation};
use crate::boundary::{Errno, or_else, status};

/// As accept, blocking only this thread. It leaves O_NONBLOCK set on the listener. After EMFILE or
/// ENFILE, it sleeps for 10 ms before it returns, so that a loop which tries again does not spin.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn arachne_accept(
    fd: c_int,
    address: *mut sockaddr,
    size: *mut socklen_t,
) -> c_int {
    // SAFETY: F1.
    unsafe { arachne_accept4(fd, address, size, 0) }
}

/// As accept4. See arachne_accept().
#[unsafe(no_mangle)]
pub unsafe extern "C" fn arachne_accept4(
    fd: c_int,
    address: *mut sockaddr,
    size: *mut socklen_t,
    flags: c_int,
) -> c_int {
    let accept = || {
        // SAFETY: F1.
        checked(unsafe { libc::accept4(fd, address, size, flags) } as isize).map(|new| new as c_int)
    };
    or_else(-1, || {
        if !is_arachne_thread() {
            return Ok(accept()?);
        }
        let flags = status_flags(fd)?;
        if flags & O_NONBLOCK == 0 {
            set_status_flags(fd, flags | O_NONBLOCK)?;
        }
        let accepted = Operation::begin(fd, Direction::Read)?.step(accept);
        if let Err(Errno(libc::EMFILE | libc::ENFILE)) = accepted {
            arachne::sleep(Duration::from_millis(10));
        }
        accepted
    })
}

/// As connect, blocking only this thread. When SO_SNDTIMEO expires it fails with EINPROGRESS, or
/// on a Unix socket, with EAGAIN.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn arachne_connect(
    fd: c_int,
    address: *const sockaddr,
    size: socklen_t,
) -> c_int {
    // SAFETY: F1.
    let connect = || checked(unsafe { libc::connect(fd, address, size) } as isize).map(drop);
    status(|| {
        if !is_arachne_thread() {
            return Ok(connect()?);
        }
        let mut connecting = Operation::begin(fd, Direction::Write)?;
        let flags = status_flags(fd)?;
        set_status_flags(fd, flags | O_NONBLOCK)?;
        let begun = loop {
            match connect().map_err(Errno::from) {
                // The listener's queue is full, and epoll reports no event when it has room again.
                Err(Errno(libc::EAGAIN)) if is_unix(fd) => {}
                begun => break begun,
            }
            if let Err(error) = connecting.pause() {
                break Err(error);
            }
        };
        set_status_flags(fd, flags)?;
        if begun != Err(Errno(libc::EINPROGRESS)) {
            return begun;
        }
        match connecting.step(|| probe(fd, libc::POLLOUT)) {
            Err(Errno(libc::EAGAIN)) => begun,
            ended => ended.and_then(|_| match option(fd, libc::SO_ERROR, 0)? {
                0 => Ok(()),
                code => Err(Errno(code)),
            }),
        }
    })
}

/// As close. A plain close does as well, unless another thread may be using the descriptor.
///
/// Threads that are waiting for it in these calls fail with EBADF, and the last of them to return closes
/// it. A read or write that is running on the pool of arachne_run_blocking() is not interrupted. If
/// SO_LINGER makes the close wait, only the thread that makes it blocks.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn arachne_close(fd: c_int) -> c_int {
    // SAFETY: F1.
    status(|| if table::begin_closing(fd) { Ok(unsafe { close(fd) }?) } else { Ok(()) })
}
