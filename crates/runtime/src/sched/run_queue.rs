//! A worker's runnable work of one priority, in the order in which it became runnable.
//!
//! Movable work lies in a queue that thieves can reach, and pinned work in a private one that
//! needs no atomics. Each pinned entry notes how much movable work came before it.

use std::collections::VecDeque;
use std::sync::Arc;

use crate::context::{Runnable, Traits};
use crate::handoff::{QueueOwner, StealQueue};

pub(super) struct RunQueue {
    movable: QueueOwner,
    pinned: VecDeque<(Runnable, u64)>,
    pinned_taken: u64,
}

/// The place that a newcomer would have taken in a queue.
#[derive(Clone, Copy)]
pub(super) struct Place {
    movable: u64,
    pinned: u64,
}

impl RunQueue {
    pub(super) fn new() -> RunQueue {
        RunQueue { movable: QueueOwner::new(), pinned: VecDeque::new(), pinned_taken: 0 }
    }

    pub(super) fn stealable(&self) -> Arc<StealQueue> {
        Arc::clone(self.movable.queue())
    }

    /// Returns how much movable work waits, if this added to it, and otherwise zero.
    #[inline(always)]
    pub(super) fn push(&mut self, runnable: Runnable) -> usize {
        if !runnable.traits().has(Traits::PINNED) {
            return self.movable.push(runnable);
        }
        self.pinned.push_back((runnable, self.movable.tail()));
        0
    }

    #[inline(always)]
    pub(super) fn pop(&mut self) -> Option<Runnable> {
        let older = self.pinned.front().map_or(u64::MAX, |&(_, movable_before)| movable_before);
        self.movable.pop_before(older).or_else(|| {
            let (runnable, _) = self.pinned.pop_front()?;
            self.pinned_taken += 1;
            Some(runnable)
        })
    }

    pub(super) fn pop_movable(&mut self) -> Option<Runnable> {
        self.movable.pop_before(u64::MAX)
    }

    #[inline(always)]
    pub(super) fn movable_len(&self) -> usize {
        self.movable.queue().len()
    }

    #[inline(always)]
    pub(super) fn len(&self) -> usize {
        self.pinned.len() + self.movable_len()
    }

    #[inline(always)]
    pub(super) fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub(super) fn end(&self) -> Place {
        Place { movable: self.movable.tail(), pinned: self.pinned_taken + self.pinned.len() as u64 }
    }

    /// Whether all that was ahead of `place` has left.
    pub(super) fn has_reached(&self, place: Place) -> bool {
        self.movable.head() >= place.movable && self.pinned_taken >= place.pinned
    }
}
