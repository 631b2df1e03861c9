//! When a worker frees the stacks, lanes and buffers that a burst has left it with.

use crate::sys::clock::{MICROSECOND, MILLISECOND, Nanos};

/// What has gone unused from one trim to the next is freed.
const PERIOD: Nanos = 100 * MILLISECOND;
/// A large surplus is freed in batches, and the worker runs other work in between.
const BETWEEN_BATCHES: Nanos = 100 * MICROSECOND;
/// Fewer turns than this cannot have grown any buffer, so they do not make a worker wake to trim.
const TURNS_IN_A_BURST: u64 = 1024;

#[derive(Default)]
pub(super) struct TrimSchedule {
    next: Nanos,
    turns_at_last: u64,
}

impl TrimSchedule {
    #[inline(always)]
    pub(super) fn is_due(&self, now: Nanos) -> bool {
        now >= self.next
    }

    pub(super) fn next(&self) -> Nanos {
        self.next
    }

    pub(super) fn has_seen_burst(&self, turns: u64) -> bool {
        turns - self.turns_at_last >= TURNS_IN_A_BURST
    }

    /// Records a trim, which `is_done` unless it has more batches to free.
    pub(super) fn record(&mut self, now: Nanos, turns: u64, is_done: bool) {
        (self.next, self.turns_at_last) =
            (now + if is_done { PERIOD } else { BETWEEN_BATCHES }, turns);
    }
}
