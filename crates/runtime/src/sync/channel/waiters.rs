//! Waiting in turn for a lock-free structure to allow something.
//!
//! Only the first waiter tries, and it keeps its place until it succeeds, so nobody overtakes it
//! and a waiter that is dropped has taken nothing. The waiter sets `ASLEEP`, fences and tries; the
//! other side makes its change, fences and reads `ASLEEP`. One of them must see the other's write.

use std::task::{Poll, Waker};

use crate::ops::wake::ThreadWaker;
use crate::sync::wait_queue::{WaitQueue, WaiterKey};
use crate::sync::waiter_slot::{ASLEEP, QUEUED, State, WaiterSlot};
use crate::sys::atomics::atomic::Ordering::SeqCst;
use crate::sys::atomics::atomic::fence;
use crate::sys::atomics::fence_after_update;

pub(crate) struct ChannelWaiters {
    slot: WaiterSlot,
    /// With their number.
    queue: WaitQueue<(), usize>,
}

impl ChannelWaiters {
    pub(crate) fn new() -> ChannelWaiters {
        ChannelWaiters { slot: WaiterSlot::new(), queue: WaitQueue::new(0) }
    }

    /// Whether a newcomer may try without queueing.
    #[inline(always)]
    pub(crate) fn is_empty(&self) -> bool {
        self.slot.load().has_no_waiters()
    }

    pub(crate) fn len(&self) -> usize {
        *self.queue.lock().state() + usize::from(self.slot.load().occupant().is_some())
    }

    /// Call it after any change that may let the first waiter succeed.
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

    /// A place for a future, or for a thread that is about to block.
    #[inline(always)]
    pub(crate) fn waiter(&self, thread: Option<ThreadWaker>) -> Waiter<'_> {
        Waiter { side: self, thread, is_in_slot: false, key: None, is_first: false }
    }
}

/// One waiter's place.
pub(crate) struct Waiter<'a> {
    side: &'a ChannelWaiters,
    thread: Option<ThreadWaker>,
    is_in_slot: bool,
    key: Option<WaiterKey>,
    is_first: bool,
}

impl Waiter<'_> {
    /// Makes the `attempt` if it is this waiter's turn. No lock is held meanwhile.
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

    /// Returns whether it is first.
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

    /// Returns whether it is first.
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
