//! All of a worker's runnable work that counts as load, and the order in which it runs.
//!
//! Each priority has a *level*, which is a [`RunQueue`] and a stack of [nested](super::nested) threads
//! that take turns. Most programs use only the normal level's queue, and while that is so, the rest
//! costs them one test of a flag.

use std::sync::Arc;

use super::nested::{Nested, NestedStack};
use super::{RunQueue, StealQueue};
use crate::context::{Level, Runnable};

/// A level that has been passed over this many times in a row gets the next turn. So a lock's holder
/// always gets to run.
const GUARD: u8 = 31;

pub(crate) struct ReadyQueue {
    /// Whether anything but the normal level's queue may have work.
    is_mixed: bool,
    stays_mixed: bool,
    levels: [Queues; Level::COUNT],
}

struct Queues {
    queue: RunQueue,
    nested: Nested,
    prefers_nested: bool,
    passed_over: u8,
}

/// The movable work of a [`ReadyQueue`] and of a worker's background queue, as others see it.
pub(crate) struct Stealable {
    levels: [(Arc<StealQueue>, Arc<NestedStack>); Level::COUNT],
    background: Arc<StealQueue>,
}

impl Queues {
    fn len(&self) -> usize {
        self.queue.len() + self.nested.stack.len()
    }

    fn pop(&mut self) -> Option<Runnable> {
        self.nested.end_turn();
        self.prefers_nested = !self.prefers_nested;
        let nested = self.prefers_nested.then(|| self.nested.pop()).flatten();
        nested.or_else(|| self.queue.pop()).or_else(|| self.nested.pop())
    }
}

impl ReadyQueue {
    pub(crate) fn new() -> ReadyQueue {
        let level = |_| Queues {
            queue: RunQueue::new(),
            nested: Nested::default(),
            prefers_nested: false,
            passed_over: 0,
        };
        ReadyQueue { is_mixed: false, stays_mixed: false, levels: std::array::from_fn(level) }
    }

    pub(crate) fn stealable(&self, background: &RunQueue) -> Stealable {
        let level = |it: &Queues| (it.queue.stealable(), Arc::clone(&it.nested.stack));
        Stealable { levels: self.levels.each_ref().map(level), background: background.stealable() }
    }

    pub(crate) fn is_mixed(&self) -> bool {
        self.is_mixed
    }

    /// While it stays mixed, no work bypasses the choice of a level.
    pub(crate) fn set_stays_mixed(&mut self, stays_mixed: bool) {
        (self.stays_mixed, self.is_mixed) = (stays_mixed, self.is_mixed | stays_mixed);
    }

    /// The normal level's queue. Take from it only if the queue is not [mixed](Self::is_mixed).
    pub(crate) fn plain(&mut self) -> &mut RunQueue {
        &mut self.levels[Level::Normal as usize].queue
    }

    /// As [`RunQueue::push`].
    pub(crate) fn push(&mut self, runnable: Runnable, level: Level) -> usize {
        self.is_mixed = true;
        self.levels[level as usize].queue.push(runnable)
    }

    pub(crate) fn push_nested(&mut self, thread: Runnable, level: Level, is_tentative: bool) {
        self.is_mixed = true;
        self.levels[level as usize].nested.push(thread, is_tentative);
    }

    /// Call it when the running thread is about to block in a join.
    pub(crate) fn confirm_nested(&mut self) {
        self.levels.iter_mut().for_each(|level| level.nested.confirm());
    }

    /// Call it after a turn that has pushed tentative threads.
    pub(crate) fn withdraw_tentative(&mut self) {
        for Queues { queue, nested, .. } in &mut self.levels {
            nested.withdraw(|thread| _ = queue.push(thread));
        }
    }

    pub(crate) fn pop(&mut self) -> Option<Runnable> {
        if self.is_mixed { self.pop_mixed() } else { self.plain().pop() }
    }

    #[cold]
    #[inline(never)]
    fn pop_mixed(&mut self) -> Option<Runnable> {
        loop {
            let has_work = self.levels.each_ref().map(|level| level.len() > 0);
            self.is_mixed = self.stays_mixed || self.len() > self.plain().len();
            let waiting = || (0..Level::COUNT).filter(|&at| has_work[at]);
            let guarded = waiting().find(|&at| self.levels[at].passed_over >= GUARD);
            let chosen = guarded.or_else(|| waiting().next())?;
            for (at, level) in self.levels.iter_mut().enumerate() {
                let is_waiting = has_work[at] && at != chosen;
                level.passed_over = if is_waiting {
                    level.passed_over.saturating_add((at > chosen).into())
                } else {
                    0
                };
            }
            // A thief may have been first.
            if let Some(runnable) = self.levels[chosen].pop() {
                return Some(runnable);
            }
        }
    }

    /// Gives `level` the next turn too, because this one has done next to nothing.
    pub(crate) fn refund_turn(&mut self, level: Level) {
        self.levels[level as usize].passed_over = GUARD;
    }

    pub(crate) fn pop_movable(&mut self) -> Option<Runnable> {
        self.levels.iter_mut().find_map(|it| it.queue.pop_movable().or_else(|| it.nested.pop()))
    }

    /// Frees what a burst has left unused.
    pub(crate) fn shrink(&mut self) {
        for level in &mut self.levels {
            level.queue.shrink();
            level.nested.shrink();
        }
    }

    #[inline]
    fn total(&self, of_queue: impl Fn(&RunQueue) -> usize) -> usize {
        #[cold]
        #[inline(never)]
        fn of_all(levels: &[Queues], of_queue: impl Fn(&RunQueue) -> usize) -> usize {
            levels.iter().map(|it| of_queue(&it.queue) + it.nested.stack.len()).sum()
        }
        if self.is_mixed {
            of_all(&self.levels, of_queue)
        } else {
            of_queue(&self.levels[Level::Normal as usize].queue)
        }
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.total(RunQueue::len)
    }

    #[inline]
    pub(crate) fn movable_len(&self) -> usize {
        self.total(RunQueue::movable_len)
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// How much work has ever been added to a level. Once as much has [left](Self::left), work that
    /// was added next would be at the front.
    pub(crate) fn added(&self, level: Level) -> u64 {
        let level = &self.levels[level as usize];
        level.queue.added() + level.nested.added
    }

    pub(crate) fn left(&self, level: Level) -> u64 {
        self.added(level) - self.levels[level as usize].len() as u64
    }
}

impl Stealable {
    /// How much there is, leaving out background work.
    pub(crate) fn len(&self) -> usize {
        self.levels.iter().map(|(queue, nested)| queue.len() + nested.len()).sum()
    }

    pub(crate) fn has_any(&self) -> bool {
        self.len() + self.background.len() > 0
    }

    /// Takes up to `most` of the oldest work of the highest priority that has any.
    pub(crate) fn steal(&self, most: usize, taken: &mut Vec<Runnable>) {
        match self.levels.iter().find(|(queue, nested)| queue.len() + nested.len() > 0) {
            Some((_, nested)) if nested.len() > 0 => nested.steal(most, taken),
            Some((queue, _)) => queue.steal(most, taken),
            None => self.background.steal(most, taken),
        }
    }
}
