//! A condition variable for threads and tasks.

use std::future::poll_fn;
use std::task::{Poll, Waker};
use std::time::Duration;

use super::MutexGuard;
use super::wait_queue::{LazyQueue, QueueGuard, WaiterKey};
use super::waiter_slot::{QUEUED, State, WaiterSlot};
use crate::context::Awaited;
use crate::ops::timer_clock;
use crate::ops::wait::BlockingScope;
use crate::ops::wake::ThreadWaker;

/// Lets a holder of a [`Mutex`](super::Mutex) wait until another holder has changed the value. Waiters are woken
/// in the order in which they began to wait. The value may have changed again by then, so wait in a
/// loop.
pub struct Condvar {
    /// Holds a blocked thread that came before any queued waiter. A notifier removes the thread,
    /// which is how the thread knows that it was notified.
    slot: WaiterSlot,
    /// A waiter's item becomes true if `notify_one` chooses it, rather than `notify_all`.
    waiters: LazyQueue<bool>,
}

/// Whether a timed wait ended without a notification.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WaitTimeoutResult(bool);

impl WaitTimeoutResult {
    /// True if no notification came in time.
    pub fn timed_out(&self) -> bool {
        self.0
    }
}

impl Condvar {
    const_unless_modelled! {
        /// Creates a condition variable with no waiters.
        pub fn new() -> Condvar {
            Condvar { slot: WaiterSlot::new(), waiters: LazyQueue::new() }
        }
    }

    /// Unlocks the mutex, blocks until notified, and locks the mutex again. If the thread is
    /// cancelled, it unwinds with the mutex unlocked, and any notification goes to the next waiter.
    #[inline(always)]
    #[track_caller]
    pub fn wait<'a, T: ?Sized>(&self, guard: MutexGuard<'a, T>) -> MutexGuard<'a, T> {
        let blocking = BlockingScope::enter_without_budget("wait", None);
        self.wait_between(blocking, || MutexGuard::unlock(guard), |mutex| mutex.lock_as(blocking))
    }

    /// `unlock` returns the lock, which a dump shows.
    #[inline(always)]
    fn wait_between<'a, L: ?Sized + 'a, R>(
        &self,
        blocking: BlockingScope,
        unlock: impl FnOnce() -> &'a L,
        relock: impl FnOnce(&'a L) -> R,
    ) -> R {
        let in_slot = Some(blocking.thread_waker()).filter(|&thread| self.try_occupy_slot(thread));
        let mut wait = if in_slot.is_some() { None } else { Some(self.enqueue(&blocking.waker())) };
        let if_unwound = SlotWait { condvar: self, thread: in_slot };
        let mutex = unlock();
        blocking.consume_budget();
        // Check for a notification before blocking. The unlock may have run a waker that itself
        // blocked, and so consumed this thread's `NOTIFY` wake reason.
        blocking.until_ready(
            #[inline(always)]
            |waker| match &mut wait {
                Some(wait) => wait.poll(mutex, waker),
                None if self.slot_occupant() == in_slot => Awaited::Condvar.pending(mutex),
                None => Poll::Ready(()),
            },
        );
        let guard = relock(mutex);
        wait.iter_mut().for_each(|wait| wait.must_pass_on = false);
        std::mem::forget(if_unwound);
        guard
    }

    /// [`wait`](Self::wait) as a future. If it is dropped, the mutex is left unlocked, and a
    /// notification that it had received goes to the next waiter.
    pub async fn wait_async<'a, T: ?Sized>(&self, guard: MutexGuard<'a, T>) -> MutexGuard<'a, T> {
        let mut wait = self.enqueue(Waker::noop());
        let mutex = MutexGuard::unlock(guard);
        poll_fn(|cx| wait.poll(mutex, cx.waker())).await;
        let guard = mutex.lock_async().await;
        wait.must_pass_on = false;
        guard
    }

    /// As [`wait`](Self::wait), for at most `timeout`.
    #[track_caller]
    pub fn wait_timeout<'a, T: ?Sized>(
        &self,
        guard: MutexGuard<'a, T>,
        timeout: Duration,
    ) -> (MutexGuard<'a, T>, WaitTimeoutResult) {
        let blocking = BlockingScope::enter_without_budget("wait_timeout", None);
        let mut wait = self.enqueue(Waker::noop());
        let mutex = MutexGuard::unlock(guard);
        let deadline = timer_clock::deadline_after(timeout);
        // Consume budget, so that a loop whose timeouts are too short to block still yields to the
        // notifier.
        blocking.consume_budget();
        let notified = blocking.until_ready_by(deadline, |waker| wait.poll(mutex, waker));
        let wait = notified.map(move |()| wait);
        let guard = mutex.lock_as(blocking);
        (guard, WaitTimeoutResult(wait.map(|mut wait| wait.must_pass_on = false).is_none()))
    }

    /// See [`internal::wait_unlocking`](crate::internal::wait_unlocking).
    pub(crate) fn wait_unlocking(&self, timeout: Duration, unlock: impl FnOnce()) -> bool {
        let blocking = BlockingScope::enter_without_budget("wait", None);
        if timeout == Duration::MAX {
            return self.wait_between(blocking, || (unlock(), self).1, |_| true);
        }
        let mut wait = self.enqueue(Waker::noop());
        unlock();
        let deadline = timer_clock::deadline_after(timeout);
        blocking.consume_budget();
        let notified = blocking.until_ready_by(deadline, |waker| wait.poll(self, waker));
        wait.must_pass_on = false;
        notified.is_some()
    }

    /// Waits for as long as `condition` holds.
    #[track_caller]
    pub fn wait_while<'a, T: ?Sized>(
        &self,
        mut guard: MutexGuard<'a, T>,
        mut condition: impl FnMut(&mut T) -> bool,
    ) -> MutexGuard<'a, T> {
        BlockingScope::enter_or("wait_while", "`wait_async(..).await` in a loop");
        while condition(&mut guard) {
            guard = self.wait(guard);
        }
        guard
    }

    /// Wakes the waiter that has waited longest, if there is one.
    #[inline]
    pub fn notify_one(&self) {
        let before = self.notify_slot();
        if before.occupant().is_none() && before.has(QUEUED) {
            self.notify_queued(|waiters| {
                if let Some(is_notified) = waiters.choose_front() {
                    *is_notified = true;
                }
            });
        }
    }

    /// See [`internal::notify_lone_waiter`](crate::internal::notify_lone_waiter).
    #[inline(always)]
    pub(crate) fn notify_lone_waiter(&self) -> bool {
        self.notify_slot().occupant().is_some()
    }

    /// Wakes every waiter.
    pub fn notify_all(&self) {
        if self.notify_slot().has(QUEUED) {
            self.notify_queued(|waiters| waiters.choose_all());
        }
    }

    /// Removes and wakes the thread in the slot, if there is one. Returns the slot's previous
    /// state.
    #[inline(always)]
    fn notify_slot(&self) -> State {
        let seen = self.slot.load();
        let before =
            if seen.occupant().is_some() { self.slot.change(State::vacated) } else { seen };
        if let Some(waiter) = before.occupant() {
            waiter.wake();
        }
        before
    }

    #[inline(never)]
    fn notify_queued(&self, choose: impl FnOnce(&mut QueueGuard<'_, bool, ()>)) {
        let mut waiters = self.waiters.lock();
        choose(&mut waiters);
        if waiters.is_empty() {
            self.slot.change(|state| state.without(QUEUED));
        }
    }

    #[inline(always)]
    pub(super) fn try_occupy_slot(&self, thread: ThreadWaker) -> bool {
        self.slot.try_occupy(thread)
    }

    #[inline(always)]
    pub(super) fn slot_occupant(&self) -> Option<ThreadWaker> {
        self.slot.load().occupant()
    }

    #[inline(never)]
    fn enqueue(&self, waker: &Waker) -> Wait<'_> {
        let mut waiters = self.waiters.lock();
        self.slot.change(|state| state.with(QUEUED));
        Wait { condvar: self, key: Some(waiters.push_back(waker, false)), must_pass_on: false }
    }
}

