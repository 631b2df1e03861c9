//! The senders, or the receivers, that are waiting on a channel's lock-free buffer.
//!
//! Waiters are woken in order, one for each message or free place that no earlier waiter has been
//! woken for. A woken waiter makes its own attempt on the buffer, so one that is dropped has taken
//! nothing, and the next is woken in its place.
//!
//! To avoid a lost wake-up, a waiter sets `ASLEEP` or `SLEEPERS`, fences, and then reads the buffer.
//! The other side changes the buffer, fences, and then reads those flags. At least one of the two
//! must see the other's write.

use std::task::{Poll, Waker};

use crate::ops::wake::ThreadWaker;
use crate::sync::wait_queue::{Status, WaiterKey, WatchedGuard, WatchedQueue};
use crate::sync::waiter_slot::{ASLEEP, QUEUED, SLEEPERS, State, WaiterSlot};
use crate::sys::atomics::fence_after_update;

/// What one side of a channel waits for: messages, or room.
pub(crate) trait Supply {
    /// How many waiters could succeed now. After a disconnection that is all of them.
    fn available(&self) -> usize;
}

/// One side's waiters, in order: the thread in the slot, if any, and then the queue.
pub(crate) struct ChannelWaiters {
    slot: WaiterSlot,
    pub(in crate::sync) queue: WatchedQueue<()>,
}

impl ChannelWaiters {
    pub(crate) fn new() -> ChannelWaiters {
        ChannelWaiters { slot: WaiterSlot::new(), queue: WatchedQueue::new() }
    }

    /// Whether there are no waiters, so that a new operation may go ahead without queueing.
    #[inline(always)]
    pub(crate) fn is_empty(&self) -> bool {
        self.slot.load().has_no_waiters()
    }

    pub(crate) fn len(&self) -> usize {
        self.queue.lock().len() + usize::from(self.slot.load().occupant().is_some())
    }

    /// Wakes the waiters that can now succeed. Call this after any change that adds to `supply`.
    ///
    /// The change must take effect in a read-modify-write, or under a lock. A queue's push and pop do: once
    /// one has claimed its place, the other side waits for it to finish, and does not report empty or full.
    #[inline(always)]
    pub(crate) fn notify(&self, supply: impl Supply) {
        fence_after_update();
        if self.slot.load().has(ASLEEP | SLEEPERS) {
            self.wake(supply);
        }
    }

    #[inline(never)]
    fn wake(&self, supply: impl Supply) {
        let before = self.slot.change(|state| state.without(ASLEEP));
        if let Some(waiter) = before.occupant().filter(|_| before.has(ASLEEP)) {
            waiter.wake();
        }
        if before.has(SLEEPERS) {
            self.wake_queue(&supply);
        }
    }

    #[inline(never)]
    fn wake_queue(&self, supply: &impl Supply) {
        self.share_out(&mut self.queue.lock(), supply);
    }

    /// Brings the flags up to date with the queue, and chooses a queued waiter for each unit of
    /// `supply` that no other waiter is expected to take.
    fn share_out(&self, queue: &mut WatchedGuard<'_, ()>, supply: &impl Supply) {
        let queued = if queue.has_waiters() { QUEUED } else { 0 };
        let sleepers = if queue.is_empty() { 0 } else { SLEEPERS };
        let before = self.slot.change(|it| it.without(QUEUED | SLEEPERS).with(queued | sleepers));
        if queue.is_empty() {
            return;
        }
        fence_after_update();
        let (occupants, available) = (usize::from(before.occupant().is_some()), supply.available());
        while occupants + queue.expected() < available && queue.choose_front().is_some() {}
        queue.state().awaits_outsider = occupants.min(available) > 0;
        if queue.is_empty() {
            self.slot.change(|state| state.without(SLEEPERS));
        }
    }

    /// Creates a waiter, which registers when it is first polled. A blocking call passes its
    /// `thread`, which lets it use the slot. A future passes `None`.
    #[inline(always)]
    pub(crate) fn waiter<S: Supply>(
        &self,
        supply: S,
        thread: Option<ThreadWaker>,
    ) -> Waiter<'_, S> {
        Waiter { side: self, supply, thread, is_in_slot: false, key: None, is_first: false }
    }
}

/// One waiting send or receive. Dropping it passes on any wake-up that it has had.
pub(crate) struct Waiter<'a, S: Supply> {
    side: &'a ChannelWaiters,
    supply: S,
    /// The blocking thread's waker, until its one attempt to occupy the slot.
    thread: Option<ThreadWaker>,
    is_in_slot: bool,
    key: Option<WaiterKey>,
    /// No waiter came before it, so it may make an attempt without asking the queue.
    is_first: bool,
}

impl<S: Supply> Waiter<'_, S> {
    /// Calls `attempt`, with no lock held, if it is this waiter's turn. Unless that succeeds, the
    /// waiter is left registered for a wake-up.
    #[inline(always)]
    pub(crate) fn poll<T>(
        &mut self,
        waker: &Waker,
        mut attempt: impl FnMut() -> Option<T>,
    ) -> Poll<T> {
        if self.is_first
            && let Some(outcome) = attempt()
        {
            return Poll::Ready(outcome);
        }
        if self.register_in_slot() {
            return attempt().map_or(Poll::Pending, Poll::Ready);
        }
        let mut has_failed = self.is_first;
        while self.register_in_queue(waker, has_failed) {
            if let Some(outcome) = attempt() {
                return Poll::Ready(outcome);
            }
            has_failed = true;
        }
        Poll::Pending
    }

    /// Asks for a wake-up in the slot, and fences. Returns false if this waiter cannot use the slot.
    #[inline(always)]
    fn register_in_slot(&mut self) -> bool {
        let slot = &self.side.slot;
        if self.is_in_slot {
            slot.change(|state| state.with(ASLEEP));
        } else if self.thread.take().is_some_and(|thread| slot.try_occupy(thread)) {
            (self.is_in_slot, self.is_first) = (true, true);
        } else {
            return false;
        }
        fence_after_update();
        true
    }

    /// Joins the queue, or updates the waker there. Returns whether this waiter should make an
    /// attempt. `has_failed` says that it has just made one, so that any turn it had is used up.
    #[inline(never)]
    fn register_in_queue(&mut self, waker: &Waker, has_failed: bool) -> bool {
        let mut queue = self.side.queue.lock();
        // Until `check` stores the real waker, choosing this waiter wakes nobody.
        let key = match &self.key {
            Some(key) if has_failed => {
                queue.requeue(key);
                key
            }
            Some(key) => return queue.check(key, waker) != Status::Waiting,
            None => {
                self.is_first = self.side.is_empty();
                self.key.insert(queue.push_back(Waker::noop(), ()))
            }
        };
        self.side.share_out(&mut queue, &self.supply);
        queue.check(key, waker) != Status::Waiting
    }

    #[inline(never)]
    fn leave_queue(&self, key: WaiterKey) {
        let mut queue = self.side.queue.lock();
        queue.leave(key);
        self.side.share_out(&mut queue, &self.supply);
    }
}

impl<S: Supply> Drop for Waiter<'_, S> {
    #[inline(always)]
    fn drop(&mut self) {
        if let Some(key) = self.key.take() {
            self.leave_queue(key);
        } else if self.is_in_slot && self.side.slot.change(State::vacated).has(SLEEPERS) {
            self.side.wake_queue(&self.supply);
        }
    }
}
