//! The pool of contexts, which serves every runtime in the process.
//!
//! Each worker has a [`ContextCache`], and exchanges whole batches with other workers through the
//! lock-free [`BatchQueues`]. The [`Arena`]'s lock is taken only when those run empty or overflow,
//! or by a thread that is not a worker.

use std::sync::Mutex;

use crossbeam_queue::ArrayQueue;

use super::debug::debugger;
use super::{Context, ContextId, SchedFlags, Tagged, Vacant, WakeReasons, Woken, WorkerId};
use crate::sys::atomics::{Locked, lock};
use crate::sys::fork::PerProcess;
use crate::sys::heap::Shrink;

const BATCH: usize = 64;
const MAX_BATCHES: usize = 256;
const CHUNK: usize = 512;
/// A vacant context is prefetched this many spawns before it is needed, since another core may have
/// written to it last.
const PREFETCH_DISTANCE: usize = 4;

/// The arena is trimmed when it has gained this many vacant contexts since the last trim.
const WORTH_A_TRIM: usize = 1 << 15;

/// A forked child starts a pool of its own, and so never finds its parent's threads.
static POOL: PerProcess<Pool> = PerProcess::new();

struct Pool {
    arena: Mutex<Arena>,
    batches: BatchQueues,
}

fn pool() -> &'static Pool {
    POOL.get_or_init(|| {
        let [full, empty] = [(); 2].map(|()| ArrayQueue::new(MAX_BATCHES));
        Pool { arena: Mutex::default(), batches: BatchQueues { full, empty } }
    })
}

fn arena() -> Locked<'static, Arena> {
    lock(&pool().arena)
}

pub(super) type Chunk = [Context; CHUNK];

#[derive(Default)]
struct Arena {
    /// The chunks that may have contexts in use.
    chunks: Vec<&'static Chunk>,
    /// Chunks that are wholly vacant. Their contexts are in no list, and scans skip them.
    spare_chunks: Vec<&'static Chunk>,
    /// The vacant contexts of `chunks` that are in no cache or batch.
    vacant: Vec<Vacant>,
    vacant_after_trim: usize,
}

struct BatchQueues {
    full: ArrayQueue<Vec<Vacant>>,
    /// Emptied vectors, kept so that exchanging a batch does not allocate.
    empty: ArrayQueue<Vec<Vacant>>,
}

impl Arena {
    fn take(&mut self) -> Vacant {
        if self.vacant.is_empty() {
            match pool().batches.full.pop() {
                Some(batch) => self.vacant.extend(batch),
                None => self.grow(),
            }
        }
        self.vacant.pop().expect("a batch or a chunk was just added")
    }

    fn grow(&mut self) {
        let chunk = self.spare_chunks.pop().unwrap_or_else(new_chunk);
        self.chunks.push(chunk);
        debugger::publish_chunks(&self.chunks);
        self.vacant_after_trim = 0;
        // Hand the contexts out in bit-reversed order. In address order, the hardware prefetcher of
        // the CPU that runs one would pull the next away from the CPU that is about to fill it.
        let scattered =
            (0..CHUNK).map(|index| &chunk[index.reverse_bits() >> (usize::BITS - CHUNK.ilog2())]);
        // SAFETY: C2; the contexts are new or spare, and each comes once.
        self.vacant.extend(scattered.map(|context| unsafe { Vacant::new(context) }));
    }
}

fn new_chunk() -> &'static Chunk {
    let contexts = (0..CHUNK).map(|_| Context::new()).collect::<Vec<_>>().leak();
    let chunk: &'static Chunk = contexts.first_chunk().expect("that many were made");
    let end = chunk.as_ptr_range().end.addr();
    assert!(end >> Tagged::SHIFT == 0, "the allocator uses the top 16 bits of addresses");
    chunk
}

/// After a burst, sets aside the chunks that it has left wholly vacant.
pub(crate) fn trim_pool() {
    let (mut vacant, mut chunks) = {
        let mut arena = arena();
        if arena.vacant.len() < arena.vacant_after_trim + WORTH_A_TRIM {
            return;
        }
        (std::mem::take(&mut arena.vacant), arena.chunks.clone())
    };
    // The slow part runs without the lock. Holding the contexts keeps them vacant meanwhile.
    vacant.extend(std::iter::from_fn(|| pool().batches.full.pop()).take(MAX_BATCHES).flatten());
    let start_of = |chunk: &&Chunk| chunk.as_ptr().addr();
    chunks.sort_unstable_by_key(start_of);
    let index_of = |vacant: &Vacant| {
        let offset_in = |chunk| vacant.address().wrapping_sub(start_of(chunk));
        let index = chunks.partition_point(|chunk| start_of(chunk) <= vacant.address());
        // A batch may hold contexts of a chunk that is newer than this list.
        index.checked_sub(1).filter(|&index| offset_in(&chunks[index]) < size_of::<Chunk>())
    };
    let mut counts = vec![0; chunks.len()];
    vacant.iter().filter_map(index_of).for_each(|index| counts[index] += 1);
    vacant.retain(|vacant| index_of(vacant).is_none_or(|index| counts[index] < CHUNK));
    vacant.shrink();

    let is_spare = |chunk: &mut &Chunk| {
        chunks
            .binary_search_by_key(&start_of(&*chunk), start_of)
            .is_ok_and(|at| counts[at] == CHUNK)
    };
    let arena = &mut *arena();
    arena.spare_chunks.extend(arena.chunks.extract_if(.., is_spare));
    debugger::publish_chunks(&arena.chunks);
    arena.vacant.append(&mut vacant);
    arena.vacant_after_trim = arena.vacant.len();
}

