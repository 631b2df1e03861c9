//! A Unix-domain socket that carries datagrams.

use std::fmt;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::os::unix::net::{self, SocketAddr};
use std::path::Path;
use std::time::Duration;

use super::RETRY_INTERVAL;
use crate::driver::Direction;
use crate::io::{Call, plain};
use crate::net::socket::Socket;
use crate::ops::budget;
use crate::ops::wait::BlockingScope;
use crate::sys::poller;
use crate::thread::wait_as;
use crate::time;

/// A Unix-domain socket that carries datagrams.
pub struct UnixDatagram(Socket<net::UnixDatagram>);

impl UnixDatagram {
    /// Makes a socket that is bound to `path`, which must not exist yet.
    pub fn bind(path: impl AsRef<Path>) -> io::Result<UnixDatagram> {
        Self::from_std(net::UnixDatagram::bind(path)?)
    }

    /// As [`bind`](Self::bind), but takes a socket address, which may be in the abstract namespace.
    pub fn bind_addr(address: &SocketAddr) -> io::Result<UnixDatagram> {
        Self::from_std(net::UnixDatagram::bind_addr(address)?)
    }

    /// Makes a socket that is not bound to an address.
    pub fn unbound() -> io::Result<UnixDatagram> {
        Self::from_std(net::UnixDatagram::unbound()?)
    }

    /// Makes two sockets that are connected to each other.
    pub fn pair() -> io::Result<(UnixDatagram, UnixDatagram)> {
        let (first, second) = net::UnixDatagram::pair()?;
        Ok((Self::from_std(first)?, Self::from_std(second)?))
    }

    /// Sends a datagram to the socket at `path`.
    #[track_caller]
    pub fn send_to(&self, bytes: &[u8], path: impl AsRef<Path>) -> io::Result<usize> {
        if self.0.is_nonblocking() {
            return self.0.get().send_to(bytes, path);
        }
        let limit = self.0.timeout(Direction::Write).unwrap_or(Duration::MAX);
        let blocking = BlockingScope::enter("send_to", "`send_to_async(..).await`");
        wait_as(blocking, time::timeout(limit, self.send_to_async(bytes, path)))
            .unwrap_or_else(|_| Err(ErrorKind::WouldBlock.into()))
    }

    /// [`send_to`](Self::send_to) as a future.
    pub async fn send_to_async(&self, bytes: &[u8], path: impl AsRef<Path>) -> io::Result<usize> {
        budget::consume().await;
        loop {
            match self.0.get().send_to(bytes, &path) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    time::sleep(RETRY_INTERVAL).await
                }
                sent => return sent,
            }
        }
    }

    /// Sends a datagram to the connected peer.
    #[track_caller]
    pub fn send(&self, bytes: &[u8]) -> io::Result<usize> {
        let call = plain(|it: &net::UnixDatagram| it.send(bytes));
        self.0.block("send", "`send_async(..).await`", Direction::Write, call)
    }

    /// [`send`](Self::send) as a future.
    pub async fn send_async(&self, bytes: &[u8]) -> io::Result<usize> {
        let call = plain(|it: &net::UnixDatagram| it.send(bytes));
        self.0.watched.future(Direction::Write, call).await
    }

    /// Receives a datagram. Any part of it that does not fit in `buffer` is discarded.
    #[track_caller]
    pub fn recv(&self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.block(
            "recv",
            "`recv_async(..).await`",
            Direction::Read,
            try_recv(buffer, !self.0.is_nonblocking()),
        )
    }

    /// [`recv`](Self::recv) as a future.
    pub async fn recv_async(&self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.watched.future(Direction::Read, try_recv(buffer, true)).await
    }

    /// As [`recv`](Self::recv), but also returns the sender's address.
    #[track_caller]
    pub fn recv_from(&self, buffer: &mut [u8]) -> io::Result<(usize, SocketAddr)> {
        let call = try_recv_from(buffer, true);
        self.0.block("recv_from", "`recv_from_async(..).await`", Direction::Read, call)
    }

    /// [`recv_from`](Self::recv_from) as a future.
    pub async fn recv_from_async(&self, buffer: &mut [u8]) -> io::Result<(usize, SocketAddr)> {
        self.0
            .watched
            .future(Direction::Read, try_recv_from(buffer, !self.0.is_nonblocking()))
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
    pub fn from_std(socket: net::UnixDatagram) -> io::Result<UnixDatagram> {
        Socket::from_std(socket).map(UnixDatagram)
    }

    /// Converts this to a std socket with the same timeouts and blocking mode. If clones of this
    /// socket exist, the result is always nonblocking, because they still need `O_NONBLOCK`.
    pub fn into_std(self) -> io::Result<net::UnixDatagram> {
        self.0.into_std()
    }

    /// As [`std::os::unix::net::UnixDatagram::try_clone`].
    pub fn try_clone(&self) -> io::Result<UnixDatagram> {
        self.0.try_clone().map(UnixDatagram)
    }

    /// Makes the blocking calls fail with `WouldBlock` instead of waiting. A task may then use them
    /// too.
    pub fn set_nonblocking(&self, nonblocking: bool) -> io::Result<()> {
        self.0.set_nonblocking(nonblocking);
        Ok(())
    }

    /// As [`std::os::unix::net::UnixDatagram::shutdown`].
    pub fn shutdown(&self, how: std::net::Shutdown) -> io::Result<()> {
        // epoll does not report this to a writer that is waiting for room.
        self.0.get().shutdown(how).inspect(|()| self.0.wake_waiters_of_clones())
    }

    as_in_std! { std::os::unix::net::UnixDatagram:
        fn connect(path: impl AsRef<Path>) -> ();
        fn connect_addr(address: &SocketAddr) -> ();
        fn local_addr() -> SocketAddr;
        fn peer_addr() -> SocketAddr;
        fn take_error() -> Option<io::Error>;
    }
}

