//! What every kind of socket has: a std socket that does not block, its readiness, and its
//! timeouts.

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use socket2::SockRef;

use crate::driver::Direction;
use crate::io::{Call, Watched, retry_interrupted};
use crate::ops::wait::BlockingScope;
use crate::sys::clock::{self, NEVER};

pub struct Socket<T: AsFd> {
    pub(crate) watched: Watched<T>,
    settings: Arc<Settings>,
}

/// Clones share these, as they share the kernel's. They are kept here to save a system call.
#[derive(Default)]
struct Settings {
    /// In nanoseconds, for each direction. Zero is none.
    timeouts: [AtomicU64; 2],
    is_nonblocking: AtomicBool,
}

/// The names of a blocking call and of its future.
pub(super) type Names = (&'static str, &'static str);

macro_rules! names {
    ($call:ident) => {
        (stringify!($call), concat!("`", stringify!($call), "_async(..).await`"))
    };
}

impl<T: AsFd> Socket<T> {
    /// For a socket that was made with `O_NONBLOCK`, and has no timeouts.
    pub(super) fn fresh(inner: impl Into<T>) -> Socket<T> {
        Socket { watched: Watched::new(inner.into()), settings: Arc::default() }
    }

    pub(super) fn adopt(inner: T) -> io::Result<Socket<T>> {
        let socket = Socket::fresh(inner);
        let raw = SockRef::from(socket.get());
        socket.set_timeout(Direction::Read, raw.read_timeout()?)?;
        socket.set_timeout(Direction::Write, raw.write_timeout()?)?;
        raw.set_nonblocking(true)?;
        Ok(socket)
    }

    pub(super) fn release(self) -> io::Result<T> {
        let raw = SockRef::from(self.get());
        raw.set_read_timeout(self.timeout(Direction::Read))?;
        raw.set_write_timeout(self.timeout(Direction::Write))?;
        // A clone would block its worker if the flag were cleared.
        if Arc::strong_count(&self.settings) == 1 {
            raw.set_nonblocking(self.settings.is_nonblocking.load(Relaxed))?;
        }
        Ok(self.watched.into_inner())
    }

    pub(super) fn try_clone(&self) -> io::Result<Socket<T>>
    where
        T: From<OwnedFd>,
    {
        let watched = Watched::new(self.get().as_fd().try_clone_to_owned()?.into());
        Ok(Socket { watched, settings: Arc::clone(&self.settings) })
    }

    #[inline]
    pub(super) fn get(&self) -> &T {
        self.watched.get()
    }

    pub(super) fn timeout(&self, direction: Direction) -> Option<Duration> {
        let nanos = self.settings.timeouts[direction as usize].load(Relaxed);
        (nanos != 0).then(|| Duration::from_nanos(nanos))
    }

    pub(super) fn set_timeout(
        &self,
        direction: Direction,
        timeout: Option<Duration>,
    ) -> io::Result<()> {
        if timeout == Some(Duration::ZERO) {
            let reason = "a timeout cannot be zero; use None for none, or set_nonblocking";
            return Err(io::Error::new(ErrorKind::InvalidInput, reason));
        }
        self.settings.timeouts[direction as usize].store(timeout.map_or(0, clock::span), Relaxed);
        Ok(())
    }

    pub(super) fn set_nonblocking(&self, nonblocking: bool) {
        self.settings.is_nonblocking.store(nonblocking, Relaxed);
    }

    pub(super) fn is_nonblocking(&self) -> bool {
        self.settings.is_nonblocking.load(Relaxed)
    }

    /// Makes a blocking call, as the settings say.
    #[inline]
    #[track_caller]
    pub(super) fn block<R>(
        &self,
        (name, instead): Names,
        direction: Direction,
        mut call: impl Call<T, R>,
    ) -> io::Result<R> {
        if self.is_nonblocking() {
            return retry_interrupted(|| call(self.get())).map(|progress| progress.value);
        }
        let blocking = BlockingScope::enter_budgeted(name, instead);
        let deadline = self.timeout(direction).map_or(NEVER, clock::deadline_after);
        self.watched.block(blocking, direction, deadline, call)
    }
}

