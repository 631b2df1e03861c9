//! A counting semaphore that serves requests in order.

use std::future::poll_fn;
use std::task::{Poll, Waker};
use std::time::Duration;

use super::wait_queue::{Status, WaiterKey, WatchedGuard, WatchedQueue};
use crate::context::{Awaited, Holder};
use crate::ops::wait::BlockingScope;
use crate::ops::{budget, timer_clock};
use crate::sys::atomics::atomic::AtomicUsize;
use crate::sys::atomics::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use crate::sys::clock::{NEVER, Nanos};

/// Set while there are waiters, so that new requests queue behind them. It changes only under the
/// queue's lock.
const QUEUED: usize = 1;
/// One permit in the state word, whose bits above `QUEUED` count the available permits.
const PERMIT: usize = 2;
/// How often permits may be taken back from one waiter. The limit keeps it from starving.
const MAX_LOSSES: u8 = 3;

/// Limits how many threads and tasks may do something at once. Requests are served in order: a
/// waiter for many permits holds up those behind it, so that it cannot starve.
///
/// The exception is a waiter that has been given its permits, and then does not run for a
/// millisecond or more. A later waiter that runs first may take them, at most three times.
#[repr(C)]
pub struct Semaphore {
    /// The writer, if this is part of an `RwLock`.
    pub(super) holder: Holder,
    state: AtomicUsize,
    pub(super) waiters: WatchedQueue<Waiter>,
}

pub(super) struct Waiter {
    permits: usize,
    has_permits: bool,
    /// How often its permits have been taken back.
    losses: u8,
}

impl Semaphore {
    /// The most permits that a semaphore can have. Creating, adding or requesting more panics.
    pub const MAX_PERMITS: usize = usize::MAX >> 3;

    const_unless_modelled! {
        /// Creates a semaphore with this many permits.
        #[track_caller]
        pub fn new(permits: usize) -> Semaphore {
            assert!(permits <= Self::MAX_PERMITS, "more permits than Semaphore::MAX_PERMITS");
            Semaphore { holder: Holder::new(), state: AtomicUsize::new(permits * PERMIT), waiters: WatchedQueue::new() }
        }
    }

    /// Blocks until the caller has a permit.
    #[track_caller]
    pub fn acquire(&self) -> SemaphorePermit<'_> {
        self.acquire_as(BlockingScope::enter("acquire"), 1)
    }

    /// Blocks until the caller has this many permits, which it takes all at once.
    #[track_caller]
    pub fn acquire_many(&self, permits: usize) -> SemaphorePermit<'_> {
        self.acquire_as(BlockingScope::enter("acquire_many"), permits)
    }

    /// As [`acquire`](Self::acquire), but returns `None` once `timeout` has passed.
    #[track_caller]
    pub fn acquire_timeout(&self, timeout: Duration) -> Option<SemaphorePermit<'_>> {
        let blocking = BlockingScope::enter("acquire_timeout");
        self.acquire_by(blocking, 1, timer_clock::deadline_after(timeout))
    }

    #[inline]
    pub(super) fn acquire_as(
        &self,
        blocking: BlockingScope,
        permits: usize,
    ) -> SemaphorePermit<'_> {
        self.try_acquire_many(permits)
            .or_else(|| self.acquire_by(blocking, permits, NEVER))
            .expect("there was no deadline")
    }

    pub(super) fn acquire_by(
        &self,
        blocking: BlockingScope,
        permits: usize,
        deadline: Nanos,
    ) -> Option<SemaphorePermit<'_>> {
        let mut request = Request::new(self, permits);
        blocking.until_ready_by(deadline, |waker| request.poll(waker))
    }

    /// [`acquire`](Self::acquire) as a future.
    pub async fn acquire_async(&self) -> SemaphorePermit<'_> {
        self.acquire_many_async(1).await
    }

    /// [`acquire_many`](Self::acquire_many) as a future.
    pub async fn acquire_many_async(&self, permits: usize) -> SemaphorePermit<'_> {
        budget::consume().await;
        let mut request = Request::new(self, permits);
        poll_fn(|cx| request.poll(cx.waker())).await
    }

    /// Takes a permit if there is one and nobody is waiting.
    pub fn try_acquire(&self) -> Option<SemaphorePermit<'_>> {
        self.try_acquire_many(1)
    }

    /// Takes `permits` if there are that many and nobody is waiting.
    #[inline]
    pub fn try_acquire_many(&self, permits: usize) -> Option<SemaphorePermit<'_>> {
        let take = |state: usize| {
            state.checked_sub(permits.checked_mul(PERMIT)?).filter(|_| state & QUEUED == 0)
        };
        self.state
            .fetch_update(Acquire, Relaxed, take)
            .ok()
            .map(|_| SemaphorePermit { semaphore: self, permits })
    }

    /// Makes more permits available.
    #[track_caller]
    pub fn add_permits(&self, permits: usize) {
        let total = self.available_permits().saturating_add(permits);
        assert!(total <= Self::MAX_PERMITS, "more permits than Semaphore::MAX_PERMITS");
        self.release(permits);
    }

    /// The number of permits that are free at this moment.
    pub fn available_permits(&self) -> usize {
        self.state.load(Relaxed) / PERMIT
    }

    #[inline]
    pub(super) fn release(&self, permits: usize) {
        if self.state.fetch_add(permits * PERMIT, AcqRel) & QUEUED != 0 {
            self.assign_permits(&mut self.waiters.lock());
        }
    }

    fn release_locked(&self, permits: usize, waiters: &mut WatchedGuard<'_, Waiter>) {
        self.state.fetch_add(permits * PERMIT, AcqRel);
        self.assign_permits(waiters);
    }

    /// Call it after queueing a waiter.
    fn note_queued(&self, waiters: &mut WatchedGuard<'_, Waiter>) {
        self.state.fetch_or(QUEUED, AcqRel);
        // A release that came before `QUEUED` was set did not look at the queue.
        self.assign_permits(waiters);
    }

    /// Gives the available permits to waiters in order, and stops at the first that needs more.
    /// Clears `QUEUED` if no waiter is left.
    fn assign_permits(&self, waiters: &mut WatchedGuard<'_, Waiter>) {
        while let Some(&mut Waiter { permits: needed, .. }) = waiters.front() {
            if self
                .state
                .fetch_update(AcqRel, Acquire, |state| state.checked_sub(needed * PERMIT))
                .is_err()
            {
                return;
            }
            waiters.choose_front().expect("it has a front").has_permits = true;
        }
        self.state.fetch_and(!QUEUED, AcqRel);
    }
}

