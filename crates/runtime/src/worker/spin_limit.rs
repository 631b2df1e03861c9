//! How long an idle worker spins before it sleeps, judged by its last 16 idle periods.
//!
//! Spinning for longer than a sleep would cost spends CPU to save latency. That is worth it where something
//! is held up meanwhile: another worker that is handing work over, or a peer that sends each request when it
//! has its last reply, which shows as gaps of steady length. Requests that come at random get a brief spin.

use std::time::Duration;

use crate::sys::clock::{self, MICROSECOND, Nanos};

/// It allows one round of checks, which takes about as much CPU time as a sleep.
const BRIEF_SPIN: Nanos = MICROSECOND;
/// A sleep and a wake-up would take about this long, so such a period is always worth a spin.
const BRIEF_PERIOD: Nanos = 8 * MICROSECOND;
/// The most that is worth spending to save a sleep.
const LONG_SPIN: Nanos = 50 * MICROSECOND;
const PERIODS_NEEDED: u32 = 12;

pub(super) enum SpinLimit {
    Fixed(Nanos),
    Adaptive {
        /// A bit for each period, set if a long spin would have outlasted it.
        short: u16,
        /// Set if it was brief or steady, or a hand-off ended it.
        worth_spinning: u16,
        /// The last period that was not brief.
        last: Nanos,
    },
}

impl SpinLimit {
    pub(super) fn new(setting: Option<Duration>) -> SpinLimit {
        let adaptive = SpinLimit::Adaptive { short: u16::MAX, worth_spinning: u16::MAX, last: 0 };
        setting.map_or(adaptive, |spin| SpinLimit::Fixed(clock::span(spin)))
    }

    #[inline]
    pub(super) fn limit(&self) -> Nanos {
        let are_most = |periods: u16| periods.count_ones() >= PERIODS_NEEDED;
        match *self {
            SpinLimit::Fixed(spin) => spin,
            SpinLimit::Adaptive { short, .. } if !are_most(short) => 0,
            SpinLimit::Adaptive { worth_spinning, .. } if are_most(worth_spinning) => LONG_SPIN,
            SpinLimit::Adaptive { .. } => BRIEF_SPIN,
        }
    }

    #[inline]
    pub(super) fn record_idle_period(&mut self, length: Nanos, is_hand_off: bool) {
        if let SpinLimit::Adaptive { short, worth_spinning, last } = self {
            let (is_brief, is_steady) =
                (length <= BRIEF_PERIOD, length.abs_diff(*last) <= *last / 4);
            *short = *short << 1 | u16::from(length <= LONG_SPIN);
            *worth_spinning = *worth_spinning << 1 | u16::from(is_brief | is_steady | is_hand_off);
            *last = if is_brief { *last } else { length };
        }
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    fn limit_after(microseconds: &[Nanos], is_hand_off: bool) -> Nanos {
        let mut spin = SpinLimit::new(None);
        for length in microseconds.repeat(16) {
            spin.record_idle_period(length * MICROSECOND, is_hand_off);
        }
        spin.limit()
    }

    #[test]
    fn it_does_not_spin_unless_most_idle_periods_are_short() {
        assert_eq!([limit_after(&[1000], true), limit_after(&[10, 200], true)], [0, 0]);
    }

    #[test]
    fn it_spins_for_long_only_if_gaps_are_steady_or_end_in_hand_offs() {
        assert_eq!(limit_after(&[30, 1, 34], false), LONG_SPIN);
        assert_eq!(limit_after(&[12, 3, 45, 20], false), BRIEF_SPIN);
        assert_eq!(limit_after(&[12, 3, 45, 20], true), LONG_SPIN);
    }
}
