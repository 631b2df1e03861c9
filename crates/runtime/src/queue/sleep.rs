//! How a kernel thread goes to sleep without missing work.
//!
//! ```text
//!            announce            commit
//!   Awake ------------> Drowsy ----------> Asleep
//!     ^------------------- nudge, or wake_up --'
//! ```
//!
//! **The race.** The sleeper looks for work and finds none; a sender adds some and sees the
//! sleeper awake; the sleeper sleeps. To exclude it, each side writes, fences, and then reads what
//! the other writes: the sleeper in [`announce`](SleepState::announce), before its last look, and
//! the sender in [`notify`](SleepState::notify). One of them must see the other's write.
//!
//! **Lanes skip the sender's fence**, which would stall it for a cache miss on every hand-off. They
//! use [`notify_unfenced`](SleepState::notify_unfenced), so the race is possible while the message
//! sits in the sender's store buffer. Two things cover it. The sleeper stays drowsy, and looking,
//! for far longer than a store buffer takes to drain. And since no manual promises that, the
//! monitor wakes any sleeper that has mail: on each tick, and last of all after it has seen every
//! worker asleep, when every sender's stores are visible to it. A worker that wakes, sends and
//! sleeps again without rousing the monitor does the same for its own lanes, with a fence.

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
    /// End the sleeper's system call. Only one sender is told this for each sleep.
    Unpark,
    /// The thread has stopped for good, and will not collect its mail.
    Stopped,
}

pub(crate) struct SleepState(AtomicU8);

impl SleepState {
    pub(crate) fn new() -> SleepState {
        SleepState(AtomicU8::new(AWAKE))
    }

    /// The sleeper's first step. It must then look once more at all that could need it.
    pub(crate) fn announce(&self) {
        self.0.swap(PARKING, AcqRel);
        fence(SeqCst);
    }

    /// The sleeper's last step. Returns false if it has been nudged since it announced.
    #[must_use]
    pub(crate) fn commit(&self) -> bool {
        self.0.compare_exchange(PARKING, ASLEEP, AcqRel, Acquire).is_ok()
    }

    /// The sleeper's step after sleeping, or after deciding not to.
    pub(crate) fn wake_up(&self) {
        self.0.swap(AWAKE, AcqRel);
    }

    /// The thread's step when it stops. It must then collect its mail once more.
    pub(crate) fn leave(&self) {
        self.0.store(STOPPED, Release);
        fence(SeqCst);
    }

    /// The sender's step, after it has left work where the sleeper looks.
    pub(crate) fn notify(&self) -> AfterNotify {
        fence(SeqCst);
        self.notify_unfenced()
    }

    #[inline(always)]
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

    /// Whether it is asleep or about to be. Only a hint.
    pub(crate) fn is_parking_or_asleep(&self) -> bool {
        matches!(self.0.load(Relaxed), PARKING | ASLEEP)
    }

    pub(crate) fn has_stopped(&self) -> bool {
        self.0.load(Acquire) == STOPPED
    }

    /// If true, all that the sleeper wrote before it slept is visible.
    pub(crate) fn is_asleep(&self) -> bool {
        self.0.load(Acquire) == ASLEEP
    }
}
