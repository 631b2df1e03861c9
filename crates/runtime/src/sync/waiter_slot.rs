//! A lock-free slot for one blocked thread, which comes before the waiters in a primitive's queue.
//! Most waits have a single waiter, and with the slot they need one atomic word and no lock.
//!
//! ```text
//! | the occupant's waker, or zero | SLEEPERS | QUEUED | ASLEEP |
//! ```
//!
//! A thread may occupy the slot only while the whole word is zero, so it never overtakes a queued
//! waiter.

#![allow(unsafe_code)]

use std::ptr::{self, NonNull};

use crate::ops::wake::ThreadWaker;
use crate::sys::atomics::atomic::AtomicPtr;
use crate::sys::atomics::atomic::Ordering::{AcqRel, Acquire};

/// Set when the occupant needs a wake-up.
pub(super) const ASLEEP: usize = 1;
/// Set when the queue may have waiters. It changes only under the queue's lock.
pub(super) const QUEUED: usize = 2;
/// Set when some of the queue's waiters need a wake-up. It changes only under the queue's lock.
pub(super) const SLEEPERS: usize = 4;
const FLAGS: usize = ASLEEP | QUEUED | SLEEPERS;

pub(super) struct WaiterSlot(AtomicPtr<()>);

/// A value of the slot's word.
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

    /// Puts the thread in the slot and sets `ASLEEP`. Fails if there is any other waiter.
    #[inline(always)]
    pub(super) fn try_occupy(&self, thread_waker: ThreadWaker) -> bool {
        let occupied = State(thread_waker.into_raw().as_ptr()).with(ASLEEP);
        self.0.compare_exchange(ptr::null_mut(), occupied.0, AcqRel, Acquire).is_ok()
    }

    /// Applies `change` atomically, and returns the previous state.
    #[inline(always)]
    pub(super) fn change(&self, change: impl Fn(State) -> State) -> State {
        let (Ok(before) | Err(before)) =
            self.0.fetch_update(AcqRel, Acquire, |word| Some(change(State(word)).0));
        State(before)
    }
}

impl State {
    pub(super) fn has_no_waiters(self) -> bool {
        self.0.is_null()
    }

    pub(super) fn has(self, flag: usize) -> bool {
        self.0.addr() & flag != 0
    }

    pub(super) fn with(self, flags: usize) -> State {
        State(self.0.map_addr(|word| word | flags & FLAGS))
    }

    pub(super) fn without(self, flags: usize) -> State {
        State(self.0.map_addr(|word| word & !(flags & FLAGS)))
    }

    /// This state with the slot empty and `ASLEEP` clear. The queue's flags are kept.
    pub(super) fn vacated(self) -> State {
        State(ptr::without_provenance_mut(self.0.addr() & (QUEUED | SLEEPERS)))
    }

    /// The waker of the thread that is in the slot, if any.
    pub(super) fn occupant(self) -> Option<ThreadWaker> {
        // SAFETY: C1; apart from its flags, the word is zero or the raw waker that `try_occupy`
        // stored.
        NonNull::new(self.without(FLAGS).0).map(|raw| unsafe { ThreadWaker::from_raw(raw) })
    }
}
