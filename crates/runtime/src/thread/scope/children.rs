//! The threads of a scope, kept only so that they can be cancelled.

use std::sync::Mutex;

use crate::context::ContextId;
use crate::ops::interrupt;
use crate::sys::atomics::lock;

/// A scope with no more threads than this allocates nothing.
const INLINE: usize = 8;

#[derive(Default)]
pub(super) struct Children(Mutex<List>);

#[derive(Default)]
struct List {
    first: [Option<ContextId>; INLINE],
    more: Vec<ContextId>,
    /// Those that were started under a guard, which they may borrow or own, each with the least cause that cancels it.
    guarded: Vec<(ContextId, Cause)>,
    cancelled_for: Option<Cause>,
}

/// Why a scope cancels its threads. Each cause reaches more of them than the last.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Cause {
    MissingPart,
    /// So the parent holds no guard.
    ParentInterrupted,
    Panic,
}

impl Children {
    #[cold]
    pub(super) fn add_guarded(&self, thread: ContextId, least: Cause) {
        let mut list = lock(&self.0);
        if list.cancelled_for >= Some(least) {
            drop(list);
            return interrupt::cancel(thread);
        }
        push_pruning(&mut list.guarded, (thread, least), |it| it.0);
    }

    pub(super) fn add(&self, thread: ContextId) {
        let mut list = lock(&self.0);
        if list.cancelled_for.is_some() {
            drop(list);
            interrupt::cancel(thread);
        } else if let Some(free) = list.first.iter_mut().find(|slot| slot.is_none()) {
            *free = Some(thread);
        } else {
            push_pruning(&mut list.more, thread, |it| *it);
        }
    }

    #[cold]
    pub(super) fn cancel(&self, cause: Cause) {
        let mut list = lock(&self.0);
        let List { first, mut more, mut guarded, cancelled_for } = std::mem::take(&mut *list);
        more.extend(guarded.extract_if(.., |it| it.1 <= cause).map(|it| it.0));
        (list.guarded, list.cancelled_for) = (guarded, cancelled_for.max(Some(cause)));
        drop(list);
        first.into_iter().flatten().chain(more).for_each(interrupt::cancel);
    }
}

/// A scope may last as long as its program, so threads that have ended are dropped from time to time.
fn push_pruning<T>(all: &mut Vec<T>, new: T, thread_of: impl Fn(&T) -> ContextId) {
    if all.len() == all.capacity() && all.len() >= 1024 {
        all.retain(|it| !thread_of(it).is_finished());
        all.reserve(all.len());
    }
    all.push(new);
}
