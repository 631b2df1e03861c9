//! Returns to the kernel the memory that workers have freed after a burst. The sampler does this,
//! because the system calls would hold up a worker for too long.

use crate::context;
use crate::stack::StackPool;
use crate::sys::clock::{MILLISECOND, Nanos};
use crate::sys::heap;

/// The longest that one tick spends on stacks, so that samples still come in time.
const TIME_PER_TICK: Nanos = 2 * MILLISECOND;
/// The heap is trimmed once nothing has been freed for this long, so that one burst needs one trim.
const HEAP_SETTLED_AFTER: Nanos = 20 * MILLISECOND;

#[derive(Default)]
pub(super) struct Reclaimer {
    /// The count of freed bytes, and when it last changed.
    freed: usize,
    freed_at: Nanos,
}

impl Reclaimer {
    /// Returns true if there is more to do at once.
    pub(super) fn step(&mut self, stacks: &StackPool, now: Nanos) -> bool {
        if !stacks.trim(now, now + TIME_PER_TICK) {
            return true;
        }
        if std::mem::replace(&mut self.freed, heap::freed()) != self.freed {
            self.freed_at = now;
        } else if heap::needs_trim() && now >= self.freed_at + HEAP_SETTLED_AFTER {
            heap::trim();
        }
        false
    }

    /// Call it when the runtime is idle. Returns whether all that can be returned has been.
    pub(super) fn is_done(&self, stacks: &StackPool) -> bool {
        context::trim_pool();
        !stacks.needs_trim() && !heap::needs_trim()
    }
}
