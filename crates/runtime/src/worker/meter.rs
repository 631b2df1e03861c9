//! A worker's account of its own time, and the pace of its upkeep.

use super::delay::Probes;
use crate::context::WorkerDebugInfo;
use crate::queue::RunQueue;
use crate::sched::{Activity, ClassSet, Counters, WorkerShared};
use crate::sys::clock::{MICROSECOND, Nanos};

/// The stride doubles while upkeeps come closer together than this.
const UPKEEP_PERIOD: Nanos = 2 * MICROSECOND;
/// If turns suddenly become long, mail waits for this many of them, or for the monitor.
const LONGEST_STRIDE: u64 = 128;

pub(super) struct Meter {
    pub(super) debug_info: &'static WorkerDebugInfo,
    activity: Activity,
    since: Nanos,
    waiting: usize,
    /// Turns between two upkeeps.
    stride: u64,
    probes: Probes,
    /// Nothing queues behind work of these classes.
    pub(super) dedicated: ClassSet,
}

impl Meter {
    pub(super) fn new(debug_info: &'static WorkerDebugInfo, now: Nanos) -> Meter {
        Meter {
            debug_info,
            activity: Activity::Idle,
            since: now,
            waiting: 0,
            stride: 1,
            probes: Probes::default(),
            dedicated: ClassSet::default(),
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
        worker: &WorkerShared,
    ) {
        let elapsed = now.saturating_sub(self.since).max(1);
        let queued = queue.len();
        let waiting = (queued + usize::from(holds_one)).saturating_sub(1);
        worker.status.publish(activity, now, waiting, queue.movable_len());
        match self.activity {
            Activity::Idle => worker.counters.idle.add(elapsed),
            Activity::Busy => {
                let class = self.debug_info.class();
                // One was running, and the number waiting went from `waiting` to `queued`.
                let doubled = (2 + self.waiting + queued) as u64;
                let runnable = elapsed.wrapping_mul(doubled) / 2;
                worker.counters.runnable.add(runnable);
                worker.runnable_by_class[usize::from(class.number())].add(runnable);
                worker.counters.busy.add(elapsed);
                if !self.dedicated.contains(class) {
                    self.probes.advance(self.since, now, queue, worker);
                }
            }
            Activity::Background => {}
        }
        (self.activity, self.since, self.waiting) = (activity, now, waiting);
    }
}
