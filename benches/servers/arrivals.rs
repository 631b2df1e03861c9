//! When requests are due, and how long after that things happened.

use std::time::{Duration, Instant};

use hdrhistogram::Histogram;

/// The times of a Poisson process, from now until `length` has passed.
pub fn poisson(per_second: f64, length: Duration, seed: u64) -> impl Iterator<Item = Instant> {
    let (mut random, start) = (fastrand::Rng::with_seed(seed), Instant::now());
    let mut gap = move || Duration::from_secs_f64(-(1.0 - random.f64()).ln() / per_second);
    std::iter::successors(Some(start), move |&last| Some(last + gap()))
        .take_while(move |&due| due < start + length)
}

pub struct Delays(Histogram<u64>);

impl Default for Delays {
    fn default() -> Delays {
        Delays(Histogram::new_with_max(60_000_000_000, 3).unwrap())
    }
}

impl Delays {
    pub fn add(&mut self, delay: Duration) {
        self.0.saturating_record(delay.as_nanos() as u64);
    }

    pub fn merge(&mut self, other: &Delays) {
        self.0.add(&other.0).unwrap();
    }

    pub fn count(&self) -> u64 {
        self.0.len()
    }

    /// In nanoseconds.
    pub fn percentile(&self, percent: f64) -> f64 {
        self.0.value_at_percentile(percent) as f64
    }
}

#[derive(Default)]
pub struct Outcome {
    /// From when each request was due until it was answered.
    pub latency: Delays,
    /// From when it was due until the generator sent it. The latency includes this.
    pub lateness: Delays,
    /// Of the long requests, if there are any. The other figures leave those out.
    pub long_latency: Delays,
    /// From the first request until the last was answered.
    pub took: Duration,
    /// Over sockets, how much of that the server ran for, and the generators found nothing to do for.
    pub servers_cpu: Duration,
    pub generators_idle: Duration,
}

impl Outcome {
    pub const FIGURES: [&str; 3] = ["p50", "p99", "generator's lateness, p99"];

    pub fn figures(&self) -> [f64; 3] {
        let latency = |percent| self.latency.percentile(percent);
        [latency(50.0), latency(99.0), self.lateness.percentile(99.0)]
    }
}
