//! Turns the load on a set of cores into the number of cores that the set should have.

use std::mem;
use std::time::Duration;

use crate::{InvalidSetting, Load};

pub(crate) const DEFAULT_INTERVAL: Duration = Duration::from_millis(5);

/// A burst can raise the load factor while utilization is near zero. A mark recorded then could
/// never be undercut, so the level at which a core goes back is at least this.
const LOWEST_RELEASE_LEVEL: f64 = 0.1;

/// Decides when a set of cores should grow or shrink.
///
/// It grows when the *load factor*, the mean number of runnable threads on a core, reaches a
/// threshold. The load factor says little about life with one core fewer, so the estimator marks
/// the utilization at which it grew, and shrinks when utilization is back below that mark by the
/// *hysteresis*.
///
/// ```
/// use arachne_policy::{Estimator, Load};
///
/// let mut estimator = Estimator::new();
/// assert_eq!(estimator.estimate(1, Load::new(0.8, 1.6)), 2);
/// assert_eq!(estimator.estimate(2, Load::new(0.75, 0.9)), 2);
/// assert_eq!(estimator.estimate(2, Load::new(0.7, 0.8)), 1);
/// ```
#[derive(Clone, Debug)]
pub struct Estimator {
    threshold: Threshold,
    interval: Duration,
    hysteresis: f64,
    /// At index `n`, the total utilization at which `n` cores last proved too few.
    marks: Vec<Option<f64>>,
    /// The current interval includes time from before a burst, so it understates the load.
    burst_in_interval: bool,
}

#[derive(Clone, Copy, Debug)]
enum Threshold {
    LoadFactor(f64),
    Utilization(f64),
}

impl Default for Estimator {
    fn default() -> Estimator {
        Estimator {
            threshold: Threshold::LoadFactor(1.5),
            interval: DEFAULT_INTERVAL,
            hysteresis: 0.09,
            marks: Vec::new(),
            burst_in_interval: false,
        }
    }
}

impl Estimator {
    /// A load factor of 1.5, an interval of 5 ms and a hysteresis of 0.09.
    pub fn new() -> Estimator {
        Estimator::default()
    }

    /// Grows when the mean number of runnable threads on a core reaches `threshold`.
    #[must_use]
    pub fn load_factor(self, threshold: f64) -> Estimator {
        Estimator { threshold: Threshold::LoadFactor(threshold), ..self }
    }

    /// Grows when the mean utilization of a core reaches `threshold`, instead of by load factor.
    #[must_use]
    pub fn max_utilization(self, threshold: f64) -> Estimator {
        Estimator { threshold: Threshold::Utilization(threshold), ..self }
    }

    /// Sets the time over which load is averaged.
    #[must_use]
    pub fn interval(self, interval: Duration) -> Estimator {
        Estimator { interval, ..self }
    }

    /// Sets how far, in cores, utilization must fall below the level at which the set grew.
    #[must_use]
    pub fn hysteresis(self, hysteresis: f64) -> Estimator {
        Estimator { hysteresis, ..self }
    }

    /// The time over which each load given to [`estimate`](Self::estimate) should be averaged.
    pub fn sample_interval(&self) -> Duration {
        self.interval
    }

    /// Checks the settings.
    ///
    /// # Errors
    /// Names the first that is out of range.
    pub fn validate(&self) -> Result<(), InvalidSetting> {
        match self.threshold {
            Threshold::LoadFactor(value) if !(value.is_finite() && value > 0.0) => {
                Err(InvalidSetting::new("load_factor", value, "it must be a number above 0"))
            }
            Threshold::Utilization(value) if !(value > 0.0 && value <= 1.0) => {
                Err(InvalidSetting::new("max_utilization", value, "it must be above 0, up to 1"))
            }
            _ if !(0.0..1.0).contains(&self.hysteresis) => {
                let reason = "it must be at least 0 and below 1";
                Err(InvalidSetting::new("hysteresis", self.hysteresis, reason))
            }
            _ if self.interval < Duration::from_micros(100) => {
                let value = format!("{:?}", self.interval);
                Err(InvalidSetting::new("interval", value, "it must be at least 100µs"))
            }
            _ => Ok(()),
        }
    }

    /// The number of cores that a set should have, given the total `load` that its `cores`
    /// carried over the last interval. It grows by one at a time, and may shrink by many.
    pub fn estimate(&mut self, cores: usize, load: Load) -> usize {
        let after_burst = mem::take(&mut self.burst_in_interval);
        if self.overloads(cores, load) {
            // Work on coreless workers can take utilization past the number of cores.
            self.mark(cores, Some(load.utilization.min(cores as f64)));
            return cores + 1;
        }
        if after_burst {
            return cores;
        }
        (0..cores).rev().take_while(|&fewer| self.fits(fewer, load)).last().unwrap_or(cores)
    }

    /// The fast trigger: each of `cores` has a backlog, so the set should grow at once.
    pub fn burst(&mut self, cores: usize) -> usize {
        // The burst is not in any average yet, so there is no utilization to mark.
        self.mark(cores, None);
        self.burst_in_interval = true;
        cores + 1
    }

    fn overloads(&self, cores: usize, load: Load) -> bool {
        let cores = cores as f64;
        load.utilization > 0.0
            && match self.threshold {
                Threshold::LoadFactor(limit) => {
                    load.runnable >= limit * cores || load.utilization > cores + self.hysteresis
                }
                Threshold::Utilization(limit) => load.utilization >= limit * cores,
            }
    }

    fn fits(&self, cores: usize, load: Load) -> bool {
        if cores == 0 {
            return load.utilization <= 0.0;
        }
        let capacity = match self.threshold {
            Threshold::Utilization(limit) => limit * cores as f64,
            Threshold::LoadFactor(_) => {
                self.marks.get(cores).copied().flatten().unwrap_or(cores as f64)
            }
        };
        load.utilization < (capacity - self.hysteresis).max(LOWEST_RELEASE_LEVEL)
            && !self.overloads(cores, load)
    }

    fn mark(&mut self, cores: usize, utilization: Option<f64>) {
        if self.marks.len() <= cores {
            self.marks.resize(cores + 1, None);
        }
        self.marks[cores] = utilization;
    }
}
