//! A TCP socket that accepts connections.

use std::fmt;
use std::io::{self, ErrorKind};
use std::net::{self, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::time::Duration;

use socket2::SockRef;

use super::{TcpStream, open};
use crate::driver::Direction;
use crate::io::Progress;
use crate::net::listener::{self, Backoff};
use crate::net::lookup::{ToSocketAddrs, try_each};
use crate::net::socket::Socket;
use crate::ops::wait::BlockingScope;

/// A TCP socket that accepts connections.
pub struct TcpListener(Socket<net::TcpListener>, Backoff);

impl TcpListener {
    fn new(socket: Socket<net::TcpListener>) -> TcpListener {
        TcpListener(socket, Backoff::default())
    }

    /// Listens on the first of the addresses that can be bound. It sets `SO_REUSEADDR`, and asks
    /// for the longest backlog that the kernel allows.
    #[track_caller]
    pub fn bind(address: impl ToSocketAddrs) -> io::Result<Self> {
        let blocking = BlockingScope::enter("bind", "`bind_async(..).await`");
        try_each(address.target().look_up(blocking)?, |address| Self::listen(address, false))
    }

    /// [`bind`](Self::bind) as a future.
    pub async fn bind_async(address: impl ToSocketAddrs) -> io::Result<Self> {
        try_each(address.target().look_up_async().await?, |address| Self::listen(address, false))
    }

    /// As [`bind`](Self::bind), but also sets `SO_REUSEPORT`. One user can then bind several
    /// listeners to the same address, and the kernel shares the connections among them.
    #[track_caller]
    pub fn bind_reuse_port(address: impl ToSocketAddrs) -> io::Result<Self> {
        let blocking = BlockingScope::enter("bind_reuse_port", "`bind_reuse_port_async(..).await`");
        try_each(address.target().look_up(blocking)?, |address| Self::listen(address, true))
    }

    /// [`bind_reuse_port`](Self::bind_reuse_port) as a future.
    pub async fn bind_reuse_port_async(address: impl ToSocketAddrs) -> io::Result<Self> {
        try_each(address.target().look_up_async().await?, |address| Self::listen(address, true))
    }

    fn listen(address: SocketAddr, reuses_port: bool) -> io::Result<TcpListener> {
        let socket = open(address)?;
        socket.set_reuse_address(true)?;
        socket.set_reuse_port(reuses_port)?;
        socket.bind(&address.into())?;
        socket.listen(i32::MAX)?;
        Ok(TcpListener::new(Socket::new(socket)))
    }

    /// Blocks until a client connects.
    ///
    /// # Errors
    /// The same as std's. If the process has run out of descriptors, the client stays queued, and
    /// the next call waits 10 ms before it tries again.
    #[track_caller]
    pub fn accept(&self) -> io::Result<(TcpStream, SocketAddr)> {
        listener::accept(&self.0, &self.1, try_accept)
    }

    /// [`accept`](Self::accept) as a future.
    pub async fn accept_async(&self) -> io::Result<(TcpStream, SocketAddr)> {
        listener::accept_async(&self.0, &self.1, try_accept).await
    }

    /// Makes a blocking [`accept`](Self::accept) fail with `WouldBlock` after `timeout`, which must
    /// not be zero.
    pub fn set_accept_timeout(&self, timeout: Option<Duration>) -> io::Result<()> {
        self.0.set_timeout(Direction::Read, timeout)
    }

    /// An endless iterator that calls [`accept`](Self::accept) for each item.
    pub fn incoming(&self) -> Incoming<'_> {
        Incoming(self)
    }

    /// Takes over a std socket, and keeps its timeouts. The result is in blocking mode, whichever
    /// mode `socket` was in.
    ///
    /// This sets `O_NONBLOCK` on the descriptor, which also affects any duplicates of it.
    pub fn from_std(socket: net::TcpListener) -> io::Result<TcpListener> {
        Socket::from_std(socket).map(TcpListener::new)
    }

    /// Converts this to a std socket with the same timeouts and blocking mode. If clones of this
    /// socket exist, the result is always nonblocking, because they still need `O_NONBLOCK`.
    pub fn into_std(self) -> io::Result<net::TcpListener> {
        self.0.into_std()
    }

    /// As [`std::net::TcpListener::try_clone`].
    pub fn try_clone(&self) -> io::Result<TcpListener> {
        self.0.try_clone().map(TcpListener::new)
    }

    /// Makes the blocking calls fail with `WouldBlock` instead of waiting. A task may then use them
    /// too.
    pub fn set_nonblocking(&self, nonblocking: bool) -> io::Result<()> {
        self.0.set_nonblocking(nonblocking);
        Ok(())
    }

    as_in_std! { std::net::TcpListener:
        fn local_addr() -> SocketAddr;
        fn ttl() -> u32;
        fn set_ttl(ttl: u32) -> ();
        fn take_error() -> Option<io::Error>;
    }
}

fn try_accept(listener: &net::TcpListener) -> io::Result<Progress<(TcpStream, SocketAddr)>> {
    let (socket, peer) =
        SockRef::from(listener).accept4(libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK)?;
    let not_ip = || io::Error::new(ErrorKind::InvalidInput, "the listener is not an IP socket");
    Ok((TcpStream(Socket::new(socket)), peer.as_socket().ok_or_else(not_ip)?).into())
}

impl TryFrom<net::TcpListener> for TcpListener {
    type Error = io::Error;

    fn try_from(socket: net::TcpListener) -> io::Result<TcpListener> {
        TcpListener::from_std(socket)
    }
}

impl TryFrom<TcpListener> for net::TcpListener {
    type Error = io::Error;

    fn try_from(socket: TcpListener) -> io::Result<net::TcpListener> {
        socket.into_std()
    }
}

impl AsFd for TcpListener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.get().as_fd()
    }
}

impl AsRawFd for TcpListener {
    fn as_raw_fd(&self) -> RawFd {
        self.0.get().as_raw_fd()
    }
}

impl fmt::Debug for TcpListener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.get().fmt(f)
    }
}

/// The iterator that [`TcpListener::incoming`] returns.
#[derive(Debug)]
#[must_use = "it accepts nothing unless it is iterated"]
pub struct Incoming<'a>(&'a TcpListener);

impl Iterator for Incoming<'_> {
    type Item = io::Result<TcpStream>;

    #[track_caller]
    fn next(&mut self) -> Option<Self::Item> {
        Some(self.0.accept().map(|(stream, _)| stream))
    }
}
