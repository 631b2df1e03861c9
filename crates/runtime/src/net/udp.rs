//! A UDP socket.

use std::io;
use std::net::{self, Ipv4Addr, Ipv6Addr, SocketAddr};

use socket2::{Domain, Type};

use super::bind::StdBindable;
use super::datagram::StdDatagram;
use super::lookup::{Target, ToSocketAddrs, no_address, try_each};
use super::socket::{Socket, StdInternet};
use crate::driver::Direction;
use crate::io::plain;
use crate::ops::wait::BlockingScope;

/// A UDP socket.
pub type UdpSocket = Socket<net::UdpSocket>;

impl StdInternet for net::UdpSocket {}

impl StdDatagram for net::UdpSocket {
    fn recv_from(&self, buffer: &mut [u8]) -> io::Result<(usize, SocketAddr)> {
        self.recv_from(buffer)
    }

    fn end_of_input() -> io::Result<(usize, SocketAddr)> {
        Err(io::Error::new(io::ErrorKind::InvalidInput, "the socket has been shut down"))
    }
}

impl StdBindable for net::UdpSocket {
    fn bind(address: SocketAddr, reuses_port: bool) -> io::Result<socket2::Socket> {
        let socket =
            socket2::Socket::new(Domain::for_address(address), Type::DGRAM.nonblocking(), None)?;
        socket.set_reuse_port(reuses_port)?;
        socket.bind(&address.into()).map(|()| socket)
    }
}

impl UdpSocket {
    /// Sets the peer. [`send`](Self::send) then sends to it, and datagrams from anyone else are
    /// dropped.
    #[track_caller]
    pub fn connect(&self, address: impl ToSocketAddrs) -> io::Result<()> {
        let blocking = BlockingScope::enter("connect");
        try_each(address.target().look_up(blocking)?, |address| self.get().connect(address))
    }

    /// [`connect`](Self::connect) as a future.
    pub async fn connect_async(&self, address: impl ToSocketAddrs) -> io::Result<()> {
        try_each(address.target().look_up_async().await?, |address| self.get().connect(address))
    }

    /// Sends a datagram to the first of the addresses.
    #[track_caller]
    pub fn send_to(&self, bytes: &[u8], address: impl ToSocketAddrs) -> io::Result<usize> {
        let addresses = match address.target() {
            // A literal address needs no lookup, so skip the check that panics in a task. A task
            // may call `send_to` on a nonblocking socket.
            Target::Known(addresses) => addresses,
            name => name.look_up(BlockingScope::enter("send_to"))?,
        };
        let to = addresses.first().ok_or_else(no_address)?;
        let call = plain(|it: &net::UdpSocket| it.send_to(bytes, to));
        self.block("send_to", Direction::Write, call)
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
        self.watched.future(Direction::Write, call).await
    }

    /// As [`recv_from`](Self::recv_from), but the datagram stays queued.
    #[track_caller]
    pub fn peek_from(&self, buffer: &mut [u8]) -> io::Result<(usize, SocketAddr)> {
        let call = self.receiving(
            self.is_nonblocking(),
            |it| it.peek_from(buffer),
            net::UdpSocket::end_of_input,
        );
        self.block("peek_from", Direction::Read, call)
    }

    /// [`peek_from`](Self::peek_from) as a future.
    pub async fn peek_from_async(&self, buffer: &mut [u8]) -> io::Result<(usize, SocketAddr)> {
        let call = self.receiving(false, |it| it.peek_from(buffer), net::UdpSocket::end_of_input);
        self.watched.future(Direction::Read, call).await
    }

    as_in_std! { std::net::UdpSocket:
        fn broadcast() -> bool;
        fn set_broadcast(broadcast: bool) -> ();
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
    }
}
