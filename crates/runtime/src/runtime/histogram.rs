//! Samples of a duration, counted in buckets.

use std::time::Duration;

use crate::sched::Delays;

/// A histogram of durations. Each bucket's upper bound is twice the one before, from a microsecond
/// to over four seconds.
#[derive(Clone, Debug, Default)]
pub struct Histogram {
    counts: [u64; Delays::BUCKETS],
    sum: Duration,
}

impl Histogram {
    pub(super) fn new(delays: &Delays, sum: Duration) -> Histogram {
        Histogram { counts: delays.counts.each_ref().map(|it| it.get()), sum }
    }

    pub(super) fn merge(mut self, other: &Histogram) -> Histogram {
        self.counts.iter_mut().zip(other.counts).for_each(|(count, more)| *count += more);
        self.sum += other.sum;
        self
    }

    /// Each bucket's upper bound and its count, which is not cumulative. The last bound is
    /// `Duration::MAX`.
    pub fn buckets(&self) -> impl Iterator<Item = (Duration, u64)> + use<> {
        let bounds = (0..Delays::BUCKETS - 1).map(|bucket| Duration::from_micros(1 << bucket));
        bounds.chain([Duration::MAX]).zip(self.counts)
    }

    /// The number of samples.
    pub fn count(&self) -> u64 {
        self.counts.iter().sum()
    }

    /// The sum of the samples.
    pub fn sum(&self) -> Duration {
        self.sum
    }

    /// The upper bound of the bucket that contains the quantile `share`, such as 0.99. `None` if
    /// there are no samples.
    pub fn quantile(&self, share: f64) -> Option<Duration> {
        let mut wanted = ((share.min(1.0) * self.count() as f64).ceil() as u64).max(1);
        self.buckets().find_map(|(bound, count)| {
            wanted = wanted.saturating_sub(count);
            (wanted == 0).then_some(bound)
        })
    }
}
