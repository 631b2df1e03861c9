//! Tells every connection of a [`Drain`](super::Drain) that it must close.

use std::pin::Pin;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};

use slab::Slab;

use crate::sys::atomics::lock;

/// Dropping it completes every [`ShutdownListener`].
#[derive(Default)]
pub(super) struct ShutdownSignal(Arc<Shared>);

#[derive(Default)]
struct Shared {
    /// Relaxed ordering is enough. A listener registers under the `wakers` lock before it reads
    /// this, and the signal sets this before it takes that lock. So a listener either sees the flag
    /// or is woken.
    has_fired: AtomicBool,
    wakers: Mutex<Slab<Waker>>,
}

impl ShutdownSignal {
    pub(super) fn listen(&self) -> ShutdownListener {
        ShutdownListener { shared: Arc::clone(&self.0), key: None }
    }
}

impl Drop for ShutdownSignal {
    fn drop(&mut self) {
        self.0.has_fired.store(true, Relaxed);
        let wakers: Vec<_> = lock(&self.0.wakers).iter().map(|(_, it)| it.clone()).collect();
        wakers.into_iter().for_each(Waker::wake);
    }
}

/// A future that completes when the [`ShutdownSignal`] is dropped.
///
/// It is polled whenever its connection is, so it takes the shared lock only on its first poll, and
/// never updates the waker that it stored then. It must therefore stay in one task, whose waker
/// does not change.
pub(super) struct ShutdownListener {
    shared: Arc<Shared>,
    /// This listener's entry in `Shared::wakers`, once it has been polled.
    key: Option<usize>,
}

impl Future for ShutdownListener {
    type Output = ();

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        let ShutdownListener { shared, key } = self.get_mut();
        key.get_or_insert_with(|| lock(&shared.wakers).insert(cx.waker().clone()));
        if shared.has_fired.load(Relaxed) { Poll::Ready(()) } else { Poll::Pending }
    }
}

impl Drop for ShutdownListener {
    fn drop(&mut self) {
        if let Some(key) = self.key {
            lock(&self.shared.wakers).remove(key);
        }
    }
}
