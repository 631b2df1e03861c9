//! Reading, writing, connecting and closing.

use std::ffi::{c_int, c_void};
use std::io;
use std::os::fd::AsRawFd;
use std::time::Duration;

use libc::{
    MSG_DONTWAIT, MSG_ERRQUEUE, MSG_NOSIGNAL, MSG_OOB, MSG_PEEK, MSG_WAITALL, O_NONBLOCK, sockaddr,
    socklen_t, ssize_t,
};

use super::table;
use super::waiting::{
    Direction, Operation, checked, is_arachne_thread, is_unix, option, set_status_flags,
    status_flags,
};
use crate::boundary::{Errno, Opaque, Result, cancellable, or_else, status};

/// As recv, blocking only this thread.
///
/// On an Arachne thread, the calls from here to arachne_close() wait even if the descriptor has
/// O_NONBLOCK. They honour SO_RCVTIMEO and SO_SNDTIMEO, do not wait under MSG_DONTWAIT, and never
/// fail with EINTR. A descriptor that they have used must be closed with arachne_close(). On a
/// plain pthread they make the ordinary system call.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn arachne_recv(
    fd: c_int,
    buffer: *mut c_void,
    size: usize,
    flags: c_int,
) -> ssize_t {
    // SAFETY: F1.
    count(|| unsafe { receive(fd, buffer, size, flags) })
}

/// As send, blocking only this thread until all is sent. It never raises SIGPIPE.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn arachne_send(
    fd: c_int,
    buffer: *const c_void,
    size: usize,
    flags: c_int,
) -> ssize_t {
    // SAFETY: F1.
    count(|| unsafe { send(fd, buffer, size, flags) })
}

/// As read, blocking only this thread. Anything but a socket is read on the pool of
/// arachne_run_blocking(), unless it has O_NONBLOCK.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn arachne_read(fd: c_int, buffer: *mut c_void, size: usize) -> ssize_t {
    let start = Opaque(buffer);
    // SAFETY: F1.
    count(|| match if size == 0 { Ok(0) } else { unsafe { receive(fd, buffer, size, 0) } } {
        Err(Errno(libc::ENOTSOCK)) => {
            // SAFETY: F1.
            let read = || checked(unsafe { libc::read(fd, start.get(), size) });
            on_file(&mut Operation::begin(fd, Direction::Read)?, read)
        }
        received => received,
    })
}

/// As write, blocking only this thread until all is written. A socket is treated as in
/// arachne_send(), and any other descriptor as in arachne_read().
#[unsafe(no_mangle)]
pub unsafe extern "C" fn arachne_write(fd: c_int, buffer: *const c_void, size: usize) -> ssize_t {
    let start = Opaque(buffer.cast_mut());
    let write = |done| {
        // SAFETY: F1.
        checked(unsafe { libc::write(fd, start.get().wrapping_byte_add(done), size - done) })
    };
    // SAFETY: F1.
    count(|| match unsafe { send(fd, buffer, size, 0) } {
        Err(Errno(libc::ENOTSOCK)) => {
            let mut writing = Operation::begin(fd, Direction::Write)?;
            transfer_all(size, |done| on_file(&mut writing, || write(done)))
        }
        sent => sent,
    })
}

/// As accept, blocking only this thread. It leaves O_NONBLOCK set on the listener. After EMFILE or
/// ENFILE, it sleeps for 10 ms before it returns, so that a loop which tries again does not spin.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn arachne_accept(
    fd: c_int,
    address: *mut sockaddr,
    size: *mut socklen_t,
) -> c_int {
    // SAFETY: F1.
    let accept =
        || checked(unsafe { libc::accept(fd, address, size) } as isize).map(|new| new as c_int);
    or_else(-1, || {
        if !is_arachne_thread() {
            return Ok(accept().inspect(|&new| table::forget(new))?);
        }
        let flags = status_flags(fd)?;
        if flags & O_NONBLOCK == 0 {
            set_status_flags(fd, flags | O_NONBLOCK)?;
        }
        let accepted = Operation::begin(fd, Direction::Read)?.step(accept);
        if let Err(Errno(libc::EMFILE | libc::ENFILE)) = accepted {
            arachne::sleep(Duration::from_millis(10));
        }
        accepted.inspect(|&new| table::forget(new))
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
        table::forget(fd);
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
        match connecting.step(|| super::poll::probe(fd, libc::POLLOUT)) {
            Err(Errno(libc::EAGAIN)) => begun,
            ended => ended.and_then(|()| match option(fd, libc::SO_ERROR, 0)? {
                0 => Ok(()),
                code => Err(Errno(code)),
            }),
        }
    })
}

