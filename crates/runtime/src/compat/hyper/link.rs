//! A connection's socket, as hyper and the connection's task share it.

use std::io::{self, ErrorKind, IoSlice};
use std::os::fd::AsFd;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::activity::Activity;
use crate::Handle;
use crate::compat::polled::{self, Count};
use crate::net::TcpStream;
use crate::sched::Scheduler;
use crate::sync::OwnedSemaphorePermit;
use crate::sys::socket;
use crate::time::{self, Sleep};

/// A lingering close ends once the client has sent nothing for the first of these, or after the second.
const LINGER_QUIET: Duration = Duration::from_secs(1);
const LONGEST_LINGER: Duration = Duration::from_secs(30);

/// After an upgrade it lives on with the handler, and so still counts as a connection.
pub(super) struct Link {
    pub(super) stream: TcpStream,
    _place: OwnedSemaphorePermit,
    /// The last request was under HTTP/1, and has a body.
    pub(super) awaits_body: AtomicBool,
    /// Set by each write.
    pub(super) has_moved: AtomicBool,
    /// hyper's last read is waiting for the client.
    pub(super) is_reading: AtomicBool,
    pub(super) activity: Arc<Activity>,
    scheduler: Arc<Scheduler>,
}

impl Link {
    pub(super) fn new(stream: TcpStream, place: OwnedSemaphorePermit) -> Arc<Link> {
        let (awaits_body, has_moved, is_reading, activity) = Default::default();
        let scheduler = Handle::current().scheduler;
        scheduler.connections.fetch_add(1, Relaxed);
        Arc::new(Link {
            stream,
            _place: place,
            awaits_body,
            has_moved,
            is_reading,
            activity,
            scheduler,
        })
    }

    pub(super) fn has_input(&self) -> bool {
        matches!(socket::peek(self.stream.as_fd(), &mut [0]), Ok(1..))
    }

    /// Whether hyper is waiting for the service alone, and so would not notice the client going.
    pub(super) fn awaits_service(&self) -> bool {
        !self.is_reading.load(Relaxed) && !self.activity.is_writing.load(Relaxed)
    }

    /// Discards what the client still sends. To close with that unread would reset the connection, and lose it the reply.
    pub(super) async fn linger(&self) {
        let discard = async {
            let mut bytes = vec![0; 16 << 10];
            while let Ok(Ok(1..)) =
                time::timeout(LINGER_QUIET, self.stream.read_async(&mut bytes)).await
            {}
        };
        if self.stream.shutdown_async().await.is_ok() {
            let _ = time::timeout(LONGEST_LINGER, discard).await;
        }
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.scheduler.connections.fetch_sub(1, Relaxed);
    }
}

/// What hyper reads and writes. A read of a request's body fails once nothing has moved, either way, for the timeout.
pub(super) struct Io {
    link: Arc<Link>,
    timeout: Option<Duration>,
    stalled_at: Option<Sleep>,
}

impl Io {
    pub(super) fn new(link: &Arc<Link>, timeout: Option<Duration>) -> Io {
        Io { link: Arc::clone(link), timeout, stalled_at: None }
    }

    fn wrote(&mut self, written: Count) -> Count {
        self.link.has_moved.store(true, Relaxed);
        self.link.activity.is_writing.store(written.is_pending(), Relaxed);
        if let (Poll::Ready(_), Some(limit), Some(timeout)) =
            (&written, &mut self.stalled_at, self.timeout)
        {
            limit.reset(time::now() + timeout.min(time::CENTURY));
        }
        written
    }
}

impl AsyncRead for Io {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let read = polled::read_into(&self.link.stream, cx, buffer);
        self.link.is_reading.store(read.is_pending(), Relaxed);
        let Some(timeout) =
            self.timeout.filter(|_| read.is_pending() && self.link.awaits_body.load(Relaxed))
        else {
            self.stalled_at = None;
            return read;
        };
        match self.stalled_at.get_or_insert_with(|| time::sleep(timeout)).poll_deadline(cx) {
            // The read may have been pending only because the task's budget was spent.
            Poll::Ready(()) if !self.link.has_input() => {
                Poll::Ready(Err(ErrorKind::TimedOut.into()))
            }
            _ => Poll::Pending,
        }
    }
}

impl AsyncWrite for Io {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Count {
        let written = polled::write(&self.link.stream, cx, bytes);
        self.get_mut().wrote(written)
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Count {
        let written = polled::write_vectored(&self.link.stream, cx, slices);
        self.get_mut().wrote(written)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(crate::net::end_writing(&self.link.stream))
    }
}
