//! Where a channel keeps its messages.

#[cfg(not(all(test, loom)))]
use crossbeam_queue::{ArrayQueue, SegQueue};
use crossbeam_utils::CachePadded;

#[cfg(all(test, loom))]
use super::models::queues::{ArrayQueue, SegQueue};
use crate::sys::atomics::MODELLED;
use crate::sys::atomics::atomic::AtomicUsize;
use crate::sys::atomics::atomic::Ordering::Relaxed;
use crate::sys::heap;

/// A ring is allocated in full. Above this capacity, a channel uses a linked queue instead, which
/// takes memory only as it fills.
const LARGEST_RING: usize = if MODELLED { 1 } else { 1 << 16 };
/// In a ring of up to this capacity, sender and receiver are hardly ever active at the same time.
const SMALL_RING: usize = 8;

pub(super) enum Buffer<T> {
    Ring(ArrayQueue<T>),
    /// A linked queue that is bounded by a count of its remaining capacity.
    Counted {
        messages: List<T>,
        room: AtomicUsize,
    },
    Unbounded(List<T>),
}

/// A linked queue that reports the memory that it frees as a long backlog drains.
pub(super) struct List<T> {
    queue: SegQueue<T>,
    /// It need not be exact, so receivers count without an atomic instruction.
    pops: CachePadded<std::sync::atomic::AtomicUsize>,
}

impl<T> List<T> {
    const LONG_BACKLOG: usize = 1024;

    fn new() -> List<T> {
        List { queue: SegQueue::new(), pops: CachePadded::default() }
    }

    #[inline(always)]
    fn pop(&self) -> Option<T> {
        let (message, pops) = (self.queue.pop()?, self.pops.load(Relaxed).wrapping_add(1));
        self.pops.store(pops, Relaxed);
        if pops % Self::LONG_BACKLOG == 0 && self.queue.len() >= Self::LONG_BACKLOG {
            heap::note_freed(Self::LONG_BACKLOG * size_of::<(T, usize)>());
        }
        Some(message)
    }
}

impl<T> Buffer<T> {
    pub(super) fn new(capacity: Option<usize>) -> Buffer<T> {
        match capacity {
            Some(capacity @ 1..=LARGEST_RING) => Buffer::Ring(ArrayQueue::new(capacity)),
            // For a rendezvous, `Channel::try_send` limits what is buffered.
            None | Some(0) => Buffer::Unbounded(List::new()),
            Some(capacity) => {
                Buffer::Counted { messages: List::new(), room: AtomicUsize::new(capacity) }
            }
        }
    }

    #[inline(always)]
    pub(super) fn push(&self, message: T) -> Result<(), T> {
        match self {
            Buffer::Ring(ring) => return ring.push(message),
            Buffer::Counted { room, .. }
                if room.fetch_update(Relaxed, Relaxed, |room| room.checked_sub(1)).is_err() =>
            {
                return Err(message);
            }
            Buffer::Counted { messages, .. } | Buffer::Unbounded(messages) => {
                messages.queue.push(message)
            }
        }
        Ok(())
    }

    #[inline(always)]
    pub(super) fn pop(&self) -> Option<T> {
        match self {
            // `is_empty` avoids the fence that `pop` makes on an empty ring. But it reads the
            // sender's cache line, which in a large ring would slow the sender.
            Buffer::Ring(ring) if ring.capacity() <= SMALL_RING && ring.is_empty() => None,
            Buffer::Ring(ring) => ring.pop(),
            Buffer::Counted { messages, room } => {
                messages.pop().inspect(|_| _ = room.fetch_add(1, Relaxed))
            }
            Buffer::Unbounded(messages) => messages.pop(),
        }
    }

    /// How many more messages it would take.
    pub(super) fn room(&self) -> usize {
        match self {
            Buffer::Ring(ring) => ring.capacity() - ring.len(),
            Buffer::Counted { room, .. } => room.load(Relaxed),
            Buffer::Unbounded(_) => usize::MAX,
        }
    }

    pub(super) fn len(&self) -> usize {
        match self {
            Buffer::Ring(ring) => ring.len(),
            Buffer::Counted { messages, .. } | Buffer::Unbounded(messages) => messages.queue.len(),
        }
    }
}
