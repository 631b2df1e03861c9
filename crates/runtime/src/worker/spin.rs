//! How long an idle worker spins before it sleeps.

use std::time::Duration;

use crate::sys::clock;
use crate::sys::clock::{MICROSECOND, Nanos};

/// Several times what it costs to sleep and be woken.
const LONGEST_SPIN: Nanos = 50 * MICROSECOND;
/// Of the last 16 gaps, this many must have been short enough for a spin to catch.
const SHORT_GAPS_NEEDED: u32 = 12;

pub(super) enum SpinBudget {
    Fixed(Nanos),
    /// One bit for each recent gap between pieces of work, set if a spin would have caught it.
    Adaptive(u16),
}

impl SpinBudget {
    pub(super) fn new(setting: Option<Duration>) -> SpinBudget {
        setting.map_or(SpinBudget::Adaptive(u16::MAX), |spin| SpinBudget::Fixed(clock::span(spin)))
    }

    #[inline(always)]
    pub(super) fn allowance(&self) -> Nanos {
        match *self {
            SpinBudget::Fixed(spin) => spin,
            SpinBudget::Adaptive(gaps) if gaps.count_ones() >= SHORT_GAPS_NEEDED => LONGEST_SPIN,
            SpinBudget::Adaptive(_) => 0,
        }
    }

    #[inline(always)]
    pub(super) fn record_gap(&mut self, gap: Nanos) {
        if let SpinBudget::Adaptive(gaps) = self {
            *gaps = *gaps << 1 | u16::from(gap <= LONGEST_SPIN);
        }
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn spins_only_while_most_gaps_are_short() {
        let mut budget = SpinBudget::new(None);
        (0..5).for_each(|_| budget.record_gap(1000 * MICROSECOND));
        assert_eq!(budget.allowance(), 0);
        (0..32)
            .for_each(|turn| budget.record_gap(if turn % 2 == 0 { 10 } else { 200 } * MICROSECOND));
        assert_eq!(budget.allowance(), 0);
        (0..12).for_each(|_| budget.record_gap(20 * MICROSECOND));
        assert_eq!(budget.allowance(), LONGEST_SPIN);
    }
}
