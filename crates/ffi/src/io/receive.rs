//! Reading and receiving.

use std::ffi::{c_int, c_void};
use std::io::{self, ErrorKind::WouldBlock};
use std::{iter, mem, ptr};

use libc::{
    MSG_DONTWAIT, MSG_ERRQUEUE, MSG_OOB, MSG_PEEK, MSG_WAITALL, POLLRDHUP, iovec, msghdr, sockaddr,
    socklen_t, ssize_t,
};

use super::system::{checked, is_arachne_thread, is_stream, is_unix, option, probe};
use super::table;
use super::transfer::{count, on_file, transfer_rest, would_consume_error};
use super::vectors::{Vectors, plain_header};
use super::waiting::{Direction, Operation};
use crate::boundary::{Errno, Opaque, Result};

/// As recv, blocking only this thread.
///
/// On an Arachne thread, the calls from here to arachne_connect() wait even if the descriptor has
/// O_NONBLOCK. They honour SO_RCVTIMEO and SO_SNDTIMEO, do not wait under MSG_DONTWAIT, and never
/// fail with EINTR. On a plain pthread they make the ordinary system call.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn arachne_recv(
    fd: c_int,
    buffer: *mut c_void,
    size: usize,
    flags: c_int,
) -> ssize_t {
    // SAFETY: F1.
    unsafe { arachne_recvfrom(fd, buffer, size, flags, ptr::null_mut(), ptr::null_mut()) }
}

/// As recvfrom, blocking only this thread.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn arachne_recvfrom(
    fd: c_int,
    buffer: *mut c_void,
    size: usize,
    flags: c_int,
    address: *mut sockaddr,
    address_size: *mut socklen_t,
) -> ssize_t {
    let recvfrom = |done, flags| {
        let (rest, address) =
            (buffer.wrapping_byte_add(done), if done == 0 { address } else { ptr::null_mut() });
        // SAFETY: F1.
        checked(unsafe { libc::recvfrom(fd, rest, size - done, flags, address, address_size) })
    };
    count(|| receive(fd, size, flags, recvfrom))
}

/// As recvmsg, blocking only this thread.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn arachne_recvmsg(fd: c_int, message: *mut msghdr, flags: c_int) -> ssize_t {
    count(|| {
        // SAFETY: F1.
        let (given, buffers) = unsafe { Vectors::of_message(message) }?;
        // SAFETY: F1; it is not null.
        let (message, mut has_descriptors) = (unsafe { &mut *message }, false);
        receive(fd, buffers.size(), flags, |done, flags| {
            // Even under MSG_WAITALL, the kernel stops at the bytes that came with descriptors.
            if has_descriptors && done > 0 {
                return Ok(0);
            }
            buffers.in_message(given, done, |part| {
                // SAFETY: F1.
                let count = checked(unsafe { libc::recvmsg(fd, part, flags) })?;
                if done == 0 {
                    (message.msg_namelen, message.msg_controllen, message.msg_flags) =
                        (part.msg_namelen, 0, 0);
                }
                if part.msg_controllen > 0 {
                    // SAFETY: F2; the kernel has just filled the control data.
                    (message.msg_controllen, has_descriptors) =
                        (part.msg_controllen, unsafe { passes_descriptors(part) });
                }
                message.msg_flags |= part.msg_flags;
                Ok(count)
            })
        })
    })
}

/// # Safety
/// F2: the message's control data is valid.
unsafe fn passes_descriptors(message: &msghdr) -> bool {
    // SAFETY: F2.
    unsafe {
        iter::successors(libc::CMSG_FIRSTHDR(message).as_ref(), |&it| {
            libc::CMSG_NXTHDR(message, it).as_ref()
        })
        .any(|it| (it.cmsg_level, it.cmsg_type) == (libc::SOL_SOCKET, libc::SCM_RIGHTS))
    }
}

/// As read, blocking only this thread. Anything but a socket is read on the pool of
/// arachne_run_blocking(), unless it has O_NONBLOCK.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn arachne_read(fd: c_int, buffer: *mut c_void, size: usize) -> ssize_t {
    let start = Opaque(buffer);
    // SAFETY: F1.
    let recv =
        |done, flags| checked(unsafe { libc::recv(fd, buffer.byte_add(done), size - done, flags) });
    // SAFETY: F1.
    count(|| read(fd, size, recv, || checked(unsafe { libc::read(fd, start.get(), size) })))
}