pub(crate) fn take_vacant() -> Vacant {
    arena().take()
}

pub(crate) fn release(vacant: Vacant) {
    arena().vacant.push(vacant);
}

/// Every context that may be in use.
pub(super) fn all() -> impl Iterator<Item = &'static Context> {
    arena().chunks.clone().into_iter().flatten()
}

/// Unparks and returns every parked thread and task that `is_wanted` accepts.
///
/// This scans all chunks that are in use. A list of the live ones would slow every spawn and exit, and only
/// shutdown and dumps would use it.
pub(crate) fn seize_parked(is_wanted: impl Fn(WorkerId, SchedFlags) -> bool) -> Vec<Woken> {
    all().filter_map(|context| seize(context, &is_wanted)).collect()
}

/// The threads that are parked on a worker that `is_wanted`.
pub(crate) fn parked_threads(is_wanted: impl Fn(WorkerId) -> bool) -> Vec<ContextId> {
    let if_parked = |context: &'static Context| {
        let state = context.state.load();
        let is_thread = !state.flags().has(SchedFlags::TASK | SchedFlags::KERNEL);
        (state.waits() != WakeReasons::NONE && is_thread && is_wanted(state.parked_on()))
            .then(|| ContextId { context, generation: state.generation() })
    };
    all().filter_map(if_parked).collect()
}

pub(super) fn seize(
    context: &'static Context,
    is_wanted: impl Fn(WorkerId, SchedFlags) -> bool,
) -> Option<Woken> {
    let parked = context.state.seize(|state| {
        let is_kernel_thread = state.flags().has(SchedFlags::KERNEL) && !state.flags().is_task();
        !is_kernel_thread && is_wanted(state.parked_on(), state.flags())
    })?;
    // SAFETY: C3; this call cleared the wait bits.
    unsafe { super::id::unpark(context, parked) }
}

/// One worker's vacant contexts, the most recently used on top.
pub(crate) struct ContextCache(Vec<Vacant>);

impl ContextCache {
    pub(crate) fn new() -> ContextCache {
        ContextCache(Vec::with_capacity(2 * BATCH))
    }

    #[inline]
    pub(crate) fn take(&mut self) -> Vacant {
        self.0.pop().unwrap_or_else(|| self.refill())
    }

    /// Prefetches a context that an upcoming [`take`](Self::take) will return. Call it once for
    /// each `take`, after the urgent part of the spawn.
    pub(crate) fn prefetch_ahead(&self) {
        if let Some(soon) = self.0.get(self.0.len().wrapping_sub(PREFETCH_DISTANCE)) {
            soon.prefetch();
        }
    }

    #[inline]
    pub(crate) fn put(&mut self, vacant: Vacant) {
        if self.0.len() == 2 * BATCH {
            self.spill();
        }
        self.0.push(vacant);
    }

    #[cold]
    fn refill(&mut self) -> Vacant {
        if let Some(mut batch) = pool().batches.full.pop() {
            self.0.append(&mut batch);
            let _ = pool().batches.empty.push(batch);
        } else {
            let mut arena = arena();
            self.0.extend((0..BATCH).map(|_| arena.take()));
        }
        self.0.iter().rev().take(1 + PREFETCH_DISTANCE).for_each(Vacant::prefetch);
        self.0.pop().expect("a batch was just added")
    }

    #[cold]
    fn spill(&mut self) {
        let mut batch = pool().batches.empty.pop().unwrap_or_default();
        batch.extend(self.0.drain(..BATCH));
        if let Err(mut batch) = pool().batches.full.push(batch) {
            arena().vacant.append(&mut batch);
            let _ = pool().batches.empty.push(batch);
        }
    }
}

impl Drop for ContextCache {
    fn drop(&mut self) {
        arena().vacant.append(&mut self.0);
    }
}
