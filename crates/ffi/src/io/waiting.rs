//! Retries a non-blocking system call each time that its descriptor becomes ready.

use std::ffi::c_int;
use std::future::poll_fn;
use std::io;
use std::os::fd::AsRawFd;
use std::pin::{Pin, pin};
use std::task::Poll;
use std::time::Duration;

use arachne::internal::worker_number;

use super::table::{Descriptor, Entry};
use crate::boundary::{Errno, Result};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Direction {
    Read,
    Write,
}

/// Whether the caller runs on a worker. If not, blocking in the kernel holds up no other thread, so
/// it can make the ordinary system call.
pub(super) fn is_arachne_thread() -> bool {
    worker_number().is_some()
}

/// Converts the return value of a system call, reading `errno` if it is negative.
pub(super) fn checked(result: isize) -> io::Result<usize> {
    usize::try_from(result).map_err(|_| io::Error::from_raw_os_error(Errno::last().0))
}

/// Retries `call` until it does not return `WouldBlock`. Fails with `EBADF` once the program has
/// closed the descriptor.
pub(super) async fn attempt<R>(
    entry: &Entry,
    direction: Direction,
    mut call: impl FnMut() -> io::Result<R>,
) -> io::Result<R> {
    let call = |descriptor: &Descriptor| descriptor.check_open().and_then(|()| call());
    match direction {
        Direction::Read => entry.read_with_async(call).await,
        Direction::Write => entry.write_with_async(call).await,
    }
}

/// Blocks this thread in [`attempt`], and fails with `EAGAIN` when the socket's timeout expires.
///
/// An operation of several steps must use one `entry` for all of them. Otherwise a close between
/// two steps could give the descriptor's number to another file.
pub(super) fn until_done<R>(
    entry: &Entry,
    direction: Direction,
    call: impl FnMut() -> io::Result<R>,
) -> Result<R> {
    let fd = entry.as_raw_fd();
    let (mut attempt, mut limit) = (pin!(attempt(entry, direction, call)), None);
    arachne::wait(poll_fn(|cx| {
        if let Poll::Ready(result) = attempt.as_mut().poll(cx) {
            return Poll::Ready(result.map_err(Errno::from));
        }
        match limit.get_or_insert_with(|| timeout(fd, direction).map(arachne::time::sleep)) {
            Some(limit) => Pin::new(limit).poll(cx).map(|()| Err(Errno(libc::EAGAIN))),
            None => Poll::Pending,
        }
    }))
}

fn timeout(fd: c_int, direction: Direction) -> Option<Duration> {
    let name = if direction == Direction::Read { libc::SO_RCVTIMEO } else { libc::SO_SNDTIMEO };
    let time = option(fd, name, libc::timeval { tv_sec: 0, tv_usec: 0 }).ok()?;
    Some(Duration::new(time.tv_sec as u64, time.tv_usec as u32 * 1000))
        .filter(|time| !time.is_zero())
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
