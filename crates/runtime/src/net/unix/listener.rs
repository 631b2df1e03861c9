//! A Unix-domain socket that accepts connections.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::os::unix::net::{self, SocketAddr};
use std::path::Path;
use std::time::Duration;
use std::{fmt, io};

use super::UnixStream;
use crate::driver::Direction;
use crate::io::Progress;
use crate::net::listener::{self, Backoff};
use crate::net::socket::Socket;

/// A Unix-domain socket that accepts connections.
pub struct UnixListener(Socket<net::UnixListener>, Backoff);

impl UnixListener {
    fn new(socket: Socket<net::UnixListener>) -> UnixListener {
        UnixListener(socket, Backoff::default())
    }

    /// Listens at `path`, which must not exist yet. This never waits, so a task may call it too.
    pub fn bind(path: impl AsRef<Path>) -> io::Result<UnixListener> {
        Self::from_std(net::UnixListener::bind(path)?)
    }

    /// As [`bind`](Self::bind), but takes a socket address, which may be in the abstract namespace.
    pub fn bind_addr(address: &SocketAddr) -> io::Result<UnixListener> {
        Self::from_std(net::UnixListener::bind_addr(address)?)
    }

    /// Blocks until a client connects.
    ///
    /// # Errors
    /// The same as std's. If the process has run out of descriptors, the client stays queued, and
    /// the next call waits 10 ms before it tries again.
    #[track_caller]
    pub fn accept(&self) -> io::Result<(UnixStream, SocketAddr)> {
        listener::accept(&self.0, &self.1, try_accept)
    }

    /// [`accept`](Self::accept) as a future.
    pub async fn accept_async(&self) -> io::Result<(UnixStream, SocketAddr)> {
        listener::accept_async(&self.0, &self.1, try_accept).await
    }

    /// Makes a blocking [`accept`](Self::accept) fail with `WouldBlock` after `timeout`, which must
    /// not be zero.
    pub fn set_accept_timeout(&self, timeout: Option<Duration>) -> io::Result<()> {
        self.0.set_timeout(Direction::Read, timeout)
    }

    /// An endless iterator that calls [`accept`](Self::accept) for each item.
    pub fn incoming(&self) -> UnixIncoming<'_> {
        UnixIncoming(self)
    }

    /// Takes over a std socket, and keeps its timeouts. The result is in blocking mode, whichever
    /// mode `socket` was in.
    ///
    /// This sets `O_NONBLOCK` on the descriptor, which also affects any duplicates of it.
    pub fn from_std(socket: net::UnixListener) -> io::Result<UnixListener> {
        Socket::from_std(socket).map(UnixListener::new)
    }

    /// Converts this to a std socket with the same timeouts and blocking mode. If clones of this
    /// socket exist, the result is always nonblocking, because they still need `O_NONBLOCK`.
    pub fn into_std(self) -> io::Result<net::UnixListener> {
        self.0.into_std()
    }

    /// As [`std::os::unix::net::UnixListener::try_clone`].
    pub fn try_clone(&self) -> io::Result<UnixListener> {
        self.0.try_clone().map(UnixListener::new)
    }

    /// Makes the blocking calls fail with `WouldBlock` instead of waiting. A task may then use them
    /// too.
    pub fn set_nonblocking(&self, nonblocking: bool) -> io::Result<()> {
        self.0.set_nonblocking(nonblocking);
        Ok(())
    }

    as_in_std! { std::os::unix::net::UnixListener:
        fn local_addr() -> SocketAddr;
        fn take_error() -> Option<io::Error>;
    }
}

fn try_accept(listener: &net::UnixListener) -> io::Result<Progress<(UnixStream, SocketAddr)>> {
    let (stream, peer) = listener.accept()?;
    stream.set_nonblocking(true)?;
    Ok((UnixStream(Socket::new(stream)), peer).into())
}

impl TryFrom<net::UnixListener> for UnixListener {
    type Error = io::Error;

    fn try_from(socket: net::UnixListener) -> io::Result<UnixListener> {
        UnixListener::from_std(socket)
    }
}

impl TryFrom<UnixListener> for net::UnixListener {
    type Error = io::Error;

    fn try_from(socket: UnixListener) -> io::Result<net::UnixListener> {
        socket.into_std()
    }
}

impl AsFd for UnixListener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.get().as_fd()
    }
}

impl AsRawFd for UnixListener {
    fn as_raw_fd(&self) -> RawFd {
        self.0.get().as_raw_fd()
    }
}

impl fmt::Debug for UnixListener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.get().fmt(f)
    }
}

/// The iterator that [`UnixListener::incoming`] returns.
#[derive(Debug)]
#[must_use = "it accepts nothing unless it is iterated"]
pub struct UnixIncoming<'a>(&'a UnixListener);

impl Iterator for UnixIncoming<'_> {
    type Item = io::Result<UnixStream>;

    #[track_caller]
    fn next(&mut self) -> Option<Self::Item> {
        Some(self.0.accept().map(|(stream, _)| stream))
    }
}
