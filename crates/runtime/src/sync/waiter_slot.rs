//! A place ahead of a waiter queue for one blocked thread. Most waits have one waiter, and with
//! this they need one atomic word and no lock.
//!
//! ```text
//! | the seated thread, or zero | QUEUED | ASLEEP |
//! ```
//!
//! A thread may sit only while the word is zero, so it overtakes nobody.

#![allow(unsafe_code)]

use std::ptr::{self, NonNull};

use crate::ops::wake::ThreadWaker;
use crate::sys::atomics::atomic::AtomicPtr;
use crate::sys::atomics::atomic::Ordering::{AcqRel, Acquire};

/// The first waiter, seated or not, needs a wake-up.
pub(super) const ASLEEP: usize = 1;
/// The queue may have waiters. It changes only under the queue's lock.
pub(super) const QUEUED: usize = 2;
const FLAGS: usize = ASLEEP | QUEUED;

pub(super) struct WaiterSlot(AtomicPtr<()>);

#[derive(Clone, Copy)]
pub(super) struct State(*mut ());

impl WaiterSlot {
    const_unless_modelled! {
        pub(super) fn new() -> WaiterSlot {
            WaiterSlot(AtomicPtr::new(ptr::null_mut()))
        }
    }

    #[inline(always)]
    pub(super) fn load(&self) -> State {
        State(self.0.load(Acquire))
    }

    /// Succeeds if nobody is waiting. The thread then counts as asleep.
    #[inline(always)]
    pub(super) fn try_occupy(&self, thread_waker: ThreadWaker) -> bool {
        let occupied = State(thread_waker.into_raw().as_ptr()).with(ASLEEP);
        self.0.compare_exchange(ptr::null_mut(), occupied.0, AcqRel, Acquire).is_ok()
    }

    /// Returns the state before the change.
    #[inline(always)]
    pub(super) fn change(&self, change: impl Fn(State) -> State) -> State {
        let (Ok(before) | Err(before)) =
            self.0.fetch_update(AcqRel, Acquire, |word| Some(change(State(word)).0));
        State(before)
    }
}

impl State {
    #[inline(always)]
    pub(super) fn has_no_waiters(self) -> bool {
        self.0.is_null()
    }

    #[inline(always)]
    pub(super) fn has(self, flag: usize) -> bool {
        self.0.addr() & flag != 0
    }

    #[inline(always)]
    pub(super) fn with(self, flags: usize) -> State {
        State(self.0.map_addr(|word| word | flags & FLAGS))
    }

    #[inline(always)]
    pub(super) fn without(self, flags: usize) -> State {
        State(self.0.map_addr(|word| word & !(flags & FLAGS)))
    }

    /// With the seat free, and nobody asleep.
    #[inline(always)]
    pub(super) fn vacated(self) -> State {
        State(ptr::without_provenance_mut(self.0.addr() & QUEUED))
    }

    #[inline(always)]
    pub(super) fn occupant(self) -> Option<ThreadWaker> {
        // SAFETY: C1; apart from its flags, the word is zero or what `try_occupy` was given.
        NonNull::new(self.without(FLAGS).0).map(|raw| unsafe { ThreadWaker::from_raw(raw) })
    }
}
