//! The public wrapper around a pollable descriptor.

use std::fmt;
use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::task::{Context, Poll};
use std::time::Duration;

use nix::sys::uio::{readv, writev};

use super::watched::Call;
use super::{Progress, Watched};
use crate::driver::Direction;
use crate::ops::wait::BlockingScope;
use crate::sys::clock::{self, NEVER};
use crate::sys::poller;
use crate::sys::socket::{MOST_SLICES, set_nonblocking};

/// Makes calls on a descriptor block only the calling thread, or be awaited.
///
/// Its `Read` and `Write` use the descriptor directly. As with any pipe, a write that has no reader
/// raises `SIGPIPE`, which Rust programs ignore by default.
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
    pub(crate) watched: Watched<T>,
    was_nonblocking: bool,
}

impl<T: AsFd> Waitable<T> {
    /// Sets `O_NONBLOCK`, which duplicates of the descriptor share, until it is
    /// [taken out](Self::into_inner) again. One descriptor must not be in two wrappers at once.
    ///
    /// # Errors
    /// If the descriptor cannot be polled, as a regular file cannot.
    pub fn new(inner: T) -> io::Result<Waitable<T>> {
        poller::check_pollable(inner.as_fd())?;
        let was_nonblocking = set_nonblocking(inner.as_fd(), true)?;
        Ok(Waitable { watched: Watched::new(inner), was_nonblocking })
    }

    /// As [`new`](Self::new), with no check and no change of flags, for a descriptor whose calls
    /// avoid blocking in some other way, such as `MSG_DONTWAIT`.
    #[doc(hidden)] // For the C library, like `internal`.
    pub fn unchanged(inner: T) -> Waitable<T> {
        Waitable { watched: Watched::new(inner), was_nonblocking: true }
    }

    /// What it wraps.
    pub fn get_ref(&self) -> &T {
        self.watched.get()
    }

    /// Has every waiter make its call again, for instance to notice a flag.
    #[doc(hidden)] // For the C library, like `internal`.
    pub fn wake_waiters(&self) {
        self.watched.wake_waiters();
    }

    /// What it wraps, with the flags that that came with.
    ///
    /// # Errors
    /// If the flags cannot be set.
    pub fn into_inner(self) -> io::Result<T> {
        let inner = self.watched.into_inner();
        if !self.was_nonblocking {
            set_nonblocking(inner.as_fd(), false)?;
        }
        Ok(inner)
    }
}

fn plain<T, R>(mut call: impl FnMut(&T) -> io::Result<R>) -> impl Call<T, R> {
    move |inner: &T| call(inner).map(Progress::from)
}

macro_rules! direction {
    ($direction:ident, $verb:literal, $with:ident, $with_async:ident, $with_timeout:ident, $poll_with:ident,
     $ready:ident, $ready_async:ident) => {
        #[doc = concat!("Waiting to ", $verb, ". A `call` is made again for as long as it fails with")]
        /// `WouldBlock` or `Interrupted`, and any other result is returned.
        impl<T: AsFd> Waitable<T> {
            #[doc = concat!("Blocks until `call` can ", $verb, ".")]
            #[track_caller]
            pub fn $with<R>(&self, call: impl FnMut(&T) -> io::Result<R>) -> io::Result<R> {
                let blocking = enter!($with, $with_async);
                self.watched.block(blocking, Direction::$direction, NEVER, plain(call))
            }

            #[doc = concat!("As [`", stringify!($with), "`](Self::", stringify!($with), "), but")]
            /// after `timeout` it fails with `WouldBlock`.
            #[track_caller]
            pub fn $with_timeout<R>(
                &self,
                timeout: Duration,
                call: impl FnMut(&T) -> io::Result<R>,
            ) -> io::Result<R> {
                let (blocking, deadline) = (enter!($with_timeout, $with_async), clock::deadline_after(timeout));
                self.watched.block(blocking, Direction::$direction, deadline, plain(call))
            }

            #[doc = concat!("[`", stringify!($with), "`](Self::", stringify!($with), ") as a future.")]
            pub async fn $with_async<R>(&self, call: impl FnMut(&T) -> io::Result<R>) -> io::Result<R> {
                self.watched.future(Direction::$direction, plain(call)).await
            }

            #[doc = concat!("One poll of [`", stringify!($with_async), "`](Self::", stringify!($with_async), ").")]
            /// Only the latest caller is woken.
            pub fn $poll_with<R>(
                &self,
                cx: &mut Context<'_>,
                call: impl FnMut(&T) -> io::Result<R>,
            ) -> Poll<io::Result<R>> {
                self.watched.poll(cx, Direction::$direction, plain(call))
            }

            #[doc = concat!("Blocks until a ", $verb, " would not.")]
            #[track_caller]
            pub fn $ready(&self) -> io::Result<()> {
                let (blocking, direction) = (enter!($ready, $ready_async), Direction::$direction);
                self.watched.block(blocking, direction, NEVER, Watched::probe(direction))
            }

            #[doc = concat!("[`", stringify!($ready), "`](Self::", stringify!($ready), ") as a future.")]
            pub async fn $ready_async(&self) -> io::Result<()> {
                self.watched.future(Direction::$direction, Watched::probe(Direction::$direction)).await
            }
        }
    };
}

direction!(
    Read,
    "read",
    read_with,
    read_with_async,
    read_with_timeout,
    poll_read_with,
    readable,
    readable_async
);
direction!(
    Write,
    "write",
    write_with,
    write_with_async,
    write_with_timeout,
    poll_write_with,
    writable,
    writable_async
);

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
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.read_with(|inner| Ok(nix::unistd::read(inner, buffer)?))
    }

    fn read_vectored(&mut self, buffers: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        let count = buffers.len().min(MOST_SLICES);
        self.read_with(|inner| Ok(readv(inner, &mut buffers[..count])?))
    }
}

impl<T: AsFd> Write for &Waitable<T> {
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
