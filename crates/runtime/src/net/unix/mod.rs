//! Unix-domain sockets.

use std::ffi::OsStr;
use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{self, SocketAddr, UnixDatagram as Datagram};
use std::path::Path;
use std::time::Duration;

use socket2::{Domain, SockAddr, Type};

use super::listener::Pace;
use super::socket::Socket;
use super::stream::calls;
use crate::driver::Direction;
use crate::io::Progress;
use crate::ops::wait::BlockingScope;
use crate::sys::poller;
use crate::thread::wait_as;
use crate::time;

/// The kernel reports no edge when a full queue at the other end has room again.
const BETWEEN_TRIES: Duration = Duration::from_millis(1);

socket! {
    /// A connection over a Unix-domain socket.
    UnixStream(std::os::unix::net::UnixStream)
}
stream!(UnixStream(std::os::unix::net::UnixStream), short_read_drains: false);

impl UnixStream {
    /// Connects to the listener at `path`. It waits while that listener's queue is full.
    #[track_caller]
    pub fn connect(path: impl AsRef<Path>) -> io::Result<UnixStream> {
        wait_as(enter!(connect, connect_async), Self::connect_async(path))
    }

    /// [`connect`](Self::connect) as a future.
    pub async fn connect_async(path: impl AsRef<Path>) -> io::Result<UnixStream> {
        Self::connect_addr_async(&SocketAddr::from_pathname(path)?).await
    }

    /// As [`connect`](Self::connect), for an address that may be abstract.
    #[track_caller]
    pub fn connect_addr(address: &SocketAddr) -> io::Result<UnixStream> {
        wait_as(enter!(connect_addr, connect_addr_async), Self::connect_addr_async(address))
    }

    /// [`connect_addr`](Self::connect_addr) as a future.
    pub async fn connect_addr_async(address: &SocketAddr) -> io::Result<UnixStream> {
        let address = match (address.as_pathname(), address.as_abstract_name()) {
            (Some(path), _) => SockAddr::unix(path)?,
            (_, Some(name)) => SockAddr::unix(OsStr::from_bytes(&[&[0], name].concat()))?,
            _ => return Err(io::Error::new(ErrorKind::InvalidInput, "the address has no name")),
        };
        let socket = socket2::Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None)?;
        loop {
            match socket.connect(&address) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    time::sleep(BETWEEN_TRIES).await
                }
                connected => return connected.map(|()| UnixStream(Socket::fresh(socket))),
            }
        }
    }

    /// Two sockets that are connected to each other.
    pub fn pair() -> io::Result<(UnixStream, UnixStream)> {
        let (first, second) =
            socket2::Socket::pair(Domain::UNIX, Type::STREAM.nonblocking(), None)?;
        Ok((UnixStream(Socket::fresh(first)), UnixStream(Socket::fresh(second))))
    }

    as_in_std! { std::os::unix::net::UnixStream:
        fn local_addr() -> SocketAddr;
        fn peer_addr() -> SocketAddr;
    }
}

socket! {
    /// A Unix-domain socket that accepts connections.
    UnixListener(std::os::unix::net::UnixListener, Pace)
}
listener!(UnixListener, UnixIncoming, UnixStream, SocketAddr, accept);

impl UnixListener {
    /// Listens at `path`, which must not exist. It does not wait, so a task may call it too.
    pub fn bind(path: impl AsRef<Path>) -> io::Result<UnixListener> {
        Self::from_std(net::UnixListener::bind(path)?)
    }

    /// As [`bind`](Self::bind), for an address that may be abstract.
    pub fn bind_addr(address: &SocketAddr) -> io::Result<UnixListener> {
        Self::from_std(net::UnixListener::bind_addr(address)?)
    }

    as_in_std! { std::os::unix::net::UnixListener:
        fn local_addr() -> SocketAddr;
    }
}