/// As close. Threads that are waiting for the descriptor in these calls fail with EBADF, and the
/// last of them to return closes it. A read or write that is running on the pool of
/// arachne_run_blocking() is not interrupted. If no thread is using the descriptor and SO_LINGER
/// makes the close wait, only this thread blocks.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn arachne_close(fd: c_int) -> c_int {
    // SAFETY: F1.
    let close = || checked(unsafe { libc::close(fd) } as isize).map(drop);
    let lingers = || {
        let linger = option(fd, libc::SO_LINGER, libc::linger { l_onoff: 0, l_linger: 0 });
        linger.is_ok_and(|linger| linger.l_onoff != 0 && linger.l_linger != 0)
    };
    status(|| match table::begin_closing(fd) {
        true if is_arachne_thread() && lingers() => {
            Ok(arachne::shield(|| arachne::run_blocking(close))?)
        }
        true => Ok(close()?),
        false => Ok(()),
    })
}

/// Returns the number of bytes from `body`, or sets `errno` and returns -1.
fn count(body: impl FnOnce() -> Result<usize>) -> ssize_t {
    or_else(-1, || body().map(|count| count as ssize_t))
}

/// # Safety
/// F1.
unsafe fn receive(fd: c_int, buffer: *mut c_void, size: usize, flags: c_int) -> Result<usize> {
    let recv = |done, flags| {
        // SAFETY: F1.
        checked(unsafe { libc::recv(fd, buffer.wrapping_byte_add(done), size - done, flags) })
    };
    if never_waits(fd, flags) || !is_arachne_thread() {
        return Ok(recv(0, flags)?);
    }
    let mut receiving = Operation::begin(fd, Direction::Read)?;
    let step =
        |receiving: &mut Operation, done| receiving.step(|| recv(done, flags | MSG_DONTWAIT));
    if flags & MSG_WAITALL == 0 || !is_stream(fd) {
        return step(&mut receiving, 0);
    } else if flags & MSG_PEEK == 0 {
        return transfer_all(size, |done| step(&mut receiving, done));
    }
    // Telling epoll that a short peek blocked would hide those bytes from the socket's other readers.
    // So it looks again after a pause. On a Unix socket the kernel returns a short peek.
    loop {
        let has_ended = is_unix(fd) || super::poll::probe(fd, libc::POLLRDHUP).is_ok();
        let count = step(&mut receiving, 0)?;
        if has_ended || !(1..size).contains(&count) || receiving.pause().is_err() {
            return Ok(count);
        }
    }
}

/// Whether a receive with these flags returns at once. Sockets that have no error queue or urgent data ignore those two flags, or refuse them.
fn never_waits(fd: c_int, flags: c_int) -> bool {
    flags & MSG_DONTWAIT != 0
        || (flags & MSG_ERRQUEUE != 0 && !is_unix(fd))
        || (flags & MSG_OOB != 0 && is_stream(fd))
}

fn is_stream(fd: c_int) -> bool {
    option(fd, libc::SO_TYPE, 0).is_ok_and(|kind: c_int| kind == libc::SOCK_STREAM)
}

/// # Safety
/// F1.
unsafe fn send(fd: c_int, buffer: *const c_void, size: usize, flags: c_int) -> Result<usize> {
    let send = |done, flags| {
        // SAFETY: F1.
        checked(unsafe {
            libc::send(fd, buffer.wrapping_byte_add(done), size - done, flags | MSG_NOSIGNAL)
        })
    };
    if flags & MSG_DONTWAIT != 0 || !is_arachne_thread() {
        return Ok(send(0, flags)?);
    }
    let mut sending = Operation::begin(fd, Direction::Write)?;
    transfer_all(size, |done| {
        sending.restart_timeout_if_unix();
        sending.step(|| send(done, flags | MSG_DONTWAIT))
    })
}

/// Calls `step` with the number of bytes done so far, until all `size` are done or a step transfers
/// none. An error after some progress is dropped, and shows only as a short count.
fn transfer_all(size: usize, mut step: impl FnMut(usize) -> Result<usize>) -> Result<usize> {
    let mut done = step(0)?;
    while (1..size).contains(&done)
        && let Ok(count @ 1..) = step(done)
    {
        done += count;
    }
    Ok(done)
}

/// Runs `call` on a descriptor that is not a socket: with epoll if it has `O_NONBLOCK`, and
/// otherwise on the blocking pool. It never sets that flag, which other processes may share, as
/// they do a terminal's.
fn on_file(
    operation: &mut Operation,
    call: impl Fn() -> io::Result<usize> + Send,
) -> Result<usize> {
    if !is_arachne_thread() {
        Ok(call()?)
    } else if status_flags(operation.entry.as_raw_fd())? & O_NONBLOCK != 0 {
        operation.step(call)
    } else {
        let entry = &operation.entry;
        let uninterrupted = move || loop {
            match entry.get_ref().check_open().and_then(|()| call()) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                result => return result,
            }
        };
        Ok(cancellable(|| arachne::run_blocking(uninterrupted))??)
    }
}
