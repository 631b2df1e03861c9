//! The requests that a program is offered: Poisson arrivals, and exponential service times.

use std::fmt;

/// Simulated time, in nanoseconds.
pub type Time = u64;

pub const MILLISECOND: Time = 1_000_000;
const MEAN_SERVICE: f64 = 50_000.0;
/// At its peak, a program would keep its equal share of the machine this busy.
const PEAK_UTILIZATION: f64 = 0.7;
/// Every pattern repeats within this.
pub const PERIOD: Time = 1200 * MILLISECOND;

#[derive(Clone, Copy)]
pub enum Pattern {
    /// Always at 70% of the peak.
    Steady,
    /// Up and down between a tenth of the peak and all of it, in steps of 200 ms.
    Stepped,
    /// A tenth of the peak, and all of it for 40 ms in each 400.
    Bursty,
}

impl Pattern {
    pub const ALL: [Pattern; 3] = [Pattern::Steady, Pattern::Stepped, Pattern::Bursty];

    fn level(self, time: Time) -> f64 {
        let millisecond = time / MILLISECOND;
        match self {
            Pattern::Steady => 0.7,
            Pattern::Stepped => [0.1, 0.1, 0.4, 1.0, 0.7, 0.4][(millisecond / 200 % 6) as usize],
            Pattern::Bursty if millisecond % 400 < 40 => 1.0,
            Pattern::Bursty => 0.1,
        }
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(["steady", "stepped", "bursty"][*self as usize])
    }
}

/// It has a generator to itself, so that every policy meets the same requests.
pub struct Offer {
    random: fastrand::Rng,
    pattern: Pattern,
    phase: Time,
    peak_cores: f64,
}

impl Offer {
    pub fn new(seed: u64, pattern: Pattern, share: usize) -> Offer {
        let mut random = fastrand::Rng::with_seed(seed);
        Offer {
            phase: random.u64(..PERIOD),
            random,
            pattern,
            peak_cores: PEAK_UTILIZATION * share as f64,
        }
    }

    pub fn service_time(&mut self) -> Time {
        self.exponential(MEAN_SERVICE)
    }

    pub fn next_arrival(&mut self, now: Time) -> Time {
        now + self
            .exponential(MEAN_SERVICE / (self.peak_cores * self.pattern.level(now + self.phase)))
    }

    fn exponential(&mut self, mean: f64) -> Time {
        (-mean * (1.0 - self.random.f64()).ln()) as Time
    }
}
