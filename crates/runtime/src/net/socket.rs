//! What every socket has.
//!
//! The descriptor always has `O_NONBLOCK`. The blocking mode and the timeouts that the user sees
//! are kept in [`Settings`], and applied by [`Socket::block`].

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::net as unix;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;
use std::{fmt, net};

use socket2::SockRef;

use crate::driver::{Direction, Source};
use crate::io::{Call, Watched, retry_interrupted};
use crate::ops::timer_clock;
use crate::ops::wait::BlockingScope;
use crate::sys::atomics::lock;
use crate::sys::clock::{self, NEVER};
use crate::sys::fork::PerProcess;

/// A socket that wraps std's type `T`. Each has an alias with std's name, such as [`TcpStream`](super::TcpStream).
pub struct Socket<T: StdSocket> {
    pub(crate) watched: Watched<T>,
    pub(super) settings: Arc<Settings>,
}

/// One of std's six types.
pub trait StdSocket: AsFd + From<OwnedFd> + fmt::Debug + Send + Sync + 'static {
    type Address;

    fn local_addr(&self) -> io::Result<Self::Address>;
}

/// A stream or a datagram socket.
pub trait StdEndpoint: StdSocket {
    fn peer_addr(&self) -> io::Result<Self::Address>;
}

/// A TCP or UDP socket.
pub trait StdInternet: StdSocket<Address = net::SocketAddr> {}

macro_rules! std_sockets {
    ($($std:ty: $address:ty $(, $peer:ident)?;)*) => {$(
        impl StdSocket for $std {
            type Address = $address;

            fn local_addr(&self) -> io::Result<$address> {
                self.local_addr()
            }
        }

        $(impl StdEndpoint for $std {
            fn $peer(&self) -> io::Result<$address> {
                self.$peer()
            }
        })?

        impl TryFrom<$std> for Socket<$std> {
            type Error = io::Error;

            fn try_from(socket: $std) -> io::Result<Self> {
                Socket::from_std(socket)
            }
        }

        impl TryFrom<Socket<$std>> for $std {
            type Error = io::Error;

            fn try_from(socket: Socket<$std>) -> io::Result<$std> {
                socket.into_std()
            }
        }
    )*};
}

std_sockets! {
    net::TcpListener: net::SocketAddr;
    net::TcpStream: net::SocketAddr, peer_addr;
    net::UdpSocket: net::SocketAddr, peer_addr;
    unix::UnixListener: unix::SocketAddr;
    unix::UnixStream: unix::SocketAddr, peer_addr;
    unix::UnixDatagram: unix::SocketAddr, peer_addr;
}

/// A socket's timeouts and blocking mode. Its clones share them, as clones of a std socket share
/// the kernel's. Keeping them here saves asking the kernel on each call.
#[derive(Default)]
pub(super) struct Settings {
    /// In nanoseconds, indexed by `Direction`. Zero means no timeout.
    timeouts: [AtomicU64; 2],
    is_nonblocking: AtomicBool,
    /// A listener's last `accept` lacked descriptors or memory.
    pub(super) backs_off: AtomicBool,
    /// Empty unless the socket has been cloned.
    clones: PerProcess<Mutex<Vec<Weak<Source>>>>,
}

impl<T: StdSocket> Socket<T> {
    /// Wraps a socket that already has `O_NONBLOCK` and has no timeouts.
    pub(super) fn new(inner: impl Into<OwnedFd>) -> Socket<T> {
        Socket { watched: Watched::of_socket(inner.into().into()), settings: Arc::default() }
    }

    /// Takes over a std socket, and keeps its timeouts. The result is in blocking mode, whichever
    /// mode `socket` was in.
    ///
    /// This sets `O_NONBLOCK` on the descriptor, which also affects any duplicates of it.
    pub fn from_std(socket: T) -> io::Result<Self> {
        let socket = Socket { watched: Watched::of_socket(socket), settings: Arc::default() };
        let raw = SockRef::from(socket.get());
        socket.set_timeout(Direction::Read, raw.read_timeout()?)?;
        socket.set_timeout(Direction::Write, raw.write_timeout()?)?;
        raw.set_nonblocking(true)?;
        Ok(socket)
    }

