//! A resizable first-in, first-out ring. Its owner adds at the tail, and anyone takes from the head.

use std::ptr;
use std::sync::{Arc, PoisonError};

use crossbeam_utils::CachePadded;

use crate::context::{Context, Runnable};
use crate::sys::atomics::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use crate::sys::atomics::atomic::{AtomicPtr, AtomicU64};
use crate::sys::atomics::{MODELLED, ModelledMutex, ModelledMutexGuard};
use crate::sys::heap;

/// Enough that the ring seldom grows.
const FIRST_RING: usize = if MODELLED { 2 } else { 256 };

type Ring = [AtomicPtr<Context>];

pub(crate) struct StealQueue {
    ends: CachePadded<Ends>,
    /// The owner replaces the ring to grow or shrink it. A thief keeps the old one alive while it
    /// reads.
    ring: ModelledMutex<Arc<Ring>>,
}

/// `head` and `tail` only grow, so a compare-and-swap from a stale `head` always fails.
struct Ends {
    head: AtomicU64,
    tail: AtomicU64,
}

fn slot(ring: &Ring, position: u64) -> &AtomicPtr<Context> {
    &ring[position as usize & (ring.len() - 1)]
}

impl StealQueue {
    #[inline]
    pub(crate) fn len(&self) -> usize {
        let head = self.ends.head.load(Relaxed);
        self.ends.tail.load(Relaxed).saturating_sub(head) as usize
    }

    /// Appends the older half of the queue, rounded up but at most `most`, to `taken`. If another
    /// thread takes some first, this takes none.
    pub(crate) fn steal(&self, most: usize, taken: &mut Vec<Runnable>) {
        let head = self.ends.head.load(Acquire);
        let waiting = self.ends.tail.load(Acquire).saturating_sub(head);
        let end = head + waiting.div_ceil(2).min(most as u64);
        if end == head {
            return;
        }
        let (first, ring) = (taken.len(), Arc::clone(&self.ring()));
        // If `head` is stale and the ring has been replaced since, the new ring has nulls in place of the
        // entries that were already taken. The compare-and-swap below then fails.
        let words =
            (head..end).map(|at| slot(&ring, at).load(Relaxed)).filter(|raw| !raw.is_null());
        // SAFETY: H1; the entries are removed from `taken` again unless the claim below succeeds.
        taken.extend(words.map(|raw| unsafe { Runnable::from_raw(raw) }));
        if self.ends.head.compare_exchange(head, end, AcqRel, Relaxed).is_err() {
            taken.truncate(first);
        }
    }

    fn ring(&self) -> ModelledMutexGuard<'_, Arc<Ring>> {
        self.ring.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn new_ring(len: usize) -> Arc<Ring> {
    (0..len).map(|_| AtomicPtr::new(ptr::null_mut())).collect()
}

/// The sole right to add to a [`StealQueue`].
pub(crate) struct QueueOwner {
    shared: Arc<StealQueue>,
    ring: Arc<Ring>,
    tail: u64,
    /// The last value of the head that the owner saw. The head only grows, so this often shows that
    /// the queue is empty without a read of the shared cache line.
    head_seen: u64,
}

impl QueueOwner {
    pub(crate) fn new() -> QueueOwner {
        let (ends, ring) =
            (Ends { head: AtomicU64::new(0), tail: AtomicU64::new(0) }, new_ring(FIRST_RING));
        let queue = StealQueue { ends: ends.into(), ring: ModelledMutex::new(Arc::clone(&ring)) };
        QueueOwner { shared: Arc::new(queue), ring, tail: 0, head_seen: 0 }
    }

    pub(crate) fn queue(&self) -> &Arc<StealQueue> {
        &self.shared
    }

    /// How many entries have ever been taken.
    #[inline]
    fn head(&self) -> u64 {
        self.shared.ends.head.load(Acquire)
    }

    /// How many entries have ever been added.
    pub(crate) fn tail(&self) -> u64 {
        self.tail
    }

    /// Whether the queue is certainly empty. After thieves have emptied it, this stays false until
    /// the next pop.
    pub(crate) fn is_known_empty(&self) -> bool {
        self.head_seen == self.tail
    }

    /// Adds `runnable` at the tail, and returns the new length.
    #[inline]
    pub(crate) fn push(&mut self, runnable: Runnable) -> usize {
        let (head, tail) = (self.head(), self.tail());
        if tail - head == self.ring.len() as u64 {
            self.resize(2 * self.ring.len(), head);
        }
        slot(&self.ring, tail).store(runnable.into_raw(), Relaxed);
        self.shared.ends.tail.store(tail + 1, Release);
        self.tail += 1;
        (self.tail - head) as usize
    }

    /// Takes the oldest entry, if its position is before `limit`. `limit` must not exceed the tail.
    #[inline]
    pub(crate) fn pop_before(&mut self, limit: u64) -> Option<Runnable> {
        while self.head_seen < limit {
            let head = self.head_seen;
            assert!(head < self.tail);
            match self.shared.ends.head.compare_exchange(head, head + 1, AcqRel, Acquire) {
                Ok(_) => {
                    self.head_seen += 1;
                    let raw = slot(&self.ring, head).load(Relaxed);
                    // SAFETY: H1; only the owner could have overwritten the claimed slot.
                    return Some(unsafe { Runnable::from_raw(raw) });
                }
                Err(actual) => self.head_seen = actual,
            }
        }
        None
    }

    #[inline]
    pub(crate) fn pop(&mut self) -> Option<Runnable> {
        self.pop_before(self.tail)
    }

    /// Frees the ring's spare room, if a burst has left it mostly empty.
    pub(crate) fn shrink(&mut self) {
        let (head, len) = (self.head(), self.ring.len());
        let wanted = (2 * (self.tail - head) as usize).next_power_of_two().max(FIRST_RING);
        if 4 * wanted <= len {
            self.resize(wanted, head);
            heap::note_freed((len - wanted) * size_of::<usize>());
        }
    }

    #[cold]
    fn resize(&mut self, len: usize, head: u64) {
        let (old, new) = (&self.ring, new_ring(len));
        (head..self.tail).for_each(|at| slot(&new, at).store(slot(old, at).load(Relaxed), Relaxed));
        *self.shared.ring() = Arc::clone(&new);
        self.ring = new;
    }
}
