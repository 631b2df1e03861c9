//! TCP.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::time::Duration;

use socket2::{Domain, SockRef, Type};

use super::ToSocketAddrs;
use super::listener::Pace;
use super::lookup::{no_address, try_each};
use super::socket::Socket;
use super::stream::calls;
use crate::driver::Direction;
use crate::io::Progress;
use crate::ops::wait::BlockingScope;
use crate::thread::wait_as;
use crate::time;

socket! {
    /// A TCP connection.
    TcpStream(std::net::TcpStream)
}
stream!(TcpStream(std::net::TcpStream), short_read_drains: true);

impl TcpStream {
    /// Connects to the first of the addresses that answers.
    #[track_caller]
    pub fn connect(address: impl ToSocketAddrs) -> io::Result<TcpStream> {
        let blocking = enter!(connect, connect_async);
        wait_as(blocking, Self::connect_to_any(address.target().look_up(blocking)?))
    }

    /// [`connect`](Self::connect) as a future.
    pub async fn connect_async(address: impl ToSocketAddrs) -> io::Result<TcpStream> {
        Self::connect_to_any(address.target().look_up_async().await?).await
    }

    /// As [`connect`](Self::connect), but after `timeout` it fails with `TimedOut`.
    #[track_caller]
    pub fn connect_timeout(address: &SocketAddr, timeout: Duration) -> io::Result<TcpStream> {
        let blocking = enter!(connect_timeout, connect_async);
        if timeout.is_zero() {
            return Err(io::Error::new(ErrorKind::InvalidInput, "a timeout cannot be zero"));
        }
        wait_as(blocking, time::timeout(timeout, Self::connect_to(*address)))?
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
        let stream = TcpStream(Socket::fresh(socket));
        stream.writable_async().await?;
        stream.take_error()?.map_or(Ok(stream), Err)
    }

    as_in_std! { std::net::TcpStream:
        fn local_addr() -> SocketAddr;
        fn peer_addr() -> SocketAddr;
        fn nodelay() -> bool;
        fn set_nodelay(nodelay: bool) -> ();
        fn ttl() -> u32;
        fn set_ttl(ttl: u32) -> ();
    }
}

socket! {
    /// A TCP socket that accepts connections.
    TcpListener(std::net::TcpListener, Pace)
}
listener!(TcpListener, Incoming, TcpStream, SocketAddr, accept);

impl TcpListener {
    binds! {
        /// Listens on the first of the addresses that it can, with `SO_REUSEADDR` and the longest
        /// queue that the kernel allows.
        fn bind, bind_async = |address| Self::listen(address, false);
        /// As [`bind`](Self::bind), with `SO_REUSEPORT`: the kernel shares connections among the
        /// listeners that one user binds to an address in this way.
        fn bind_reuse_port, bind_reuse_port_async = |address| Self::listen(address, true);
    }

    fn listen(address: SocketAddr, reuses_port: bool) -> io::Result<TcpListener> {
        let socket = open(address)?;
        socket.set_reuse_address(true)?;
        socket.set_reuse_port(reuses_port)?;
        socket.bind(&address.into())?;
        socket.listen(i32::MAX)?;
        Ok(TcpListener::wrap(Socket::fresh(socket)))
    }

    as_in_std! { std::net::TcpListener:
        fn local_addr() -> SocketAddr;
        fn ttl() -> u32;
        fn set_ttl(ttl: u32) -> ();
    }
}

fn open(address: SocketAddr) -> io::Result<socket2::Socket> {
    socket2::Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)
}

fn accept(listener: &std::net::TcpListener) -> io::Result<Progress<(TcpStream, SocketAddr)>> {
    let (socket, peer) =
        SockRef::from(listener).accept4(libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK)?;
    let not_ip = || io::Error::new(ErrorKind::InvalidInput, "the listener is not an IP socket");
    Ok((TcpStream(Socket::fresh(socket)), peer.as_socket().ok_or_else(not_ip)?).into())
}
