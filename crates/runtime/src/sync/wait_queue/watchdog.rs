//! Keeps a waiter that cannot run from holding up those that can.
//!
//! A lock, channel or socket wakes one waiter for each thing that becomes free. That waiter may be
//! behind a long turn, or have low priority, or be a future that nobody polls any more. So while a
//! chosen waiter has yet to return and others are queued, a timer watches the queue. If no waiter
//! returns for a whole [`PERIOD`], the chosen ones become *overdue*, and a queued one is woken as a
//! *backup*. The backup keeps its place, and takes what was meant for them if it runs first.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::task::{Wake, Waker};

use super::{Lazy, QueueGuard, WaitQueue};
use crate::context::WorkerId;
use crate::ops::{wait, wake};
use crate::sys::atomics::MODELLED;
use crate::sys::clock::{self, MILLISECOND, Nanos};

const PERIOD: Nanos = MILLISECOND;

/// A [`WaitQueue`] with a watchdog. It is allocated on first use.
pub(crate) struct WatchedQueue<T>(Lazy<Arc<Inner<T>>>);

struct Inner<T>(WaitQueue<T, Watchdog>);

impl<T> Default for Inner<T> {
    fn default() -> Self {
        Inner(WaitQueue::default())
    }
}

#[derive(Default)]
pub(crate) struct Watchdog {
    is_armed: bool,
    /// The queue's count of returns when the timer was set.
    returns_seen: u32,
    /// A waiter outside the queue has something to take, and has yet to take it.
    pub(crate) awaits_outsider: bool,
    /// The workers of the backups that have not returned. Another waiter there would do no better.
    slow_workers: Vec<WorkerId>,
}

impl<T: Send + 'static> WatchedQueue<T> {
    const_unless_modelled! {
        pub(crate) fn new() -> Self {
            WatchedQueue(Lazy::new())
        }
    }

    #[inline]
    pub(crate) fn lock(&self) -> WatchedGuard<'_, T> {
        let inner = self.0.force();
        WatchedGuard { queue: inner.0.lock(), inner }
    }

    /// Does what the timer would, for a model that has no clock.
    #[cfg(all(test, loom))]
    pub(crate) fn expire_watchdog(&self) {
        let mut queue = self.0.force().0.lock();
        if needs_watching(&mut queue) {
            wake_backup(&mut queue);
        }
    }
}

/// Waits until the queue is unlocked. C code may destroy a mutex as soon as it is free, while its
/// last holder is still inside `unlock` with the queue locked.
#[cfg(not(all(test, loom)))]
impl<T> Drop for WatchedQueue<T> {
    fn drop(&mut self) {
        drop(self.0.0.get().map(|inner| inner.0.lock()));
    }
}

/// A locked [`WatchedQueue`]. Dropping it sets the timer, if that is needed.
pub(crate) struct WatchedGuard<'a, T: Send + 'static> {
    queue: QueueGuard<'a, T, Watchdog>,
    inner: &'a Arc<Inner<T>>,
}

impl<T: Send> Drop for WatchedGuard<'_, T> {
    #[inline]
    fn drop(&mut self) {
        if !MODELLED && needs_watching(&mut self.queue) && !self.queue.state().is_armed {
            arm(self.inner, &mut self.queue);
        }
    }
}

#[inline]
fn needs_watching<T>(queue: &mut QueueGuard<'_, T, Watchdog>) -> bool {
    !queue.is_empty()
        && (queue.expected() > 0 || queue.is_stalled() || queue.state().awaits_outsider)
}

#[cold]
fn arm<T: Send + 'static>(inner: &Arc<Inner<T>>, queue: &mut QueueGuard<'_, T, Watchdog>) {
    queue.state().returns_seen = queue.returns();
    queue.state().is_armed = wait::wake_at(clock::now() + PERIOD, Arc::clone(inner).into()).is_ok();
}

impl<T: Send + 'static> Wake for Inner<T> {
    fn wake(self: Arc<Self>) {
        let mut queue = self.0.lock();
        queue.state().is_armed = false;
        let has_progressed = queue.returns() != queue.state().returns_seen;
        if needs_watching(&mut queue) && (has_progressed || wake_backup(&mut queue)) {
            arm(&self, &mut queue);
        }
    }
}

/// Returns false if no waiter is left to wake.
fn wake_backup<T>(queue: &mut QueueGuard<'_, T, Watchdog>) -> bool {
    let mut slow_workers = std::mem::take(&mut queue.state().slow_workers);
    if !queue.is_stalled() {
        slow_workers.clear();
    }
    let is_elsewhere =
        |waker: &Waker| wake::bound_worker(waker).is_none_or(|it| !slow_workers.contains(&it));
    let candidates = || queue.sleepers().filter(|(_, waker)| !wake::is_noop(waker));
    let backup =
        candidates().find(|(_, waker)| is_elsewhere(waker)).or_else(|| candidates().next());
    let Some((index, waker)) = backup else { return false };
    slow_workers.extend(wake::bound_worker(waker).filter(|it| !slow_workers.contains(it)));
    queue.state().slow_workers = slow_workers;
    queue.wake_as_backup(index);
    true
}

impl<'a, T: Send> Deref for WatchedGuard<'a, T> {
    type Target = QueueGuard<'a, T, Watchdog>;

    #[inline(always)]
    fn deref(&self) -> &Self::Target {
        &self.queue
    }
}

impl<T: Send> DerefMut for WatchedGuard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.queue
    }
}
