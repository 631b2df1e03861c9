//! A context's state word, and every transition that it can make.
//!
//! ```text
//!  63          38 37       26 25     12 11     6 5     3 2       0
//! |  generation  | parked on |  flags  | status | waits | pending |
//! ```
//!
//! - `pending`: the [`WakeReasons`] that have arrived and have not been taken.
//! - `waits`: the reasons that would end the current wait. The context is *parked* while any is
//!   set.
//! - `status`: the bits from [`ABORT`] to [`EXTRAS`].
//! - `flags` and `parked on`: the [`SchedFlags`] and the [`WorkerId`] with which the context last
//!   parked, so that whoever wakes it can queue it. They are current only while it is parked. At
//!   other times the flags travel in the [`Runnable`](super::Runnable).
//! - `generation`: how many times the context has been reused.

use std::ops::BitOr;

use super::SchedFlags;
use crate::sys::atomics::atomic::AtomicU64;
use crate::sys::atomics::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

/// A set of reasons to wake. Each has its own pending bit, so that waiting for one does not consume
/// another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct WakeReasons(pub(super) u8);

impl WakeReasons {
    pub(crate) const NONE: WakeReasons = WakeReasons(0);
    /// A call of the public `Thread::signal`.
    pub(crate) const SIGNAL: WakeReasons = WakeReasons(1);
    /// A wake of the `Waker` of a task, or of a thread that is in `arachne::wait`.
    pub(crate) const WAKE: WakeReasons = WakeReasons(2);
    /// A wake-up for one of the runtime's own waits, such as a lock or a join. Each of those checks
    /// its condition again on waking, so a spurious one is harmless.
    pub(crate) const NOTIFY: WakeReasons = WakeReasons(4);

    /// Not a reason, but what a preempted thread passes to its runner in place of any.
    pub(crate) const PREEMPTED: WakeReasons = WakeReasons(8);

    pub(super) const ALL: WakeReasons = WakeReasons(7);

    pub(crate) const BITS: u32 = 3;

    pub(crate) fn to_bits(self) -> u64 {
        self.0.into()
    }

    pub(crate) fn from_low_bits(bits: u64) -> WakeReasons {
        WakeReasons(bits as u8 % (1 << Self::BITS))
    }

    pub(crate) fn has(self, other: WakeReasons) -> bool {
        self.0 & other.0 != 0
    }
}

impl BitOr for WakeReasons {
    type Output = WakeReasons;

    fn bitor(self, other: WakeReasons) -> WakeReasons {
        WakeReasons(self.0 | other.0)
    }
}

/// A worker's number among all the workers of the process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct WorkerId(pub(crate) u16);

impl WorkerId {
    const BITS: u32 = 12;
    pub(crate) const LIMIT: usize = 1 << Self::BITS;

    pub(crate) fn index(self) -> usize {
        self.0.into()
    }
}

const WAITS_SHIFT: u32 = 3;
const WAITS: u64 = 0b111 << WAITS_SHIFT;
/// The task has been aborted, and is to be dropped instead of polled. Or the thread has been cancelled.
pub(super) const ABORT: u64 = 1 << 6;
/// The work has ended, or the context is vacant.
pub(super) const DONE: u64 = 1 << 7;
/// Set together with `DONE`: the thread was left unfinished at shutdown, and has no outcome.
pub(super) const ABANDONED: u64 = 1 << 8;
/// The `Joiner` exists.
pub(super) const HANDLE: u64 = 1 << 9;
/// The `Joiner` has stored a waker, to be woken when the work ends.
pub(super) const WAKER: u64 = 1 << 10;
/// The cold cache line may have a name or locals to clean up.
pub(super) const EXTRAS: u64 = 1 << 11;
const SCHED_FLAGS_SHIFT: u32 = 12;
const WORKER_SHIFT: u32 = SCHED_FLAGS_SHIFT + SchedFlags::BITS;
const GENERATION_SHIFT: u32 = WORKER_SHIFT + WorkerId::BITS;
/// The fields that parking overwrites: `waits`, `flags` and `parked on`.
const PARK_FIELDS: u64 = WAITS | ((1 << GENERATION_SHIFT) - (1 << SCHED_FLAGS_SHIFT));

