//! The public wrapper around a pollable descriptor.

use std::fmt;
use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::task::{Context, Poll};
use std::time::Duration;

use nix::sys::uio::{readv, writev};

use super::{Watched, plain};
use crate::driver::Direction;
use crate::ops::timer_clock;
use crate::ops::wait::BlockingScope;
use crate::sys::clock::NEVER;
use crate::sys::nonblocking::Nonblocking;
use crate::sys::poller;
use crate::sys::socket::MOST_SLICES;

/// Wraps a descriptor so that a call on it blocks only the calling thread, not its worker, or can
/// be awaited.
///
/// Its `Read` and `Write` make system calls on the descriptor, and bypass any implementations that
/// `T` has. Writing to a pipe that has no reader raises `SIGPIPE` as usual, which Rust programs
/// ignore by default.
///
/// ```
/// use std::io::{Read, Write};
/// use arachne::io::Waitable;
///
/// let (reader, mut writer) = std::io::pipe()?;
/// let mut reader = Waitable::new(reader)?;
/// let text = arachne::run(|| {
///     arachne::spawn(move || writer.write_all(b"silk"));
///     std::io::read_to_string(&mut reader)
/// })?;
/// assert_eq!(text, "silk");
/// # Ok::<(), std::io::Error>(())
/// ```
pub struct Waitable<T: AsFd> {
    /// It comes first, and so is dropped while the descriptor is open.
    pub(super) _flag: Option<Nonblocking>,
    pub(crate) watched: Watched<T>,
}

impl<T: AsFd> Waitable<T> {
    /// Wraps `inner`, and sets `O_NONBLOCK` on it until this is dropped or unwrapped. The flag
    /// also affects any duplicates of the descriptor. One descriptor must not be in two wrappers at
    /// once.
    ///
    /// # Errors
    /// If epoll cannot watch the descriptor, for example because it is a regular file.
    pub fn new(inner: T) -> io::Result<Waitable<T>> {
        poller::check_pollable(inner.as_fd())?;
        Ok(Waitable {
            _flag: Some(Nonblocking::set(inner.as_fd())?),
            watched: Watched::of_socket(inner),
        })
    }

    /// The wrapped value.
    pub fn get_ref(&self) -> &T {
        self.watched.get()
    }

    /// Returns the wrapped value, with `O_NONBLOCK` restored to what it was before.
    pub fn into_inner(self) -> io::Result<T> {
        Ok(self.watched.into_inner())
    }
}

/// Waiting to read. Each method that takes a `call` repeats it for as long as it fails with
/// `WouldBlock` or `Interrupted`, and returns any other result.
impl<T: AsFd> Waitable<T> {
    /// Makes `call`, a nonblocking read. While that fails with `WouldBlock`, blocks until the
    /// descriptor is readable and tries again.
    #[track_caller]
    pub fn read_with<R>(&self, call: impl FnMut(&T) -> io::Result<R>) -> io::Result<R> {
        let blocking = BlockingScope::enter("read_with");
        self.watched.block(blocking, Direction::Read, NEVER, plain(call))
    }

    /// As [`read_with`](Self::read_with), but fails with `WouldBlock` after `timeout`.
    #[track_caller]
    pub fn read_with_timeout<R>(
        &self,
        timeout: Duration,
        call: impl FnMut(&T) -> io::Result<R>,
    ) -> io::Result<R> {
        let blocking = BlockingScope::enter("read_with_timeout");
        self.watched.block(
            blocking,
            Direction::Read,
            timer_clock::deadline_after(timeout),
            plain(call),
        )
    }

    /// [`read_with`](Self::read_with) as a future.
    pub async fn read_with_async<R>(&self, call: impl FnMut(&T) -> io::Result<R>) -> io::Result<R> {
        self.watched.future(Direction::Read, plain(call)).await
    }

    /// One poll of [`read_with_async`](Self::read_with_async). If several tasks call this, only the
    /// latest is woken.
    pub fn poll_read_with<R>(
        &self,
        cx: &mut Context<'_>,
        call: impl FnMut(&T) -> io::Result<R>,
    ) -> Poll<io::Result<R>> {
        self.watched.poll(cx, Direction::Read, plain(call))
    }

