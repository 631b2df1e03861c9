//! Ending many connections of `thread_per_request` with no request lost.

use std::convert::Infallible;
use std::io;
use std::ops::ControlFlow;

use super::requests::serve_until;
use super::shutdown_signal::ShutdownSignal;
use super::{Connection, Stream};
use crate::ops::wait::BlockingScope;
use crate::sync::channel::{self, Receiver, Sender};
use crate::task;
use crate::thread::wait_as;

/// A set of connections that can be ended together. Idle ones then close, and the others once they have answered the requests that had
/// arrived. Dropping it begins that, and [`finish`](Self::finish) also waits for it.
///
/// A handler that waits for a stalled client holds it up, so give the streams timeouts.
///
/// ```
/// use std::io::{BufRead, Write};
/// use std::ops::ControlFlow;
/// use arachne::net::{Drain, UnixStream};
///
/// arachne::run(|| {
///     let ((mut client, stream), drain) = (UnixStream::pair()?, Drain::new());
///     drain.thread_per_request(stream, |connection| {
///         connection.skip_until(b'\n')?;
///         writeln!(connection, "done").map(ControlFlow::Continue)
///     });
///     client.write_all(b"work\n")?;
///     drain.finish();
///     assert_eq!(std::io::read_to_string(client)?, "done\n");
///     Ok::<(), std::io::Error>(())
/// })?;
/// # Ok::<(), std::io::Error>(())
/// ```
pub struct Drain {
    closing: ShutdownSignal,
    /// Nothing is ever sent. Each connection has a sender, so it disconnects when the last one ends.
    alive: (Sender<Infallible>, Receiver<Infallible>),
}

impl Drain {
    /// An empty set.
    pub fn new() -> Drain {
        Drain { closing: ShutdownSignal::default(), alive: channel::unbounded() }
    }

    /// As [`thread_per_request`](super::thread_per_request), for a connection of this set.
    #[track_caller]
    pub fn thread_per_request<S, F>(
        &self,
        stream: S,
        handler: F,
    ) -> task::JoinHandle<io::Result<()>>
    where
        S: Stream,
        F: FnMut(&mut Connection<S>) -> io::Result<ControlFlow<()>> + Send + 'static,
    {
        let (closing, held) = self.add();
        serve_until(stream, handler, closing, held)
    }

    /// Adds a connection. The future completes when that must close, and stays in one task. The other value must live until it has closed.
    pub(crate) fn add(&self) -> (impl Future<Output = ()> + Send + use<>, impl Send + use<>) {
        (self.closing.listen(), self.alive.0.clone())
    }

    /// Ends the connections, and blocks until all have closed.
    #[track_caller]
    pub fn finish(self) {
        wait_as(BlockingScope::enter("finish"), self.finish_async());
    }

    /// [`finish`](Self::finish) as a future.
    pub async fn finish_async(self) {
        let Drain { closing, alive: (alive, all_ended) } = self;
        drop((closing, alive));
        let _ = all_ended.recv_async().await;
    }
}

impl Default for Drain {
    fn default() -> Drain {
        Drain::new()
    }
}

debug_as!(Drain);
