//! Tasks whose futures are not `Send` (C10).

use std::mem::ManuallyDrop;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{self, Poll};

thread_local! {
    /// Each local task holds a clone, which names its owner and keeps that name from being reused.
    static OWNER: Arc<()> = Arc::new(());
}

/// Whether any local task belongs to the calling kernel thread.
pub(crate) fn has_local_tasks() -> bool {
    OWNER.with(Arc::strong_count) > 1
}

/// A future that is polled and dropped only with the thread-locals that it was made with.
pub(super) struct LocalFuture<F> {
    /// It is boxed so that, if it must be leaked, its memory is never reused.
    future: ManuallyDrop<Pin<Box<F>>>,
    owner: Arc<()>,
}

impl<F> LocalFuture<F> {
    pub(super) fn new(future: F) -> LocalFuture<F> {
        LocalFuture { future: ManuallyDrop::new(Box::pin(future)), owner: OWNER.with(Arc::clone) }
    }

    fn is_with_owner(&self) -> bool {
        OWNER.try_with(|caller| Arc::ptr_eq(caller, &self.owner)).unwrap_or(false)
    }
}

impl<F: Future> Future for LocalFuture<F> {
    type Output = F::Output;

    fn poll(mut self: Pin<&mut Self>, cx: &mut task::Context<'_>) -> Poll<F::Output> {
        assert!(self.is_with_owner(), "a local task has outlived its worker");
        self.future.as_mut().poll(cx)
    }
}

impl<F> Drop for LocalFuture<F> {
    fn drop(&mut self) {
        if self.is_with_owner() {
            // SAFETY: C10; this is the owner, and the field is not used again.
            unsafe { ManuallyDrop::drop(&mut self.future) };
        }
    }
}
