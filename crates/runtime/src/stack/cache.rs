//! A worker's cache of idle fibers, whose stacks are still resident.

use std::collections::VecDeque;
use std::sync::Arc;
use std::{array, io};

use super::fiber::Fiber;
use super::slab::{StackPool, StackSize};
use crate::sys::clock::{MICROSECOND, MILLISECOND, NEVER, Nanos};

/// This many fibers of each size are kept, however long they go unused.
const ALWAYS_KEPT: usize = 8;
/// Fibers beyond [`ALWAYS_KEPT`] return their memory once they have been unused for this long.
const UNUSED_FOR: Nanos = 100 * MILLISECOND;
/// The most fibers of one size that a trim frees. Freeing one takes microseconds, so a large
/// surplus goes in batches, and the worker runs other work in between.
const BATCH: usize = 16;
const BETWEEN_BATCHES: Nanos = 100 * MICROSECOND;

/// Hands out the most recently freed fiber, whose stack is likeliest to be in the CPU's cache.
pub(crate) struct FiberCache {
    pool: Arc<StackPool>,
    uses_slow_path: bool,
    /// The fiber that was freed last. Threads that never suspend all reuse this one, and so never
    /// touch the lists.
    warmest: Option<Fiber>,
    free_lists: [FreeList; StackSize::COUNT],
    next_trim: Nanos,
}

/// The idle fibers of one stack size.
#[derive(Default)]
struct FreeList {
    /// The most recently freed is at the back.
    fibers: VecDeque<Fiber>,
    /// How many fibers at the front have not been taken since the last trim.
    untouched: usize,
}

impl FiberCache {
    /// With `uses_slow_path`, the fibers suspend only through
    /// [`suspend_from_slow_path`](super::suspend_from_slow_path).
    pub(crate) fn new(pool: Arc<StackPool>, uses_slow_path: bool) -> FiberCache {
        FiberCache {
            pool,
            uses_slow_path,
            warmest: None,
            free_lists: array::from_fn(|_| FreeList::default()),
            next_trim: NEVER,
        }
    }

    #[inline(always)]
    pub(crate) fn take(&mut self, size: StackSize) -> io::Result<Fiber> {
        self.warmest
            .take_if(|fiber| fiber.size() == size)
            .map_or_else(|| self.take_from_list(size), Ok)
    }

    fn take_from_list(&mut self, size: StackSize) -> io::Result<Fiber> {
        let list = &mut self.free_lists[size.index()];
        let fiber = list.fibers.pop_back();
        list.untouched = list.untouched.min(list.fibers.len());
        fiber.map_or_else(|| self.create(size), Ok)
    }

    #[cold]
    fn create(&self, size: StackSize) -> io::Result<Fiber> {
        self.pool.take(size).map(|stack| Fiber::new(stack, self.uses_slow_path))
    }

    #[inline(always)]
    pub(crate) fn put(&mut self, fiber: Fiber) {
        if let Some(previous) = self.warmest.replace(fiber) {
            self.put_on_list(previous);
        }
    }

    fn put_on_list(&mut self, fiber: Fiber) {
        let list = &mut self.free_lists[fiber.size().index()];
        list.fibers.push_back(fiber);
        if list.fibers.len() > ALWAYS_KEPT && self.next_trim == NEVER {
            self.next_trim = 0;
        }
    }

    pub(crate) fn clear(&mut self) {
        *self = FiberCache::new(Arc::clone(&self.pool), self.uses_slow_path);
    }

    /// When [`trim`](Self::trim) next has something to do.
    #[inline]
    pub(crate) fn next_trim(&self) -> Nanos {
        self.next_trim
    }

    /// Frees a batch of the surplus fibers that have gone unused, and schedules the next trim.
    #[cold]
    pub(crate) fn trim(&mut self, now: Nanos) {
        for list in &mut self.free_lists {
            let surplus = list.untouched.saturating_sub(ALWAYS_KEPT).min(BATCH);
            list.fibers.drain(..surplus);
            list.untouched -= surplus;
        }
        if self.free_lists.iter().any(|list| list.untouched > ALWAYS_KEPT) {
            self.next_trim = now + BETWEEN_BATCHES;
            return;
        }
        self.free_lists.iter_mut().for_each(|list| list.untouched = list.fibers.len());
        let has_surplus = self.free_lists.iter().any(|list| list.untouched > ALWAYS_KEPT);
        self.next_trim = if has_surplus { now + UNUSED_FOR } else { NEVER };
    }
}
