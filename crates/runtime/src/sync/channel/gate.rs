//! Waiting in turn for a lock-free structure to allow something.
//!
//! Only the first waiter tries, and it keeps its place until it succeeds, so nobody overtakes it and
//! a waiter that is dropped has taken nothing. The waiter sets `ASLEEP`, fences and tries; the other
//! side makes its change, fences and reads `ASLEEP`. One of them must see the other's write.

use std::task::{Poll, Waker};

use crate::primitives::atomic::Ordering::{Relaxed, SeqCst};
use crate::primitives::atomic::{AtomicU8, fence};
use crate::sync::wait_queue::{Ticket, WaitQueue};

const EMPTY: u8 = 0;
/// The first waiter has been woken, and will try again.
const AWAKE: u8 = 1;
const ASLEEP: u8 = 2;

pub(crate) struct Gate {
    /// It changes only under the queue's lock.
    state: AtomicU8,
    /// With their number.
    waiters: WaitQueue<(), usize>,
}

impl Gate {
    pub(crate) fn new() -> Gate {
        Gate { state: AtomicU8::new(EMPTY), waiters: WaitQueue::new(0) }
    }

    /// Whether a newcomer may try without queueing.
    #[inline(always)]
    pub(crate) fn is_clear(&self) -> bool {
        self.state.load(Relaxed) == EMPTY
    }

    pub(crate) fn waiting(&self) -> usize {
        *self.waiters.lock().state()
    }

    /// Call it after any change that may let the first waiter succeed.
    #[inline(always)]
    pub(crate) fn notify(&self) {
        fence(SeqCst);
        if self.state.load(Relaxed) == ASLEEP {
            self.wake_first();
        }
    }

    #[inline(never)]
    fn wake_first(&self) {
        let mut waiters = self.waiters.lock();
        if !waiters.is_empty() {
            self.state.store(AWAKE, Relaxed);
            waiters.wake_front();
        }
    }

    #[inline(always)]
    pub(crate) fn turn(&self) -> Turn<'_> {
        Turn { gate: self, ticket: None, is_first: false }
    }
}

/// One waiter's place.
pub(crate) struct Turn<'a> {
    gate: &'a Gate,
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
        let mut waiters = self.gate.waiters.lock();
        if self.ticket.is_some() {
            waiters.poll(&mut self.ticket, waker);
        } else {
            self.ticket = Some(waiters.push_back(waker, ()));
            *waiters.state() += 1;
        }
        self.is_first = self.ticket.as_ref().is_some_and(|ticket| waiters.is_front(ticket));
        if self.is_first {
            self.gate.state.store(ASLEEP, Relaxed);
            fence(SeqCst);
        }
        self.is_first
    }
}

impl Drop for Turn<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        let Some(ticket) = self.ticket.take() else { return };
        let mut waiters = self.gate.waiters.lock();
        let was_first = waiters.is_front(&ticket);
        waiters.leave(ticket);
        *waiters.state() -= 1;
        if was_first {
            self.gate.state.store(if waiters.is_empty() { EMPTY } else { AWAKE }, Relaxed);
            waiters.wake_front();
        }
    }
}
