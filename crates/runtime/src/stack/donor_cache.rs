//! A worker's cache of idle fibers for independent threads.
//!
//! Such a thread may end on another worker than the one on which it started. So the cache is small, and
//! trades with the pool in batches.

use std::mem;
use std::sync::Arc;

use super::fiber::Fiber;
use super::{DonorPool, Shortage, StackSize};

/// The most fibers that pass between the cache and the pool at once. It holds up to twice as many.
const BATCH: usize = 32;

pub(crate) struct DonorCache {
    pool: Arc<DonorPool>,
    /// The most recently freed is at the back.
    fibers: Vec<Fiber>,
    /// How many to ask the pool for. It doubles at each miss, so a light load keeps few stacks warm.
    appetite: usize,
}

impl DonorCache {
    pub(crate) fn new(pool: Arc<DonorPool>) -> DonorCache {
        DonorCache { pool, fibers: Vec::with_capacity(2 * BATCH), appetite: 1 }
    }

    #[inline]
    pub(crate) fn take(&mut self, size: StackSize) -> Option<Fiber> {
        self.fibers.pop_if(|fiber| fiber.size() == size)
    }

    /// For when [`take`](Self::take) has found nothing. It may wait for a donor to be made.
    pub(crate) fn find(&mut self, size: StackSize) -> Result<Fiber, Shortage> {
        if let Some(at) = self.fibers.iter().rposition(|fiber| fiber.size() == size) {
            return Ok(self.fibers.remove(at));
        }
        self.spill_to(BATCH);
        self.pool.take(size, self.appetite, &mut self.fibers)?;
        self.appetite = (2 * self.appetite).min(BATCH);
        Ok(self.fibers.pop().expect("the pool gives at least one"))
    }

    #[inline]
    pub(crate) fn put(&mut self, fiber: Fiber) {
        if self.fibers.len() == 2 * BATCH || fiber.is_spent() {
            return self.put_slowly(fiber);
        }
        self.fibers.push(fiber);
    }

    #[cold]
    fn put_slowly(&mut self, fiber: Fiber) {
        if fiber.is_spent() {
            return self.pool.put([fiber]);
        }
        self.spill_to(BATCH);
        self.fibers.push(fiber);
    }

    /// Gives the pool all but the `kept` that were freed last.
    fn spill_to(&mut self, kept: usize) {
        if self.fibers.len() > kept {
            self.pool.put(self.fibers.drain(..self.fibers.len() - kept));
        }
    }

    pub(crate) fn clear(&mut self) {
        self.spill_to(0);
        self.appetite = 1;
    }

    /// One fiber of the usual size, with a live donor, may stay for ever. That spares a program that runs one
    /// thread at a time the wake-ups of trimming.
    pub(crate) fn needs_trim(&self) -> bool {
        match &self.fibers[..] {
            [] => false,
            [only] => only.size() > StackSize::INDEPENDENT || !only.has_live_donor(),
            _ => true,
        }
    }

    /// Returns every fiber to the pool, which knows which of them to prefer, and which have been idle.
    pub(crate) fn trim(&mut self) {
        if self.needs_trim() {
            self.clear();
        }
    }
}

impl Drop for DonorCache {
    fn drop(&mut self) {
        if !self.fibers.is_empty() {
            self.pool.put(mem::take(&mut self.fibers));
        }
    }
}
