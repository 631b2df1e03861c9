//! The second halves of the `join`s that a worker's running thread is inside, oldest first.
//!
//! A half stays on its thread's stack, and only a pointer to it is here. Whoever swaps that pointer out
//! of its slot owns the half: the thread then runs it in place, and anyone else makes it a thread.

use std::ptr::{self, NonNull};

use crossbeam_utils::CachePadded;

use crate::context::Runnable;
use crate::sys::atomics::MODELLED;
use crate::sys::atomics::atomic::Ordering::{Acquire, Relaxed, Release};
use crate::sys::atomics::atomic::{AtomicPtr, AtomicU64, AtomicUsize};

/// Enough that a half seldom has to run in place.
const SLOTS: usize = if MODELLED { 2 } else { 128 };

/// The first field of a half.
pub(crate) struct Fork {
    /// Makes a thread that runs the half. Only its owner may call it, and only once (H3).
    pub(crate) into_thread: unsafe fn(NonNull<Fork>) -> Runnable,
}

pub(crate) struct Forks {
    /// Only the worker writes it. For other threads it is a hint.
    depth: CachePadded<AtomicUsize>,
    slots: [AtomicPtr<Fork>; SLOTS],
    /// How many halves have become threads.
    threads: CachePadded<AtomicU64>,
}

/// Where a half was put.
#[derive(Clone, Copy)]
pub(crate) struct ForkSlot<'a>(&'a AtomicPtr<Fork>);

impl Forks {
    pub(crate) fn new() -> Forks {
        let slots = std::array::from_fn(|_| AtomicPtr::new(ptr::null_mut()));
        Forks { depth: AtomicUsize::new(0).into(), slots, threads: AtomicU64::new(0).into() }
    }

    /// Offers a half to other workers, and also returns whether it is the only one on offer. Returns
    /// `None` if there is no room.
    ///
    /// # Safety
    /// H3, and the caller is this worker's running thread.
    #[inline]
    pub(crate) unsafe fn push(&self, half: NonNull<Fork>) -> Option<(ForkSlot<'_>, bool)> {
        let depth = self.depth.load(Relaxed);
        let slot = self.slots.get(depth)?;
        slot.store(half.as_ptr(), Release);
        self.depth.store(depth + 1, Relaxed);
        let below = self.slots.get(depth.wrapping_sub(1));
        Some((ForkSlot(slot), below.is_none_or(|below| below.load(Relaxed).is_null())))
    }

    /// Frees the newest slot, once its half has been taken. If the thread has been suspended since that
    /// push, [`take_all`](Self::take_all) has freed it already, along with all that are older.
    #[inline]
    pub(crate) fn pop(&self) {
        self.depth.store(self.depth.load(Relaxed).saturating_sub(1), Relaxed);
    }

    #[inline]
    pub(crate) fn is_in_use(&self) -> bool {
        self.depth.load(Relaxed) > 0
    }

    fn offered(&self) -> impl Iterator<Item = &AtomicPtr<Fork>> {
        self.slots[..self.depth.load(Relaxed)].iter().filter(|slot| !slot.load(Relaxed).is_null())
    }

    pub(crate) fn has_any(&self) -> bool {
        self.offered().next().is_some()
    }

    /// Takes the oldest half, which is likely to be the largest. Any thread may call it.
    pub(crate) fn steal(&self) -> Option<Runnable> {
        let half =
            self.offered().find_map(|slot| NonNull::new(slot.swap(ptr::null_mut(), Acquire)));
        // SAFETY: H3; the swap made the caller its owner.
        half.map(|half| unsafe { self.make_thread(half) })
    }

    /// Takes every half, oldest first. The worker calls it after a turn that has left some.
    pub(crate) fn take_all(&self, mut take: impl FnMut(Runnable)) {
        std::iter::from_fn(|| self.steal()).for_each(&mut take);
        self.depth.store(0, Relaxed);
    }

    /// # Safety
    /// H3: the caller owns `half`.
    pub(crate) unsafe fn make_thread(&self, half: NonNull<Fork>) -> Runnable {
        self.threads.fetch_add(1, Release);
        // SAFETY: H3, by the caller's promise.
        unsafe { (half.as_ref().into_thread)(half) }
    }

    pub(crate) fn threads_made(&self) -> u64 {
        self.threads.load(Acquire)
    }

    /// For a runtime that is reusing another's.
    pub(crate) fn reset(&self) {
        self.threads.store(0, Relaxed);
    }
}

impl ForkSlot<'_> {
    /// Returns whether `half` was still here, and so now belongs to the caller. The slot may have been
    /// reused for another thread's half.
    #[inline]
    pub(crate) fn reclaim(self, half: NonNull<Fork>) -> bool {
        self.0.compare_exchange(half.as_ptr(), ptr::null_mut(), Relaxed, Relaxed).is_ok()
    }
}
