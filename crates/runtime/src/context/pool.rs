//! The pool of contexts, which serves every runtime in the process.
//!
//! Each worker has a [`ContextCache`], and exchanges whole batches with other workers through the
//! lock-free [`BatchQueues`]. The [`Arena`]'s lock is taken only when those run empty or overflow,
//! or by a thread that is not a worker.

use std::sync::{LazyLock, Mutex};

use crossbeam_queue::ArrayQueue;

use super::debug::debugger;
use super::{Context, Runnable, SchedFlags, Tagged, Vacant, Woken, WorkerId};
use crate::sys::atomics::lock;

const BATCH: usize = 64;
const MAX_BATCHES: usize = 256;
const CHUNK: usize = 512;
/// A vacant context is prefetched this many spawns before it is needed, since another core may have
/// written to it last.
const PREFETCH_DISTANCE: usize = 4;

static ARENA: Mutex<Arena> = Mutex::new(Arena { chunks: Vec::new(), vacant: Vec::new() });
static BATCHES: LazyLock<BatchQueues> = LazyLock::new(|| BatchQueues {
    full: ArrayQueue::new(MAX_BATCHES),
    empty: ArrayQueue::new(MAX_BATCHES),
});

pub(super) type Chunk = [Context; CHUNK];

/// Every chunk of contexts that has been allocated, and the vacant contexts that are in no cache or
/// batch.
struct Arena {
    chunks: Vec<&'static Chunk>,
    vacant: Vec<Vacant>,
}

struct BatchQueues {
    full: ArrayQueue<Vec<Vacant>>,
    /// Emptied vectors, kept so that exchanging a batch does not allocate.
    empty: ArrayQueue<Vec<Vacant>>,
}

impl Arena {
    fn take(&mut self) -> Vacant {
        if self.vacant.is_empty() {
            match BATCHES.full.pop() {
                Some(batch) => self.vacant.extend(batch),
                None => self.grow(),
            }
        }
        self.vacant.pop().expect("a batch or a chunk was just added")
    }

    fn grow(&mut self) {
        let contexts = (0..CHUNK).map(|_| Context::new()).collect::<Vec<_>>().leak();
        let chunk: &'static Chunk = contexts.first_chunk().expect("that many were made");
        let end = chunk.as_ptr_range().end.addr();
        assert!(end >> Tagged::SHIFT == 0, "the allocator uses the top 16 bits of addresses");
        self.chunks.push(chunk);
        debugger::publish_chunks(&self.chunks);
        // Hand the contexts out in bit-reversed order. In address order, the hardware prefetcher of
        // the CPU that runs one would pull the next away from the CPU that is about to fill it.
        let scattered =
            (0..CHUNK).map(|index| &chunk[index.reverse_bits() >> (usize::BITS - CHUNK.ilog2())]);
        // SAFETY: C2; the contexts are new, and each comes once.
        self.vacant.extend(scattered.map(|context| unsafe { Vacant::new(context) }));
    }
}

pub(crate) fn take_vacant() -> Vacant {
    lock(&ARENA).take()
}

pub(crate) fn release(vacant: Vacant) {
    lock(&ARENA).vacant.push(vacant);
}

/// Every context that there is, vacant or not.
pub(super) fn all() -> impl Iterator<Item = &'static Context> {
    lock(&ARENA).chunks.clone().into_iter().flatten()
}

/// Unparks and returns every parked thread and task that `is_wanted` accepts.
///
/// This scans all contexts. A list of the live ones would slow every spawn and exit, and only
/// shutdown and dumps would use it.
pub(crate) fn seize_parked(is_wanted: impl Fn(WorkerId, SchedFlags) -> bool) -> Vec<Woken> {
    all().filter_map(|context| seize(context, &is_wanted)).collect()
}

pub(super) fn seize(
    context: &'static Context,
    is_wanted: impl Fn(WorkerId, SchedFlags) -> bool,
) -> Option<Woken> {
    let parked = context.state.seize(|state| {
        !state.flags().has(SchedFlags::KERNEL) && is_wanted(state.parked_on(), state.flags())
    })?;
    // SAFETY: C3; this call cleared the wait bits.
    let runnable = unsafe { Runnable::new(context, parked.flags()) };
    Some(Woken { runnable, worker_id: parked.parked_on() })
}

/// One worker's vacant contexts, the most recently used on top.
pub(crate) struct ContextCache(Vec<Vacant>);

impl ContextCache {
    pub(crate) fn new() -> ContextCache {
        ContextCache(Vec::with_capacity(2 * BATCH))
    }

    #[inline(always)]
    pub(crate) fn take(&mut self) -> Vacant {
        self.0.pop().unwrap_or_else(|| self.refill())
    }

    /// Prefetches a context that an upcoming [`take`](Self::take) will return. Call it once for
    /// each `take`, after the urgent part of the spawn.
    #[inline(always)]
    pub(crate) fn prefetch_ahead(&self) {
        if let Some(soon) = self.0.get(self.0.len().wrapping_sub(PREFETCH_DISTANCE)) {
            soon.prefetch();
        }
    }

    #[inline(always)]
    pub(crate) fn put(&mut self, vacant: Vacant) {
        if self.0.len() == 2 * BATCH {
            self.spill();
        }
        self.0.push(vacant);
    }

    #[cold]
    fn refill(&mut self) -> Vacant {
        if let Some(mut batch) = BATCHES.full.pop() {
            self.0.append(&mut batch);
            let _ = BATCHES.empty.push(batch);
        } else {
            let mut arena = lock(&ARENA);
            self.0.extend((0..BATCH).map(|_| arena.take()));
        }
        self.0.iter().rev().take(1 + PREFETCH_DISTANCE).for_each(Vacant::prefetch);
        self.0.pop().expect("a batch was just added")
    }

    #[cold]
    fn spill(&mut self) {
        let mut batch = BATCHES.empty.pop().unwrap_or_default();
        batch.extend(self.0.drain(..BATCH));
        if let Err(mut batch) = BATCHES.full.push(batch) {
            lock(&ARENA).vacant.append(&mut batch);
            let _ = BATCHES.empty.push(batch);
        }
    }
}

impl Drop for ContextCache {
    fn drop(&mut self) {
        lock(&ARENA).vacant.append(&mut self.0);
    }
}
