//! Binding to an IP address, for both TCP listeners and UDP sockets.

use std::io;
use std::net::SocketAddr;

use super::lookup::{ToSocketAddrs, try_each};
use super::socket::{Socket, StdInternet};
use crate::ops::wait::BlockingScope;

pub trait StdBindable: StdInternet {
    /// Makes a nonblocking socket.
    fn bind(address: SocketAddr, reuses_port: bool) -> io::Result<socket2::Socket>;
}

impl<T: StdBindable> Socket<T> {
    /// Binds to the first of the addresses that can be bound. A listener sets `SO_REUSEADDR`, and asks
    /// for the longest backlog that the kernel allows.
    #[track_caller]
    pub fn bind(address: impl ToSocketAddrs) -> io::Result<Self> {
        let blocking = BlockingScope::enter("bind");
        Self::bind_any(address.target().look_up(blocking)?, false)
    }

    /// [`bind`](Self::bind) as a future.
    pub async fn bind_async(address: impl ToSocketAddrs) -> io::Result<Self> {
        Self::bind_any(address.target().look_up_async().await?, false)
    }

    /// As [`bind`](Self::bind), but also sets `SO_REUSEPORT`. One user can then bind several
    /// sockets to the same address, and the kernel shares the connections or datagrams among them.
    #[track_caller]
    pub fn bind_reuse_port(address: impl ToSocketAddrs) -> io::Result<Self> {
        let blocking = BlockingScope::enter("bind_reuse_port");
        Self::bind_any(address.target().look_up(blocking)?, true)
    }

    /// [`bind_reuse_port`](Self::bind_reuse_port) as a future.
    pub async fn bind_reuse_port_async(address: impl ToSocketAddrs) -> io::Result<Self> {
        Self::bind_any(address.target().look_up_async().await?, true)
    }

    fn bind_any(addresses: Vec<SocketAddr>, reuses_port: bool) -> io::Result<Self> {
        try_each(addresses, |address| T::bind(address, reuses_port)).map(Socket::new)
    }
}
