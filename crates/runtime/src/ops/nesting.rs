//! Scheduling work that its spawner waits for: the second half of a `join`, and trees of threads.

use std::ptr::NonNull;
use std::sync::atomic::Ordering::Relaxed;

use super::local::{WorkerLocal, borrow_local};
use crate::context::{Runnable, SchedFlags};
use crate::queue::{Fork, ForkSlot};
use crate::sched::{BACKLOG, Mailbox};

/// With this many of its threads blocked in joins, a worker is probably walking a tree. From then on it
/// keeps new threads to itself and goes depth first, unless it is short of work.
const MANY_JOINERS: usize = 32;

/// A half that other workers may steal.
pub(crate) struct Offer {
    half: NonNull<Fork>,
    /// `None` if it was made a thread at once.
    slot: Option<ForkSlot<'static>>,
}

/// # Safety
/// H3, and the caller is a thread on a worker.
#[inline(always)]
#[allow(unsafe_code)]
pub(crate) unsafe fn offer(half: NonNull<Fork>) -> Offer {
    let mut local = borrow_local().expect("a thread runs on a worker");
    let forks = &local.mailbox.forks;
    // SAFETY: H3, by the caller's promise.
    let Some((slot, is_only)) = (unsafe { forks.push(half) }) else {
        // SAFETY: H3; nobody else has seen it.
        local.queue_half(unsafe { forks.make_thread(half) });
        return Offer { half, slot: None };
    };
    if is_only {
        // The upkeep deals with the halves that are left when the turn ends.
        local.shared.request_upkeep();
        local.call_for_help();
    }
    Offer { half, slot: Some(slot) }
}

impl Offer {
    /// Returns whether the half belongs to the caller again.
    #[inline(always)]
    pub(crate) fn take_back(self) -> bool {
        let Some(slot) = self.slot else { return false };
        // The caller may be on another worker by now, or in a forked child.
        borrow_local().inspect(|local| local.mailbox.forks.pop());
        slot.take_back(self.half)
    }
}

/// Counts a thread as blocked in a join, until it is dropped.
pub(crate) struct Joining(Option<&'static Mailbox>);

/// Call it when the caller is about to block until other threads end.
#[inline(never)]
pub(crate) fn begin_join() -> Joining {
    Joining(borrow_local().map(|mut local| {
        if local.ready.is_mixed() {
            local.ready.confirm_nested();
        }
        local.mailbox.joiners.fetch_add(1, Relaxed);
        local.mailbox
    }))
}

impl Drop for Joining {
    #[inline]
    fn drop(&mut self) {
        self.0.inspect(|mailbox| _ = mailbox.joiners.fetch_sub(1, Relaxed));
    }
}

impl WorkerLocal {
    #[inline(always)]
    pub(crate) fn has_many_joiners(&self) -> bool {
        self.mailbox.joiners.load(Relaxed) >= MANY_JOINERS
    }

    /// Whether a new thread should stay here, and be [nested](Self::nest).
    #[cold]
    pub(super) fn should_nest(&self, flags: SchedFlags) -> bool {
        let classes = self.layout.classes;
        !flags.has(SchedFlags::BOUND)
            && classes.belongs_here(flags)
            && !classes.is_background(flags)
            && self.ready.len() >= BACKLOG
    }

    #[cold]
    pub(super) fn nest(&mut self, thread: Runnable) {
        let level = self.layout.classes.level_of(thread.flags());
        self.ready.push_nested(thread, level, true);
        self.shared.request_upkeep();
    }

    /// Queues a new thread ahead of older work. The newest runs first there, so it does that only if nothing
    /// else is ahead, which could then wait for ever.
    #[inline(never)]
    pub(super) fn keep_continuation(&mut self, thread: Runnable) {
        let (classes, flags) = (self.layout.classes, thread.flags());
        if self.ready.is_mixed() || self.ready.is_empty() || classes.is_background(flags) {
            self.keep(thread);
        } else {
            self.ready.push_nested(thread, classes.level_of(flags), false);
        }
    }

    #[cold]
    fn queue_half(&mut self, thread: Runnable) {
        let (classes, flags) = (self.layout.classes, thread.flags());
        if classes.belongs_here(flags) && !classes.is_background(flags) {
            self.ready.push_nested(thread.spread(), classes.level_of(flags), false);
        } else {
            self.admit(thread);
        }
    }

    /// Call it at the first upkeep after a turn. The next turn must find no halves and no tentative
    /// threads but its own.
    #[inline(always)]
    pub(crate) fn settle_nested(&mut self) {
        #[cold]
        #[inline(never)]
        fn settle(local: &mut WorkerLocal) {
            local.ready.withdraw_tentative();
            local.mailbox.forks.take_all(|thread| local.queue_half(thread));
        }
        if self.ready.is_mixed() || self.mailbox.forks.is_in_use() {
            settle(self);
        }
    }
}
