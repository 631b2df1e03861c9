//! A worker's runnable work of one priority, in the order in which it became runnable.
//!
//! Movable work lies in a queue that thieves can reach, and pinned work in a private one that
//! needs no atomics. Each pinned entry notes how much movable work came before it.

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;

use super::{QueueOwner, StealQueue};
use crate::context::{Runnable, SchedFlags};
use crate::sys::atomics::out_of_line;

/// Pinned work is fetched this many turns ahead, since another core may have written it.
const PREFETCH_DISTANCE: usize = 3;

pub(crate) struct RunQueue {
    movable: QueueOwner,
    /// The oldest pinned entry. Keeping it out of the ring makes short queues cheap.
    first_pinned: Option<Pinned>,
    more_pinned: VecDeque<Pinned>,
    pinned_taken: u64,
}

struct Pinned {
    runnable: Runnable,
    movable_before: u64,
}

/// The place that a newcomer would have taken in a queue.
#[derive(Clone, Copy)]
pub(crate) struct Position {
    movable: u64,
    pinned: u64,
}

impl RunQueue {
    pub(crate) fn new() -> RunQueue {
        RunQueue {
            movable: QueueOwner::new(),
            first_pinned: None,
            more_pinned: VecDeque::new(),
            pinned_taken: 0,
        }
    }

    pub(crate) fn stealable(&self) -> Arc<StealQueue> {
        Arc::clone(self.movable.queue())
    }

    /// Returns how much movable work waits, if this added to it, and otherwise zero.
    #[inline(always)]
    pub(crate) fn push(&mut self, runnable: Runnable) -> usize {
        if !runnable.flags().has(SchedFlags::BOUND) {
            return self.movable.push(runnable);
        }
        let entry = Pinned { runnable, movable_before: self.movable.tail() };
        match &mut self.first_pinned {
            Some(_) => self.more_pinned.push_back(entry),
            vacancy => *vacancy = Some(entry),
        }
        0
    }

    #[inline(always)]
    pub(crate) fn pop(&mut self) -> Option<Runnable> {
        let Some(first) = &self.first_pinned else { return self.movable.pop() };
        self.movable.pop_before(first.movable_before).or_else(|| {
            self.pinned_taken += 1;
            let second = self.more_pinned.pop_front();
            if let Some(soon) = self.more_pinned.get(PREFETCH_DISTANCE) {
                soon.runnable.prefetch();
            }
            mem::replace(&mut self.first_pinned, second).map(|first| first.runnable)
        })
    }

    /// Adds pinned work and takes the oldest work.
    #[inline(always)]
    pub(crate) fn rotate(&mut self, pinned: Runnable) -> Runnable {
        // With only pinned work waiting, and at most one piece of it, this is a swap.
        if self.more_pinned.is_empty() && self.movable.is_known_empty() {
            self.pinned_taken += 1;
            let Some(first) = &mut self.first_pinned else { return pinned };
            return mem::replace(&mut first.runnable, pinned);
        }
        out_of_line();
        self.push(pinned);
        self.pop().expect("one was just added")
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
        self.pinned_len() + self.movable_len()
    }

    #[inline(always)]
    pub(crate) fn is_empty(&self) -> bool {
        self.len() == 0
    }

    #[inline(always)]
    fn pinned_len(&self) -> usize {
        usize::from(self.first_pinned.is_some()) + self.more_pinned.len()
    }

    pub(crate) fn end(&self) -> Position {
        Position {
            movable: self.movable.tail(),
            pinned: self.pinned_taken + self.pinned_len() as u64,
        }
    }

    /// Whether all that was ahead of `place` has left.
    pub(crate) fn has_reached(&self, place: Position) -> bool {
        self.movable.head() >= place.movable && self.pinned_taken >= place.pinned
    }
}
