//! The locking protocol of [`Mutex`](super::Mutex), without the protected value.
//!
//! An unlock normally frees the lock and wakes a waiter to compete for it, so that others can use
//! the lock while that waiter is being scheduled. To prevent starvation, a waiter that keeps losing
//! the race is handed the lock directly.

use std::task::{Poll, Waker};

use super::wait_queue::{LazyQueue, QueueGuard, WaiterKey};
use crate::context::Awaited;
use crate::sys::atomics::MODELLED;
use crate::sys::atomics::atomic::AtomicU8;
use crate::sys::atomics::atomic::Ordering::{Acquire, Relaxed, Release};

const LOCKED: u8 = 1;
/// Set while the queue has waiters. It changes only under the queue's lock.
const QUEUED: u8 = 2;

const LOSSES_BEFORE_HANDOFF: u8 = if MODELLED { 1 } else { 3 };
/// Spins before queueing. They last about as long as blocking and being woken from another core.
const SPINS: u32 = if MODELLED { 0 } else { 40 };

pub(super) struct RawMutex {
    state: AtomicU8,
    /// A waiter's item is true if an unlock must hand it the lock, instead of freeing the lock.
    waiters: LazyQueue<bool>,
}

impl RawMutex {
    const_unless_modelled! {
        pub(super) fn new() -> RawMutex {
            RawMutex { state: AtomicU8::new(0), waiters: LazyQueue::new() }
        }
    }

    #[inline(always)]
    pub(super) fn try_lock(&self) -> bool {
        self.state.fetch_or(LOCKED, Acquire) & LOCKED == 0
    }

    /// Cheaper than [`try_lock`](Self::try_lock), but fails while there are waiters.
    #[inline(always)]
    pub(super) fn lock_uncontended(&self) -> bool {
        self.state.compare_exchange(0, LOCKED, Acquire, Relaxed).is_ok()
    }

    /// Releases the lock. Only the lock's holder may call this.
    #[inline(always)]
    pub(super) fn unlock(&self) {
        if self.state.compare_exchange(LOCKED, 0, Release, Relaxed).is_err() {
            self.unlock_and_wake();
        }
    }

    #[inline(never)]
    fn unlock_and_wake(&self) {
        let mut waiters = self.waiters.lock();
        let is_handed_over = waiters.choose_front().is_some_and(|gets_handoff| *gets_handoff);
        let queued = if waiters.is_empty() { 0 } else { QUEUED };
        self.state.swap(queued | if is_handed_over { LOCKED } else { 0 }, Release);
    }

    pub(super) fn acquire(&self) -> Acquisition<'_> {
        Acquisition { mutex: self, key: None, losses: 0 }
    }

    /// Spins briefly for the lock, and returns whether it was taken.
    fn spin(&self) -> bool {
        (0..SPINS).any(|_| {
            std::hint::spin_loop();
            self.state.load(Relaxed) & LOCKED == 0 && self.try_lock()
        })
    }

    fn clear_queued_if_empty(&self, waiters: &QueueGuard<'_, bool, ()>) {
        if waiters.is_empty() {
            self.state.fetch_and(!QUEUED, Relaxed);
        }
    }
}

/// A pending acquisition of the lock. Dropping it cancels the wait.
pub(super) struct Acquisition<'a> {
    mutex: &'a RawMutex,
    key: Option<WaiterKey>,
    /// How many times this waiter has been woken to compete for the lock.
    losses: u8,
}

impl Acquisition<'_> {
    pub(super) fn poll(&mut self, waker: &Waker) -> Poll<()> {
        let mutex = self.mutex;
        if self.key.is_some() {
            match mutex.waiters.lock().poll(&mut self.key, waker) {
                None => return Awaited::Mutex.pending(mutex),
                Some(true) => return Poll::Ready(()),
                Some(false) => self.losses += 1,
            }
        }
        if mutex.try_lock() || mutex.spin() {
            return Poll::Ready(());
        }
        let mut waiters = mutex.waiters.lock();
        if mutex.state.fetch_or(LOCKED | QUEUED, Acquire) & LOCKED == 0 {
            mutex.clear_queued_if_empty(&waiters);
            return Poll::Ready(());
        }
        self.key = Some(match self.losses {
            0 => waiters.push_back(waker, false),
            losses => waiters.push_front(waker, losses >= LOSSES_BEFORE_HANDOFF),
        });
        Awaited::Mutex.pending(mutex)
    }
}

impl Drop for Acquisition<'_> {
    fn drop(&mut self) {
        let Some(key) = self.key.take() else { return };
        let mut waiters = self.mutex.waiters.lock();
        let (gets_handoff, was_chosen) = waiters.leave(key);
        self.mutex.clear_queued_if_empty(&waiters);
        drop(waiters);
        // A cancelled waiter that had been chosen must pass its wake-up on, which it does by
        // unlocking. If someone else holds the lock, their unlock will wake the next waiter.
        if was_chosen && (gets_handoff || self.mutex.try_lock()) {
            self.mutex.unlock();
        }
    }
}
