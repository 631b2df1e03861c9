//! UDP.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket as Std};

use socket2::{Domain, Type};

use super::ToSocketAddrs;
use super::lookup::{Target, no_address, try_each};
use super::socket::Socket;
use crate::driver::Direction;
use crate::ops::wait::BlockingScope;

socket! {
    /// A UDP socket.
    UdpSocket(std::net::UdpSocket)
}
carries_data!(UdpSocket);

impl UdpSocket {
    binds! {
        /// Binds to the first of the addresses that it can.
        fn bind, bind_async = |address| Self::open(address, false);
        /// As [`bind`](Self::bind), with `SO_REUSEPORT`: the kernel shares datagrams among the
        /// sockets that one user binds to an address in this way.
        fn bind_reuse_port, bind_reuse_port_async = |address| Self::open(address, true);
    }

    fn open(address: SocketAddr, reuses_port: bool) -> io::Result<UdpSocket> {
        let socket =
            socket2::Socket::new(Domain::for_address(address), Type::DGRAM.nonblocking(), None)?;
        socket.set_reuse_port(reuses_port)?;
        socket.bind(&address.into())?;
        Ok(UdpSocket(Socket::fresh(socket)))
    }

    /// Sets the peer that [`send`](Self::send) sends to, and the only one received from.
    #[track_caller]
    pub fn connect(&self, address: impl ToSocketAddrs) -> io::Result<()> {
        let addresses = address.target().look_up(enter!(connect, connect_async))?;
        try_each(addresses, |address| self.0.get().connect(address))
    }

    /// [`connect`](Self::connect) as a future.
    pub async fn connect_async(&self, address: impl ToSocketAddrs) -> io::Result<()> {
        try_each(address.target().look_up_async().await?, |address| self.0.get().connect(address))
    }

    /// Sends a datagram to the first of the addresses.
    #[track_caller]
    pub fn send_to(&self, bytes: &[u8], address: impl ToSocketAddrs) -> io::Result<usize> {
        let addresses = match address.target() {
            // A task may do this in nonblocking mode.
            Target::Known(addresses) => addresses,
            name => name.look_up(enter!(send_to, send_to_async))?,
        };
        let to = addresses.first().ok_or_else(no_address)?;
        self.0.block(names!(send_to), Direction::Write, call!(|it: Std| it.send_to(bytes, to)))
    }

    /// [`send_to`](Self::send_to) as a future.
    pub async fn send_to_async(
        &self,
        bytes: &[u8],
        address: impl ToSocketAddrs,
    ) -> io::Result<usize> {
        let addresses = address.target().look_up_async().await?;
        let to = addresses.first().ok_or_else(no_address)?;
        self.0.watched.future(Direction::Write, call!(|it: Std| it.send_to(bytes, to))).await
    }

    waits! {
        /// Sends a datagram to the connected peer.
        Write fn send, send_async(bytes: &[u8]) -> usize = call!(|it: Std| it.send(bytes));
        /// Receives a datagram. What does not fit is discarded.
        Read fn recv, recv_async(buffer: &mut [u8]) -> usize = call!(|it: Std| it.recv(buffer));
        /// As [`recv`](Self::recv), with the sender's address.
        Read fn recv_from, recv_from_async(buffer: &mut [u8]) -> (usize, SocketAddr) =
            call!(|it: Std| it.recv_from(buffer));
        /// As [`recv`](Self::recv), but the datagram stays queued.
        Read fn peek, peek_async(buffer: &mut [u8]) -> usize = call!(|it: Std| it.peek(buffer));
        /// As [`recv_from`](Self::recv_from), but the datagram stays queued.
        Read fn peek_from, peek_from_async(buffer: &mut [u8]) -> (usize, SocketAddr) =
            call!(|it: Std| it.peek_from(buffer));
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
    }
}
