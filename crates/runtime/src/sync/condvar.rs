//! Waiting for a change to what a mutex protects.

use std::fmt;
use std::future::poll_fn;
use std::task::{Poll, Waker};
use std::time::Duration;

use super::MutexGuard;
use super::wait_queue::{Ticket, WaitQueue};
use crate::sched::wait::Blocker;
use crate::sched::waker;
use crate::sys::arch::prefetch_for_write;
use crate::sys::clock;

/// Lets holders of a [`Mutex`](super::Mutex) wait until another has changed its value. Waiters are
/// woken in order. The value may have changed again by then, so wait in a loop.
pub struct Condvar {
    /// Each says whether it was chosen alone.
    waiters: WaitQueue<bool>,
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
        /// One with no waiters.
        pub fn new() -> Condvar {
            Condvar { waiters: WaitQueue::new(()) }
        }
    }

    /// Unlocks, blocks until notified, and locks again.
    #[inline(always)]
    #[track_caller]
    pub fn wait<'a, T: ?Sized>(&self, guard: MutexGuard<'a, T>) -> MutexGuard<'a, T> {
        let blocker = Blocker::enter("wait", "`wait_async(..).await`");
        let mut wait = self.enqueue(&waker::for_notify(blocker.current().id()));
        let mutex = MutexGuard::unlock(guard);
        blocker.wait_until_ready(|waker| {
            // The notifier probably has this line as well as the queue's, and the misses can overlap.
            prefetch_for_write(std::ptr::from_ref(mutex).cast::<u8>());
            wait.poll(waker)
        });
        wait.must_pass_on = false;
        mutex.lock_as(blocker)
    }

    /// [`wait`](Self::wait) as a future. If it is dropped, the mutex is left unlocked, and a
    /// notification that it had received goes to the next waiter.
    pub async fn wait_async<'a, T: ?Sized>(&self, guard: MutexGuard<'a, T>) -> MutexGuard<'a, T> {
        let mut wait = self.enqueue(Waker::noop());
        let mutex = MutexGuard::unlock(guard);
        poll_fn(|cx| wait.poll(cx.waker())).await;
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
        let blocker = Blocker::enter("wait_timeout", "`time::timeout(.., wait_async(..))`");
        let mut wait = self.enqueue(Waker::noop());
        let mutex = MutexGuard::unlock(guard);
        let notified =
            blocker.until_ready_by(clock::deadline_after(timeout), |waker| wait.poll(waker));
        wait.must_pass_on = false;
        drop(wait);
        (mutex.lock_as(blocker), WaitTimeoutResult(notified.is_none()))
    }

    /// Waits for as long as `condition` holds.
    #[track_caller]
    pub fn wait_while<'a, T: ?Sized>(
        &self,
        mut guard: MutexGuard<'a, T>,
        mut condition: impl FnMut(&mut T) -> bool,
    ) -> MutexGuard<'a, T> {
        Blocker::enter("wait_while", "`wait_async(..).await` in a loop");
        while condition(&mut guard) {
            guard = self.wait(guard);
        }
        guard
    }

    /// Wakes the waiter that has waited longest, if there is one.
    #[inline]
    pub fn notify_one(&self) {
        if let Some(is_alone) = self.waiters.lock().choose_front() {
            *is_alone = true;
        }
    }

    /// Wakes every waiter.
    pub fn notify_all(&self) {
        self.waiters.lock().choose_all();
    }

    #[inline]
    fn enqueue(&self, waker: &Waker) -> Wait<'_> {
        Wait {
            condvar: self,
            ticket: Some(self.waiters.lock().push_back(waker, false)),
            must_pass_on: false,
        }
    }
}

struct Wait<'a> {
    condvar: &'a Condvar,
    ticket: Option<Ticket>,
    /// It has had a `notify_one` that its caller has not yet been told of.
    must_pass_on: bool,
}

impl Wait<'_> {
    #[inline]
    fn poll(&mut self, waker: &Waker) -> Poll<()> {
        let Some(is_alone) = self.condvar.waiters.lock().poll(&mut self.ticket, waker) else {
            return Poll::Pending;
        };
        self.must_pass_on = is_alone;
        Poll::Ready(())
    }
}

impl Drop for Wait<'_> {
    #[inline]
    fn drop(&mut self) {
        let was_notified =
            self.ticket.take().is_some_and(|ticket| self.condvar.waiters.lock().leave(ticket).0);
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

impl fmt::Debug for Condvar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Condvar").finish_non_exhaustive()
    }
}
