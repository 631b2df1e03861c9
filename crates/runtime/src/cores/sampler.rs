//! Turns a worker's running totals into its load over an interval.

use std::time::Duration;

use arachne_policy::Load;

use crate::sched::{Activity, WorkerShared};
use crate::sys::clock::Nanos;

/// The totals at the start of the interval.
#[derive(Clone, Copy, Default)]
pub(super) struct Sampler {
    /// Includes what was counted of a job that was still running.
    credited: Nanos,
    busy: Nanos,
    runnable: u64,
    delay: Nanos,
    delay_samples: u64,
}

impl Sampler {
    /// The load over the `elapsed` time up to `now`. The next interval starts there.
    pub(super) fn take(&mut self, worker: &WorkerShared, now: Nanos, elapsed: Nanos) -> Load {
        let counters = &worker.counters;
        // A worker in a long job records nothing until it ends, so its time so far is added here.
        // Read in this order, a period that ends meanwhile is missed for now, not counted twice.
        let busy = counters.busy.get();
        let ongoing =
            if worker.status.activity() == Activity::Busy { worker.status.age(now) } else { 0 };
        let unseen = (busy + ongoing).saturating_sub(self.credited);
        let (before, credited) = (*self, self.credited + unseen);
        *self = Sampler {
            credited,
            busy,
            runnable: counters.runnable.get(),
            delay: worker.delays.sum.get(),
            delay_samples: worker.delays.count(),
        };

        let utilization = unseen.min(elapsed) as f64 / elapsed.max(1) as f64;
        let recorded = busy - before.busy;
        let weighted = self.runnable.wrapping_sub(before.runnable) as f64
            + ongoing.min(elapsed) as f64 * (1 + worker.waiting()) as f64;
        let depth = weighted / (recorded + ongoing.min(elapsed)).max(1) as f64;
        let mut load = Load::new(utilization, utilization * depth.max(1.0));
        let delay = self
            .delay
            .wrapping_sub(before.delay)
            .checked_div(self.delay_samples - before.delay_samples);
        load.queue_delay = Duration::from_nanos(delay.unwrap_or(0));
        load
    }
}
