//! A limit on how long a future may take.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use super::{Sleep, sleep, sleep_until};
use crate::error::Elapsed;
use crate::ops::budget;

/// Fails with [`Elapsed`] unless `future` completes within `duration`. The future is polled before
/// the deadline is checked, so a future that is ready always succeeds.
pub fn timeout<F: IntoFuture>(duration: Duration, future: F) -> Timeout<F::IntoFuture> {
    Timeout { future: future.into_future(), limit: sleep(duration), has_started: false }
}

/// As [`timeout`], until `deadline`.
pub fn timeout_at<F: IntoFuture>(deadline: Instant, future: F) -> Timeout<F::IntoFuture> {
    Timeout { future: future.into_future(), limit: sleep_until(deadline), has_started: false }
}

pin_project_lite::pin_project! {
    /// The future of [`timeout`] and [`timeout_at`].
    #[derive(Debug)]
    #[must_use = "a timeout does nothing unless it is awaited"]
    pub struct Timeout<F> {
        #[pin]
        future: F,
        limit: Sleep,
        has_started: bool,
    }
}

impl<F> Timeout<F> {
    /// Returns the inner future, without its time limit.
    pub fn into_inner(self) -> F {
        self.future
    }
}

impl<F: Future> Future for Timeout<F> {
    type Output = Result<F::Output, Elapsed>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut this = self.project();
        if !*this.has_started {
            // The inner future may consume no budget, in a loop of timeouts that have all passed.
            ready!(this.limit.budget.poll_with(cx.waker()));
            *this.has_started = true;
        }
        if let Poll::Ready(output) = this.future.as_mut().poll(cx) {
            return Poll::Ready(Ok(output));
        }
        ready!(this.limit.poll_deadline(cx));
        // Poll once more before failing: the future may have returned `Pending` only because the
        // budget was spent.
        match budget::with_extra_budget(|| this.future.poll(cx)) {
            Poll::Ready(output) => Poll::Ready(Ok(output)),
            Poll::Pending => Poll::Ready(Err(Elapsed(()))),
        }
    }
}
