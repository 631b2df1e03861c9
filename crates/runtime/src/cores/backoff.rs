//! When takeover should give way to throughput.
//!
//! While a long job shares a CPU with a stand-in, each short request costs a wake-up and two context
//! switches, where it would have waited and run in a batch. If the cores are nearly full, and the
//! requests are many, that cost can overload them.

use crate::sys::clock::{MILLISECOND, Nanos};

/// The figures are averaged over about this long.
const MEMORY: Nanos = 100 * MILLISECOND;
/// At this many turns a second on each core, their wake-ups could take a quarter of it.
const MANY_TURNS: f64 = 25_000.0;
/// The first includes the cost of takeovers, and the second does not, so they are far apart.
const FULL: f64 = 0.65;
const NO_LONGER_FULL: f64 = 0.42;

#[derive(Default)]
pub(super) struct Backoff {
    /// How much time the averages cover so far.
    covered: Nanos,
    utilization: f64,
    turns_per_second: f64,
    backs_off: bool,
}

impl Backoff {
    /// Takes the figures of the average core over the last `elapsed`, and returns whether to back off.
    pub(super) fn update(&mut self, utilization: f64, turns: f64, elapsed: Nanos) -> bool {
        self.covered = (self.covered + elapsed).clamp(1, MEMORY);
        let weight = (elapsed as f64 / self.covered as f64).min(1.0);
        let turns_per_second = turns * 1e9 / elapsed.max(1) as f64;
        self.utilization += weight * (utilization - self.utilization);
        self.turns_per_second += weight * (turns_per_second - self.turns_per_second);
        let limit = if self.backs_off { NO_LONGER_FULL } else { FULL };
        self.backs_off = self.utilization > limit && self.turns_per_second > MANY_TURNS;
        self.backs_off
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn it_backs_off_only_while_cores_are_full_of_many_requests() {
        let mut backoff = Backoff::default();
        let mut after_a_second = |utilization, turns_per_second: f64| {
            let sample =
                |_| backoff.update(utilization, turns_per_second / 100.0, 10 * MILLISECOND);
            (0..100).map(sample).last() == Some(true)
        };
        assert!(!after_a_second(0.55, 50_000.0));
        assert!(after_a_second(0.9, 50_000.0) && after_a_second(0.55, 50_000.0));
        assert!(!after_a_second(0.3, 50_000.0) && !after_a_second(1.0, 2_000.0));
    }
}
