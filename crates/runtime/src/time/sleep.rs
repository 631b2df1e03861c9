//! A future that waits until a deadline.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use crate::context::Awaited;
use crate::driver::Timer;
use crate::ops::{budget, timer_clock, wait};
use crate::sys::clock;

/// Longer durations are capped at this, so that a deadline always fits in an `Instant`.
pub(crate) const CENTURY: Duration = Duration::from_secs(100 * 365 * 24 * 3600);

/// Completes when `duration` has passed.
#[inline]
pub fn sleep(duration: Duration) -> Sleep {
    Sleep {
        deadline: later_by(timer_clock::instant(), duration),
        timer: None,
        budget: budget::consume(),
        is_distant: duration >= Duration::from_millis(100),
    }
}

/// Completes at `deadline`, or at once if that has passed.
pub fn sleep_until(deadline: Instant) -> Sleep {
    Sleep { deadline, timer: None, is_distant: false, budget: budget::consume() }
}

#[inline]
pub(super) fn later_by(moment: Instant, duration: Duration) -> Instant {
    moment.checked_add(duration.min(CENTURY)).unwrap_or(moment)
}

/// The future of [`sleep`] and [`sleep_until`]. Dropping it cancels its timer.
#[must_use = "a sleep does nothing unless it is awaited"]
pub struct Sleep {
    deadline: Instant,
    timer: Option<Timer>,
    /// Whether the deadline was so far off at creation that the first poll skips reading the clock.
    /// If that poll comes after the deadline anyway, the timer that it sets fires at once.
    is_distant: bool,
    /// Consumed on completion, so that a loop of expired sleeps still yields.
    pub(super) budget: budget::ConsumeBudget,
}

impl Sleep {
    /// The time at which the sleep completes.
    pub fn deadline(&self) -> Instant {
        self.deadline
    }

    /// Changes the deadline, even if the sleep has completed. The new deadline takes effect when
    /// the sleep is next polled.
    pub fn reset(&mut self, deadline: Instant) {
        *self = sleep_until(deadline);
    }

    /// Polls the deadline without consuming budget.
    #[inline]
    pub(crate) fn poll_deadline(&mut self, cx: &Context<'_>) -> Poll<()> {
        if !std::mem::take(&mut self.is_distant) && timer_clock::instant() >= self.deadline {
            self.timer = None;
            return Poll::Ready(());
        }
        Awaited::Timer.note_unless_other();
        wait::keep_timer(&mut self.timer, clock::at(self.deadline), cx.waker());
        Poll::Pending
    }
}

impl Future for Sleep {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        std::task::ready!(self.poll_deadline(cx));
        self.budget.poll_with(cx.waker())
    }
}

debug_as!(Sleep, |it| deadline = it.deadline);