    /// Blocks until the descriptor is readable.
    #[track_caller]
    pub fn readable(&self) -> io::Result<()> {
        let blocking = BlockingScope::enter("readable");
        self.watched.block(blocking, Direction::Read, NEVER, Watched::probe(Direction::Read))
    }

    /// [`readable`](Self::readable) as a future.
    pub async fn readable_async(&self) -> io::Result<()> {
        self.watched.future(Direction::Read, Watched::probe(Direction::Read)).await
    }
}

/// Waiting to write. Each method that takes a `call` repeats it for as long as it fails with
/// `WouldBlock` or `Interrupted`, and returns any other result.
impl<T: AsFd> Waitable<T> {
    /// Makes `call`, a nonblocking write. While that fails with `WouldBlock`, blocks until the
    /// descriptor is writable and tries again.
    #[track_caller]
    pub fn write_with<R>(&self, call: impl FnMut(&T) -> io::Result<R>) -> io::Result<R> {
        let blocking = BlockingScope::enter("write_with");
        self.watched.block(blocking, Direction::Write, NEVER, plain(call))
    }

    /// As [`write_with`](Self::write_with), but fails with `WouldBlock` after `timeout`.
    #[track_caller]
    pub fn write_with_timeout<R>(
        &self,
        timeout: Duration,
        call: impl FnMut(&T) -> io::Result<R>,
    ) -> io::Result<R> {
        let blocking = BlockingScope::enter("write_with_timeout");
        self.watched.block(
            blocking,
            Direction::Write,
            timer_clock::deadline_after(timeout),
            plain(call),
        )
    }

    /// [`write_with`](Self::write_with) as a future.
    pub async fn write_with_async<R>(
        &self,
        call: impl FnMut(&T) -> io::Result<R>,
    ) -> io::Result<R> {
        self.watched.future(Direction::Write, plain(call)).await
    }

    /// One poll of [`write_with_async`](Self::write_with_async). If several tasks call this, only
    /// the latest is woken.
    pub fn poll_write_with<R>(
        &self,
        cx: &mut Context<'_>,
        call: impl FnMut(&T) -> io::Result<R>,
    ) -> Poll<io::Result<R>> {
        self.watched.poll(cx, Direction::Write, plain(call))
    }

    /// Blocks until the descriptor is writable.
    #[track_caller]
    pub fn writable(&self) -> io::Result<()> {
        let blocking = BlockingScope::enter("writable");
        self.watched.block(blocking, Direction::Write, NEVER, Watched::probe(Direction::Write))
    }

    /// [`writable`](Self::writable) as a future.
    pub async fn writable_async(&self) -> io::Result<()> {
        self.watched.future(Direction::Write, Watched::probe(Direction::Write)).await
    }
}

impl<T: AsFd> Waitable<T> {
    /// [`Read::read`] as a future.
    pub async fn read_async(&self, buffer: &mut [u8]) -> io::Result<usize> {
        self.read_with_async(|inner| Ok(nix::unistd::read(inner, buffer)?)).await
    }

    /// [`Write::write`] as a future.
    pub async fn write_async(&self, bytes: &[u8]) -> io::Result<usize> {
        self.write_with_async(|inner| Ok(nix::unistd::write(inner, bytes)?)).await
    }
}

impl<T: AsFd> Read for &Waitable<T> {
    #[track_caller]
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.read_with(|inner| Ok(nix::unistd::read(inner, buffer)?))
    }

    fn read_vectored(&mut self, buffers: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        let count = buffers.len().min(MOST_SLICES);
        self.read_with(|inner| Ok(readv(inner, &mut buffers[..count])?))
    }
}

impl<T: AsFd> Write for &Waitable<T> {
    #[track_caller]
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_with(|inner| Ok(nix::unistd::write(inner, bytes)?))
    }

    fn write_vectored(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        self.write_with(|inner| Ok(writev(inner, &slices[..slices.len().min(MOST_SLICES)])?))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

io_by_reference!([T: AsFd] Waitable<T>);

impl<T: AsFd> AsFd for Waitable<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.get_ref().as_fd()
    }
}

impl<T: AsFd> AsRawFd for Waitable<T> {
    fn as_raw_fd(&self) -> RawFd {
        self.as_fd().as_raw_fd()
    }
}

impl<T: AsFd + fmt::Debug> fmt::Debug for Waitable<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Waitable").field(self.get_ref()).finish()
    }
}