/// Declares a public socket type, with the methods and conversions that all have.
macro_rules! socket {
    ($(#[$doc:meta])* $name:ident($std:ty $(, $more:ty)?)) => {
        $(#[$doc])*
        pub struct $name(Socket<$std> $(, $more)?);

        impl $name {
            fn wrap(socket: Socket<$std>) -> $name {
                $name(socket $(, <$more>::default())?)
            }

            /// Takes over a std socket, and its timeouts. Calls on the result wait, whichever mode
            /// that was in. It sets `O_NONBLOCK`, which duplicates of the descriptor share.
            pub fn from_std(socket: $std) -> std::io::Result<$name> {
                Socket::adopt(socket).map($name::wrap)
            }

            /// A std socket with the same timeouts and mode. If this one has clones, which need
            /// `O_NONBLOCK`, the result is nonblocking.
            pub fn into_std(self) -> std::io::Result<$std> {
                self.0.release()
            }

            #[doc = concat!("As [`", stringify!($std), "::try_clone`].")]
            pub fn try_clone(&self) -> std::io::Result<$name> {
                self.0.try_clone().map($name::wrap)
            }

            /// Makes the blocking calls fail with `WouldBlock` instead of waiting. A task may then
            /// use them too.
            pub fn set_nonblocking(&self, nonblocking: bool) -> std::io::Result<()> {
                self.0.set_nonblocking(nonblocking);
                Ok(())
            }

            as_in_std! { $std:
                fn take_error() -> Option<std::io::Error>;
            }
        }

        impl TryFrom<$std> for $name {
            type Error = std::io::Error;

            fn try_from(socket: $std) -> std::io::Result<$name> {
                $name::from_std(socket)
            }
        }

        impl TryFrom<$name> for $std {
            type Error = std::io::Error;

            fn try_from(socket: $name) -> std::io::Result<$std> {
                socket.into_std()
            }
        }

        impl std::os::fd::AsFd for $name {
            fn as_fd(&self) -> std::os::fd::BorrowedFd<'_> {
                self.0.get().as_fd()
            }
        }

        impl std::os::fd::AsRawFd for $name {
            fn as_raw_fd(&self) -> std::os::fd::RawFd {
                self.0.get().as_raw_fd()
            }
        }

        impl std::fmt::Debug for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                self.0.get().fmt(f)
            }
        }
    };
}

/// A blocking method and its future, which make the same call.
macro_rules! waits {
    ($($(#[$doc:meta])* $direction:ident fn $name:ident, $future:ident($($argument:ident: $type:ty),*)
        -> $result:ty = $call:expr;)*) => {$(
        $(#[$doc])*
        #[track_caller]
        pub fn $name(&self, $($argument: $type),*) -> std::io::Result<$result> {
            self.0.block(names!($name), Direction::$direction, $call)
        }

        #[doc = concat!("[`", stringify!($name), "`](Self::", stringify!($name), ") as a future.")]
        pub async fn $future(&self, $($argument: $type),*) -> std::io::Result<$result> {
            self.0.watched.future(Direction::$direction, $call).await
        }
    )*};
}

/// The timeouts, and the waits for readiness, of a socket that carries data.
macro_rules! carries_data {
    ($name:ident) => {
        impl $name {
            carries_data!("reads", Read, read_timeout, set_read_timeout);
            carries_data!("writes", Write, write_timeout, set_write_timeout);

            waits! {
                /// Blocks until a read would not.
                Read fn readable, readable_async() -> () = crate::io::Watched::probe(Direction::Read);
                /// Blocks until a write would not.
                Write fn writable, writable_async() -> () = crate::io::Watched::probe(Direction::Write);
            }
        }
    };
    ($calls:literal, $direction:ident, $get:ident, $set:ident) => {
        #[doc = concat!("How long blocking ", $calls, " wait.")]
        pub fn $get(&self) -> std::io::Result<Option<std::time::Duration>> {
            Ok(self.0.timeout(Direction::$direction))
        }

        #[doc = concat!("Makes blocking ", $calls, " fail with `WouldBlock` after `timeout`, which must")]
        /// not be zero. The socket stays usable.
        pub fn $set(&self, timeout: Option<std::time::Duration>) -> std::io::Result<()> {
            self.0.set_timeout(Direction::$direction, timeout)
        }
    };
}

/// Makes a [`Call`] of a std method.
macro_rules! call {
    (|$socket:ident: $std:ty| $body:expr) => {
        |$socket: &$std| $body.map(crate::io::Progress::from)
    };
}