fn accept(listener: &net::UnixListener) -> io::Result<Progress<(UnixStream, SocketAddr)>> {
    let (stream, peer) = listener.accept()?;
    stream.set_nonblocking(true)?;
    Ok((UnixStream(Socket::fresh(stream)), peer).into())
}

socket! {
    /// A Unix-domain socket that carries datagrams.
    UnixDatagram(std::os::unix::net::UnixDatagram)
}
carries_data!(UnixDatagram);

impl UnixDatagram {
    /// A socket at `path`, which must not exist.
    pub fn bind(path: impl AsRef<Path>) -> io::Result<UnixDatagram> {
        Self::from_std(Datagram::bind(path)?)
    }

    /// As [`bind`](Self::bind), for an address that may be abstract.
    pub fn bind_addr(address: &SocketAddr) -> io::Result<UnixDatagram> {
        Self::from_std(Datagram::bind_addr(address)?)
    }

    /// A socket with no address.
    pub fn unbound() -> io::Result<UnixDatagram> {
        Self::from_std(Datagram::unbound()?)
    }

    /// Two sockets that are connected to each other.
    pub fn pair() -> io::Result<(UnixDatagram, UnixDatagram)> {
        let (first, second) = Datagram::pair()?;
        Ok((Self::from_std(first)?, Self::from_std(second)?))
    }

    /// Sends a datagram to the socket at `path`.
    #[track_caller]
    pub fn send_to(&self, bytes: &[u8], path: impl AsRef<Path>) -> io::Result<usize> {
        if self.0.is_nonblocking() {
            return self.0.get().send_to(bytes, path);
        }
        let limit = self.0.timeout(Direction::Write).unwrap_or(Duration::MAX);
        wait_as(
            enter!(send_to, send_to_async),
            time::timeout(limit, self.send_to_async(bytes, path)),
        )
        .unwrap_or_else(|_| Err(ErrorKind::WouldBlock.into()))
    }

    /// [`send_to`](Self::send_to) as a future.
    pub async fn send_to_async(&self, bytes: &[u8], path: impl AsRef<Path>) -> io::Result<usize> {
        loop {
            match self.0.get().send_to(bytes, &path) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    time::sleep(BETWEEN_TRIES).await
                }
                sent => return sent,
            }
        }
    }

    waits! {
        /// Sends a datagram to the connected peer.
        Write fn send, send_async(bytes: &[u8]) -> usize = call!(|it: Datagram| it.send(bytes));
        /// Receives a datagram. What does not fit is discarded.
        Read fn recv, recv_async(buffer: &mut [u8]) -> usize =
            call!(|it: Datagram| or_ended(it, || it.recv(buffer), || Ok(0)));
        /// As [`recv`](Self::recv), with the sender's address.
        Read fn recv_from, recv_from_async(buffer: &mut [u8]) -> (usize, SocketAddr) =
            call!(|it: Datagram| or_ended(it, || it.recv_from(buffer), || Ok((0, SocketAddr::from_pathname("")?))));
    }

    as_in_std! { std::os::unix::net::UnixDatagram:
        fn connect(path: impl AsRef<Path>) -> ();
        fn connect_addr(address: &SocketAddr) -> ();
        fn local_addr() -> SocketAddr;
        fn peer_addr() -> SocketAddr;
        fn shutdown(how: std::net::Shutdown) -> ();
    }
}

/// After `shutdown(Read)`, the kernel gives a call that may block an empty result, but fails one
/// that may not.
fn or_ended<R>(
    socket: &Datagram,
    mut receive: impl FnMut() -> io::Result<R>,
    empty: impl FnOnce() -> io::Result<R>,
) -> io::Result<R> {
    let would_block = |error: &io::Error| error.kind() == ErrorKind::WouldBlock;
    match receive() {
        Err(error) if would_block(&error) && poller::has_hung_up(socket.as_fd())? => {
            receive().or_else(|error| if would_block(&error) { empty() } else { Err(error) })
        }
        received => received,
    }
}
