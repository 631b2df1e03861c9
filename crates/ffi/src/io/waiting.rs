//! Retries a non-blocking system call each time that its descriptor becomes ready.

use std::ffi::c_int;
use std::future::poll_fn;
use std::os::fd::AsRawFd;
use std::pin::{Pin, pin};
use std::task::{Context, Poll};
use std::time::Duration;
use std::{io, mem};

use arachne::time::Sleep;

use super::system::{is_unix, option};
use super::table::{self, Descriptor, Entry};
use crate::boundary::{Errno, Result, cancellable};

const PAUSE: Duration = Duration::from_millis(1);

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Direction {
    Read,
    Write,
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

/// One call on a descriptor, which may take several steps. They share the socket's timeout, as they
/// do in the kernel. They share one entry too: otherwise a close between two steps could give the
/// descriptor's number to another file.
pub(super) struct Operation {
    pub(super) entry: Entry,
    direction: Direction,
    has_waited: bool,
    /// The socket's timeout, if it has one. It is read at the first wait.
    limit: Option<Option<Sleep>>,
}

impl Operation {
    pub(super) fn begin(fd: c_int, direction: Direction) -> Result<Operation> {
        Ok(Operation { entry: table::entry(fd)?, direction, has_waited: false, limit: None })
    }

    /// Blocks this thread in [`attempt`], and fails with `EAGAIN` when the timeout expires.
    pub(super) fn step<R>(&mut self, call: impl FnMut() -> io::Result<R>) -> Result<R> {
        let Operation { entry, direction, has_waited, limit } = self;
        let mut attempt = pin!(attempt(entry, *direction, call));
        wait(poll_fn(|cx| match attempt.as_mut().poll(cx) {
            Poll::Ready(result) => Poll::Ready(result.map_err(Errno::from)),
            Poll::Pending => {
                if !mem::replace(has_waited, true) {
                    entry.renew(*direction == Direction::Write)?;
                }
                poll_limit(limit, entry, *direction, cx).map(Err)
            }
        }))
    }

    /// Waits briefly, for a change that epoll does not report. It fails as a [`step`](Self::step) does.
    pub(super) fn pause(&mut self) -> Result<()> {
        let Operation { entry, direction, limit, .. } = self;
        let mut pause = arachne::time::sleep(PAUSE);
        wait(poll_fn(|cx| match poll_limit(limit, entry, *direction, cx) {
            Poll::Ready(expired) => Poll::Ready(Err(expired)),
            Poll::Pending => Pin::new(&mut pause).poll(cx).map(Ok),
        }))?;
        Ok(entry.get_ref().check_open()?)
    }

    /// Gives the next step the whole timeout again.
    pub(super) fn restart_timeout(&mut self) {
        self.limit = None;
    }

    /// The kernel times each part of a send on a Unix socket afresh.
    pub(super) fn restart_timeout_if_unix(&mut self) {
        self.limit.take_if(|limit| limit.is_some() && is_unix(self.entry.as_raw_fd()));
    }
}

/// Cancellation is an error here, so that the caller can still report its progress.
fn wait<T>(future: impl Future<Output = Result<T>>) -> Result<T> {
    cancellable(|| arachne::wait(future))?
}

fn poll_limit(
    limit: &mut Option<Option<Sleep>>,
    entry: &Entry,
    direction: Direction,
    cx: &mut Context<'_>,
) -> Poll<Errno> {
    let read = || timeout(entry.as_raw_fd(), direction).map(arachne::time::sleep);
    match limit.get_or_insert_with(read) {
        Some(limit) => Pin::new(limit).poll(cx).map(|()| Errno(libc::EAGAIN)),
        None => Poll::Pending,
    }
}

fn timeout(fd: c_int, direction: Direction) -> Option<Duration> {
    let name = if direction == Direction::Read { libc::SO_RCVTIMEO } else { libc::SO_SNDTIMEO };
    let time = option(fd, name, libc::timeval { tv_sec: 0, tv_usec: 0 }).ok()?;
    Some(Duration::new(time.tv_sec as u64, time.tv_usec as u32 * 1000))
        .filter(|time| !time.is_zero())
}