/// A pending acquisition. Dropping it leaves the queue, and returns any permits that had been
/// assigned to it.
struct Request<'a> {
    semaphore: &'a Semaphore,
    permits: usize,
    key: Option<WaiterKey>,
}

impl<'a> Request<'a> {
    fn new(semaphore: &'a Semaphore, permits: usize) -> Request<'a> {
        assert!(permits <= Semaphore::MAX_PERMITS, "more permits than Semaphore::MAX_PERMITS");
        Request { semaphore, permits, key: None }
    }

    fn poll(&mut self, waker: &Waker) -> Poll<SemaphorePermit<'a>> {
        let Request { semaphore, permits, .. } = *self;
        if let Some(permit) =
            self.key.is_none().then(|| semaphore.try_acquire_many(permits)).flatten()
        {
            return Poll::Ready(permit);
        }
        let mut waiters = semaphore.waiters.lock();
        // Until `check` stores the real waker, choosing this waiter wakes nobody.
        let key = self.key.take().unwrap_or_else(|| {
            let key =
                waiters.push_back(Waker::noop(), Waiter { permits, has_permits: false, losses: 0 });
            semaphore.note_queued(&mut waiters);
            key
        });
        loop {
            match waiters.check(&key, waker) {
                Status::Waiting => {
                    self.key = Some(key);
                    return Awaited::Permits.pending(semaphore);
                }
                Status::Chosen if waiters.item(&key).has_permits => {
                    waiters.leave(key);
                    return Poll::Ready(SemaphorePermit { semaphore, permits });
                }
                Status::Chosen => {
                    waiters.requeue(&key);
                    semaphore.note_queued(&mut waiters);
                }
                Status::Backup => {
                    // Only these permits let it overtake. Any others belong to those ahead of it.
                    let taken = take_back_permits(&mut waiters);
                    let Some(spare) = taken.checked_sub(permits) else {
                        semaphore.release_locked(taken, &mut waiters);
                        continue;
                    };
                    waiters.leave(key);
                    semaphore.release_locked(spare, &mut waiters);
                    return Poll::Ready(SemaphorePermit { semaphore, permits });
                }
            }
        }
    }
}

/// Takes back the permits of the waiters that are overdue, and returns how many.
fn take_back_permits(waiters: &mut WatchedGuard<'_, Waiter>) -> usize {
    let losers = waiters.overdue_items().filter(|it| it.has_permits && it.losses < MAX_LOSSES);
    let take_back = |waiter: &mut Waiter| {
        (waiter.has_permits, waiter.losses) = (false, waiter.losses + 1);
        waiter.permits
    };
    losers.map(take_back).sum()
}

impl Drop for Request<'_> {
    fn drop(&mut self) {
        let Some(key) = self.key.take() else { return };
        let mut waiters = self.semaphore.waiters.lock();
        let (waiter, _) = waiters.leave(key);
        let assigned = if waiter.has_permits { waiter.permits } else { 0 };
        self.semaphore.release_locked(assigned, &mut waiters);
    }
}

/// Permits of a [`Semaphore`], which are returned to it on drop.
#[derive(Debug)]
#[must_use = "dropping it returns the permits"]
pub struct SemaphorePermit<'a> {
    semaphore: &'a Semaphore,
    permits: usize,
}

impl SemaphorePermit<'_> {
    /// Consumes the permits without returning them to the semaphore.
    pub fn forget(self) {
        std::mem::forget(self);
    }
}

impl Drop for SemaphorePermit<'_> {
    #[inline]
    fn drop(&mut self) {
        self.semaphore.release(self.permits);
    }
}

debug_as!(Semaphore, |it| available_permits = it.available_permits());
