//! What streams and datagram sockets have in common.

use std::io::{self, ErrorKind};
use std::net;
use std::time::Duration;

use socket2::SockRef;

use super::socket::{Socket, StdEndpoint};
use crate::driver::Direction;
use crate::io::{Call, Watched, plain};
use crate::sys::{poller, socket};

impl<T: StdEndpoint> Socket<T> {
    /// The address that it is connected to.
    pub fn peer_addr(&self) -> io::Result<T::Address> {
        self.get().peer_addr()
    }

    /// Reads without consuming: the next read returns the same bytes.
    #[track_caller]
    pub fn peek(&self, buffer: &mut [u8]) -> io::Result<usize> {
        let call =
            self.receiving(self.is_nonblocking(), |it| socket::peek(it.as_fd(), buffer), || Ok(0));
        self.block("peek", Direction::Read, call)
    }

    /// [`peek`](Self::peek) as a future.
    pub async fn peek_async(&self, buffer: &mut [u8]) -> io::Result<usize> {
        let call = self.receiving(false, |it| socket::peek(it.as_fd(), buffer), || Ok(0));
        self.watched.future(Direction::Read, call).await
    }

    /// A call that gives `end()` once a datagram socket has been shut down for reading, and has nothing queued.
    ///
    /// The kernel does that only for a blocking receive, and the descriptor is always nonblocking.
    pub(super) fn receiving<R>(
        &self,
        is_nonblocking: bool,
        mut receive: impl FnMut(&T) -> io::Result<R>,
        end: impl Fn() -> io::Result<R>,
    ) -> impl Call<T, R> {
        let would_block = |error: &io::Error| error.kind() == ErrorKind::WouldBlock;
        plain(move |it: &T| match receive(it) {
            Err(error)
                if !is_nonblocking && would_block(&error) && poller::has_hung_up(it.as_fd())? =>
            {
                // A datagram may have arrived between the first attempt and the shutdown.
                receive(it).or_else(|error| if would_block(&error) { end() } else { Err(error) })
            }
            received => received,
        })
    }

    /// Shuts down reading, writing or both, for its clones too, and ends any wait for that.
    pub fn shutdown(&self, how: net::Shutdown) -> io::Result<()> {
        // epoll does not report this to a Unix socket's writer that is waiting for room.
        SockRef::from(self).shutdown(how).inspect(|()| self.wake_waiters_of_clones())
    }

    /// Blocks until the socket is readable.
    #[track_caller]
    pub fn readable(&self) -> io::Result<()> {
        self.block("readable", Direction::Read, Watched::probe(Direction::Read))
    }

    /// [`readable`](Self::readable) as a future.
    pub async fn readable_async(&self) -> io::Result<()> {
        self.watched.future(Direction::Read, Watched::probe(Direction::Read)).await
    }

    /// Blocks until the socket is writable.
    #[track_caller]
    pub fn writable(&self) -> io::Result<()> {
        self.block("writable", Direction::Write, Watched::probe(Direction::Write))
    }

    /// [`writable`](Self::writable) as a future.
    pub async fn writable_async(&self) -> io::Result<()> {
        self.watched.future(Direction::Write, Watched::probe(Direction::Write)).await
    }

    /// How long a blocking read waits. `None` means no limit.
    pub fn read_timeout(&self) -> io::Result<Option<Duration>> {
        Ok(self.timeout(Direction::Read))
    }

    /// Makes blocking reads fail with `WouldBlock` after `timeout`, which must not be zero. The
    /// socket stays usable after a timeout.
    pub fn set_read_timeout(&self, timeout: Option<Duration>) -> io::Result<()> {
        self.set_timeout(Direction::Read, timeout)
    }

    /// How long a blocking write waits. `None` means no limit.
    pub fn write_timeout(&self) -> io::Result<Option<Duration>> {
        Ok(self.timeout(Direction::Write))
    }

    /// Makes blocking writes fail with `WouldBlock` after `timeout`, which must not be zero. The
    /// socket stays usable after a timeout.
    pub fn set_write_timeout(&self, timeout: Option<Duration>) -> io::Result<()> {
        self.set_timeout(Direction::Write, timeout)
    }
}
