//! Locks, channels and timers, between threads, tasks and OS threads.

mod channels;
mod locks;
mod stress;
mod timers;

use std::pin::Pin;
use std::task::{Context, Poll, Waker};

/// Polls a future once, so that it takes its place in a queue.
fn start<'a, T>(future: impl Future<Output = T> + 'a) -> Pin<Box<dyn Future<Output = T> + 'a>> {
    let mut future: Pin<Box<dyn Future<Output = T>>> = Box::pin(future);
    assert!(poll(&mut future).is_pending());
    future
}

fn poll<F: Future + Unpin>(future: &mut F) -> Poll<F::Output> {
    Pin::new(future).poll(&mut Context::from_waker(Waker::noop()))
}
