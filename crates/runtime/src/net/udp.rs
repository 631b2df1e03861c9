//! A UDP socket.

use std::net::{self, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::time::Duration;
use std::{fmt, io};

use socket2::{Domain, Type};

use super::lookup::{Target, ToSocketAddrs, no_address, try_each};
use super::socket::Socket;
use crate::driver::Direction;
use crate::io::plain;
use crate::ops::wait::BlockingScope;

/// A UDP socket.
pub struct UdpSocket(Socket<net::UdpSocket>);

impl UdpSocket {
    /// Binds to the first of the addresses that can be bound.
    #[track_caller]
    pub fn bind(address: impl ToSocketAddrs) -> io::Result<Self> {
        let blocking = BlockingScope::enter("bind", "`bind_async(..).await`");
        try_each(address.target().look_up(blocking)?, |address| Self::open(address, false))
    }

    /// [`bind`](Self::bind) as a future.
    pub async fn bind_async(address: impl ToSocketAddrs) -> io::Result<Self> {
        try_each(address.target().look_up_async().await?, |address| Self::open(address, false))
    }

    /// As [`bind`](Self::bind), but also sets `SO_REUSEPORT`. One user can then bind several
    /// sockets to the same address, and the kernel shares the datagrams among them.
    #[track_caller]
    pub fn bind_reuse_port(address: impl ToSocketAddrs) -> io::Result<Self> {
        let blocking = BlockingScope::enter("bind_reuse_port", "`bind_reuse_port_async(..).await`");
        try_each(address.target().look_up(blocking)?, |address| Self::open(address, true))
    }

    /// [`bind_reuse_port`](Self::bind_reuse_port) as a future.
    pub async fn bind_reuse_port_async(address: impl ToSocketAddrs) -> io::Result<Self> {
        try_each(address.target().look_up_async().await?, |address| Self::open(address, true))
    }

    fn open(address: SocketAddr, reuses_port: bool) -> io::Result<UdpSocket> {
        let socket =
            socket2::Socket::new(Domain::for_address(address), Type::DGRAM.nonblocking(), None)?;
        socket.set_reuse_port(reuses_port)?;
        socket.bind(&address.into())?;
        Ok(UdpSocket(Socket::new(socket)))
    }

    /// Sets the peer. [`send`](Self::send) then sends to it, and datagrams from anyone else are
    /// dropped.
    #[track_caller]
    pub fn connect(&self, address: impl ToSocketAddrs) -> io::Result<()> {
        let blocking = BlockingScope::enter("connect", "`connect_async(..).await`");
        try_each(address.target().look_up(blocking)?, |address| self.0.get().connect(address))
    }

    /// [`connect`](Self::connect) as a future.
    pub async fn connect_async(&self, address: impl ToSocketAddrs) -> io::Result<()> {
        try_each(address.target().look_up_async().await?, |address| self.0.get().connect(address))
    }

    /// Sends a datagram to the first of the addresses.
    #[track_caller]
    pub fn send_to(&self, bytes: &[u8], address: impl ToSocketAddrs) -> io::Result<usize> {
        let addresses = match address.target() {
            // A literal address needs no lookup, so skip the check that panics in a task. A task
            // may call `send_to` on a nonblocking socket.
            Target::Known(addresses) => addresses,
            name => name.look_up(BlockingScope::enter("send_to", "`send_to_async(..).await`"))?,
        };
        let to = addresses.first().ok_or_else(no_address)?;
        let call = plain(|it: &net::UdpSocket| it.send_to(bytes, to));
        self.0.block("send_to", "`send_to_async(..).await`", Direction::Write, call)
    }

    /// [`send_to`](Self::send_to) as a future.
    pub async fn send_to_async(
        &self,
        bytes: &[u8],
        address: impl ToSocketAddrs,
    ) -> io::Result<usize> {
        let addresses = address.target().look_up_async().await?;
        let to = addresses.first().ok_or_else(no_address)?;
        let call = plain(|it: &net::UdpSocket| it.send_to(bytes, to));
        self.0.watched.future(Direction::Write, call).await
    }

    /// Sends a datagram to the connected peer.
    #[track_caller]
    pub fn send(&self, bytes: &[u8]) -> io::Result<usize> {
        let call = plain(|it: &net::UdpSocket| it.send(bytes));
        self.0.block("send", "`send_async(..).await`", Direction::Write, call)
    }

    /// [`send`](Self::send) as a future.
    pub async fn send_async(&self, bytes: &[u8]) -> io::Result<usize> {
        self.0.watched.future(Direction::Write, plain(|it: &net::UdpSocket| it.send(bytes))).await
    }

    /// Receives a datagram. Any part of it that does not fit in `buffer` is discarded.
    #[track_caller]
    pub fn recv(&self, buffer: &mut [u8]) -> io::Result<usize> {
        let call = plain(|it: &net::UdpSocket| it.recv(buffer));
        self.0.block("recv", "`recv_async(..).await`", Direction::Read, call)
    }

    /// [`recv`](Self::recv) as a future.
    pub async fn recv_async(&self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.watched.future(Direction::Read, plain(|it: &net::UdpSocket| it.recv(buffer))).await
    }

    /// As [`recv`](Self::recv), but also returns the sender's address.
    #[track_caller]
    pub fn recv_from(&self, buffer: &mut [u8]) -> io::Result<(usize, SocketAddr)> {
        let call = plain(|it: &net::UdpSocket| it.recv_from(buffer));
        self.0.block("recv_from", "`recv_from_async(..).await`", Direction::Read, call)
    }

    /// [`recv_from`](Self::recv_from) as a future.
    pub async fn recv_from_async(&self, buffer: &mut [u8]) -> io::Result<(usize, SocketAddr)> {
        self.0
            .watched
            .future(Direction::Read, plain(|it: &net::UdpSocket| it.recv_from(buffer)))
            .await
    }

    /// As [`recv`](Self::recv), but the datagram stays queued.
    #[track_caller]
    pub fn peek(&self, buffer: &mut [u8]) -> io::Result<usize> {
        let call = plain(|it: &net::UdpSocket| it.peek(buffer));
        self.0.block("peek", "`peek_async(..).await`", Direction::Read, call)
    }

    /// [`peek`](Self::peek) as a future.
    pub async fn peek_async(&self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.watched.future(Direction::Read, plain(|it: &net::UdpSocket| it.peek(buffer))).await
    }

    /// As [`recv_from`](Self::recv_from), but the datagram stays queued.
    #[track_caller]
    pub fn peek_from(&self, buffer: &mut [u8]) -> io::Result<(usize, SocketAddr)> {
        let call = plain(|it: &net::UdpSocket| it.peek_from(buffer));
        self.0.block("peek_from", "`peek_from_async(..).await`", Direction::Read, call)
    }

    /// [`peek_from`](Self::peek_from) as a future.
    pub async fn peek_from_async(&self, buffer: &mut [u8]) -> io::Result<(usize, SocketAddr)> {
        self.0
            .watched
            .future(Direction::Read, plain(|it: &net::UdpSocket| it.peek_from(buffer)))
            .await
    }

    /// Blocks until the socket is readable.
    #[track_caller]
    pub fn readable(&self) -> io::Result<()> {
        self.0.readable()
    }

    /// [`readable`](Self::readable) as a future.
    pub async fn readable_async(&self) -> io::Result<()> {
        self.0.ready_async(Direction::Read).await
    }

    /// Blocks until the socket is writable.
    #[track_caller]
    pub fn writable(&self) -> io::Result<()> {
        self.0.writable()
    }

    /// [`writable`](Self::writable) as a future.
    pub async fn writable_async(&self) -> io::Result<()> {
        self.0.ready_async(Direction::Write).await
    }

    /// How long a blocking read waits. `None` means no limit.
    pub fn read_timeout(&self) -> io::Result<Option<Duration>> {
        Ok(self.0.timeout(Direction::Read))
    }

    /// Makes blocking reads fail with `WouldBlock` after `timeout`, which must not be zero. The
    /// socket stays usable after a timeout.
    pub fn set_read_timeout(&self, timeout: Option<Duration>) -> io::Result<()> {
        self.0.set_timeout(Direction::Read, timeout)
    }

    /// How long a blocking write waits. `None` means no limit.
    pub fn write_timeout(&self) -> io::Result<Option<Duration>> {
        Ok(self.0.timeout(Direction::Write))
    }

    /// Makes blocking writes fail with `WouldBlock` after `timeout`, which must not be zero. The
    /// socket stays usable after a timeout.
    pub fn set_write_timeout(&self, timeout: Option<Duration>) -> io::Result<()> {
        self.0.set_timeout(Direction::Write, timeout)
    }

    /// Takes over a std socket, and keeps its timeouts. The result is in blocking mode, whichever
    /// mode `socket` was in.
    ///
    /// This sets `O_NONBLOCK` on the descriptor, which also affects any duplicates of it.
    pub fn from_std(socket: net::UdpSocket) -> io::Result<UdpSocket> {
        Socket::from_std(socket).map(UdpSocket)
    }

    /// Converts this to a std socket with the same timeouts and blocking mode. If clones of this
    /// socket exist, the result is always nonblocking, because they still need `O_NONBLOCK`.
    pub fn into_std(self) -> io::Result<net::UdpSocket> {
        self.0.into_std()
    }

    /// As [`std::net::UdpSocket::try_clone`].
    pub fn try_clone(&self) -> io::Result<UdpSocket> {
        self.0.try_clone().map(UdpSocket)
    }

    /// Makes the blocking calls fail with `WouldBlock` instead of waiting. A task may then use them
    /// too.
    pub fn set_nonblocking(&self, nonblocking: bool) -> io::Result<()> {
        self.0.set_nonblocking(nonblocking);
        Ok(())
    }

    as_in_std! { std::net::UdpSocket:
        fn local_addr() -> SocketAddr;
        fn peer_addr() -> SocketAddr;
        fn broadcast() -> bool;
        fn set_broadcast(broadcast: bool) -> ();
        fn ttl() -> u32;
        fn set_ttl(ttl: u32) -> ();
        fn multicast_loop_v4() -> bool;
        fn set_multicast_loop_v4(loops: bool) -> ();
        fn multicast_loop_v6() -> bool;
        fn set_multicast_loop_v6(loops: bool) -> ();
        fn multicast_ttl_v4() -> u32;
        fn set_multicast_ttl_v4(ttl: u32) -> ();
        fn join_multicast_v4(group: &Ipv4Addr, interface: &Ipv4Addr) -> ();
        fn leave_multicast_v4(group: &Ipv4Addr, interface: &Ipv4Addr) -> ();
        fn join_multicast_v6(group: &Ipv6Addr, interface: u32) -> ();
        fn leave_multicast_v6(group: &Ipv6Addr, interface: u32) -> ();
        fn take_error() -> Option<io::Error>;
    }
}

impl TryFrom<net::UdpSocket> for UdpSocket {
    type Error = io::Error;

    fn try_from(socket: net::UdpSocket) -> io::Result<UdpSocket> {
        UdpSocket::from_std(socket)
    }
}

impl TryFrom<UdpSocket> for net::UdpSocket {
    type Error = io::Error;

    fn try_from(socket: UdpSocket) -> io::Result<net::UdpSocket> {
        socket.into_std()
    }
}

impl AsFd for UdpSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.get().as_fd()
    }
}

impl AsRawFd for UdpSocket {
    fn as_raw_fd(&self) -> RawFd {
        self.0.get().as_raw_fd()
    }
}

impl fmt::Debug for UdpSocket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.get().fmt(f)
    }
}
