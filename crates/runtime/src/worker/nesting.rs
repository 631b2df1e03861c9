//! Queueing work that its spawner waits for: the second half of a `join`, and trees of threads.

use std::sync::atomic::Ordering::Relaxed;

use super::Worker;
use crate::context::{Runnable, SchedFlags};
use crate::sched::BACKLOG;

/// With this many of its threads blocked in joins, a worker is probably walking a tree. From then on it
/// keeps new threads to itself and goes depth first, unless it is short of work.
const MANY_JOINERS: usize = 32;

impl Worker {
    #[inline]
    pub(crate) fn has_many_joiners(&self) -> bool {
        self.mailbox.joiners.load(Relaxed) >= MANY_JOINERS
    }

    /// Whether a new thread should stay here, and be [nested](Self::nest).
    #[cold]
    pub(crate) fn should_nest(&self, flags: SchedFlags) -> bool {
        !flags.has(SchedFlags::BOUND)
            && self.layout.classes.is_ready_here(flags)
            && self.ready.len() >= BACKLOG
    }

    #[cold]
    pub(crate) fn nest(&mut self, thread: Runnable) {
        let level = self.layout.classes.level_of(thread.flags());
        self.ready.push_nested(thread, level, true);
        self.shared.request_upkeep();
    }

    /// Queues a new thread ahead of older work. The newest runs first there, so it does that only if nothing
    /// else is ahead, which could then wait for ever.
    #[inline(never)]
    pub(crate) fn keep_continuation(&mut self, thread: Runnable) {
        let (classes, flags) = (self.layout.classes, thread.flags());
        if self.ready.is_mixed() || self.ready.is_empty() || classes.is_background(flags) {
            self.keep(thread);
        } else {
            self.ready.push_nested(thread, classes.level_of(flags), false);
        }
    }

    #[cold]
    pub(crate) fn queue_half(&mut self, thread: Runnable) {
        let (classes, flags) = (self.layout.classes, thread.flags());
        if classes.is_ready_here(flags) {
            self.ready.push_nested(thread.spread(), classes.level_of(flags), false);
        } else {
            self.admit(thread);
        }
    }

    /// Call it at the first upkeep after a turn. The next turn must find no halves and no tentative
    /// threads but its own.
    #[inline]
    pub(super) fn settle_nested(&mut self) {
        #[cold]
        #[inline(never)]
        fn settle(worker: &mut Worker) {
            worker.ready.withdraw_tentative();
            worker.mailbox.forks.take_all(|thread| worker.queue_half(thread));
        }
        if self.ready.is_mixed() || self.mailbox.forks.is_in_use() {
            settle(self);
        }
    }
}
