//! How many cores a wrapped program should ask for. It is a pure function of the samples.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

/// A program that uses less of a CPU than this counts as idle.
const IDLE_BELOW: f64 = 0.02;
/// The share of each core that the program should keep busy at most.
const TARGET_UTILIZATION: f64 = 0.8;
/// Samples are too far apart to follow bursts, so a core is kept for this long after it was last needed.
const KEEP_FOR: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Default)]
pub(super) struct Sample {
    /// The mean number of threads that were running, or waiting for a CPU.
    pub(super) runnable: f64,
    /// How many threads had a part in that. No more cores than this could be used.
    pub(super) threads: usize,
}

/// The cores that each recent sample needed.
#[derive(Default)]
pub(super) struct Demand(VecDeque<(Instant, usize)>);

impl Demand {
    pub(super) fn cores(&mut self, now: Instant, Sample { runnable, threads }: Sample) -> usize {
        let needed =
            if runnable < IDLE_BELOW { 0 } else { (runnable / TARGET_UTILIZATION).ceil() as usize };
        self.0.retain(|&(at, _)| now - at < KEEP_FOR);
        self.0.push_back((now, needed.min(threads)));
        self.0.iter().map(|&(_, cores)| cores).max().unwrap_or(0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_leaves_headroom_but_asks_for_no_core_that_no_thread_could_use() {
        let cores = |runnable, threads| {
            Demand::default().cores(Instant::now(), Sample { runnable, threads })
        };
        assert_eq!(
            [cores(0.01, 9), cores(0.05, 9), cores(0.9, 9), cores(200.0, 256)],
            [0, 1, 2, 250]
        );
        assert_eq!([cores(1.0, 1), cores(3.1, 3)], [1, 3]);
    }

    #[test]
    fn it_grows_at_once_and_shrinks_a_second_later() {
        let (mut demand, start) = (Demand::default(), Instant::now());
        let at = |(time, runnable)| {
            demand.cores(start + Duration::from_millis(time), Sample { runnable, threads: 8 })
        };
        assert_eq!(
            [(0, 0.0), (100, 3.0), (600, 0.5), (1100, 0.0), (1600, 0.0)].map(at),
            [0, 4, 4, 1, 0]
        );
    }
}
