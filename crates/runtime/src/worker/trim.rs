//! When a worker frees the stacks, lanes and buffers that a burst has left it with.

use super::Worker;
use crate::sys::clock::{MICROSECOND, MILLISECOND, Nanos};
use crate::sys::heap::Shrink;

/// What has gone unused from one trim to the next is freed.
const TRIM_PERIOD: Nanos = 100 * MILLISECOND;
/// A large surplus is freed in batches, and the worker runs other work in between.
const BETWEEN_BATCHES: Nanos = 100 * MICROSECOND;
/// Fewer turns than this cannot have grown any buffer, so they do not make a worker wake to trim.
const TURNS_IN_A_BURST: u64 = 1024;

#[derive(Default)]
pub(super) struct TrimSchedule {
    pub(super) next: Nanos,
    turns_at_last: u64,
}

impl Worker {
    pub(super) fn needs_trim(&self) -> bool {
        self.turns - self.trims.turns_at_last >= TURNS_IN_A_BURST
            || self.fibers.needs_trim()
            || self.outbox.needs_trim()
    }

    /// The controller's thread then returns the memory to the kernel.
    #[cold]
    pub(super) fn trim(&mut self, now: Nanos) {
        let (is_needed, is_done) = (self.needs_trim(), self.fibers.trim());
        let next = now + if is_done { TRIM_PERIOD } else { BETWEEN_BATCHES };
        self.trims = TrimSchedule { next, turns_at_last: self.turns };
        if is_needed {
            self.ready.shrink();
            self.background.shrink();
            self.wakers.shrink();
            self.inbound.shrink_buffers();
            self.thief.shrink_buffers();
            if is_done {
                self.outbox.trim();
            }
        }
    }
}
