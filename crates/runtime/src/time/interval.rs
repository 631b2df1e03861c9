//! Ticks at a steady rate.

use std::time::{Duration, Instant};

use super::sleep::later_by;
use super::sleep_until;
use crate::ops::timer_clock;

/// As in tokio.
const MISSED_AFTER: Duration = Duration::from_millis(5);

/// Creates an interval that ticks now, and then every `period`. With a period of zero, every tick
/// is ready at once.
pub fn interval(period: Duration) -> Interval {
    interval_at(timer_clock::instant(), period)
}

/// Creates an interval that ticks at `start`, and then every `period`.
pub fn interval_at(start: Instant, period: Duration) -> Interval {
    Interval { next: start, period, on_miss: MissedTickBehavior::default() }
}

/// A schedule of ticks, which does not drift.
#[derive(Debug)]
pub struct Interval {
    next: Instant,
    period: Duration,
    on_miss: MissedTickBehavior,
}

/// What an [`Interval`] does when a tick is taken 5 ms or more after it was due, or a whole period if that is less.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum MissedTickBehavior {
    /// Delivers the missed ticks without waiting, until it has caught up.
    #[default]
    Burst,
    /// Starts the schedule again from now.
    Delay,
    /// Keeps to the schedule, and leaves out the ticks that were missed.
    Skip,
}

impl Interval {
    /// Waits for the next tick, and returns the time at which it was due. Dropping the future loses
    /// no tick.
    pub async fn tick(&mut self) -> Instant {
        sleep_until(self.next).await;
        let (due, now) = (self.next, timer_clock::instant());
        let late = now - due;
        let from = match self.on_miss {
            _ if late < self.period.min(MISSED_AFTER) || self.period.is_zero() => due,
            MissedTickBehavior::Burst => due,
            MissedTickBehavior::Delay => now,
            MissedTickBehavior::Skip => {
                now - Duration::from_nanos((late.as_nanos() % self.period.as_nanos()) as u64)
            }
        };
        self.next = later_by(from, self.period);
        due
    }

    /// Puts the next tick one period from now.
    pub fn reset(&mut self) {
        self.next = later_by(timer_clock::instant(), self.period);
    }

    /// The time between ticks.
    pub fn period(&self) -> Duration {
        self.period
    }

    /// Sets what happens after ticks have been missed.
    pub fn set_missed_tick_behavior(&mut self, behavior: MissedTickBehavior) {
        self.on_miss = behavior;
    }
}
