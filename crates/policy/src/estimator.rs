//! Turns the load on a set of cores into the number of cores that the set should have.

use std::mem;
use std::time::Duration;

use crate::{InvalidSetting, Load};

pub(crate) const DEFAULT_INTERVAL: Duration = Duration::from_millis(5);

/// A floor on the utilization below which a set shrinks. A burst can raise the load factor while
/// utilization is near zero, and utilization could never fall far enough below the mark recorded
/// then.
const LOWEST_RELEASE_LEVEL: f64 = 0.1;

/// A sample counts as noise if it is within `NOISE` times the square root of the smoothed
/// utilization, as random arrivals would leave it. Any other is a real step, and is followed at
/// once. This value, `SMOOTHING` and `BUSY` were chosen with the `simulate` example.
const NOISE: f64 = 0.5;
/// The weight in the smoothed utilization of a sample that counts as noise.
const SMOOTHING: f64 = 0.1;
/// If the cores' mean utilization is at least this, a backlog is blamed on their steady load and
/// not on a passing burst.
const BUSY: f64 = 0.55;

/// How many threads and tasks are waiting on a core when the runtime reports a backlog.
const BACKLOG: f64 = 4.0;

/// Decides when a set of cores should grow or shrink.
///
/// The set grows when the *load factor*, the mean number of runnable threads on a core, reaches a
/// threshold. The load factor cannot predict whether one core fewer would do, so shrinking goes by
/// utilization. The estimator records the utilization at which the set had to grow, its *mark*, and
/// shrinks the set when utilization falls below that mark by the *hysteresis*. Utilization is
/// smoothed for both, so that the noise of a steady load moves no core.
///
/// ```
/// use arachne_policy::{Estimator, Load};
///
/// let mut estimator = Estimator::new();
/// assert_eq!(estimator.estimate(1, Load::new(0.8, 1.6)), 2);
/// assert_eq!(estimator.estimate(2, Load::new(0.75, 0.9)), 2);
/// assert_eq!(estimator.estimate(2, Load::new(0.65, 0.7)), 2, "it may be noise");
/// assert_eq!(estimator.estimate(2, Load::new(0.3, 0.3)), 1);
/// ```
#[derive(Clone, Debug)]
pub struct Estimator {
    threshold: Threshold,
    interval: Duration,
    hysteresis: f64,
    /// At index `n`, the total utilization at which `n` cores last proved too few.
    marks: Vec<Option<f64>>,
    /// Set if [`burst`](Self::burst) added a core during this interval. The interval's average
    /// includes time before the burst and so understates the load, and must not shrink the set.
    burst_in_interval: bool,
    /// Utilization, smoothed.
    level: Option<f64>,
    /// An estimate of how long the last thread or task in a backlog would wait.
    backlog_wait: Duration,
}

#[derive(Clone, Copy, Debug)]
enum Threshold {
    LoadFactor(f64),
    Utilization(f64),
    Delay(Duration),
}

impl Default for Estimator {
    fn default() -> Estimator {
        Estimator {
            threshold: Threshold::LoadFactor(1.5),
            interval: DEFAULT_INTERVAL,
            hysteresis: 0.09,
            marks: Vec::new(),
            burst_in_interval: false,
            level: None,
            backlog_wait: Duration::MAX,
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

    /// Grows when the mean wait of runnable work on the worst core passes `target`, instead of by
    /// load factor. A backlog then adds a core only if its turns are long enough that the last in
    /// it would wait for `target` or more.
    #[must_use]
    pub fn queue_delay(self, target: Duration) -> Estimator {
        Estimator { threshold: Threshold::Delay(target), ..self }
    }

    /// Sets the time over which load is averaged.
    #[must_use]
    pub fn interval(self, interval: Duration) -> Estimator {
        Estimator { interval, ..self }
    }

    /// Sets how far utilization, measured in cores, must fall below the level at which the set grew
    /// before it shrinks again.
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
    /// If a setting is out of range. The error names the first such.
    pub fn validate(&self) -> Result<(), InvalidSetting> {
        match self.threshold {
            Threshold::LoadFactor(value) if !(value.is_finite() && value > 0.0) => {
                Err(InvalidSetting::new("load_factor", value, "it must be a number above 0"))
            }
            Threshold::Utilization(value) if !(value > 0.0 && value <= 1.0) => {
                Err(InvalidSetting::new("max_utilization", value, "it must be above 0, up to 1"))
            }
            Threshold::Delay(Duration::ZERO) => {
                Err(InvalidSetting::new("queue_delay", "0s", "it must be above 0"))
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
        let level = self.smooth(load.utilization);
        // Estimate the mean length of a turn. By Little's law, turn / wait equals the number
        // running / the number waiting.
        let turn =
            load.queue_delay.as_secs_f64() * load.utilization / (load.runnable - load.utilization);
        self.backlog_wait =
            Duration::try_from_secs_f64(BACKLOG * turn).unwrap_or(self.backlog_wait);
        if self.overloads(cores, load) {
            // Work on coreless workers can take utilization past the number of cores.
            self.mark(cores, Some(level.min(load.utilization).min(cores as f64)));
            return cores + 1;
        }
        if after_burst {
            return cores;
        }
        let load = Load { utilization: load.utilization.max(level), ..load };
        (0..cores).rev().take_while(|&fewer| self.fits(fewer, load)).last().unwrap_or(cores)
    }

    /// The number of cores that a set should have when each of its `cores` has a backlog now.
    /// Unlike [`estimate`](Self::estimate), this does not wait for an interval to end.
    pub fn burst(&mut self, cores: usize) -> usize {
        if cores > 0
            && matches!(self.threshold, Threshold::Delay(target) if self.backlog_wait < target)
        {
            return cores;
        }
        // A new burst is not in any average yet, so there is no utilization to mark. But if the set
        // was already busy, the backlog shows that it is too small for that level, so mark that.
        let level = self.level.filter(|&level| level >= BUSY * cores as f64);
        self.mark(cores, level);
        self.burst_in_interval = true;
        cores + 1
    }

    /// Updates and returns the smoothed utilization, which averages out noise but follows a step at
    /// once.
    fn smooth(&mut self, utilization: f64) -> f64 {
        let is_near = |level: &f64| (utilization - level).abs() <= NOISE * level.sqrt();
        let average =
            self.level.filter(is_near).map(|level| level + SMOOTHING * (utilization - level));
        // The last core is given back only at zero, which a moving average never reaches. So drop
        // to zero once a sample is zero and the average is low.
        let average = average.filter(|&it| utilization > 0.0 || it >= LOWEST_RELEASE_LEVEL);
        *self.level.insert(average.unwrap_or(utilization))
    }

    /// Whether `load` is too much for `cores`.
    fn overloads(&self, cores: usize, load: Load) -> bool {
        let cores = cores as f64;
        load.utilization > 0.0
            && match self.threshold {
                Threshold::LoadFactor(limit) => {
                    load.runnable >= limit * cores || load.utilization > cores + self.hysteresis
                }
                Threshold::Utilization(limit) => load.utilization >= limit * cores,
                Threshold::Delay(target) => {
                    load.queue_delay > target
                        || load.utilization > cores + self.hysteresis
                        || cores == 0.0
                }
            }
    }

    /// Whether `cores` could carry `load`, with the hysteresis to spare.
    fn fits(&self, cores: usize, load: Load) -> bool {
        if cores == 0 {
            return load.utilization <= 0.0;
        }
        let capacity = match self.threshold {
            Threshold::Utilization(limit) => limit * cores as f64,
            Threshold::LoadFactor(_) | Threshold::Delay(_) => {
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
