//! The settings of a runtime, and starting one.

use std::fmt;
use std::time::Duration;

use arachne_policy::{DefaultPolicy, Estimator, InvalidSetting, Planner, Policy};

use super::limits::{self, Given};
use super::shutdown::Machinery;
use super::{Handle, Runtime};
use crate::Error;
use crate::cores::{Controller, Embedded, Monitor};
use crate::sched::{BlockingPool, Scheduler, Tuning, ambient};
use crate::stack::StackSize;
use crate::sys::affinity;
use crate::thread::checked_stack_size;

/// The settings of a new [`Runtime`].
///
/// ```
/// let runtime = arachne::Runtime::builder().min_cores(1).max_cores(4).build()?;
/// assert_eq!(runtime.metrics().cores(), 1);
/// # Ok::<(), arachne::Error>(())
/// ```
#[derive(Default)]
#[must_use = "a builder does nothing until it builds"]
pub struct RuntimeBuilder {
    min_cores: Option<usize>,
    max_cores: Option<usize>,
    oversubscribe: bool,
    pin: bool,
    idle_spin: Option<Duration>,
    stack_bytes: Option<usize>,
    max_blocking_threads: Option<usize>,
    blocking_keep_alive: Option<Duration>,
    policy: Option<Box<dyn Policy>>,
}

impl RuntimeBuilder {
    /// The cores to hold even when idle. The default is `ARACHNE_MIN_CORES`, or else 0, so that an
    /// idle program keeps no core from others.
    pub fn min_cores(self, cores: usize) -> Self {
        Self { min_cores: Some(cores), ..self }
    }

    /// The most cores to hold. The default is `ARACHNE_MAX_CORES`, or else no limit. The CPU
    /// affinity mask and the cgroup CPU quota cap it.
    pub fn max_cores(self, cores: usize) -> Self {
        Self { max_cores: Some(cores), ..self }
    }

    /// Lets `min_cores` and `max_cores` exceed the CPUs that there are. Workers then compete for
    /// CPUs, so this is for testing a program as if on a larger machine.
    pub fn oversubscribe(self, oversubscribe: bool) -> Self {
        Self { oversubscribe, ..self }
    }

    /// Pins each worker that has a core to that CPU. It is off by default, because two programs
    /// that pin without knowing of each other pick the same CPUs.
    pub fn pin(self, pin: bool) -> Self {
        Self { pin, ..self }
    }

    /// How long a worker with a core spins for work before it sleeps; `Duration::MAX` for ever.
    /// By default it spins for up to 50 µs, and only while most recent gaps were that short.
    pub fn idle_spin(self, spin: Duration) -> Self {
        Self { idle_spin: Some(spin), ..self }
    }

    /// The stack size of threads that do not [set their own](crate::Builder::stack_size). The
    /// default is 256 KiB.
    pub fn stack_size(self, bytes: usize) -> Self {
        Self { stack_bytes: Some(bytes), ..self }
    }

    /// The most OS threads that [`spawn_blocking`](crate::spawn_blocking) uses. The default is 512.
    pub fn max_blocking_threads(self, threads: usize) -> Self {
        Self { max_blocking_threads: Some(threads), ..self }
    }

    /// How long such a thread waits for another job before it exits. The default is 2 s.
    pub fn blocking_keep_alive(self, idle: Duration) -> Self {
        Self { blocking_keep_alive: Some(idle), ..self }
    }

    /// Replaces the [`DefaultPolicy`].
    pub fn policy(self, policy: impl Policy) -> Self {
        Self { policy: Some(Box::new(policy)), ..self }
    }

    /// Uses the [`DefaultPolicy`] with these thresholds.
    pub fn estimator(self, estimator: Estimator) -> Self {
        self.policy(DefaultPolicy::new(estimator))
    }

    /// Starts the runtime. It holds its minimum of cores by the time that this returns.
    ///
    /// # Errors
    /// If a setting or environment variable is invalid, or the kernel refuses a thread or a
    /// descriptor.
    pub fn build(self) -> Result<Runtime, Error> {
        let min = Given::from("min_cores", self.min_cores, "ARACHNE_MIN_CORES")?;
        let max = Given::from("max_cores", self.max_cores, "ARACHNE_MAX_CORES")?;
        let stack_size = self.stack_bytes.map_or(Ok(StackSize::DEFAULT), checked_stack_size)?;
        let blocking_threads = self.max_blocking_threads.unwrap_or(512);
        if blocking_threads == 0 {
            return Err(
                InvalidSetting::new("max_blocking_threads", 0, "it must be at least 1").into()
            );
        }
        let cpus = ambient::process_cpus().map_err(Error::os("read the CPU affinity mask"))?;
        let source = Embedded::new(&cpus, self.pin, self.oversubscribe);
        let (min, max) = limits::settle(min, max, source.cpu_count(), source.capacity())?;
        let policy = self.policy.unwrap_or_else(|| Box::new(DefaultPolicy::default()));
        let planner = Planner::start(policy, min, max)?;

        let keep_alive = self.blocking_keep_alive.unwrap_or(Duration::from_secs(2));
        let has_hypertwins = affinity::has_hypertwins();
        let tuning = Tuning { stack_size, idle_spin: self.idle_spin, cpus, has_hypertwins };
        let scheduler =
            Scheduler::new(tuning, BlockingPool::new(blocking_threads, keep_alive, cpus));
        let controller = Controller::new(&scheduler, planner, source);

        // From here on, a failure drops the runtime, which stops whatever has started.
        let mut runtime =
            Runtime { handle: Handle { scheduler: scheduler.clone() }, machinery: None };
        let machinery =
            runtime.machinery.insert(Machinery { scheduler, controller, monitor: None });
        machinery.controller.start()?;
        let monitor = Monitor::start(&machinery.scheduler, &machinery.controller);
        machinery.monitor = Some(monitor.map_err(Error::os("start the monitor"))?);
        Ok(runtime)
    }
}

impl fmt::Debug for RuntimeBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RuntimeBuilder")
            .field("min_cores", &self.min_cores)
            .field("max_cores", &self.max_cores)
            .field("pin", &self.pin)
            .finish_non_exhaustive()
    }
}
