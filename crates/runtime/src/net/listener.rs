//! Accepting a connection, for both TCP and Unix listeners.

use std::io;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::socket::{Socket, StdSocket};
use super::stream::StdStream;
use crate::driver::Direction;
use crate::io::plain;
use crate::ops::wait::BlockingScope;
use crate::thread::wait_for_io;
use crate::time;

/// Delays the `accept` that follows one that failed for lack of descriptors or memory.
///
/// Such a failure comes at once and leaves the connection queued. Without the delay, a loop that
/// logs the error and carries on would spin.
const BACKOFF: Duration = Duration::from_millis(10);

/// The std type inside a listener.
pub trait StdListener: StdSocket {
    type Stream: StdStream;

    fn accept_now(&self) -> Accepted<Self>;
}

pub(super) type Accepted<T> =
    io::Result<(Socket<<T as StdListener>::Stream>, <T as StdSocket>::Address)>;

impl<T: StdListener> Socket<T> {
    /// Blocks until a client connects.
    ///
    /// # Errors
    /// The same as std's. If the process has run out of descriptors, the client stays queued, and
    /// the next call waits 10 ms before it tries again.
    #[track_caller]
    pub fn accept(&self) -> io::Result<(Socket<T::Stream>, T::Address)> {
        // The caller of a nonblocking socket may be a task.
        if self.settings.backs_off.load(Relaxed) && !self.is_nonblocking() {
            wait_for_io(BlockingScope::enter("accept"), async {
                time::sleep(BACKOFF).await;
                Ok(())
            })?;
        }
        self.record(self.block("accept", Direction::Read, plain(T::accept_now)))
    }

    /// [`accept`](Self::accept) as a future.
    pub async fn accept_async(&self) -> io::Result<(Socket<T::Stream>, T::Address)> {
        if self.settings.backs_off.load(Relaxed) {
            time::sleep(BACKOFF).await;
        }
        self.record(self.watched.future(Direction::Read, plain(T::accept_now)).await)
    }

    /// Notes whether the next `accept` must be delayed, and passes `accepted` through.
    fn record(&self, accepted: Accepted<T>) -> Accepted<T> {
        let code = accepted.as_ref().err().and_then(io::Error::raw_os_error);
        let lacked_resources =
            matches!(code, Some(libc::EMFILE | libc::ENFILE | libc::ENOBUFS | libc::ENOMEM));
        self.settings.backs_off.store(lacked_resources, Relaxed);
        accepted.inspect(|(stream, _)| stream.watched.input_age.inherit())
    }

    /// Makes a blocking [`accept`](Self::accept) fail with `WouldBlock` after `timeout`, which must
    /// not be zero.
    pub fn set_accept_timeout(&self, timeout: Option<Duration>) -> io::Result<()> {
        self.set_timeout(Direction::Read, timeout)
    }

    /// An endless iterator that calls [`accept`](Self::accept) for each item.
    pub fn incoming(&self) -> Incoming<'_, T> {
        Incoming(self)
    }
}

/// The iterator that a listener's [`incoming`](Socket::incoming) returns.
#[derive(Debug)]
#[must_use = "it accepts nothing unless it is iterated"]
pub struct Incoming<'a, T: StdListener = std::net::TcpListener>(&'a Socket<T>);

impl<T: StdListener> Iterator for Incoming<'_, T> {
    type Item = io::Result<Socket<T::Stream>>;

    #[track_caller]
    fn next(&mut self) -> Option<Self::Item> {
        Some(self.0.accept().map(|(stream, _)| stream))
    }
}
