//! A connection over a Unix-domain socket.

use std::ffi::OsStr;
use std::fmt;
use std::io::{self, ErrorKind, IoSlice, IoSliceMut, Read, Write};
use std::net::Shutdown;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{self, SocketAddr};
use std::path::Path;
use std::time::Duration;

use socket2::{Domain, SockAddr, Type};

use super::RETRY_INTERVAL;
use crate::driver::Direction;
use crate::net::socket::Socket;
use crate::net::stream::{Sealed, StdStream, Stream, calls};
use crate::ops::budget;
use crate::ops::wait::BlockingScope;
use crate::thread::wait_as;
use crate::time;

/// A connection over a Unix-domain socket.
pub struct UnixStream(pub(super) Socket<net::UnixStream>);

impl UnixStream {
    /// Connects to the listener at `path`. If that listener's backlog is full, waits for room.
    #[track_caller]
    pub fn connect(path: impl AsRef<Path>) -> io::Result<UnixStream> {
        let blocking = BlockingScope::enter("connect", "`connect_async(..).await`");
        wait_as(blocking, Self::connect_async(path))
    }

    /// [`connect`](Self::connect) as a future.
    pub async fn connect_async(path: impl AsRef<Path>) -> io::Result<UnixStream> {
        Self::connect_addr_async(&SocketAddr::from_pathname(path)?).await
    }

    /// As [`connect`](Self::connect), but takes a socket address, which may be in the abstract
    /// namespace.
    #[track_caller]
    pub fn connect_addr(address: &SocketAddr) -> io::Result<UnixStream> {
        let blocking = BlockingScope::enter("connect_addr", "`connect_addr_async(..).await`");
        wait_as(blocking, Self::connect_addr_async(address))
    }

    /// [`connect_addr`](Self::connect_addr) as a future.
    pub async fn connect_addr_async(address: &SocketAddr) -> io::Result<UnixStream> {
        budget::consume().await;
        let address = match (address.as_pathname(), address.as_abstract_name()) {
            (Some(path), _) => SockAddr::unix(path)?,
            (_, Some(name)) => SockAddr::unix(OsStr::from_bytes(&[&[0], name].concat()))?,
            _ => return Err(io::Error::new(ErrorKind::InvalidInput, "the address has no name")),
        };
        let socket = socket2::Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None)?;
        loop {
            match socket.connect(&address) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    time::sleep(RETRY_INTERVAL).await
                }
                connected => return connected.map(|()| UnixStream(Socket::new(socket))),
            }
        }
    }

    /// Makes two sockets that are connected to each other.
    pub fn pair() -> io::Result<(UnixStream, UnixStream)> {
        let (first, second) =
            socket2::Socket::pair(Domain::UNIX, Type::STREAM.nonblocking(), None)?;
        Ok((UnixStream(Socket::new(first)), UnixStream(Socket::new(second))))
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
    pub fn from_std(socket: net::UnixStream) -> io::Result<UnixStream> {
        Socket::from_std(socket).map(UnixStream)
    }

    /// Converts this to a std socket with the same timeouts and blocking mode. If clones of this
    /// socket exist, the result is always nonblocking, because they still need `O_NONBLOCK`.
    pub fn into_std(self) -> io::Result<net::UnixStream> {
        self.0.into_std()
    }

    /// As [`std::os::unix::net::UnixStream::try_clone`].
    pub fn try_clone(&self) -> io::Result<UnixStream> {
        self.0.try_clone().map(UnixStream)
    }

    /// Makes the blocking calls fail with `WouldBlock` instead of waiting. A task may then use them
    /// too.
    pub fn set_nonblocking(&self, nonblocking: bool) -> io::Result<()> {
        self.0.set_nonblocking(nonblocking);
        Ok(())
    }

    /// As [`std::os::unix::net::UnixStream::shutdown`].
    pub fn shutdown(&self, how: Shutdown) -> io::Result<()> {
        // epoll does not report this to a writer that is waiting for room.
        self.0.get().shutdown(how).inspect(|()| self.0.wake_waiters_of_clones())
    }

    as_in_std! { std::os::unix::net::UnixStream:
        fn local_addr() -> SocketAddr;
        fn peer_addr() -> SocketAddr;
        fn take_error() -> Option<io::Error>;
    }
}

impl Read for &UnixStream {
    #[track_caller]
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer)
    }

    #[track_caller]
    fn read_vectored(&mut self, buffers: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        self.0.read_vectored(buffers)
    }
}

impl Write for &UnixStream {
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

io_by_reference!([] UnixStream);

impl Stream for UnixStream {}

impl Sealed for UnixStream {
    type Std = net::UnixStream;

    fn socket(&self) -> &Socket<net::UnixStream> {
        &self.0
    }
}

impl StdStream for net::UnixStream {
    const SHORT_READ_DRAINS: bool = false;
}

impl TryFrom<net::UnixStream> for UnixStream {
    type Error = io::Error;

    fn try_from(socket: net::UnixStream) -> io::Result<UnixStream> {
        UnixStream::from_std(socket)
    }
}

impl TryFrom<UnixStream> for net::UnixStream {
    type Error = io::Error;

    fn try_from(socket: UnixStream) -> io::Result<net::UnixStream> {
        socket.into_std()
    }
}

impl AsFd for UnixStream {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.get().as_fd()
    }
}

impl AsRawFd for UnixStream {
    fn as_raw_fd(&self) -> RawFd {
        self.0.get().as_raw_fd()
    }
}

impl fmt::Debug for UnixStream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.get().fmt(f)
    }
}
