//! Counting the guards that a thread holds, so that it is not unwound out of a critical section.
//!
//! The count is in the word that held the thread's entry point, which it does not need once it has started (C12):
//!
//! ```text
//! | count | OVERDUE | IS_COUNT |
//! ```
//!
//! Only the thread itself touches that word. A guard that is dropped elsewhere is counted in its [annex](super::annex).

use scopeguard::guard;

use super::current::{self, Current};
use super::{Context, ContextId, WakeReasons, Woken, annex};
use crate::sys::atomics::MODELLED;

/// It is clear in an entry point's address, which stands for a count of zero.
const IS_COUNT: isize = 1;
/// An interrupt has been held back.
const OVERDUE: isize = 2;
const GUARD: isize = 4;

impl Context {
    #[inline(always)]
    fn guard_word(&self) -> isize {
        // loom runs all of a model's threads on one kernel thread, so they share a context.
        if MODELLED {
            return 0;
        }
        // SAFETY: C12.
        self.job.with(|job| unsafe { (&raw const (*job).entry).cast::<isize>().read() })
    }

    /// Takes its guards out of the annex, as its work ends.
    #[inline(always)]
    pub(super) fn forget_guards(&'static self) {
        #[cold]
        fn forget(id: ContextId) {
            annex::with(id, |it| (it.guards_dropped, it.awaits_guards) = (0, false));
        }
        let word = self.guard_word();
        if word & IS_COUNT != 0 && word != IS_COUNT {
            forget(ContextId::of(self));
        }
    }

    /// Replaces the word, and returns what it was. It is for the thread that this context is running, and so never for a task.
    #[inline(always)]
    fn change_guards(&self, change: impl FnOnce(isize) -> isize) -> isize {
        // SAFETY: C12.
        self.job.with_mut(|job| unsafe {
            let word = (&raw mut (*job).entry).cast::<isize>();
            word.replace(change(if *word & IS_COUNT == 0 { IS_COUNT } else { *word }))
        })
    }
}

impl Current {
    /// Counts a guard, and returns who must be told of its drop. A task is never unwound, so it counts none.
    #[inline(always)]
    pub(crate) fn count_guard(self) -> Option<ContextId> {
        (!MODELLED && !self.is_task()).then(|| {
            self.context().change_guards(|word| word + GUARD);
            self.id()
        })
    }

    /// It may count guards that other threads have dropped.
    pub(crate) fn may_hold_guards(self) -> bool {
        let word = self.context().guard_word();
        word & IS_COUNT != 0 && word >= GUARD
    }

    /// If it does, and `is_overdue`, then the drop of the last will wake it, or make [`is_overdue`](Self::is_overdue) true.
    pub(crate) fn holds_guards(self, is_overdue: bool) -> bool {
        self.may_hold_guards() && {
            let dropped = annex::with(self.id(), |it| {
                it.awaits_guards |= is_overdue;
                std::mem::take(&mut it.guards_dropped)
            });
            self.context().change_guards(|word| {
                (word - dropped * GUARD) | (isize::from(is_overdue) * OVERDUE)
            });
            self.may_hold_guards()
        }
    }

    /// Whether it has dropped its last guard since an interrupt was held back.
    pub(crate) fn is_overdue(self) -> bool {
        self.context().guard_word() == IS_COUNT | OVERDUE
    }

    pub(crate) fn clear_overdue(self) {
        if self.is_overdue() {
            self.context().change_guards(|_| IS_COUNT);
            annex::with(self.id(), |it| it.awaits_guards = false);
        }
    }

    /// Runs `body` as if the caller, which is not a task, held none of its present guards.
    #[inline(always)]
    pub(crate) fn without_guards<R>(self, body: impl FnOnce() -> R) -> R {
        let context = self.context();
        let restore =
            |held: isize| _ = context.change_guards(|word| (word + (held & -GUARD)) | OVERDUE);
        let _held =
            self.may_hold_guards().then(|| guard(context.change_guards(|_| IS_COUNT), restore));
        body()
    }
}

impl ContextId {
    /// Undoes a [`count_guard`](Current::count_guard), on any thread. Returns the holder, if that has woken it.
    #[inline(always)]
    pub(crate) fn uncount_guard(self) -> Option<Woken> {
        #[cold]
        #[inline(never)]
        fn elsewhere(holder: ContextId) -> Option<Woken> {
            let is_awaited = !holder.is_finished()
                && annex::with(holder, |it| {
                    it.guards_dropped += 1;
                    std::mem::take(&mut it.awaits_guards)
                });
            is_awaited.then(|| holder.wake(WakeReasons::ALL))?
        }
        if current::existing().is_none_or(|caller| caller.id() != self) {
            return elsewhere(self);
        }
        self.context.change_guards(|word| word - GUARD);
        None
    }
}
