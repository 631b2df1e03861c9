//! A TCP connection.

use std::fmt;
use std::io::{self, ErrorKind, IoSlice, IoSliceMut, Read, Write};
use std::net::{self, Shutdown, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::time::Duration;

use super::open;
use crate::driver::Direction;
use crate::net::lookup::{ToSocketAddrs, no_address};
use crate::net::socket::Socket;
use crate::net::stream::{Sealed, StdStream, Stream, calls};
use crate::ops::wait::BlockingScope;
use crate::thread::wait_as;
use crate::time;

/// A TCP connection.
pub struct TcpStream(pub(super) Socket<net::TcpStream>);

impl TcpStream {
    /// Tries each of the addresses in order, and returns the first connection that succeeds.
    #[track_caller]
    pub fn connect(address: impl ToSocketAddrs) -> io::Result<TcpStream> {
        let blocking = BlockingScope::enter("connect", "`connect_async(..).await`");
        wait_as(blocking, Self::connect_to_any(address.target().look_up(blocking)?))
    }

    /// [`connect`](Self::connect) as a future.
    pub async fn connect_async(address: impl ToSocketAddrs) -> io::Result<TcpStream> {
        Self::connect_to_any(address.target().look_up_async().await?).await
    }

    /// As [`connect`](Self::connect), for one address, but fails with `TimedOut` after `timeout`.
    #[track_caller]
    pub fn connect_timeout(address: &SocketAddr, timeout: Duration) -> io::Result<TcpStream> {
        let blocking = BlockingScope::enter("connect_timeout", "`connect_async(..).await`");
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
        let stream = TcpStream(Socket::new(socket));
        // A connecting socket becomes writable when the attempt ends, whether or not it succeeded.
        stream.writable_async().await?;
        stream.take_error()?.map_or(Ok(stream), Err)
    }

    /// Reads without consuming: the next read returns the same bytes.
    #[track_caller]
    pub fn peek(&self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.peek(buffer)
    }

    /// [`peek`](Self::peek) as a future.
    pub async fn peek_async(&self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.watched.future(Direction::Read, calls::peek(buffer)).await
    }

    /// [`Read::read`] as a future.
    pub async fn read_async(&self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read_async(buffer).await
    }

    /// [`Read::read_vectored`] as a future.
    pub async fn read_vectored_async(&self, buffers: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        self.0.read_vectored_async(buffers).await
    }

    /// [`Read::read_exact`] as a future.
    pub async fn read_exact_async(&self, buffer: &mut [u8]) -> io::Result<()> {
        self.0.read_exact_async(buffer).await
    }

    /// [`Read::read_to_end`] as a future. If the future is dropped, what it has read so far is in
    /// `bytes`.
    pub async fn read_to_end_async(&self, bytes: &mut Vec<u8>) -> io::Result<usize> {
        self.0.read_to_end_async(bytes).await
    }

    /// [`Write::write`] as a future.
    pub async fn write_async(&self, bytes: &[u8]) -> io::Result<usize> {
        self.0.watched.future(Direction::Write, calls::write(bytes)).await
    }

    /// [`Write::write_vectored`] as a future.
    pub async fn write_vectored_async(&self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        self.0.watched.future(Direction::Write, calls::write_vectored(slices)).await
    }

    /// [`Write::write_all`] as a future.
    pub async fn write_all_async(&self, bytes: &[u8]) -> io::Result<()> {
        self.0.write_all_async(bytes).await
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
    pub fn from_std(socket: net::TcpStream) -> io::Result<TcpStream> {
        Socket::from_std(socket).map(TcpStream)
    }

    /// Converts this to a std socket with the same timeouts and blocking mode. If clones of this
    /// socket exist, the result is always nonblocking, because they still need `O_NONBLOCK`.
    pub fn into_std(self) -> io::Result<net::TcpStream> {
        self.0.into_std()
    }

    /// As [`std::net::TcpStream::try_clone`].
    pub fn try_clone(&self) -> io::Result<TcpStream> {
        self.0.try_clone().map(TcpStream)
    }

    /// Makes the blocking calls fail with `WouldBlock` instead of waiting. A task may then use them
    /// too.
    pub fn set_nonblocking(&self, nonblocking: bool) -> io::Result<()> {
        self.0.set_nonblocking(nonblocking);
        Ok(())
    }

    as_in_std! { std::net::TcpStream:
        fn local_addr() -> SocketAddr;
        fn peer_addr() -> SocketAddr;
        fn nodelay() -> bool;
        fn set_nodelay(nodelay: bool) -> ();
        fn ttl() -> u32;
        fn set_ttl(ttl: u32) -> ();
        fn shutdown(how: Shutdown) -> ();
        fn take_error() -> Option<io::Error>;
    }
}

impl Read for &TcpStream {
    #[track_caller]
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer)
    }

    #[track_caller]
    fn read_vectored(&mut self, buffers: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        self.0.read_vectored(buffers)
    }
}

impl Write for &TcpStream {
    #[track_caller]
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes)
    }

    #[track_caller]
    fn write_vectored(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        self.0.write_vectored(slices)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

io_by_reference!([] TcpStream);

impl Stream for TcpStream {}

impl Sealed for TcpStream {
    type Std = net::TcpStream;

    fn socket(&self) -> &Socket<net::TcpStream> {
        &self.0
    }
}

impl StdStream for net::TcpStream {
    const SHORT_READ_DRAINS: bool = true;
}

impl TryFrom<net::TcpStream> for TcpStream {
    type Error = io::Error;

    fn try_from(socket: net::TcpStream) -> io::Result<TcpStream> {
        TcpStream::from_std(socket)
    }
}

impl TryFrom<TcpStream> for net::TcpStream {
    type Error = io::Error;

    fn try_from(socket: TcpStream) -> io::Result<net::TcpStream> {
        socket.into_std()
    }
}

impl AsFd for TcpStream {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.get().as_fd()
    }
}

impl AsRawFd for TcpStream {
    fn as_raw_fd(&self) -> RawFd {
        self.0.get().as_raw_fd()
    }
}

impl fmt::Debug for TcpStream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.get().fmt(f)
    }
}