fn try_recv(buffer: &mut [u8], would_wait: bool) -> impl Call<net::UnixDatagram, usize> {
    plain(move |it: &net::UnixDatagram| recv_or_eof(it, would_wait, || it.recv(buffer), || Ok(0)))
}

fn try_recv_from(
    buffer: &mut [u8],
    would_wait: bool,
) -> impl Call<net::UnixDatagram, (usize, SocketAddr)> {
    let eof = || Ok((0, SocketAddr::from_pathname("")?));
    plain(move |it: &net::UnixDatagram| recv_or_eof(it, would_wait, || it.recv_from(buffer), eof))
}

/// Calls `receive`, or `eof` if the socket has been shut down for reading and has nothing queued.
///
/// After `shutdown(Read)`, the kernel gives a blocking receive an empty result, but fails a
/// nonblocking one with `WouldBlock`. The descriptor is always nonblocking, so without this check
/// a caller that `would_wait` would do so for ever.
fn recv_or_eof<R>(
    socket: &net::UnixDatagram,
    would_wait: bool,
    mut receive: impl FnMut() -> io::Result<R>,
    eof: impl FnOnce() -> io::Result<R>,
) -> io::Result<R> {
    let would_block = |error: &io::Error| error.kind() == ErrorKind::WouldBlock;
    match receive() {
        Err(error) if would_wait && would_block(&error) && poller::has_hung_up(socket.as_fd())? => {
            // A datagram may have arrived between the first attempt and the shutdown.
            receive().or_else(|error| if would_block(&error) { eof() } else { Err(error) })
        }
        received => received,
    }
}

impl TryFrom<net::UnixDatagram> for UnixDatagram {
    type Error = io::Error;

    fn try_from(socket: net::UnixDatagram) -> io::Result<UnixDatagram> {
        UnixDatagram::from_std(socket)
    }
}

impl TryFrom<UnixDatagram> for net::UnixDatagram {
    type Error = io::Error;

    fn try_from(socket: UnixDatagram) -> io::Result<net::UnixDatagram> {
        socket.into_std()
    }
}

impl AsFd for UnixDatagram {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.get().as_fd()
    }
}

impl AsRawFd for UnixDatagram {
    fn as_raw_fd(&self) -> RawFd {
        self.0.get().as_raw_fd()
    }
}

impl fmt::Debug for UnixDatagram {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.get().fmt(f)
    }
}
