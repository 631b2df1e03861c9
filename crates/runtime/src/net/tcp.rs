//! TCP sockets.

use std::io::{self, ErrorKind};
use std::net::{self, SocketAddr};
use std::time::Duration;

use socket2::{Domain, SockRef, Type};

use super::bind::StdBindable;
use super::listener::{Accepted, StdListener};
use super::lookup::{ToSocketAddrs, no_address};
use super::socket::{Socket, StdInternet};
use super::stream::StdStream;
use crate::ops::wait::BlockingScope;
use crate::thread::wait_for_io;
use crate::time;

/// A TCP connection.
pub type TcpStream = Socket<net::TcpStream>;

/// A TCP socket that accepts connections.
pub type TcpListener = Socket<net::TcpListener>;

fn open(address: SocketAddr) -> io::Result<socket2::Socket> {
    socket2::Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)
}

impl StdInternet for net::TcpListener {}

impl StdBindable for net::TcpListener {
    fn bind(address: SocketAddr, reuses_port: bool) -> io::Result<socket2::Socket> {
        let socket = open(address)?;
        socket.set_reuse_address(true)?;
        socket.set_reuse_port(reuses_port)?;
        socket.bind(&address.into())?;
        socket.listen(i32::MAX).map(|()| socket)
    }
}

impl StdListener for net::TcpListener {
    type Stream = net::TcpStream;

    fn accept_now(&self) -> Accepted<Self> {
        let (socket, peer) =
            SockRef::from(self).accept4(libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK)?;
        let not_ip = || io::Error::new(ErrorKind::InvalidInput, "the listener is not an IP socket");
        Ok((Socket::new(socket), peer.as_socket().ok_or_else(not_ip)?))
    }
}

impl StdInternet for net::TcpStream {}

impl StdStream for net::TcpStream {
    const SHORT_READ_DRAINS: bool = true;
}

impl TcpStream {
    /// Tries each of the addresses in order, and returns the first connection that succeeds.
    #[track_caller]
    pub fn connect(address: impl ToSocketAddrs) -> io::Result<TcpStream> {
        let blocking = BlockingScope::enter("connect");
        wait_for_io(blocking, Self::connect_to_any(address.target().look_up(blocking)?))
    }

    /// [`connect`](Self::connect) as a future.
    pub async fn connect_async(address: impl ToSocketAddrs) -> io::Result<TcpStream> {
        Self::connect_to_any(address.target().look_up_async().await?).await
    }

    /// As [`connect`](Self::connect), for one address, but fails with `TimedOut` after `timeout`.
    #[track_caller]
    pub fn connect_timeout(address: &SocketAddr, timeout: Duration) -> io::Result<TcpStream> {
        let blocking = BlockingScope::enter("connect_timeout");
        if timeout.is_zero() {
            return Err(io::Error::new(ErrorKind::InvalidInput, "a timeout cannot be zero"));
        }
        wait_for_io(blocking, async { time::timeout(timeout, Self::connect_to(*address)).await? })
    }

    async fn connect_to_any(addresses: Vec<SocketAddr>) -> io::Result<TcpStream> {
        let mut failure = None;
        for address in addresses {
            match Self::connect_to(address).await {
                Ok(stream) => return Ok(stream),
                Err(error) => failure = Some(error),
            }
        }
        Err(failure.unwrap_or_else(no_address))
    }

    async fn connect_to(address: SocketAddr) -> io::Result<TcpStream> {
        let socket = open(address)?;
        match socket.connect(&address.into()) {
            Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => return Err(error),
            _ => {}
        }
        let stream = TcpStream::new(socket);
        // A connecting socket becomes writable when the attempt ends, whether or not it succeeded.
        stream.writable_async().await?;
        stream.take_error()?.map_or(Ok(stream), Err)
    }

    as_in_std! { std::net::TcpStream:
        fn nodelay() -> bool;
        fn set_nodelay(nodelay: bool) -> ();
    }
}
