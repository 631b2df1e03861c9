//! Empty tasks that measure how long work waits in tokio's queues, since tokio does not say.

use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Poll;

use tokio::runtime::Handle;

use crate::sys::clock::Nanos;

/// One thread sends them.
#[derive(Default)]
pub(super) struct Probes {
    /// When the latest was sent, and when the latest to have finished was.
    sent: AtomicU64,
    finished: AtomicU64,
    /// When the oldest that is under way was sent, unless a later one has finished.
    first_sent: AtomicU64,
}

impl Probes {
    /// Sends one through tokio's shared queue, and with `goes_local`, then through a worker's own. It wakes a worker, if any is parked.
    pub(super) fn send(self: &Arc<Self>, handle: &Handle, now: Nanos, mut goes_local: bool) {
        if self.is_idle() {
            self.first_sent.store(now, Relaxed);
        }
        self.sent.store(now, Relaxed);
        let own = Arc::clone(self);
        handle.spawn(poll_fn(move |cx| {
            if std::mem::take(&mut goes_local) {
                cx.waker().wake_by_ref();
                return Poll::Pending;
            }
            own.finished.fetch_max(now, Relaxed);
            Poll::Ready(())
        }));
    }

    pub(super) fn is_idle(&self) -> bool {
        self.finished.load(Relaxed) >= self.sent.load(Relaxed)
    }

    /// How long the oldest has waited. It may be too long by the time between two.
    pub(super) fn delay(&self, now: Nanos) -> Nanos {
        let since = self.first_sent.load(Relaxed).max(self.finished.load(Relaxed));
        if self.is_idle() { 0 } else { now.saturating_sub(since) }
    }
}