#[derive(Clone, Copy)]
pub(super) struct State(u64);

impl State {
    /// Whether any bit of `status` is set.
    pub(super) fn has(self, status: u64) -> bool {
        self.0 & status != 0
    }

    pub(super) fn pending(self) -> WakeReasons {
        WakeReasons(self.0 as u8 & 0b111)
    }

    pub(super) fn waits(self) -> WakeReasons {
        WakeReasons(((self.0 & WAITS) >> WAITS_SHIFT) as u8)
    }

    pub(super) fn flags(self) -> SchedFlags {
        SchedFlags((self.0 >> SCHED_FLAGS_SHIFT) as u16 % (1 << SchedFlags::BITS))
    }

    pub(super) fn parked_on(self) -> WorkerId {
        WorkerId((self.0 >> WORKER_SHIFT) as u16 % (1 << WorkerId::BITS))
    }

    pub(super) fn generation(self) -> u32 {
        (self.0 >> GENERATION_SHIFT) as u32
    }
}

pub(super) struct AtomicState(AtomicU64);

impl AtomicState {
    pub(super) fn vacant() -> AtomicState {
        AtomicState(AtomicU64::new(DONE))
    }

    /// Sets a vacant context's generation, for a model that cannot afford to run that many.
    #[cfg(all(test, loom))]
    pub(super) fn skip_to(&self, generation: u32) {
        self.0.store(u64::from(generation) << GENERATION_SHIFT | DONE, Relaxed);
    }

    #[inline]
    pub(super) fn load(&self) -> State {
        State(self.0.load(Acquire))
    }

    /// Applies `next` atomically. Returns the previous state: as `Ok` if it was changed, and as
    /// `Err` if `next` returned `None`.
    #[inline]
    fn update(&self, mut next: impl FnMut(State) -> Option<u64>) -> Result<State, State> {
        self.0.fetch_update(AcqRel, Acquire, |bits| next(State(bits))).map(State).map_err(State)
    }

    /// Marks a vacant context as in use, with these `status` bits. A plain store is enough, because
    /// nobody else writes to a vacant context's state: wake-ups leave it alone while `DONE` is set.
    #[inline]
    pub(super) fn occupy(&self, status: u64) {
        self.0.store(self.0.load(Relaxed) & !DONE | status, Relaxed);
    }

    /// Marks the context vacant and advances its generation, discarding any wake-up that arrives
    /// meanwhile. `last` is the state that the caller last saw.
    ///
    /// Returns false if the generation has wrapped. The context must then never be reused, so that
    /// no id is used twice.
    #[inline]
    pub(super) fn vacate(&self, last: State) -> bool {
        let next = (u64::from(last.generation()) + 1) << GENERATION_SHIFT;
        if last.has(DONE) {
            self.0.store(next | DONE, Release);
        } else {
            self.0.swap(next | DONE, Release);
        }
        next != 0
    }

    /// Marks the context as parked on `worker` until one of `waits` arrives. Returns false, and
    /// changes nothing, if one of them is already pending.
    #[inline]
    pub(super) fn park(&self, waits: WakeReasons, flags: SchedFlags, worker: WorkerId) -> bool {
        let fields = u64::from(waits.0) << WAITS_SHIFT
            | u64::from(flags.0 % (1 << SchedFlags::BITS)) << SCHED_FLAGS_SHIFT
            | u64::from(worker.0 % (1 << WorkerId::BITS)) << WORKER_SHIFT;
        self.update(|state| {
            (!state.pending().has(waits)).then_some(state.0 & !PARK_FIELDS | fields)
        })
        .is_ok()
    }

