//! Whether and when a spare takes over from a worker that is stuck. `cores::stuck` carries that out.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use crate::sys::clock::{MICROSECOND, MILLISECOND, NEVER, Nanos};

const DEFAULT_FORM_AFTER: Nanos = MILLISECOND;
/// The monitor needs about this long to act, so a shorter setting would only keep it busy.
const SHORTEST: Nanos = 20 * MICROSECOND;
const BACKED_OFF_AFTER: Nanos = 2 * MILLISECOND;

/// Under the full form, a worker that shares its CPU with a long job leaves it to the job for this long
/// after each batch of work, and its mail does not wake it. If it woke for each request, the switches would take
/// much of the job's time, and the kernel would often refuse it the CPU for having just had it.
pub(crate) const NAP: Nanos = 100 * MICROSECOND;

/// What the program has asked for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum TakeoverSetting {
    Never,
    /// None, until an independent thread starts. Then it is the default form.
    Off,
    Default,
    After(Nanos),
}

pub(crate) struct Takeover {
    setting: TakeoverSetting,
    has_independent_threads: AtomicBool,
    /// The cores are so full that the cost of takeovers could overload them.
    pub(crate) backs_off: AtomicBool,
    pub(crate) count: AtomicU64,
}

impl Takeover {
    pub(crate) fn new(setting: TakeoverSetting) -> Takeover {
        Takeover {
            setting,
            has_independent_threads: false.into(),
            backs_off: false.into(),
            count: 0.into(),
        }
    }

    /// Returns true the first time.
    pub(super) fn note_independent_thread(&self) -> bool {
        !self.has_independent_threads.load(Relaxed)
            && !self.has_independent_threads.swap(true, Relaxed)
    }

    /// Whether there are no spares and no independent threads, so far.
    pub(crate) fn is_unused(&self) -> bool {
        matches!(self.setting, TakeoverSetting::Never | TakeoverSetting::Off)
            && !self.has_independent_threads.load(Relaxed)
    }

    /// Whether workers may be signalled, and the monitor is woken for each long turn.
    pub(crate) fn is_full(&self) -> bool {
        matches!(self.setting, TakeoverSetting::After(_))
    }

    /// How long a turn must last before it can be taken over. [`NEVER`] if takeover is off.
    pub(crate) fn after(&self) -> Nanos {
        let usual = match self.setting {
            TakeoverSetting::After(after) => after.max(SHORTEST),
            TakeoverSetting::Off if !self.is_unused() => DEFAULT_FORM_AFTER,
            TakeoverSetting::Default => DEFAULT_FORM_AFTER,
            TakeoverSetting::Never | TakeoverSetting::Off => NEVER,
        };
        if self.backs_off.load(Relaxed) { usual.max(BACKED_OFF_AFTER) } else { usual }
    }
}
