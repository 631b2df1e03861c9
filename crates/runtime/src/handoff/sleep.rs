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
//! the sender in [`nudge`](SleepState::nudge). One of them must see the other's write.
//!
//! **Lanes skip the sender's fence**, which would stall it for a cache miss on every hand-off. They
//! use [`nudge_unfenced`](SleepState::nudge_unfenced), so the race is possible while the message
//! sits in the sender's store buffer. Two things cover it. The sleeper stays drowsy, and looking,
//! for far longer than a store buffer takes to drain. And since no manual promises that, the
//! monitor wakes any sleeper that has mail: on each tick, and last of all after it has seen every
//! worker asleep, when every sender's stores are visible to it. A worker that wakes, sends and
//! sleeps again without rousing the monitor does the same for its own lanes, with a fence.

use crate::primitives::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use crate::primitives::atomic::{AtomicU8, fence};

const AWAKE: u8 = 0;
const DROWSY: u8 = 1;
const ASLEEP: u8 = 2;
const GONE: u8 = 3;

/// What a sender must do next.
#[must_use]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Nudge {
    Nothing,
    /// End the sleeper's system call. Only one sender is told this for each sleep.
    Ring,
    /// The thread has stopped for good, and will not collect its mail.
    Gone,
}

pub(crate) struct SleepState(AtomicU8);

impl SleepState {
    pub(crate) fn new() -> SleepState {
        SleepState(AtomicU8::new(AWAKE))
    }

    /// The sleeper's first step. It must then look once more at all that could need it.
    pub(crate) fn announce(&self) {
        self.0.swap(DROWSY, AcqRel);
        fence(SeqCst);
    }

    /// The sleeper's last step. Returns false if it has been nudged since it announced.
    #[must_use]
    pub(crate) fn commit(&self) -> bool {
        self.0.compare_exchange(DROWSY, ASLEEP, AcqRel, Acquire).is_ok()
    }

    /// The sleeper's step after sleeping, or after deciding not to.
    pub(crate) fn wake_up(&self) {
        self.0.swap(AWAKE, AcqRel);
    }

    /// The thread's step when it stops. It must then collect its mail once more.
    pub(crate) fn leave(&self) {
        self.0.store(GONE, Release);
        fence(SeqCst);
    }

    /// The sender's step, after it has left work where the sleeper looks.
    pub(crate) fn nudge(&self) -> Nudge {
        fence(SeqCst);
        self.nudge_unfenced()
    }

    #[inline(always)]
    pub(crate) fn nudge_unfenced(&self) -> Nudge {
        if self.0.load(Relaxed) == AWAKE {
            return Nudge::Nothing;
        }
        match self.0.fetch_update(AcqRel, Acquire, |state| (state != GONE).then_some(AWAKE)) {
            Ok(ASLEEP) => Nudge::Ring,
            Ok(_) => Nudge::Nothing,
            Err(_) => Nudge::Gone,
        }
    }

    /// Whether it is asleep or about to be. Only a hint.
    pub(crate) fn is_resting(&self) -> bool {
        matches!(self.0.load(Relaxed), DROWSY | ASLEEP)
    }

    pub(crate) fn is_gone(&self) -> bool {
        self.0.load(Acquire) == GONE
    }

    /// If true, all that the sleeper wrote before it slept is visible.
    pub(crate) fn is_asleep(&self) -> bool {
        self.0.load(Acquire) == ASLEEP
    }
}
