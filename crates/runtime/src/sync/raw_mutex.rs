//! The locking protocol of [`Mutex`](super::Mutex), without the protected value.
//!
//! An unlock normally frees the lock and wakes a waiter to compete for it, so that others can use
//! the lock while that waiter is being scheduled. To prevent starvation, a waiter that keeps losing
//! the race is handed the lock directly. If it then cannot run, another waiter may take the lock back.

use std::task::{Poll, Waker};

use super::wait_queue::{Status, WaiterKey, WatchedGuard, WatchedQueue};
use crate::context::{Awaited, Holder};
use crate::sys::atomics::MODELLED;
use crate::sys::atomics::atomic::AtomicU8;
use crate::sys::atomics::atomic::Ordering::{Acquire, Relaxed, Release};

const LOCKED: u8 = 1;
/// Set while the queue has waiters. It changes only under the queue's lock.
const QUEUED: u8 = 2;

const LOSSES_BEFORE_HANDOFF: u8 = if MODELLED { 1 } else { 3 };
/// After this many losses, a lock that is handed over cannot be taken back, so no waiter starves.
const LOSSES_BEFORE_FIRM_HANDOFF: u8 = 2 * LOSSES_BEFORE_HANDOFF;
/// Spins before queueing. They last about as long as blocking and being woken from another core.
const SPINS: u32 = if MODELLED { 0 } else { 40 };

#[repr(C)]
pub(super) struct RawMutex {
    pub(super) holder: Holder,
    state: AtomicU8,
    pub(super) waiters: WatchedQueue<Waiter>,
}

#[derive(Clone, Copy)]
pub(super) struct Waiter {
    /// How many times it has been woken, and has not got the lock.
    losses: u8,
    /// An unlock has handed it the lock, instead of freeing the lock.
    has_lock: bool,
}

impl RawMutex {
    const_unless_modelled! {
        pub(super) fn new() -> RawMutex {
            RawMutex { holder: Holder::new(), state: AtomicU8::new(0), waiters: WatchedQueue::new() }
        }
    }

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
        let is_handed_over = waiters.choose_front().is_some_and(|waiter| {
            waiter.has_lock = waiter.losses >= LOSSES_BEFORE_HANDOFF;
            waiter.has_lock
        });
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

    fn clear_queued_if_empty(&self, waiters: &WatchedGuard<'_, Waiter>) {
        if waiters.is_empty() {
            self.state.fetch_and(!QUEUED, Relaxed);
        }
    }
}

/// Takes the lock from an overdue waiter that it was handed to. Returns whether there was one.
fn take_back_handoff(waiters: &mut WatchedGuard<'_, Waiter>) -> bool {
    let may_lose = |it: &&mut Waiter| it.has_lock && it.losses < LOSSES_BEFORE_FIRM_HANDOFF;
    waiters.overdue_items().find(may_lose).map(|waiter| waiter.has_lock = false).is_some()
}

/// A pending acquisition of the lock. Dropping it cancels the wait.
pub(super) struct Acquisition<'a> {
    mutex: &'a RawMutex,
    key: Option<WaiterKey>,
    losses: u8,
}

impl Acquisition<'_> {
    pub(super) fn poll(&mut self, waker: &Waker) -> Poll<()> {
        let mutex = self.mutex;
        if let Some(key) = self.key.take() {
            let mut waiters = mutex.waiters.lock();
            match waiters.check(&key, waker) {
                Status::Chosen if waiters.item(&key).has_lock => {
                    waiters.leave(key);
                    return Poll::Ready(());
                }
                Status::Chosen => self.losses = waiters.leave(key).0.losses.saturating_add(1),
                Status::Backup if mutex.try_lock() || take_back_handoff(&mut waiters) => {
                    waiters.leave(key);
                    mutex.clear_queued_if_empty(&waiters);
                    return Poll::Ready(());
                }
                Status::Backup | Status::Waiting => {
                    self.key = Some(key);
                    return Awaited::Mutex.pending(mutex);
                }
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
        let waiter = Waiter { losses: self.losses, has_lock: false };
        self.key = Some(match self.losses {
            0 => waiters.push_back(waker, waiter),
            _ => waiters.push_front(waker, waiter),
        });
        Awaited::Mutex.pending(mutex)
    }
}

impl Drop for Acquisition<'_> {
    fn drop(&mut self) {
        let Some(key) = self.key.take() else { return };
        let mut waiters = self.mutex.waiters.lock();
        let (waiter, was_chosen) = waiters.leave(key);
        self.mutex.clear_queued_if_empty(&waiters);
        drop(waiters);
        // A cancelled waiter that had been chosen must pass its wake-up on, which it does by
        // unlocking. If someone else holds the lock, their unlock will wake the next waiter.
        if was_chosen && (waiter.has_lock || self.mutex.try_lock()) {
            self.mutex.unlock();
        }
    }
}
