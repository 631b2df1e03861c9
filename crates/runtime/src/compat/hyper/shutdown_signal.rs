//! Tells every connection that its server is closing.

use std::pin::Pin;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};

use slab::Slab;

use crate::sys::atomics::lock;

/// Is given when it is dropped.
#[derive(Default)]
pub(super) struct ShutdownSignal(Arc<Shared>);

#[derive(Default)]
struct Shared {
    is_given: AtomicBool,
    listeners: Mutex<Slab<Waker>>,
}

impl ShutdownSignal {
    pub(super) fn listen(&self) -> Listener {
        Listener { board: Arc::clone(&self.0), key: None }
    }
}

impl Drop for ShutdownSignal {
    fn drop(&mut self) {
        self.0.is_given.store(true, Relaxed);
        let wakers: Vec<_> = lock(&self.0.listeners).iter().map(|(_, it)| it.clone()).collect();
        wakers.into_iter().for_each(Waker::wake);
    }
}

/// A future for a task, whose waker never changes. Every poll of a connection polls this too, so
/// only the first takes the lock that all share.
pub(super) struct Listener {
    board: Arc<Shared>,
    key: Option<usize>,
}

impl Future for Listener {
    type Output = ();

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        let Listener { board, key } = self.get_mut();
        key.get_or_insert_with(|| lock(&board.listeners).insert(cx.waker().clone()));
        if board.is_given.load(Relaxed) { Poll::Ready(()) } else { Poll::Pending }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.key.map(|key| lock(&self.board.listeners).remove(key));
    }
}
