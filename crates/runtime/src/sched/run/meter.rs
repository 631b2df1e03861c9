//! A worker's account of its own time, and the pace of its upkeep.

use arachne_policy::Class;

use crate::context::Traits;
use crate::sched::run_queue::{Place, RunQueue};
use crate::sched::worker::Counters;
use crate::sched::{Activity, Worker};
use crate::sys::clock::{MICROSECOND, Nanos};

/// The stride doubles while upkeeps come closer together than this.
const UPKEEP_PERIOD: Nanos = 2 * MICROSECOND;
/// If turns suddenly become long, mail waits for this many of them, or for the monitor.
const LONGEST_STRIDE: u64 = 64;

pub(super) struct Meter {
    activity: Activity,
    since: Nanos,
    waiting: usize,
    pub(super) last_run: Traits,
    /// Turns between two upkeeps.
    stride: u64,
    /// An imaginary newcomer to the queue, and when it came.
    probe: Option<(Place, Nanos)>,
}

impl Meter {
    pub(super) fn new(now: Nanos) -> Meter {
        Meter {
            activity: Activity::Idle,
            since: now,
            waiting: 0,
            last_run: Traits::of(Class::NORMAL),
            stride: 1,
            probe: None,
        }
    }

    /// The time of the last upkeep or change of activity.
    #[inline(always)]
    pub(super) fn now(&self) -> Nanos {
        self.since
    }

    /// Ends an idle period. Its status is published apart, since that cannot wait and this can.
    #[inline(always)]
    pub(super) fn leave_idle(&mut self, now: Nanos, counters: &Counters) {
        counters.idle.add(now.saturating_sub(self.since));
        // Nothing is known of how long turns will take.
        (self.activity, self.since, self.waiting, self.stride) = (Activity::Busy, now, 0, 1);
    }

    #[inline(always)]
    pub(super) fn next_stride(&mut self, now: Nanos) -> u64 {
        self.stride = match now.saturating_sub(self.since) / UPKEEP_PERIOD {
            0 => (self.stride * 2).min(LONGEST_STRIDE),
            1 => self.stride,
            _ => 1,
        };
        self.stride
    }

    /// Ends the current period and begins one of `activity`. `holds_one` says that some runnable
    /// work is in hand and not in `queue`.
    #[inline(always)]
    pub(super) fn enter(
        &mut self,
        activity: Activity,
        now: Nanos,
        queue: &RunQueue,
        holds_one: bool,
        worker: &Worker,
    ) {
        let elapsed = now.saturating_sub(self.since).max(1);
        let queued = queue.len();
        let waiting = (queued + usize::from(holds_one)).saturating_sub(1);
        worker.status.publish(activity, now, waiting, queue.movable_len());
        match self.activity {
            Activity::Idle => worker.counters.idle.add(elapsed),
            Activity::Busy => {
                // One was running, and the number waiting went from `waiting` to `queued`.
                let doubled = (2 + self.waiting + queued) as u64;
                let runnable = elapsed.wrapping_mul(doubled) / 2;
                worker.counters.runnable.add(runnable);
                worker.runnable_by_class[usize::from(self.last_run.class().number())].add(runnable);
                worker.counters.busy.add(elapsed);
            }
            Activity::Background => {}
        }
        if activity == Activity::Idle {
            self.finish_probe(&worker.counters, now);
        }
        (self.activity, self.since, self.waiting) = (activity, now, waiting);
    }

    /// Measures how long work that became runnable at an upkeep would wait, with no cost per turn.
    #[inline(always)]
    pub(super) fn sample_delay(&mut self, queue: &RunQueue, counters: &Counters, now: Nanos) {
        if self.probe.is_none_or(|(place, _)| queue.has_reached(place)) {
            self.finish_probe(counters, now);
            self.probe = Some((queue.end(), now));
        }
    }

    #[inline(always)]
    fn finish_probe(&mut self, counters: &Counters, now: Nanos) {
        if let Some((_, since)) = self.probe.take() {
            counters.delay.add(now.saturating_sub(since));
            counters.delay_samples.add(1);
        }
    }
}
