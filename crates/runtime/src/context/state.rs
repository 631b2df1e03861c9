//! The state word, and every transition that it can make.
//!
//! ```text
//!  63         38 37    25 24    12 11    6 5     3 2      0
//! | generation  |  home  | traits | status | waits | tokens |
//! ```
//!
//! A context is *parked* while any wait bit is set. `worker` and `flags` are meaningful only then:
//! at other times the traits travel with the [`Runnable`](super::Runnable).

use std::ops::BitOr;

use arachne_policy::Class;

use crate::sys::atomics::atomic::AtomicU64;
use crate::sys::atomics::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

/// Reasons to wake. Each is remembered apart, so that waiting for one swallows no other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct WakeReasons(pub(super) u8);

impl WakeReasons {
    pub(crate) const NONE: WakeReasons = WakeReasons(0);
    /// The user's `signal`.
    pub(crate) const SIGNAL: WakeReasons = WakeReasons(1);
    /// The `Waker` of a task, or of a thread in `wait`.
    pub(crate) const WAKE: WakeReasons = WakeReasons(2);
    /// The runtime's own waits. Each checks its condition again, so a stray one is harmless.
    pub(crate) const NOTIFY: WakeReasons = WakeReasons(4);

    pub(crate) const BITS: u32 = 3;

    pub(crate) fn to_bits(self) -> u64 {
        self.0.into()
    }

    pub(crate) fn from_low_bits(bits: u64) -> WakeReasons {
        WakeReasons(bits as u8 % (1 << Self::BITS))
    }

    #[inline(always)]
    pub(crate) fn has(self, other: WakeReasons) -> bool {
        self.0 & other.0 != 0
    }
}

impl BitOr for WakeReasons {
    type Output = WakeReasons;

    #[inline(always)]
    fn bitor(self, other: WakeReasons) -> WakeReasons {
        WakeReasons(self.0 | other.0)
    }
}

/// What a scheduler needs to know of a context, so that it can queue one without reading it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct SchedFlags(pub(super) u16);

impl SchedFlags {
    /// It stays on its worker.
    pub(crate) const BOUND: SchedFlags = SchedFlags(1 << 6);
    /// It was sent to its worker to spread long-lived threads, and is not to be sent on.
    pub(crate) const SPREAD: SchedFlags = SchedFlags(1 << 7);
    /// A thread that starting does not pin.
    pub(super) const MOVABLE: SchedFlags = SchedFlags(1 << 8);
    pub(super) const TASK: SchedFlags = SchedFlags(1 << 9);
    pub(super) const STARTED: SchedFlags = SchedFlags(1 << 10);
    /// It has a name or a stack size.
    pub(super) const CUSTOM: SchedFlags = SchedFlags(1 << 11);
    /// It runs on a kernel thread's own stack, and sleeps in the kernel.
    pub(super) const KERNEL: SchedFlags = SchedFlags(1 << 12);
    const BITS: u32 = 13;

    #[inline(always)]
    pub(crate) fn of(class: Class) -> SchedFlags {
        SchedFlags((class.number() % Class::LIMIT).into())
    }

    #[inline(always)]
    pub(crate) fn class(self) -> Class {
        Class::new(self.0 as u8 % Class::LIMIT)
    }

    /// Whether it has any of `other`.
    #[inline(always)]
    pub(crate) fn has(self, other: SchedFlags) -> bool {
        self.0 & other.0 != 0
    }

    pub(crate) fn is_task(self) -> bool {
        self.has(SchedFlags::TASK)
    }

    pub(crate) fn is_started_thread(self) -> bool {
        self.has(SchedFlags::STARTED)
    }

    pub(crate) fn is_movable_thread(self) -> bool {
        self.has(SchedFlags::MOVABLE)
    }
}

impl BitOr for SchedFlags {
    type Output = SchedFlags;

    #[inline(always)]
    fn bitor(self, other: SchedFlags) -> SchedFlags {
        SchedFlags(self.0 | other.0)
    }
}

/// A worker's number among all the workers of the process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct WorkerId(pub(crate) u16);

impl WorkerId {
    const BITS: u32 = 13;
    pub(crate) const LIMIT: usize = 1 << Self::BITS;

    #[inline(always)]
    pub(crate) fn index(self) -> usize {
        self.0.into()
    }
}

const WAITS_SHIFT: u32 = 3;
const WAITS: u64 = 0b111 << WAITS_SHIFT;
/// A task is to be dropped instead of polled.
pub(super) const ABORT: u64 = 1 << 6;
/// The work has ended, or the context is vacant.
pub(super) const DONE: u64 = 1 << 7;
/// With `DONE`: the thread was left unfinished at shutdown, and has no outcome.
pub(super) const ABANDONED: u64 = 1 << 8;
/// The `Joiner` exists.
pub(super) const HANDLE: u64 = 1 << 9;
/// The `Joiner` has left a waker.
pub(super) const WAKER: u64 = 1 << 10;
/// The cold line has a name or locals to clean up.
pub(super) const EXTRAS: u64 = 1 << 11;
const SCHED_FLAGS_SHIFT: u32 = 12;
const WORKER_SHIFT: u32 = SCHED_FLAGS_SHIFT + SchedFlags::BITS;
const GENERATION_SHIFT: u32 = WORKER_SHIFT + WorkerId::BITS;
const PARK_FIELDS: u64 = WAITS | ((1 << GENERATION_SHIFT) - (1 << SCHED_FLAGS_SHIFT));

