//! Waiting in turn for a lock-free structure to allow something.
//!
//! Only the first waiter tries, and it keeps its place until it succeeds, so nobody overtakes it
//! and a waiter that is dropped has taken nothing. The waiter sets `ASLEEP`, fences and tries; the
//! other side makes its change, fences and reads `ASLEEP`. One of them must see the other's write.

use std::task::{Poll, Waker};

use crate::ops::wake::ThreadWaker;
use crate::sync::wait_queue::{Ticket, WaitQueue};
use crate::sync::waiter_slot::{ASLEEP, QUEUED, State, WaiterSlot};
use crate::sys::atomics::atomic::Ordering::SeqCst;
use crate::sys::atomics::atomic::fence;
use crate::sys::atomics::fence_after_update;

pub(crate) struct ChannelWaiters {
    seat: WaiterSlot,
    /// With their number.
    waiters: WaitQueue<(), usize>,
}

impl ChannelWaiters {
    pub(crate) fn new() -> ChannelWaiters {
        ChannelWaiters { seat: WaiterSlot::new(), waiters: WaitQueue::new(0) }
    }

    /// Whether a newcomer may try without queueing.
    #[inline(always)]
    pub(crate) fn is_clear(&self) -> bool {
        self.seat.load().has_no_waiters()
    }

    pub(crate) fn waiting(&self) -> usize {
        *self.waiters.lock().state() + usize::from(self.seat.load().seated().is_some())
    }

    /// Call it after any change that may let the first waiter succeed.
    #[inline(always)]
    pub(crate) fn notify(&self) {
        fence(SeqCst);
        if self.seat.load().has(ASLEEP) {
            self.wake_first();
        }
    }

    #[inline(never)]
    fn wake_first(&self) {
        match self.seat.change(|state| state.without(ASLEEP)).seated() {
            Some(sleeper) => sleeper.wake(),
            None => self.wake_queue(),
        }
    }

    #[inline(never)]
    fn wake_queue(&self) {
        self.waiters.lock().wake_front();
    }

    /// A place for a future, or for a thread that is about to block.
    #[inline(always)]
    pub(crate) fn turn(&self, thread: Option<ThreadWaker>) -> Turn<'_> {
        Turn { gate: self, thread, is_seated: false, ticket: None, is_first: false }
    }
}

/// One waiter's place.
pub(crate) struct Turn<'a> {
    gate: &'a ChannelWaiters,
    thread: Option<ThreadWaker>,
    is_seated: bool,
    ticket: Option<Ticket>,
    is_first: bool,
}

impl Turn<'_> {
    /// Makes the `attempt` if it is this waiter's turn. No lock is held meanwhile.
    #[inline(always)]
    pub(crate) fn poll<T>(
        &mut self,
        waker: &Waker,
        mut attempt: impl FnMut() -> Option<T>,
    ) -> Poll<T> {
        let mut outcome = if self.is_first { attempt() } else { None };
        if outcome.is_none() && self.go_to_sleep(waker) {
            outcome = attempt();
        }
        outcome.map_or(Poll::Pending, Poll::Ready)
    }

    /// Returns whether it is first.
    #[inline(always)]
    fn go_to_sleep(&mut self, waker: &Waker) -> bool {
        let seat = &self.gate.seat;
        if self.is_seated {
            seat.change(|state| state.with(ASLEEP));
        } else {
            self.is_seated = self.thread.take().is_some_and(|thread| seat.sit(thread));
        }
        self.is_first = self.is_seated || self.sleep_in_queue(waker);
        fence_after_update();
        self.is_first
    }

    /// Returns whether it is first.
    #[inline(never)]
    fn sleep_in_queue(&mut self, waker: &Waker) -> bool {
        let mut waiters = self.gate.waiters.lock();
        *waiters.state() += usize::from(self.ticket.is_none());
        waiters.stand(&mut self.ticket, waker);
        let join = |state: State| {
            state.with(if state.seated().is_some() { QUEUED } else { QUEUED | ASLEEP })
        };
        self.ticket.as_ref().is_some_and(|ticket| waiters.is_front(ticket))
            && self.gate.seat.change(join).seated().is_none()
    }

    #[inline(never)]
    fn leave_queue(&self, ticket: Ticket) {
        let mut waiters = self.gate.waiters.lock();
        let was_front = waiters.is_front(&ticket);
        waiters.leave(ticket);
        *waiters.state() -= 1;
        if was_front {
            let emptied = if waiters.is_empty() { QUEUED } else { 0 };
            self.gate.seat.change(|state| {
                state.without(if state.seated().is_some() { emptied } else { emptied | ASLEEP })
            });
            waiters.wake_front();
        }
    }
}

impl Drop for Turn<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if let Some(ticket) = self.ticket.take() {
            self.leave_queue(ticket);
        } else if self.is_seated && self.gate.seat.change(State::vacated).has(QUEUED) {
            self.gate.wake_queue();
        }
    }
}
