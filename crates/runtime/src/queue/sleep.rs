//! How a kernel thread goes to sleep without missing work.
//!
//! ```text
//!            announce            commit
//!   Awake ------------> Parking ---------> Asleep
//!     ^------------------ notify, or wake_up --'
//! ```
//!
//! **The race.** A receiver checks for work and finds none. A sender then adds some, sees the
//! receiver awake, and so does not wake it. The receiver sleeps with work waiting. To prevent that,
//! each side writes, fences, and then reads what the other writes: the receiver in
//! [`announce`](SleepState::announce), before its last check for work, and the sender in
//! [`notify`](SleepState::notify). At least one of them must see the other's write.
//!
//! **Lanes skip the sender's fence**, which would stall the sender for a cache miss on every
//! hand-off. They use [`notify_unfenced`](SleepState::notify_unfenced), so the race is possible
//! while the message is in the sender's store buffer. Two things cover it:
//!
//! - The receiver stays in `Parking`, and keeps checking, for far longer than a store buffer takes
//!   to drain.
//! - No CPU manual promises that, so the monitor also wakes any sleeping worker that has messages.
//!   It checks on each tick, and a last time after it has seen every worker asleep, when every
//!   sender's stores are visible to it. A worker that wakes always wakes the monitor.

use crate::sys::atomics::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use crate::sys::atomics::atomic::{AtomicU8, fence};

const AWAKE: u8 = 0;
const PARKING: u8 = 1;
const ASLEEP: u8 = 2;
const STOPPED: u8 = 3;

/// What a sender must do next.
#[must_use]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum AfterNotify {
    Nothing,
    /// Wake the receiver from its system call. Only one sender is told this for each sleep.
    Unpark,
    /// The receiver has stopped for good, and will not collect what was sent.
    Stopped,
}

/// Whether one kernel thread, the receiver, is awake. The module's documentation has the protocol.
pub(crate) struct SleepState(AtomicU8);

impl SleepState {
    pub(crate) fn new() -> SleepState {
        SleepState(AtomicU8::new(AWAKE))
    }

    /// The receiver's first step towards sleep. It must then check every source of work once more.
    pub(crate) fn announce(&self) {
        self.0.swap(PARKING, AcqRel);
        fence(SeqCst);
    }

    /// The receiver's last step before it sleeps. Returns false, and it must not sleep, if it has
    /// been notified since [`announce`](Self::announce).
    #[must_use]
    pub(crate) fn commit(&self) -> bool {
        self.0.compare_exchange(PARKING, ASLEEP, AcqRel, Acquire).is_ok()
    }

    /// Marks the receiver awake. It calls this after sleeping, or after deciding not to.
    pub(crate) fn wake_up(&self) {
        self.0.swap(AWAKE, AcqRel);
    }

    /// Marks the receiver as stopped for good. It must then collect its messages once more, since a
    /// sender may have seen it still running.
    pub(crate) fn leave(&self) {
        self.0.store(STOPPED, Release);
        fence(SeqCst);
    }

    /// Tells the receiver that it has work. The sender calls this after it has queued that work.
    pub(crate) fn notify(&self) -> AfterNotify {
        fence(SeqCst);
        self.notify_unfenced()
    }

    /// As [`notify`](Self::notify), but may miss a receiver that is just going to sleep.
    #[inline]
    pub(crate) fn notify_unfenced(&self) -> AfterNotify {
        if self.0.load(Relaxed) == AWAKE {
            return AfterNotify::Nothing;
        }
        match self.0.fetch_update(AcqRel, Acquire, |state| (state != STOPPED).then_some(AWAKE)) {
            Ok(ASLEEP) => AfterNotify::Unpark,
            Ok(_) => AfterNotify::Nothing,
            Err(_) => AfterNotify::Stopped,
        }
    }

    /// Whether the receiver is asleep or about to be. The answer is only a hint.
    pub(crate) fn is_parking_or_asleep(&self) -> bool {
        matches!(self.0.load(Relaxed), PARKING | ASLEEP)
    }

    pub(crate) fn has_stopped(&self) -> bool {
        self.0.load(Acquire) == STOPPED
    }

    /// Whether the receiver is asleep. If so, all that it wrote beforehand is visible to the
    /// caller.
    pub(crate) fn is_asleep(&self) -> bool {
        self.0.load(Acquire) == ASLEEP
    }
}
