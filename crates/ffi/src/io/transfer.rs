//! What the calls that move bytes have in common.

use std::io;
use std::os::fd::AsRawFd;

use libc::{O_NONBLOCK, POLLERR, POLLHUP, ssize_t};

use super::system::{has_unread_bytes, is_arachne_thread, is_unix, probe, status_flags};
use super::waiting::{Direction, Operation};
use crate::boundary::{Errno, Result, cancellable, or_else};
use crate::sanitizers;

/// Returns the number of bytes from `body`, or sets `errno` and returns -1.
pub(super) fn count(body: impl FnOnce() -> Result<usize>) -> ssize_t {
    or_else(-1, || body().map(|count| count as ssize_t))
}

/// Calls `step` with the number of bytes done so far, until all `size` are done or a step transfers
/// none. An error after some progress gives a short count, and is left for the next call.
pub(super) fn transfer_all(
    operation: &mut Operation,
    size: usize,
    mut step: impl FnMut(&mut Operation, usize) -> Result<usize>,
) -> Result<usize> {
    let done = step(operation, 0)?;
    Ok(transfer_rest(operation, done, size, step))
}

/// As [`transfer_all`], after a first step that has done `done`.
pub(super) fn transfer_rest(
    operation: &mut Operation,
    mut done: usize,
    size: usize,
    mut step: impl FnMut(&mut Operation, usize) -> Result<usize>,
) -> usize {
    use libc::{ECONNABORTED, ECONNRESET, EHOSTUNREACH, ENETUNREACH, ETIMEDOUT};
    while (1..size).contains(&done) {
        match step(operation, done) {
            Ok(count @ 1..) => done += count,
            // It came just after `would_consume_error` had looked.
            Err(
                error @ Errno(ECONNABORTED | ECONNRESET | EHOSTUNREACH | ENETUNREACH | ETIMEDOUT),
            ) if !is_unix(operation.entry.as_raw_fd()) => {
                operation.entry.get_ref().keep_error(error);
                break;
            }
            _ => break,
        }
    }
    done
}

/// Whether a call would only report that the connection has failed, and so clear that error. A transfer
/// that has made progress stops before it, as the kernel's does on all but a Unix socket.
pub(super) fn would_consume_error(fd: libc::c_int, direction: Direction) -> bool {
    probe(fd, 0).is_ok_and(|events| events == POLLERR | POLLHUP)
        && !is_unix(fd)
        && (direction == Direction::Write || !has_unread_bytes(fd))
}

/// Runs `call` on a descriptor that is not a socket: with epoll if it has `O_NONBLOCK`, and
/// otherwise on the blocking pool. It never sets that flag, which other processes may share, as
/// they do a terminal's.
pub(super) fn on_file(
    operation: &mut Operation,
    call: impl Fn() -> io::Result<usize> + Send,
) -> Result<usize> {
    if !is_arachne_thread() {
        Ok(call()?)
    } else if status_flags(operation.entry.as_raw_fd())? & O_NONBLOCK != 0 {
        operation.step(call)
    } else {
        let (entry, key) = (&operation.entry, (&raw const call).addr());
        let uninterrupted = move || loop {
            match entry.get_ref().check_open().and_then(|()| call()) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                result => return result,
            }
        };
        // A pipe orders its writer before its reader, and the pool's thread must pass that on.
        let on_pool = move || sanitizers::between(key, uninterrupted);
        Ok(cancellable(|| sanitizers::request(key, || arachne::run_blocking(on_pool)))??)
    }
}
