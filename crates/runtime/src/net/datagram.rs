//! Sending and receiving, for both UDP and Unix datagram sockets.

use std::io;

use super::socket::{Socket, StdEndpoint};
use crate::driver::Direction;
use crate::io::plain;
use crate::sys::socket;

/// The std type inside a datagram socket.
pub trait StdDatagram: StdEndpoint {
    fn recv_from(&self, buffer: &mut [u8]) -> io::Result<(usize, Self::Address)>;

    /// What std's `recv_from` gives once the socket has been shut down.
    fn end_of_input() -> io::Result<(usize, Self::Address)>;
}

impl<T: StdDatagram> Socket<T> {
    /// Sends a datagram to the connected peer.
    #[track_caller]
    pub fn send(&self, bytes: &[u8]) -> io::Result<usize> {
        self.block("send", Direction::Write, plain(|it: &T| socket::send(it.as_fd(), bytes)))
    }

    /// [`send`](Self::send) as a future.
    pub async fn send_async(&self, bytes: &[u8]) -> io::Result<usize> {
        self.watched.future(Direction::Write, plain(|it: &T| socket::send(it.as_fd(), bytes))).await
    }

    /// Receives a datagram. Any part of it that does not fit in `buffer` is discarded.
    #[track_caller]
    pub fn recv(&self, buffer: &mut [u8]) -> io::Result<usize> {
        let call =
            self.receiving(self.is_nonblocking(), |it| socket::recv(it.as_fd(), buffer), || Ok(0));
        self.block("recv", Direction::Read, call)
    }

    /// [`recv`](Self::recv) as a future.
    pub async fn recv_async(&self, buffer: &mut [u8]) -> io::Result<usize> {
        let call = self.receiving(false, |it| socket::recv(it.as_fd(), buffer), || Ok(0));
        self.watched.future(Direction::Read, call).await
    }

    /// As [`recv`](Self::recv), but also returns the sender's address.
    #[track_caller]
    pub fn recv_from(&self, buffer: &mut [u8]) -> io::Result<(usize, T::Address)> {
        let call =
            self.receiving(self.is_nonblocking(), |it| it.recv_from(buffer), T::end_of_input);
        self.block("recv_from", Direction::Read, call)
    }

    /// [`recv_from`](Self::recv_from) as a future.
    pub async fn recv_from_async(&self, buffer: &mut [u8]) -> io::Result<(usize, T::Address)> {
        let call = self.receiving(false, |it| it.recv_from(buffer), T::end_of_input);
        self.watched.future(Direction::Read, call).await
    }
}
