//! Threads that a blocked thread is waiting to join. They run newest first, so that a tree of threads
//! is walked depth first, and needs stacks only for its depth.
//!
//! A thread does not say beforehand whether it will join what it spawns. So its spawns are *tentative*
//! until its turn ends. If it has not blocked in a join by then, they go to the ordinary queue.
//!
//! A thread that spawns and joins in a loop would keep the older ones waiting for ever. Its turns come from the
//! ordinary queue, so now and then what such a turn has added goes to the bottom.

use std::collections::VecDeque;
use std::mem;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use crate::context::Runnable;
use crate::sys::atomics::lock;
use crate::sys::heap::Shrink;

/// One in this many turns from the ordinary queue puts its threads at the bottom.
const TURNS_PER_SINKING: u64 = 256;

/// The side that other threads can reach.
#[derive(Default)]
pub(super) struct NestedStack {
    /// The next to run is at the back.
    threads: Mutex<VecDeque<Runnable>>,
    len: AtomicUsize,
}

impl NestedStack {
    fn edit<R>(&self, edit: impl FnOnce(&mut VecDeque<Runnable>) -> R) -> R {
        let mut threads = lock(&self.threads);
        let result = edit(&mut threads);
        self.len.store(threads.len(), Relaxed);
        result
    }

    pub(super) fn len(&self) -> usize {
        self.len.load(Relaxed)
    }

    /// Takes the oldest, which is nearest to the root. Where there are many, it takes a few.
    pub(super) fn steal(&self, most: usize, taken: &mut Vec<Runnable>) {
        self.edit(|threads| taken.extend(threads.drain(..threads.len().div_ceil(16).min(most))));
    }
}

#[derive(Default)]
pub(super) struct Nested {
    pub(super) stack: Arc<NestedStack>,
    /// How many of the newest are tentative, unless they have been stolen.
    tentative: usize,
    /// How many the present turn has added, and whether it came from this stack itself.
    fresh: usize,
    is_own_turn: bool,
    /// How many turns from the ordinary queue have added some.
    other_turns: u64,
    /// How many have ever been added.
    pub(super) added: u64,
}

impl Nested {
    pub(super) fn push(&mut self, thread: Runnable, is_tentative: bool) {
        self.stack.edit(|threads| threads.push_back(thread));
        self.tentative += usize::from(is_tentative);
        self.fresh += 1;
        self.added += 1;
    }

    pub(super) fn pop(&mut self) -> Option<Runnable> {
        self.is_own_turn = self.stack.len() > 0;
        self.is_own_turn.then(|| self.stack.edit(VecDeque::pop_back))?
    }

    /// Call it before choosing the next turn.
    pub(super) fn end_turn(&mut self) {
        let (fresh, is_own_turn) = (mem::take(&mut self.fresh), mem::take(&mut self.is_own_turn));
        if fresh > 0 && !is_own_turn {
            self.other_turns += 1;
            if self.other_turns.is_multiple_of(TURNS_PER_SINKING) {
                self.stack.edit(|threads| threads.rotate_right(fresh.min(threads.len())));
            }
        }
    }

    /// Keeps the tentative threads, to run in the order in which they were spawned.
    pub(super) fn confirm(&mut self) {
        self.take_tentative(|threads, first| {
            (0..(threads.len() - first) / 2)
                .for_each(|at| threads.swap(first + at, threads.len() - 1 - at));
        });
    }

    /// Passes the tentative threads to `requeue`, oldest first.
    pub(super) fn withdraw(&mut self, requeue: impl FnMut(Runnable)) {
        self.fresh = self.fresh.saturating_sub(self.tentative);
        self.take_tentative(|threads, first| threads.drain(first..).for_each(requeue));
    }

    /// `act` is given the index of the first.
    fn take_tentative(&mut self, act: impl FnOnce(&mut VecDeque<Runnable>, usize)) {
        if let count @ 1.. = mem::take(&mut self.tentative) {
            self.stack.edit(|threads| act(threads, threads.len().saturating_sub(count)));
        }
    }

    pub(super) fn shrink(&mut self) {
        self.stack.edit(Shrink::shrink);
    }
}