#[derive(Clone, Copy)]
pub(super) struct State(u64);

impl State {
    /// Whether it has any of `status`.
    #[inline(always)]
    pub(super) fn has(self, status: u64) -> bool {
        self.0 & status != 0
    }

    #[inline(always)]
    pub(super) fn pending(self) -> WakeReasons {
        WakeReasons(self.0 as u8 & 0b111)
    }

    #[inline(always)]
    pub(super) fn waits(self) -> WakeReasons {
        WakeReasons(((self.0 & WAITS) >> WAITS_SHIFT) as u8)
    }

    #[inline(always)]
    pub(super) fn flags(self) -> SchedFlags {
        SchedFlags((self.0 >> SCHED_FLAGS_SHIFT) as u16 % (1 << SchedFlags::BITS))
    }

    #[inline(always)]
    pub(super) fn parked_on(self) -> WorkerId {
        WorkerId((self.0 >> WORKER_SHIFT) as u16 % (1 << WorkerId::BITS))
    }

    #[inline(always)]
    pub(super) fn generation(self) -> u32 {
        (self.0 >> GENERATION_SHIFT) as u32
    }
}

pub(super) struct AtomicState(AtomicU64);

impl AtomicState {
    pub(super) fn vacant() -> AtomicState {
        AtomicState(AtomicU64::new(DONE))
    }

    /// Ages a vacant context, as a model cannot live through so many generations.
    #[cfg(all(test, loom))]
    pub(super) fn skip_to(&self, generation: u32) {
        self.0.store(u64::from(generation) << GENERATION_SHIFT | DONE, Relaxed);
    }

    #[inline(always)]
    pub(super) fn load(&self) -> State {
        State(self.0.load(Acquire))
    }

    /// Returns the state before the change, or the one that `next` declined to change.
    #[inline(always)]
    fn update(&self, mut next: impl FnMut(State) -> Option<u64>) -> Result<State, State> {
        self.0.fetch_update(AcqRel, Acquire, |bits| next(State(bits))).map(State).map_err(State)
    }

    /// Begins the generation. A plain store will do, as nobody writes to a state that is `DONE`.
    #[inline(always)]
    pub(super) fn occupy(&self, status: u64) {
        self.0.store(self.0.load(Relaxed) & !DONE | status, Relaxed);
    }

    /// Ends the generation, and any token that lands meanwhile with it. Returns false if it was
    /// the last: the context must then retire, so that no id is ever used twice.
    #[inline(always)]
    pub(super) fn vacate(&self, last: State) -> bool {
        let next = (u64::from(last.generation()) + 1) << GENERATION_SHIFT;
        if last.has(DONE) {
            self.0.store(next | DONE, Release);
        } else {
            self.0.swap(next | DONE, Release);
        }
        next != 0
    }

    /// Parks until one of `waits` arrives. Returns false if one is here already.
    #[inline(always)]
    pub(super) fn park(&self, waits: WakeReasons, flags: SchedFlags, worker: WorkerId) -> bool {
        let fields = u64::from(waits.0) << WAITS_SHIFT
            | u64::from(flags.0) << SCHED_FLAGS_SHIFT
            | u64::from(worker.0 % (1 << WorkerId::BITS)) << WORKER_SHIFT;
        self.update(|state| {
            (!state.pending().has(waits)).then_some(state.0 & !PARK_FIELDS | fields)
        })
        .is_ok()
    }

    /// Delivers a token and sets `status`, if the generation is the one meant. Returns the parked
    /// state if this call ended the wait.
    ///
    /// It writes even if the token is there already: whoever takes the token must see all that
    /// each of its senders did.
    #[inline(always)]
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
                // The sleeper can have only this reason to wake, so it is spared taking the token.
                Some(state.0 & !WAITS | status)
            } else if state.waits().has(reason) {
                Some(state.0 & !WAITS | u64::from(reason.0) | status)
            } else {
                Some(state.0 | u64::from(reason.0) | status)
            }
        });
        before.ok().filter(|state| state.waits().has(reason))
    }

    /// Ends a wait without a token, if the context is parked and `is_wanted`.
    pub(super) fn seize(&self, is_wanted: impl Fn(State) -> bool) -> Option<State> {
        self.update(|state| (state.has(WAITS) && is_wanted(state)).then_some(state.0 & !WAITS)).ok()
    }

    /// Consumes whichever of `wanted` have arrived, and returns them.
    #[inline(always)]
    pub(super) fn take(&self, wanted: WakeReasons) -> WakeReasons {
        if !self.load().pending().has(wanted) {
            return WakeReasons::NONE;
        }
        WakeReasons(self.clear(wanted.0.into()).pending().0 & wanted.0)
    }

    #[inline(always)]
    pub(super) fn set(&self, status: u64) -> State {
        State(self.0.fetch_or(status, AcqRel))
    }

    #[inline(always)]
    pub(super) fn clear(&self, status: u64) -> State {
        State(self.0.fetch_and(!status, AcqRel))
    }

    /// Sets `DONE`, unless there is no `Joiner` to hand the outcome to.
    #[inline(always)]
    pub(super) fn finish(&self) -> Result<State, State> {
        self.update(|state| state.has(HANDLE).then_some(state.0 | DONE))
    }

    /// Inverts one of the `Joiner`'s status, unless the work has ended.
    #[inline(always)]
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