/// As readv, blocking only this thread. See arachne_read().
#[unsafe(no_mangle)]
pub unsafe extern "C" fn arachne_readv(
    fd: c_int,
    buffers: *const iovec,
    buffer_count: c_int,
) -> ssize_t {
    count(|| {
        // SAFETY: F1.
        let buffers = unsafe { Vectors::new(buffers, buffer_count as usize, libc::EINVAL) }?;
        let recvmsg = |done, flags| {
            buffers.in_message(plain_header(), done, |it| {
                // SAFETY: F1.
                checked(unsafe { libc::recvmsg(fd, it, flags) })
            })
        };
        // SAFETY: F1.
        let readv = || checked(unsafe { libc::readv(fd, buffers.after(0).as_ptr(), buffer_count) });
        read(fd, buffers.size(), recvmsg, readv)
    })
}

/// Makes one of two calls, by whether `fd` is a socket. A read of nothing never waits, and unlike a
/// receive, takes no datagram.
fn read(
    fd: c_int,
    size: usize,
    from_socket: impl FnMut(usize, c_int) -> io::Result<usize>,
    from_file: impl Fn() -> io::Result<usize> + Send,
) -> Result<usize> {
    match if size == 0 { Ok(from_file()?) } else { receive(fd, size, 0, from_socket) } {
        Err(Errno(libc::ENOTSOCK)) => {
            on_file(&mut Operation::begin(fd, Direction::Read)?, from_file)
        }
        received => received,
    }
}

/// `call` takes the number of bytes that have been received, and the flags to use.
fn receive(
    fd: c_int,
    size: usize,
    flags: c_int,
    mut call: impl FnMut(usize, c_int) -> io::Result<usize>,
) -> Result<usize> {
    let waits = is_arachne_thread() && !never_waits(fd, flags);
    match if waits { wait_to_receive(fd, size, flags, call)? } else { call(0, flags)? } {
        0 => table::take_error(fd).map_or(Ok(0), Err),
        count => Ok(count),
    }
}

fn wait_to_receive(
    fd: c_int,
    size: usize,
    flags: c_int,
    mut call: impl FnMut(usize, c_int) -> io::Result<usize>,
) -> Result<usize> {
    let mut receiving = Operation::begin(fd, Direction::Read)?;
    let mut count = receive_once(&mut receiving, fd, |more| call(0, flags | more))?;
    if !(1..size).contains(&count) {
        return Ok(count);
    }
    // A call that does not wait ignores the low-water mark.
    let low_water = || option::<c_int>(fd, libc::SO_RCVLOWAT, 1).map_or(1, |it| it as usize);
    let least = if flags & MSG_WAITALL == 0 { low_water().min(size) } else { size };
    if count >= least || !is_stream(fd) {
        return Ok(count);
    }
    let mut step = |receiving: &mut Operation, done| {
        receiving.step(|| match done > 0 && would_consume_error(fd, Direction::Read) {
            true => Ok(0),
            false => call(done, flags | MSG_DONTWAIT),
        })
    };
    if flags & MSG_PEEK == 0 {
        return Ok(transfer_rest(&mut receiving, count, least, step));
    }
    // Telling epoll that a short peek blocked would hide those bytes from the socket's other readers.
    // So it looks again after a pause. On a Unix socket the kernel returns a short peek.
    loop {
        let has_ended = is_unix(fd) || probe(fd, POLLRDHUP).is_ok();
        count = step(&mut receiving, 0)?;
        if has_ended || !(1..least).contains(&count) || receiving.pause().is_err() {
            return Ok(count);
        }
    }
}

/// `call` takes flags to add.
///
/// Once a datagram socket is shut down, only a call that may wait reports the end. That is rare, and wakes
/// the waiter, so it is looked for only after a wake-up or a timeout.
fn receive_once(
    receiving: &mut Operation,
    fd: c_int,
    mut call: impl FnMut(c_int) -> io::Result<usize>,
) -> Result<usize> {
    let is_shut_down = || probe(fd, POLLRDHUP).is_ok_and(|events| events & POLLRDHUP != 0);
    let mut has_waited = false;
    let received = receiving.step(|| match call(MSG_DONTWAIT) {
        Err(error)
            if error.kind() == WouldBlock
                && mem::replace(&mut has_waited, true)
                && is_shut_down() =>
        {
            Ok(None)
        }
        received => received.map(Some),
    });
    match received {
        Ok(Some(count)) => return Ok(count),
        Err(error) if error != Errno(libc::EAGAIN) || !is_shut_down() => return Err(error),
        _ => {}
    }
    // It cannot wait now. Under `O_NONBLOCK` it still does not report the end.
    call(0).or_else(|error| if error.kind() == WouldBlock { Ok(0) } else { Err(error.into()) })
}

/// Whether a receive with these flags returns at once. Sockets that have no error queue or urgent data
/// ignore those two flags, or refuse them.
fn never_waits(fd: c_int, flags: c_int) -> bool {
    flags & MSG_DONTWAIT != 0
        || (flags & MSG_ERRQUEUE != 0 && !is_unix(fd))
        || (flags & MSG_OOB != 0 && is_stream(fd))
}