    /// Converts this to a std socket with the same timeouts and blocking mode. If clones of this
    /// socket exist, the result is always nonblocking, because they still need `O_NONBLOCK`.
    pub fn into_std(self) -> io::Result<T> {
        let raw = SockRef::from(self.get());
        raw.set_read_timeout(self.timeout(Direction::Read))?;
        raw.set_write_timeout(self.timeout(Direction::Write))?;
        // Clones share `O_NONBLOCK`. If it were cleared while one exists, that clone's calls would
        // block its whole worker.
        if Arc::strong_count(&self.settings) == 1 {
            raw.set_nonblocking(self.settings.is_nonblocking.load(Relaxed))?;
        }
        Ok(self.watched.into_inner())
    }

    /// Makes another handle to the same socket, with the same timeouts and blocking mode.
    pub fn try_clone(&self) -> io::Result<Self> {
        let watched = Watched::of_socket(self.get().as_fd().try_clone_to_owned()?.into());
        let mut clones = lock(self.settings.clones.get_or_init(Mutex::default));
        let own = Arc::downgrade(self.watched.source());
        clones.retain(|clone| clone.strong_count() > 0 && !clone.ptr_eq(&own));
        clones.extend([own, Arc::downgrade(watched.source())]);
        Ok(Socket { watched, settings: Arc::clone(&self.settings) })
    }

    /// The address that it is bound to.
    pub fn local_addr(&self) -> io::Result<T::Address> {
        self.get().local_addr()
    }

    /// Takes the value of `SO_ERROR`.
    pub fn take_error(&self) -> io::Result<Option<io::Error>> {
        SockRef::from(self).take_error()
    }

    /// Makes the blocking calls fail with `WouldBlock` instead of waiting. A task may then use them
    /// too.
    pub fn set_nonblocking(&self, nonblocking: bool) -> io::Result<()> {
        self.settings.is_nonblocking.store(nonblocking, Relaxed);
        Ok(())
    }

    /// Makes every waiter of this socket, or of any of its clones, try its call again.
    pub(super) fn wake_waiters_of_clones(&self) {
        let clones = self.settings.clones.get().map(|it| lock(it).clone()).unwrap_or_default();
        clones.iter().filter_map(Weak::upgrade).for_each(|clone| clone.wake_waiters());
        self.watched.source().wake_waiters();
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

    pub(super) fn is_nonblocking(&self) -> bool {
        self.settings.is_nonblocking.load(Relaxed)
    }

    /// Blocks until `call` completes or the timeout for `direction` expires. In nonblocking mode,
    /// makes `call` without waiting.
    ///
    /// # Panics
    /// Inside a task, unless in nonblocking mode. The message gives the `name` of the public method.
    #[inline]
    #[track_caller]
    pub(super) fn block<R>(
        &self,
        name: &'static str,
        direction: Direction,
        mut call: impl Call<T, R>,
    ) -> io::Result<R> {
        if self.is_nonblocking() {
            return retry_interrupted(|| call(self.get())).map(|progress| progress.value);
        }
        let blocking = BlockingScope::enter(name);
        let deadline = self.timeout(direction).map_or(NEVER, timer_clock::deadline_after);
        self.watched.block(blocking, direction, deadline, call)
    }
}

impl<T: StdInternet> Socket<T> {
    /// The value of `IP_TTL`.
    pub fn ttl(&self) -> io::Result<u32> {
        SockRef::from(self).ttl_v4()
    }

    /// Sets `IP_TTL`.
    pub fn set_ttl(&self, ttl: u32) -> io::Result<()> {
        SockRef::from(self).set_ttl_v4(ttl)
    }
}

impl<T: StdSocket> AsFd for Socket<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.get().as_fd()
    }
}

impl<T: StdSocket> AsRawFd for Socket<T> {
    fn as_raw_fd(&self) -> RawFd {
        self.as_fd().as_raw_fd()
    }
}

impl<T: StdSocket> fmt::Debug for Socket<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.get().fmt(f)
    }
}
