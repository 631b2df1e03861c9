//! Unix-domain sockets.

use std::ffi::OsStr;
use std::io::{self, ErrorKind};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{self, SocketAddr};
use std::path::Path;
use std::time::Duration;

use socket2::{Domain, SockAddr, Type};

use super::datagram::StdDatagram;
use super::listener::{Accepted, Incoming, StdListener};
use super::socket::Socket;
use super::stream::StdStream;
use crate::driver::Direction;
use crate::ops::budget;
use crate::ops::wait::BlockingScope;
use crate::thread::wait_for_io;
use crate::time;

/// A connection over a Unix-domain socket.
pub type UnixStream = Socket<net::UnixStream>;

/// A Unix-domain socket that accepts connections.
pub type UnixListener = Socket<net::UnixListener>;

/// The iterator that [`UnixListener::incoming`] returns.
pub type UnixIncoming<'a> = Incoming<'a, net::UnixListener>;

/// A Unix-domain socket that carries datagrams.
pub type UnixDatagram = Socket<net::UnixDatagram>;

/// Repeats a `connect` or `send_to` while the peer's queue is full. The kernel sends an unconnected socket no event when that has room.
async fn until_there_is_room<T>(mut call: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    budget::consume().await;
    loop {
        match call() {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                time::sleep(Duration::from_millis(1)).await
            }
            done => return done,
        }
    }
}

impl StdListener for net::UnixListener {
    type Stream = net::UnixStream;

    fn accept_now(&self) -> Accepted<Self> {
        let (stream, peer) = self.accept()?;
        stream.set_nonblocking(true).map(|()| (Socket::new(stream), peer))
    }
}

impl UnixListener {
    /// Listens at `path`, which must not exist yet. This never waits, so a task may call it too.
    pub fn bind(path: impl AsRef<Path>) -> io::Result<UnixListener> {
        Self::from_std(net::UnixListener::bind(path)?)
    }

    /// As [`bind`](Self::bind), but takes a socket address, which may be in the abstract namespace.
    pub fn bind_addr(address: &SocketAddr) -> io::Result<UnixListener> {
        Self::from_std(net::UnixListener::bind_addr(address)?)
    }
}

impl StdStream for net::UnixStream {
    const SHORT_READ_DRAINS: bool = false;
}

impl UnixStream {
    /// Connects to the listener at `path`. If that listener's backlog is full, waits for room.
    #[track_caller]
    pub fn connect(path: impl AsRef<Path>) -> io::Result<UnixStream> {
        let blocking = BlockingScope::enter("connect");
        wait_for_io(blocking, Self::connect_async(path))
    }

    /// [`connect`](Self::connect) as a future.
    pub async fn connect_async(path: impl AsRef<Path>) -> io::Result<UnixStream> {
        Self::connect_addr_async(&SocketAddr::from_pathname(path)?).await
    }

    /// As [`connect`](Self::connect), but takes a socket address, which may be in the abstract
    /// namespace.
    #[track_caller]
    pub fn connect_addr(address: &SocketAddr) -> io::Result<UnixStream> {
        let blocking = BlockingScope::enter("connect_addr");
        wait_for_io(blocking, Self::connect_addr_async(address))
    }

    /// [`connect_addr`](Self::connect_addr) as a future.
    pub async fn connect_addr_async(address: &SocketAddr) -> io::Result<UnixStream> {
        let address = match (address.as_pathname(), address.as_abstract_name()) {
            (Some(path), _) => SockAddr::unix(path)?,
            (_, Some(name)) => SockAddr::unix(OsStr::from_bytes(&[&[0], name].concat()))?,
            _ => return Err(io::Error::new(ErrorKind::InvalidInput, "the address has no name")),
        };
        let socket = socket2::Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None)?;
        until_there_is_room(|| socket.connect(&address)).await.map(|()| Socket::new(socket))
    }

    /// Makes two sockets that are connected to each other.
    pub fn pair() -> io::Result<(UnixStream, UnixStream)> {
        let (first, second) =
            socket2::Socket::pair(Domain::UNIX, Type::STREAM.nonblocking(), None)?;
        Ok((Socket::new(first), Socket::new(second)))
    }
}

impl StdDatagram for net::UnixDatagram {
    fn recv_from(&self, buffer: &mut [u8]) -> io::Result<(usize, SocketAddr)> {
        self.recv_from(buffer)
    }

    fn end_of_input() -> io::Result<(usize, SocketAddr)> {
        Ok((0, SocketAddr::from_pathname("")?))
    }
}

impl UnixDatagram {
    /// Makes a socket that is bound to `path`, which must not exist yet.
    pub fn bind(path: impl AsRef<Path>) -> io::Result<UnixDatagram> {
        Self::from_std(net::UnixDatagram::bind(path)?)
    }

    /// As [`bind`](Self::bind), but takes a socket address, which may be in the abstract namespace.
    pub fn bind_addr(address: &SocketAddr) -> io::Result<UnixDatagram> {
        Self::from_std(net::UnixDatagram::bind_addr(address)?)
    }

    /// Makes a socket that is not bound to an address.
    pub fn unbound() -> io::Result<UnixDatagram> {
        Self::from_std(net::UnixDatagram::unbound()?)
    }

    /// Makes two sockets that are connected to each other.
    pub fn pair() -> io::Result<(UnixDatagram, UnixDatagram)> {
        let (first, second) = net::UnixDatagram::pair()?;
        Ok((Self::from_std(first)?, Self::from_std(second)?))
    }

    /// Sends a datagram to the socket at `path`.
    #[track_caller]
    pub fn send_to(&self, bytes: &[u8], path: impl AsRef<Path>) -> io::Result<usize> {
        if self.is_nonblocking() {
            return self.get().send_to(bytes, path);
        }
        let limit = self.timeout(Direction::Write).unwrap_or(Duration::MAX);
        let send = async {
            time::timeout(limit, self.send_to_async(bytes, path))
                .await
                .map_err(|_| ErrorKind::WouldBlock)?
        };
        wait_for_io(BlockingScope::enter("send_to"), send)
    }

    /// [`send_to`](Self::send_to) as a future.
    pub async fn send_to_async(&self, bytes: &[u8], path: impl AsRef<Path>) -> io::Result<usize> {
        until_there_is_room(move || self.get().send_to(bytes, &path)).await
    }

    as_in_std! { std::os::unix::net::UnixDatagram:
        fn connect(path: impl AsRef<Path>) -> ();
        fn connect_addr(address: &SocketAddr) -> ();
    }
}
