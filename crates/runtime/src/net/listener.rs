//! What TCP and Unix listeners share.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

/// With no descriptor to spare, `accept` fails at once and the connection stays queued, so a loop
/// that logs the error and carries on would spin. After one such failure, the next call pauses
/// first.
#[derive(Default)]
pub(super) struct Pace {
    is_short: AtomicBool,
}

impl Pace {
    pub(super) fn pause(&self) -> Option<Duration> {
        self.is_short.load(Relaxed).then_some(Duration::from_millis(10))
    }

    pub(super) fn record<T>(&self, accepted: io::Result<T>) -> io::Result<T> {
        let code = accepted.as_ref().err().and_then(io::Error::raw_os_error);
        let is_short =
            matches!(code, Some(libc::EMFILE | libc::ENFILE | libc::ENOBUFS | libc::ENOMEM));
        self.is_short.store(is_short, Relaxed);
        accepted
    }
}

/// `$accept` makes the call, and gives a `$stream` and an `$address`.
macro_rules! listener {
    ($name:ident, $incoming:ident, $stream:ty, $address:ty, $accept:expr) => {
        impl $name {
            /// Blocks until a client connects.
            ///
            /// # Errors
            /// As std's. If the process has run out of descriptors, the client stays queued, and
            /// the next call waits 10 ms before it tries again.
            #[track_caller]
            pub fn accept(&self) -> io::Result<($stream, $address)> {
                if let Some(pause) = self.1.pause().filter(|_| !self.0.is_nonblocking()) {
                    crate::sleep(pause);
                }
                self.1.record(self.0.block(names!(accept), Direction::Read, $accept))
            }

            /// [`accept`](Self::accept) as a future.
            pub async fn accept_async(&self) -> io::Result<($stream, $address)> {
                if let Some(pause) = self.1.pause() {
                    crate::time::sleep(pause).await;
                }
                self.1.record(self.0.watched.future(Direction::Read, $accept).await)
            }

            /// Makes a blocking [`accept`](Self::accept) fail with `WouldBlock` after `timeout`,
            /// which must not be zero.
            pub fn set_accept_timeout(
                &self,
                timeout: Option<std::time::Duration>,
            ) -> io::Result<()> {
                self.0.set_timeout(Direction::Read, timeout)
            }

            /// Blocks for each connection, without end.
            pub fn incoming(&self) -> $incoming<'_> {
                $incoming(self)
            }
        }

        #[doc = concat!("The iterator of [`", stringify!($name), "::incoming`].")]
        #[derive(Debug)]
        #[must_use = "it accepts nothing unless it is iterated"]
        pub struct $incoming<'a>(&'a $name);

        impl Iterator for $incoming<'_> {
            type Item = io::Result<$stream>;

            #[track_caller]
            fn next(&mut self) -> Option<Self::Item> {
                Some(self.0.accept().map(|(stream, _)| stream))
            }
        }
    };
}
