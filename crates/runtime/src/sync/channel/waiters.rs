//! The senders, or the receivers, that are waiting on a channel's lock-free buffer.
//!
//! Only the first waiter attempts its operation, and it stays first until it succeeds. So no other
//! waiter overtakes it, and a waiter that is dropped has taken nothing from the buffer.
//!
//! To avoid a lost wake-up, the first waiter sets `ASLEEP`, fences, and then makes its attempt. The
//! other side changes the buffer, fences, and then reads `ASLEEP`. At least one of the two must see
//! the other's write.

use std::task::{Poll, Waker};

use crate::ops::wake::ThreadWaker;
use crate::sync::wait_queue::{WaitQueue, WaiterKey};
use crate::sync::waiter_slot::{ASLEEP, QUEUED, State, WaiterSlot};
use crate::sys::atomics::atomic::Ordering::SeqCst;
use crate::sys::atomics::atomic::fence;
use crate::sys::atomics::fence_after_update;

/// One side's waiters, in order: the thread in the slot, if any, and then the queue.
pub(crate) struct ChannelWaiters {
    slot: WaiterSlot,
    /// The queue's state is the number of waiters in it.
    queue: WaitQueue<(), usize>,
}

impl ChannelWaiters {
    pub(crate) fn new() -> ChannelWaiters {
        ChannelWaiters { slot: WaiterSlot::new(), queue: WaitQueue::new(0) }
    }

    /// Whether there are no waiters, so that a new operation may go ahead without queueing.
    #[inline(always)]
    pub(crate) fn is_empty(&self) -> bool {
        self.slot.load().has_no_waiters()
    }

    pub(crate) fn len(&self) -> usize {
        *self.queue.lock().state() + usize::from(self.slot.load().occupant().is_some())
    }

    /// Wakes the first waiter if it is asleep. Call this after any change to the channel that may
    /// let that waiter succeed.
    #[inline(always)]
    pub(crate) fn notify(&self) {
        fence(SeqCst);
        if self.slot.load().has(ASLEEP) {
            self.wake_first();
        }
    }

    #[inline(never)]
    fn wake_first(&self) {
        match self.slot.change(|state| state.without(ASLEEP)).occupant() {
            Some(thread_waker) => thread_waker.wake(),
            None => self.wake_queue(),
        }
    }

    #[inline(never)]
    fn wake_queue(&self) {
        self.queue.lock().wake_front();
    }

    /// Creates a waiter, which registers when it is first polled. A blocking call passes its
    /// `thread`, which lets it use the slot. A future passes `None`.
    #[inline(always)]
    pub(crate) fn waiter(&self, thread: Option<ThreadWaker>) -> Waiter<'_> {
        Waiter { side: self, thread, is_in_slot: false, key: None, is_first: false }
    }
}

/// One waiting send or receive. Dropping the first waiter wakes the next.
pub(crate) struct Waiter<'a> {
    side: &'a ChannelWaiters,
    /// The blocking thread's waker, until its one attempt to occupy the slot.
    thread: Option<ThreadWaker>,
    is_in_slot: bool,
    key: Option<WaiterKey>,
    is_first: bool,
}

impl Waiter<'_> {
    /// Calls `attempt`, with no lock held, if this waiter is first. Unless that succeeds, the
    /// waiter is left registered for a wake-up.
    #[inline(always)]
    pub(crate) fn poll<T>(
        &mut self,
        waker: &Waker,
        mut attempt: impl FnMut() -> Option<T>,
    ) -> Poll<T> {
        let mut outcome = if self.is_first { attempt() } else { None };
        if outcome.is_none() && self.register(waker) {
            outcome = attempt();
        }
        outcome.map_or(Poll::Pending, Poll::Ready)
    }

    /// Registers for a wake-up, in the slot or else in the queue, and then fences. Returns whether
    /// this waiter is first.
    #[inline(always)]
    fn register(&mut self, waker: &Waker) -> bool {
        let slot = &self.side.slot;
        if self.is_in_slot {
            slot.change(|state| state.with(ASLEEP));
        } else {
            self.is_in_slot = self.thread.take().is_some_and(|thread| slot.try_occupy(thread));
        }
        self.is_first = self.is_in_slot || self.register_in_queue(waker);
        fence_after_update();
        self.is_first
    }

    /// Joins the queue, or updates the waker there. Returns whether this waiter is first, which
    /// means that it is at the front and the slot is empty.
    #[inline(never)]
    fn register_in_queue(&mut self, waker: &Waker) -> bool {
        let mut queue = self.side.queue.lock();
        *queue.state() += usize::from(self.key.is_none());
        queue.register(&mut self.key, waker);
        let mark_queued = |state: State| {
            state.with(if state.occupant().is_some() { QUEUED } else { QUEUED | ASLEEP })
        };
        self.key.as_ref().is_some_and(|key| queue.is_front(key))
            && self.side.slot.change(mark_queued).occupant().is_none()
    }

    #[inline(never)]
    fn leave_queue(&self, key: WaiterKey) {
        let mut queue = self.side.queue.lock();
        let was_front = queue.is_front(&key);
        queue.leave(key);
        *queue.state() -= 1;
        if was_front {
            let emptied = if queue.is_empty() { QUEUED } else { 0 };
            self.side.slot.change(|state| {
                state.without(if state.occupant().is_some() { emptied } else { emptied | ASLEEP })
            });
            queue.wake_front();
        }
    }
}

impl Drop for Waiter<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if let Some(key) = self.key.take() {
            self.leave_queue(key);
        } else if self.is_in_slot && self.side.slot.change(State::vacated).has(QUEUED) {
            self.side.wake_queue();
        }
    }
}
