//! Measurements of how busy the cores were.

use std::iter::Sum;
use std::ops::Add;
use std::time::Duration;

use crate::{Class, CoreId};

/// The load on one core, or the total of several, averaged over an interval.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Load {
    /// Time spent running work, in cores: 1.0 is one core that was never idle.
    pub utilization: f64,
    /// The mean number of threads and tasks that were running or waiting to run.
    pub runnable: f64,
    /// The mean sampled wait of runnable work. In a total of several cores, it is the longest of
    /// their means.
    pub queue_delay: Duration,
}

impl Load {
    /// A load with no queue delay.
    pub fn new(utilization: f64, runnable: f64) -> Load {
        Load { utilization, runnable, queue_delay: Duration::ZERO }
    }
}

impl Add for Load {
    type Output = Load;

    fn add(self, other: Load) -> Load {
        Load {
            utilization: self.utilization + other.utilization,
            runnable: self.runnable + other.runnable,
            queue_delay: self.queue_delay.max(other.queue_delay),
        }
    }
}

impl Sum for Load {
    fn sum<I: Iterator<Item = Load>>(loads: I) -> Load {
        loads.fold(Load::default(), Add::add)
    }
}

/// The whole program's load over one interval.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Sample {
    /// When the interval ended, counted from an arbitrary fixed moment.
    pub now: Duration,
    /// The load on each core that was in use.
    pub cores: Vec<(CoreId, Load)>,
    /// The load of threads that had to stay on workers with no core, which is unmet demand, and
    /// that of the workers of a hosted tokio runtime, which hold no core themselves.
    pub coreless: Load,
    /// For each class that ran: the mean number of its threads and tasks that were running or
    /// waiting to run. Where classes share a core, the core's count is divided among them in
    /// proportion to their time on it.
    pub classes: Vec<(Class, f64)>,
}

impl Sample {
    /// A sample from its parts.
    pub fn new(now: Duration, cores: Vec<(CoreId, Load)>, coreless: Load) -> Sample {
        Sample { now, cores, coreless, classes: Vec::new() }
    }

    /// The figure in [`classes`](Self::classes) for one class; zero if it did not run.
    pub fn runnable_in(&self, class: Class) -> f64 {
        self.classes.iter().find(|(it, _)| *it == class).map_or(0.0, |&(_, runnable)| runnable)
    }

    /// The load on one core; zero if it was not in use.
    pub fn load_on(&self, core: CoreId) -> Load {
        self.cores.iter().find(|(id, _)| *id == core).map_or_else(Load::default, |&(_, load)| load)
    }
}
