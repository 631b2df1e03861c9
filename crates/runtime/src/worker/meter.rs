//! A worker's account of its own time, and the pace of its upkeep.

use super::Worker;
use super::delay::DelayMeter;
use crate::sched::{Activity, WorkerShared};
use crate::sys::clock::{self, MICROSECOND, NEVER, Nanos};

/// The time between upkeeps that a busy worker aims for.
const UPKEEP_PERIOD: Nanos = 2 * MICROSECOND;
/// The most turns between upkeeps. If short turns suddenly become long, mail waits for this many of
/// them, unless another thread requests an upkeep first.
const LONGEST_STRIDE: u64 = 128;

/// Divides a worker's time into periods, each of one activity. A period ends at each upkeep of a
/// busy worker, and at each change of activity.
pub(crate) struct Meter {
    activity: Activity,
    /// When the present period began, and how much work was waiting then.
    since: Nanos,
    waiting: usize,
    /// When the worker was last anything but busy, or [`NEVER`] if it is now.
    pub(crate) busy_since: Nanos,
    /// The number of turns between two upkeeps.
    stride: u64,
    pub(super) delay: DelayMeter,
}

impl Meter {
    pub(super) fn new() -> Meter {
        let (since, delay) = (clock::now(), DelayMeter::default());
        Meter { activity: Activity::Idle, since, waiting: 0, busy_since: NEVER, stride: 1, delay }
    }

    /// When the present period began. A turn uses this for the time, so as not to read the clock.
    pub(crate) fn now(&self) -> Nanos {
        self.since
    }

    /// Ends an idle period, without publishing the worker's status. After a hand-off this runs only
    /// when the work has had its turn, and the status was published before that.
    #[inline]
    pub(super) fn leave_idle(&mut self, shared: &WorkerShared, now: Nanos) {
        shared.counters.idle.add(now.saturating_sub(self.since));
        // The stride starts again from 1, since the new work's turns may be long.
        (self.activity, self.since, self.waiting, self.stride) = (Activity::Busy, now, 0, 1);
        self.busy_since = now;
        self.delay.skip_to(now);
    }

    /// How many turns to give before the next upkeep. That doubles while upkeeps come too often,
    /// and drops to 1 when one comes late.
    #[inline]
    pub(super) fn next_stride(&mut self, now: Nanos) -> u64 {
        self.stride = match now.saturating_sub(self.since) / UPKEEP_PERIOD {
            0 if now > self.since => (self.stride * 2).min(LONGEST_STRIDE),
            0 | 1 => self.stride,
            _ => 1,
        };
        self.stride
    }
}

impl Worker {
    /// Ends the present period, begins one of `activity`, and publishes the worker's status.
    pub(super) fn enter(&mut self, activity: Activity, now: Nanos) {
        self.enter_taking(1, activity, now);
    }

    /// As [`enter`](Self::enter), when `taken` of the queued work is about to run.
    #[inline]
    pub(super) fn enter_taking(&mut self, taken: usize, activity: Activity, now: Nanos) {
        let (shared, meter) = (&*self.shared, &mut self.meter);
        let elapsed = now.saturating_sub(meter.since).max(1);
        let (queued, movable) = (self.ready.len(), self.ready.movable_len());
        let waiting = (queued + usize::from(self.yielded.is_some())).saturating_sub(taken);
        shared.counters.turns.set(self.turns);
        shared.status.publish(activity, now, waiting);
        if queued == movable || waiting == 0 {
            shared.status.set_has_work_for_core(false);
        }
        match meter.activity {
            Activity::Busy => {
                let class = self.debug_info.class();
                // The mean number runnable: one running, plus the mean of the numbers that were
                // waiting at the period's two ends.
                let twice_mean = (2 + meter.waiting + queued + 2 * shared.preempted.len()) as u64;
                let runnable = u128::from(elapsed) * u128::from(twice_mean) / 2;
                shared.counters.runnable.add(runnable);
                shared.runnable_by_class[usize::from(class.number())].add(runnable as u64);
                shared.counters.busy.add(elapsed);
                // No work is ever queued behind a thread that has its own core.
                if !self.layout.dedicated.contains(class) {
                    meter.delay.advance(&self.ready, shared, now);
                }
            }
            Activity::Idle => shared.counters.idle.add(elapsed),
            Activity::Background | Activity::Callbacks => meter.delay.skip_to(now),
        }
        meter.busy_since =
            if activity == Activity::Busy { meter.busy_since.min(now) } else { NEVER };
        (meter.activity, meter.since, meter.waiting) = (activity, now, waiting);
    }
}
