//! Choosing a worker by the power of two choices.

use super::{Activity, LONG_JOB, WorkerShared};
use crate::context::WorkerId;
use crate::sys::clock::Nanos;

/// A worker with this much waiting is full, as far as `try_spawn` is concerned.
pub(crate) const FULL: usize = 256;
/// A job that has run long already counts as this many.
const LONG_JOB_WEIGHT: usize = 4;

/// Two different candidates, or the only one twice.
#[inline(always)]
pub(crate) fn two_choices(
    candidates: &[WorkerId],
    ticket: impl FnOnce() -> u64,
) -> (WorkerId, WorkerId) {
    match *candidates {
        [only] => (only, only),
        [first, second] => (first, second),
        _ => {
            // Consecutive tickets spread evenly under a multiplication by the golden ratio.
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
pub(crate) struct Reading {
    pub(crate) waiting: usize,
    /// What the job that it is running counts as.
    running: usize,
}

impl Reading {
    /// Costs a cache miss or two.
    pub(crate) fn of(worker: &WorkerShared, now: Nanos) -> Reading {
        let running = match worker.status.activity() {
            Activity::Idle => 0,
            _ if worker.status.age(now) >= LONG_JOB => LONG_JOB_WEIGHT,
            Activity::Busy => 1,
            Activity::Background => 0,
        };
        Reading { waiting: worker.status.waiting() + worker.mailbox.len(), running }
    }

    /// Counts the messages in the reader's own lane, less those that it has only just sent. A
    /// message keeps its slot while it has its first turn, so it may be counted as running too.
    pub(crate) fn add_lane(&mut self, in_lane: usize, just_sent: usize) {
        self.waiting += in_lane.saturating_sub(just_sent);
        self.running = self.running.saturating_sub(just_sent);
    }

    #[inline(always)]
    pub(crate) fn load(self) -> usize {
        self.waiting + self.running
    }
}
