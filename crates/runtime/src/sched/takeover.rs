//! Whether and when a spare takes a worker over from a long turn. The module `takeover` decides for each turn.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use super::Layout;
use crate::sys::biased::Barrier;
use crate::sys::clock::{MICROSECOND, NEVER, Nanos};

/// A turn is long after this, unless the program says otherwise. It is about ten times the cost of a takeover.
pub(crate) const LONG_TURN: Nanos = 200 * MICROSECOND;
/// The monitor needs about this long to act, so a shorter setting would only keep it busy.
const SHORTEST: Nanos = 20 * MICROSECOND;

/// What the program has asked for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum TakeoverSetting {
    Never,
    OnceAThreadIsIndependent,
    After(Nanos),
}

pub(crate) struct Takeover {
    setting: TakeoverSetting,
    threshold: AtomicU64,
    pub(crate) barrier: Barrier,
    /// How many turns with no worker were last known to compute.
    pub(crate) computing: AtomicUsize,
    pub(crate) count: AtomicU64,
}

impl Takeover {
    pub(crate) fn new(setting: TakeoverSetting) -> Takeover {
        let threshold = match setting {
            TakeoverSetting::After(after) => after.max(SHORTEST),
            _ => NEVER,
        };
        let barrier =
            if setting == TakeoverSetting::Never { Barrier::Taker } else { Barrier::of_process() };
        Takeover {
            setting,
            threshold: threshold.into(),
            barrier,
            computing: 0.into(),
            count: 0.into(),
        }
    }

    pub(crate) fn note_independent_thread(&self) {
        if self.setting == TakeoverSetting::OnceAThreadIsIndependent {
            self.threshold.store(LONG_TURN, Relaxed);
        }
    }

    /// How long a turn must last before it can be taken over. [`NEVER`] while takeover is off.
    pub(crate) fn threshold(&self) -> Nanos {
        self.threshold.load(Relaxed)
    }

    /// How many turns with no worker are computing on each CPU, rounded down.
    pub(crate) fn crowding(&self, layout: &Layout) -> usize {
        self.computing.load(Relaxed) / layout.shared_cpus
    }
}
