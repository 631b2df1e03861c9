//! tokio's cooperative budget, for futures that tokio does not poll. Without it, a loop on one of tokio's channels that is always
//! ready would never be pending, and so would starve its timeout and its neighbours.
//!
//! tokio has no call that sets a budget. But `poll_proceed` returns a guard that, when it is dropped, puts back the budget that it
//! found. So each thread keeps such a guard from a time when its budget was full.

use std::cell::Cell;
use std::future::poll_fn;
use std::mem::ManuallyDrop;
use std::pin::pin;
use std::task::{Context, Poll, Waker};

use tokio::runtime::Handle;
use tokio::task::LocalSet;
use tokio::task::coop::{RestoreOnPending, poll_proceed, unconstrained};

thread_local! {
    static REFILL: Cell<Option<ManuallyDrop<RestoreOnPending>>> = const { Cell::new(None) };
}

/// Runs `poll` with a full budget, and then puts the caller's back. Nothing else may use the caller's thread-locals meanwhile,
/// unless it is nested in `poll`.
#[inline]
pub(crate) fn with_tokios_budget<T>(poll: impl FnOnce() -> T) -> T {
    let mut poll = Some(poll);
    let budgeted = poll_fn(|_| {
        drop(REFILL.take().or_else(first_refill).map(ManuallyDrop::into_inner));
        keep_refill();
        Poll::Ready(poll.take().expect("it is polled once")())
    });
    match pin!(unconstrained(budgeted)).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(polled) => polled,
        Poll::Pending => unreachable!("the closure is always ready"),
    }
}

#[inline]
fn keep_refill() {
    if let Poll::Ready(guard) = poll_proceed(&mut Context::from_waker(Waker::noop())) {
        REFILL.set(Some(ManuallyDrop::new(guard)));
    }
}

/// A `LocalSet` gives its tasks a budget, and needs no runtime.
#[cold]
fn first_refill() -> Option<ManuallyDrop<RestoreOnPending>> {
    if !Handle::try_current().is_err_and(|it| it.is_thread_local_destroyed()) {
        let set = LocalSet::new();
        set.spawn_local(async { keep_refill() });
        let _ = pin!(set).poll(&mut Context::from_waker(Waker::noop()));
    }
    REFILL.take()
}
