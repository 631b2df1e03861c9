//! A worker's runnable work of one priority, in the order in which it became runnable.
//!
//! Movable work is in a queue that other workers can steal from, and bound work in a private one
//! that needs no atomics. To keep one order across the two, each bound entry records how much
//! movable work was pushed before it.

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;

use super::{QueueOwner, StealQueue};
use crate::context::{Runnable, SchedFlags};
use crate::sys::atomics::out_of_line;
use crate::sys::heap::Shrink;

/// A bound entry's context is prefetched this many turns ahead, since another core may have written
/// to it last.
const PREFETCH_DISTANCE: usize = 3;

pub(crate) struct RunQueue {
    movable: QueueOwner,
    /// The oldest bound entry. Keeping it out of `more_bound` makes short queues cheap.
    first_bound: Option<BoundEntry>,
    more_bound: VecDeque<BoundEntry>,
    /// How many bound entries have ever been taken.
    bound_taken: u64,
}

struct BoundEntry {
    runnable: Runnable,
    /// The tail of the movable queue when this was pushed. Entries before that position run first.
    movable_before: u64,
}

impl RunQueue {
    pub(crate) fn new() -> RunQueue {
        RunQueue {
            movable: QueueOwner::new(),
            first_bound: None,
            more_bound: VecDeque::new(),
            bound_taken: 0,
        }
    }

    pub(crate) fn stealable(&self) -> Arc<StealQueue> {
        Arc::clone(self.movable.queue())
    }

    /// Queues `runnable`. If it is movable, returns the length of the movable queue, and otherwise
    /// zero.
    #[inline(always)]
    pub(crate) fn push(&mut self, runnable: Runnable) -> usize {
        if !runnable.flags().has(SchedFlags::BOUND) {
            return self.movable.push(runnable);
        }
        let entry = BoundEntry { runnable, movable_before: self.movable.tail() };
        match &mut self.first_bound {
            Some(_) => self.more_bound.push_back(entry),
            empty => *empty = Some(entry),
        }
        0
    }

    #[inline(always)]
    pub(crate) fn pop(&mut self) -> Option<Runnable> {
        let Some(first) = &self.first_bound else { return self.movable.pop() };
        self.movable.pop_before(first.movable_before).or_else(|| {
            self.bound_taken += 1;
            let second = self.more_bound.pop_front();
            if let Some(soon) = self.more_bound.get(PREFETCH_DISTANCE) {
                soon.runnable.prefetch();
            }
            mem::replace(&mut self.first_bound, second).map(|first| first.runnable)
        })
    }

    /// Pushes `bound`, which must be bound work, and pops the oldest work, as a yield does.
    #[inline(always)]
    pub(crate) fn rotate(&mut self, bound: Runnable) -> Runnable {
        // With only bound work waiting, and at most one piece of it, this is a swap.
        if self.more_bound.is_empty() && self.movable.is_known_empty() {
            self.bound_taken += 1;
            let Some(first) = &mut self.first_bound else { return bound };
            return mem::replace(&mut first.runnable, bound);
        }
        out_of_line();
        self.push(bound);
        self.pop().expect("one was just added")
    }

    /// Frees what a burst has left unused.
    pub(crate) fn shrink(&mut self) {
        self.movable.shrink();
        self.more_bound.shrink();
    }

    pub(crate) fn pop_movable(&mut self) -> Option<Runnable> {
        self.movable.pop()
    }

    #[inline(always)]
    pub(crate) fn movable_len(&self) -> usize {
        self.movable.queue().len()
    }

    #[inline(always)]
    pub(crate) fn len(&self) -> usize {
        self.bound_len() + self.movable_len()
    }

    #[inline(always)]
    pub(crate) fn is_empty(&self) -> bool {
        self.len() == 0
    }

    fn bound_len(&self) -> usize {
        usize::from(self.first_bound.is_some()) + self.more_bound.len()
    }

    /// How much work has ever been queued.
    pub(crate) fn added(&self) -> u64 {
        self.movable.tail() + self.bound_taken + self.bound_len() as u64
    }
}