/// Ends a wait in the slot that is being unwound.
pub(super) struct SlotWait<'a> {
    pub(super) condvar: &'a Condvar,
    pub(super) thread: Option<ThreadWaker>,
}

impl Drop for SlotWait<'_> {
    #[cold]
    fn drop(&mut self) {
        let is_own = |state: State| state.occupant() == self.thread;
        let leave = |state| if is_own(state) { State::vacated(state) } else { state };
        // Otherwise only a notification empties the slot.
        if self.thread.is_some() && !is_own(self.condvar.slot.change(leave)) {
            self.condvar.notify_one();
        }
    }
}

/// A wait in the queue. If it is dropped with a `notify_one` that was never reported to its caller,
/// it passes that notification to the next waiter.
struct Wait<'a> {
    condvar: &'a Condvar,
    key: Option<WaiterKey>,
    /// True from when `notify_one` ends this wait until the wait is about to return to its caller.
    must_pass_on: bool,
}

impl Wait<'_> {
    /// A dump shows the address of `lock`.
    #[inline]
    fn poll<L: ?Sized>(&mut self, lock: &L, waker: &Waker) -> Poll<()> {
        let Some(by_notify_one) = self.condvar.waiters.lock().poll(&mut self.key, waker) else {
            return Awaited::Condvar.pending(lock);
        };
        self.must_pass_on = by_notify_one;
        Poll::Ready(())
    }
}

impl Drop for Wait<'_> {
    #[inline]
    fn drop(&mut self) {
        let was_notified =
            self.key.take().is_some_and(|key| self.condvar.waiters.lock().leave(key).0);
        if was_notified || self.must_pass_on {
            self.condvar.notify_one();
        }
    }
}

impl Default for Condvar {
    fn default() -> Condvar {
        Condvar::new()
    }
}

debug_as!(Condvar);
