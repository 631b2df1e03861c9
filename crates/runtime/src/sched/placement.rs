//! Choosing a worker for new work: pick two at random, and take the less loaded.

use super::{Activity, STUCK, WorkerShared};
use crate::context::WorkerId;
use crate::sys::clock::Nanos;

/// This much movable work waiting on one worker is worth waking another for.
pub(crate) const BACKLOG: usize = 4;
/// A worker with this much waiting is full, as far as `try_spawn` is concerned.
pub(crate) const FULL: usize = 256;

/// Two different candidates, or the only one twice. `ticket` is a counter that seeds the choice.
#[inline]
pub(crate) fn two_choices(
    candidates: &[WorkerId],
    ticket: impl FnOnce() -> u64,
) -> (WorkerId, WorkerId) {
    match *candidates {
        [only] => (only, only),
        [first, second] => (first, second),
        _ => {
            // Fibonacci hashing: it spreads consecutive numbers evenly, for one multiplication.
            let random = ticket().wrapping_mul(0x9E37_79B9_7F4A_7C15);
            let scale = |bits: u32, bound: usize| ((u64::from(bits) * bound as u64) >> 32) as usize;
            let count = candidates.len();
            let first = scale((random >> 32) as u32, count);
            let second = (first + 1 + scale((random >> 8) as u32, count - 1)) % count;
            (candidates[first], candidates[second])
        }
    }
}

/// A worker's load at one moment.
#[derive(Clone, Copy, Default)]
pub(crate) struct LoadReading {
    pub(crate) waiting: usize,
    /// The weight of the work that it is running.
    running: usize,
}

impl LoadReading {
    /// Reads another core's memory, so it costs a cache miss or two.
    pub(crate) fn of(worker: &WorkerShared, now: Nanos) -> LoadReading {
        let running = match worker.status.activity() {
            Activity::Idle => 0,
            // A turn that has run long will probably go on.
            _ if worker.status.is_busy_for(STUCK, now) => BACKLOG,
            Activity::Busy => 1,
            Activity::Background | Activity::Callbacks => 0,
        };
        LoadReading { waiting: worker.status.waiting() + worker.mailbox.len(), running }
    }

    /// Adds the messages in the caller's own lane to this worker. Those that were `just_sent` are
    /// no sign of a backlog, so they are left out. They are taken off `running` too, because a
    /// message keeps its slot during its first turn, and so may have been counted both ways.
    pub(crate) fn add_lane(&mut self, in_lane: usize, just_sent: usize) {
        self.waiting += in_lane.saturating_sub(just_sent);
        self.running = self.running.saturating_sub(just_sent);
    }

    pub(crate) fn load(self) -> usize {
        self.waiting + self.running
    }
}
