//! A worker's cache of idle fibers, whose stacks are still resident.

use std::collections::VecDeque;
use std::sync::Arc;
use std::{array, io};

use super::fiber::Fiber;
use super::{StackPool, StackSize};
use crate::sys::heap::Shrink;

/// A cache whose stacks add up to no more than this is never trimmed.
const SMALL_CACHE: usize = 2 << 20;
/// The most fibers of one size that one trim frees, so that the worker is not held up for long.
const BATCH: usize = 256;

/// Hands out the most recently freed fiber, whose stack is likeliest to be in the CPU's cache.
pub(crate) struct FiberCache {
    pool: Arc<StackPool>,
    uses_slow_path: bool,
    /// The fiber that was freed last. Threads that never suspend all reuse this one, and so never
    /// touch the lists.
    warmest: Option<Fiber>,
    free_lists: [FreeList; StackSize::COUNT],
    /// The total size of the stacks in `free_lists`.
    listed_bytes: usize,
    /// The cache has been large, and trimming has yet to empty it.
    is_draining: bool,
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
            listed_bytes: 0,
            is_draining: false,
        }
    }

    #[inline]
    pub(crate) fn take(&mut self, size: StackSize) -> io::Result<Fiber> {
        self.warmest
            .take_if(|fiber| fiber.size() == size)
            .map_or_else(|| self.take_from_list(size), Ok)
    }

    fn take_from_list(&mut self, size: StackSize) -> io::Result<Fiber> {
        let list = &mut self.free_lists[size.index()];
        let fiber = list.fibers.pop_back();
        list.untouched = list.untouched.min(list.fibers.len());
        self.listed_bytes -= fiber.as_ref().map_or(0, |_| size.bytes());
        fiber.map_or_else(|| self.create(size), Ok)
    }

    #[cold]
    fn create(&self, size: StackSize) -> io::Result<Fiber> {
        self.pool.take(size).map(|stack| Fiber::new(stack, self.uses_slow_path))
    }

    #[inline]
    pub(crate) fn put(&mut self, fiber: Fiber) {
        if let Some(previous) = self.warmest.replace(fiber) {
            self.put_on_list(previous);
        }
    }

    fn put_on_list(&mut self, fiber: Fiber) {
        self.listed_bytes += fiber.size().bytes();
        self.free_lists[fiber.size().index()].fibers.push_back(fiber);
    }

    pub(crate) fn clear(&mut self) {
        *self = FiberCache::new(Arc::clone(&self.pool), self.uses_slow_path);
    }

    #[inline]
    pub(crate) fn needs_trim(&self) -> bool {
        let warmest = self.warmest.as_ref().map_or(0, |fiber| fiber.size().bytes());
        self.is_draining || self.listed_bytes + warmest > SMALL_CACHE
    }

    /// Frees a batch of the fibers that have gone unused since the last full trim. Returns false if
    /// there are more of those, and it should be called again soon.
    ///
    /// It leaves none behind, since each would keep its slab mapped, and all that it has touched.
    #[cold]
    pub(crate) fn trim(&mut self) -> bool {
        if !self.needs_trim() {
            return true;
        }
        self.warmest = None;
        for (list, size) in self.free_lists.iter_mut().zip(StackSize::all()) {
            let unused = list.untouched.min(BATCH);
            list.fibers.drain(..unused);
            list.untouched -= unused;
            self.listed_bytes -= unused * size.bytes();
        }
        self.is_draining = self.listed_bytes > 0;
        let is_done = self.free_lists.iter().all(|list| list.untouched == 0);
        for list in self.free_lists.iter_mut().filter(|_| is_done) {
            list.untouched = list.fibers.len();
            list.fibers.shrink();
        }
        is_done
    }
}
