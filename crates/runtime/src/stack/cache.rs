//! A worker's warm fibers.

use std::collections::VecDeque;
use std::sync::Arc;
use std::{array, io};

use super::fiber::Fiber;
use super::slab::{StackPool, StackSize};
use crate::sys::clock::{MICROSECOND, MILLISECOND, NEVER, Nanos};

/// Fibers of one size that are kept however long they go unused.
const KEPT: usize = 8;
/// Any others return their memory once they have been unused for this long.
const UNUSED_FOR: Nanos = 100 * MILLISECOND;
/// Returning one takes microseconds, so a large surplus goes in batches, with work in between.
const BATCH: usize = 16;
const BETWEEN_BATCHES: Nanos = 100 * MICROSECOND;

/// Hands out the most recently freed fiber, whose stack is likeliest to be in the CPU's cache.
pub(crate) struct FiberCache {
    pool: Arc<StackPool>,
    is_guarded: bool,
    /// The last fiber freed. Threads that never pause use only this one.
    warmest: Option<Fiber>,
    sizes: [Shelf; StackSize::COUNT],
    next_trim: Nanos,
}

#[derive(Default)]
struct Shelf {
    /// The warmest is at the back.
    fibers: VecDeque<Fiber>,
    /// How many at the front have not been taken since the last trim.
    untouched: usize,
}

impl FiberCache {
    pub(crate) fn new(pool: Arc<StackPool>, is_guarded: bool) -> FiberCache {
        FiberCache {
            pool,
            is_guarded,
            warmest: None,
            sizes: array::from_fn(|_| Shelf::default()),
            next_trim: NEVER,
        }
    }

    #[inline(always)]
    pub(crate) fn take(&mut self, size: StackSize) -> io::Result<Fiber> {
        self.warmest.take_if(|fiber| fiber.size() == size).map_or_else(|| self.unshelve(size), Ok)
    }

    fn unshelve(&mut self, size: StackSize) -> io::Result<Fiber> {
        let shelf = &mut self.sizes[size.index()];
        let fiber = shelf.fibers.pop_back();
        shelf.untouched = shelf.untouched.min(shelf.fibers.len());
        fiber.map_or_else(|| self.create(size), Ok)
    }

    #[cold]
    fn create(&self, size: StackSize) -> io::Result<Fiber> {
        self.pool.take(size).map(|stack| Fiber::new(stack, self.is_guarded))
    }

    #[inline(always)]
    pub(crate) fn put(&mut self, fiber: Fiber) {
        if let Some(cooler) = self.warmest.replace(fiber) {
            self.shelve(cooler);
        }
    }

    fn shelve(&mut self, fiber: Fiber) {
        let shelf = &mut self.sizes[fiber.size().index()];
        shelf.fibers.push_back(fiber);
        if shelf.fibers.len() > KEPT && self.next_trim == NEVER {
            self.next_trim = 0;
        }
    }

    pub(crate) fn clear(&mut self) {
        *self = FiberCache::new(Arc::clone(&self.pool), self.is_guarded);
    }

    /// When [`trim`](Self::trim) next has something to do.
    #[inline]
    pub(crate) fn next_trim(&self) -> Nanos {
        self.next_trim
    }

    #[cold]
    pub(crate) fn trim(&mut self, now: Nanos) {
        for shelf in &mut self.sizes {
            let surplus = shelf.untouched.saturating_sub(KEPT).min(BATCH);
            shelf.fibers.drain(..surplus);
            shelf.untouched -= surplus;
        }
        if self.sizes.iter().any(|shelf| shelf.untouched > KEPT) {
            self.next_trim = now + BETWEEN_BATCHES;
            return;
        }
        self.sizes.iter_mut().for_each(|shelf| shelf.untouched = shelf.fibers.len());
        let has_surplus = self.sizes.iter().any(|shelf| shelf.untouched > KEPT);
        self.next_trim = if has_surplus { now + UNUSED_FOR } else { NEVER };
    }
}
