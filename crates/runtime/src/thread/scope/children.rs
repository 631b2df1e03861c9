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
    are_cancelled: bool,
}

impl Children {
    pub(super) fn add(&self, thread: ContextId) {
        let mut list = lock(&self.0);
        if list.are_cancelled {
            drop(list);
            interrupt::cancel(thread);
        } else if let Some(free) = list.first.iter_mut().find(|slot| slot.is_none()) {
            *free = Some(thread);
        } else {
            let more = &mut list.more;
            // A scope may last as long as its program.
            if more.len() == more.capacity() && more.len() >= 1024 {
                more.retain(|thread| !thread.is_finished());
                more.reserve(more.len());
            }
            more.push(thread);
        }
    }

    /// Cancels them all, and any that are added later.
    #[cold]
    pub(super) fn cancel(&self) {
        let cancelled = List { are_cancelled: true, ..List::default() };
        let List { first, more, .. } = std::mem::replace(&mut *lock(&self.0), cancelled);
        first.into_iter().flatten().chain(more).for_each(interrupt::cancel);
    }
}