    /// Delivers `reason` and sets `status`, unless the work has ended or `is_target` rejects the
    /// generation. If that ends a wait, returns the state in which the context was parked.
    ///
    /// The word is written even if `reason` is already pending, so that whoever takes the reason
    /// synchronises with every thread that delivered it.
    #[inline]
    pub(super) fn wake(
        &self,
        is_target: impl Fn(u32) -> bool,
        reason: WakeReasons,
        status: u64,
    ) -> Option<State> {
        let before = self.update(|state| {
            if state.has(DONE) || !is_target(state.generation()) {
                None
            } else if state.waits() == reason {
                // The context waits for this reason alone, so it will know why it woke. Not marking
                // the reason pending saves it the atomic operation of taking it.
                Some(state.0 & !WAITS | status)
            } else if state.waits().has(reason) {
                Some(state.0 & !WAITS | u64::from(reason.0) | status)
            } else {
                Some(state.0 | u64::from(reason.0) | status)
            }
        });
        before.ok().filter(|state| state.waits().has(reason))
    }

    /// Unparks the context without delivering a reason, if it is parked and `is_wanted` accepts its
    /// state, which is then returned. This serves shutdown, and a kernel thread's timeout.
    pub(super) fn seize(&self, is_wanted: impl Fn(State) -> bool) -> Option<State> {
        self.update(|state| (state.has(WAITS) && is_wanted(state)).then_some(state.0 & !WAITS)).ok()
    }

    /// Consumes whichever of `wanted` have arrived, and returns them.
    #[inline]
    pub(super) fn take(&self, wanted: WakeReasons) -> WakeReasons {
        if !self.load().pending().has(wanted) {
            return WakeReasons::NONE;
        }
        WakeReasons(self.clear(wanted.0.into()).pending().0 & wanted.0)
    }

    pub(super) fn set(&self, status: u64) -> State {
        State(self.0.fetch_or(status, AcqRel))
    }

    pub(super) fn clear(&self, status: u64) -> State {
        State(self.0.fetch_and(!status, AcqRel))
    }

    /// Sets `DONE`, and returns the previous state. Fails if there is no `Joiner` to take the
    /// outcome.
    #[inline]
    pub(super) fn finish(&self) -> Result<State, State> {
        self.update(|state| state.has(HANDLE).then_some(state.0 | DONE))
    }

    /// Inverts `bit`, which is `HANDLE` or `WAKER`, and returns the previous state. Fails if the
    /// work has ended.
    #[inline]
    pub(super) fn toggle_unless_done(&self, bit: u64) -> Result<State, State> {
        self.update(|state| (!state.has(DONE)).then_some(state.0 ^ bit))
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn the_last_generation_retires_the_context() {
        let state = AtomicState(AtomicU64::new(u64::MAX << (GENERATION_SHIFT + 1)));
        assert!(state.vacate(state.load()));
        assert!(!state.vacate(state.load()));
    }

    #[test]
    fn parking_keeps_every_field_apart() {
        let state = AtomicState(AtomicU64::new(7 << GENERATION_SHIFT | HANDLE));
        let (flags, worker) =
            (SchedFlags((1 << SchedFlags::BITS) - 1), WorkerId(WorkerId::LIMIT as u16 - 1));
        assert!(state.park(WakeReasons::SIGNAL, flags, worker));
        assert!(state.wake(|generation| generation == 6, WakeReasons::SIGNAL, 0).is_none());
        assert!(state.wake(|_| true, WakeReasons::WAKE, 0).is_none());
        let parked = state.wake(|generation| generation == 7, WakeReasons::SIGNAL, 0).unwrap();
        assert_eq!((parked.flags(), parked.parked_on()), (flags, worker));
        assert_eq!(state.take(WakeReasons::SIGNAL | WakeReasons::WAKE), WakeReasons::WAKE);
    }
}
