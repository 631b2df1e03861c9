//! Writing and sending.

use std::ffi::{c_int, c_void};
use std::io::{self, ErrorKind};
use std::ptr;

use libc::{MSG_DONTWAIT, MSG_FASTOPEN, MSG_NOSIGNAL, iovec, msghdr, sockaddr, socklen_t, ssize_t};

use super::system::{checked, is_arachne_thread, is_unix};
use super::table;
use super::transfer::{count, on_file, transfer_all, would_consume_error};
use super::vectors::{Vectors, plain_header};
use super::waiting::{Direction, Operation};
use crate::boundary::{Errno, Opaque, Result};

/// As send, blocking only this thread until all is sent. No call that sends to a socket raises SIGPIPE.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn arachne_send(
    fd: c_int,
    buffer: *const c_void,
    size: usize,
    flags: c_int,
) -> ssize_t {
    // SAFETY: F1.
    unsafe { arachne_sendto(fd, buffer, size, flags, ptr::null(), 0) }
}

/// As sendto, blocking only this thread until all is sent.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn arachne_sendto(
    fd: c_int,
    buffer: *const c_void,
    size: usize,
    flags: c_int,
    address: *const sockaddr,
    address_size: socklen_t,
) -> ssize_t {
    let sendto = |done, flags| {
        let rest = buffer.wrapping_byte_add(done);
        // SAFETY: F1.
        checked(unsafe { libc::sendto(fd, rest, size - done, flags, address, address_size) })
    };
    count(|| Outgoing { fd, size, flags, has_address: !address.is_null() }.send(sendto))
}

/// As sendmsg, blocking only this thread until all is sent.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn arachne_sendmsg(
    fd: c_int,
    message: *const msghdr,
    flags: c_int,
) -> ssize_t {
    count(|| {
        // SAFETY: F1.
        let (header, buffers) = unsafe { Vectors::of_message(message) }?;
        let has_address = !header.msg_name.is_null();
        Outgoing { fd, size: buffers.size(), flags, has_address }.send(sendmsg(fd, header, buffers))
    })
}

/// The header goes only with the first part, or the peer would get its descriptors twice.
fn sendmsg(
    fd: c_int,
    header: msghdr,
    buffers: Vectors<'_>,
) -> impl Fn(usize, c_int) -> io::Result<usize> {
    move |done, flags| {
        let header = if done == 0 { header } else { plain_header() };
        // SAFETY: F1.
        buffers.in_message(header, done, |part| checked(unsafe { libc::sendmsg(fd, part, flags) }))
    }
}

/// As write, blocking only this thread until all is written. A socket is treated as in
/// arachne_send(), and any other descriptor as in arachne_read().
#[unsafe(no_mangle)]
pub unsafe extern "C" fn arachne_write(fd: c_int, buffer: *const c_void, size: usize) -> ssize_t {
    let start = Opaque(buffer.cast_mut());
    let rest = |done| start.get().wrapping_byte_add(done);
    // SAFETY: F1.
    let send = |done, flags| checked(unsafe { libc::send(fd, rest(done), size - done, flags) });
    // SAFETY: F1.
    let to_file = |done| checked(unsafe { libc::write(fd, rest(done), size - done) });
    count(|| write(fd, size, send, to_file))
}

/// As writev, blocking only this thread until all is written. See arachne_write().
#[unsafe(no_mangle)]
pub unsafe extern "C" fn arachne_writev(
    fd: c_int,
    buffers: *const iovec,
    buffer_count: c_int,
) -> ssize_t {
    count(|| {
        // SAFETY: F1.
        let buffers = unsafe { Vectors::new(buffers, buffer_count as usize, libc::EINVAL) }?;
        let writev = |done| {
            let rest = buffers.after(done);
            // SAFETY: F1.
            checked(unsafe { libc::writev(fd, rest.as_ptr(), rest.len() as c_int) })
        };
        match buffers.size() {
            // Unlike `write`, it sends no empty datagram.
            0 => Ok(writev(0)?),
            size => write(fd, size, sendmsg(fd, plain_header(), buffers), writev),
        }
    })
}

/// Makes one of two calls, by whether `fd` is a socket.
fn write(
    fd: c_int,
    size: usize,
    to_socket: impl Fn(usize, c_int) -> io::Result<usize>,
    to_file: impl Fn(usize) -> io::Result<usize> + Sync,
) -> Result<usize> {
    match (Outgoing { fd, size, flags: 0, has_address: false }).send(to_socket) {
        Err(Errno(libc::ENOTSOCK)) => {
            let mut writing = Operation::begin(fd, Direction::Write)?;
            transfer_all(&mut writing, size, |writing, done| on_file(writing, || to_file(done)))
        }
        sent => sent,
    }
}

struct Outgoing {
    fd: c_int,
    size: usize,
    flags: c_int,
    has_address: bool,
}

impl Outgoing {
    /// `call` takes the number of bytes that have been sent, and the flags to use.
    fn send(self, call: impl Fn(usize, c_int) -> io::Result<usize>) -> Result<usize> {
        let (fd, call) = (self.fd, |done, flags| call(done, flags | MSG_NOSIGNAL));
        let waits = self.flags & MSG_DONTWAIT == 0 && is_arachne_thread();
        match if waits { self.wait_to_send(call) } else { call(0, self.flags).map_err(Errno::from) }
        {
            Err(broken @ Errno(libc::EPIPE)) => Err(table::take_error(fd).unwrap_or(broken)),
            sent => sent,
        }
    }

    fn wait_to_send(self, call: impl Fn(usize, c_int) -> io::Result<usize>) -> Result<usize> {
        let Outgoing { fd, size, mut flags, has_address } = self;
        // `None` if epoll would not report when to try again.
        let mut attempt = |done| {
            if done > 0 && would_consume_error(fd, Direction::Write) {
                return Ok(Some(0));
            }
            let sent = call(done, flags | MSG_DONTWAIT);
            // That flag asks for a connection, which has now been begun.
            flags &= !MSG_FASTOPEN;
            match sent {
                Err(error) if error.raw_os_error() == Some(libc::EINPROGRESS) => {
                    Err(ErrorKind::WouldBlock.into())
                }
                // The queue of a peer to which the socket is not connected is full.
                Err(error)
                    if error.kind() == ErrorKind::WouldBlock && has_address && is_unix(fd) =>
                {
                    Ok(None)
                }
                sent => sent.map(Some),
            }
        };
        transfer_all(&mut Operation::begin(fd, Direction::Write)?, size, |sending, done| {
            sending.restart_timeout_if_unix();
            loop {
                match sending.step(|| attempt(done))? {
                    Some(count) => return Ok(count),
                    None => sending.pause()?,
                }
            }
        })
    }
}
