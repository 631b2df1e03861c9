//! TCP sockets.

mod listener;
mod stream;

use std::io;
use std::net::SocketAddr;

pub use listener::{Incoming, TcpListener};
use socket2::{Domain, Type};
pub use stream::TcpStream;

/// Makes a nonblocking TCP socket in the address family of `address`.
fn open(address: SocketAddr) -> io::Result<socket2::Socket> {
    socket2::Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)
}
