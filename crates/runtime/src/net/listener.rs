//! Accepting a connection, for both TCP and Unix listeners.

use std::io;
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use super::Stream;
use super::socket::Socket;
use crate::driver::Direction;
use crate::io::Call;
use crate::ops::wait::BlockingScope;

/// Delays the `accept` that follows one that failed for lack of descriptors or memory.
///
/// Such a failure comes at once and leaves the connection queued. Without the delay, a loop that
/// logs the error and carries on would spin.
#[derive(Default)]
pub(super) struct Backoff {
    lacked_resources: AtomicBool,
}

impl Backoff {
    fn delay(&self) -> Option<Duration> {
        self.lacked_resources.load(Relaxed).then_some(Duration::from_millis(10))
    }

    /// Notes whether the next `accept` must be delayed, and passes `accepted` through.
    fn record<S: Stream, A>(&self, accepted: io::Result<(S, A)>) -> io::Result<(S, A)> {
        let code = accepted.as_ref().err().and_then(io::Error::raw_os_error);
        let lacked_resources =
            matches!(code, Some(libc::EMFILE | libc::ENFILE | libc::ENOBUFS | libc::ENOMEM));
        self.lacked_resources.store(lacked_resources, Relaxed);
        accepted.inspect(|(stream, _)| stream.socket().watched.input_age.inherit())
    }
}

/// Blocks until `try_accept` gives a connection. A nonblocking socket skips the backoff, since its
/// caller may be a task.
#[track_caller]
pub(super) fn accept<T: AsFd, S: Stream, A>(
    socket: &Socket<T>,
    backoff: &Backoff,
    try_accept: impl Call<T, (S, A)>,
) -> io::Result<(S, A)> {
    if let Some(delay) = backoff.delay().filter(|_| !socket.is_nonblocking()) {
        BlockingScope::enter("accept", "`accept_async(..).await`");
        crate::sleep(delay);
    }
    backoff.record(socket.block("accept", "`accept_async(..).await`", Direction::Read, try_accept))
}

pub(super) async fn accept_async<T: AsFd, S: Stream, A>(
    socket: &Socket<T>,
    backoff: &Backoff,
    try_accept: impl Call<T, (S, A)>,
) -> io::Result<(S, A)> {
    if let Some(delay) = backoff.delay() {
        crate::time::sleep(delay).await;
    }
    backoff.record(socket.watched.future(Direction::Read, try_accept).await)
}
