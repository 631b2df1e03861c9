//! The settings of a runtime, and starting one.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use arachne_arbiter::Options;
use arachne_arbiter::internal::{Place, Topology};
use arachne_policy::{
    CoreId, CpuLocation, DefaultPolicy, Estimator, InvalidSetting, Planner, Policy,
};

use super::arbitration::{UseArbiter, resolve_priority};
use super::limits::{self, ConfiguredValue};
use super::shutdown::RuntimeThreads;
use super::{Handle, Runtime};
use crate::Error;
use crate::context::{MayShare, ThreadKind};
use crate::cores::{Controller, Embedded, Reconnector, Sampler};
use crate::inspect::{Stall, StallSettings};
use crate::monitor::Monitor;
use crate::ops::{ambient, fork};
use crate::preempt::{self, SHORTEST_SLICE};
use crate::sched::{
    BlockingPool, CoreControl, LONG_TURN, Scheduler, Settings, Simulation, StackSizes,
    TakeoverSetting,
};
use crate::sys::affinity::{self, CpuMask};
use crate::sys::arch::FloatMode;
use crate::sys::clock::{self, MICROSECOND, NEVER, Nanos};
use crate::sys::threads::ThreadFactory;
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
    arbiter: UseArbiter,
    arbiter_options: Options,
    priority: Option<u8>,
    stalls: StallSettings,
    carries_spans: Option<bool>,
    takeover_after: Option<Option<Duration>>,
    preempt_after: Option<Duration>,
    /// See [`internal::for_c`](crate::internal::for_c).
    pub(crate) is_for_c: bool,
    thread_kind: ThreadKind,
    shed_above: Option<Duration>,
    cancels_at_shutdown: bool,
    hosts_tokio: bool,
    /// Set by the attributes. Zero stands for tokio's current-thread flavour.
    pub(crate) tokio_workers: Option<usize>,
    /// For `#[arachne::test]`.
    pub(crate) simulation: Option<Arc<Simulation>>,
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
    /// that pin without knowing of each other pick the same CPUs. The arbiter always pins.
    pub fn pin(self, pin: bool) -> Self {
        Self { pin, ..self }
    }

    /// How long a worker with a core spins for work before it sleeps; `Duration::MAX` for ever.
    /// By default it spins for up to 50 µs while most recent gaps were that short, and were steady
    /// or ended in a hand-off. For requests that come at random it spins only briefly.
    pub fn idle_spin(self, spin: Duration) -> Self {
        Self { idle_spin: Some(spin), ..self }
    }

    /// The stack size of threads that do not [set their own](crate::Builder::stack_size). The
    /// default is 2 MiB, or for light threads 256 KiB. Tasks run on their worker's stack, which has at least this much room, and
    /// at least 2 MiB.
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

    /// Whether to get cores from the arbiter daemon. By default it is used if it answers, unless
    /// the runtime may [`oversubscribe`](Self::oversubscribe). If it then dies, the runtime carries
    /// on without it, and rejoins when it returns.
    pub fn arbiter(self, arbiter: UseArbiter) -> Self {
        Self { arbiter, ..self }
    }

    /// The arbiter's socket. The default is `ARACHNE_SOCKET`, or else that of the system's daemon
    /// and then the user's own.
    pub fn socket(self, path: impl Into<PathBuf>) -> Self {
        Self { arbiter_options: self.arbiter_options.socket(path), ..self }
    }

    /// The priority of requests to the arbiter, from 0, the highest, to 7. The default is
    /// `ARACHNE_PRIORITY`, or else 4.
    ///
    /// It ranks programs. To rank the work inside one, use [`Builder::priority`](crate::Builder::priority).
    pub fn priority(self, priority: u8) -> Self {
        Self { priority: Some(priority), ..self }
    }

    /// Has the arbiter grant no core whose hypertwin another program has.
    pub fn no_shared_hypertwins(self, required: bool) -> Self {
        Self { arbiter_options: self.arbiter_options.no_shared_hypertwins(required), ..self }
    }

    /// Has the arbiter grant cores from only one NUMA node at a time.
    pub fn one_numa_node(self, required: bool) -> Self {
        Self { arbiter_options: self.arbiter_options.one_numa_node(required), ..self }
    }

    /// How long a turn may last, while other work waits, before a spare kernel thread takes over its worker. The turn goes on
    /// beside it, as on an OS thread. The default is 200 µs, and `None` turns takeover off. It sends no signal.
    ///
    /// An independent thread that has been taken over is left to the kernel until its turns are short again.
    ///
    /// Started light threads do not gain, since they cannot move. So with [`light_threads`](Self::light_threads)
    /// and `max_cores(1)`, it is off until an independent thread starts. A time under 20 µs counts as that, and
    /// zero is refused.
    pub fn takeover_after(self, limit: Option<Duration>) -> Self {
        Self { takeover_after: Some(limit), ..self }
    }

    /// Suspends an [independent](crate::Builder::independent) thread, at whatever instruction, once its turn has lasted this long
    /// and other work waits. It goes on when that work has run, perhaps on another core. It is off by default, needs
    /// [takeover](Self::takeover_after), and must be at least 50 µs.
    ///
    /// The thread is sent `SIGURG`, which [`build`](Self::build) unblocks on its caller. If it is just then entering a system
    /// call that the kernel does not restart, such as `poll`, that fails with `EINTR`. The program's own handler for the signal
    /// gets only the program's own.
    ///
    /// ```
    /// use std::time::Duration;
    ///
    /// let runtime = arachne::Runtime::builder().preempt_after(Duration::from_micros(100)).build()?;
    /// # Ok::<(), arachne::Error>(())
    /// ```
    pub fn preempt_after(self, slice: Duration) -> Self {
        Self { preempt_after: Some(slice), ..self }
    }

    /// With `true`, makes threads [independent](crate::Builder::independent) unless they ask otherwise. That is
    /// the default, so it only undoes [`light_threads`](Self::light_threads). `false` does nothing.
    pub fn independent_threads(self, are_independent: bool) -> Self {
        if are_independent { Self { thread_kind: ThreadKind::Independent, ..self } } else { self }
    }

    /// Makes threads [light](crate::Builder::light) unless they ask otherwise.
    ///
    /// # Safety
    /// Each such thread keeps to the contract of [`light`](crate::Builder::light). That includes those that
    /// libraries start on this runtime.
    #[allow(unsafe_code)]
    pub unsafe fn light_threads(self) -> Self {
        // SAFETY: C11; this function's contract is the promise that `MayShare` requires.
        Self { thread_kind: ThreadKind::Light(unsafe { MayShare::promise() }), ..self }
    }

    /// Has [`admit`](crate::admit) refuse requests under overload, so that the rest wait about this long
    /// at most. It begins once requests have waited longer for ten times `target`, and at least 50 ms. That
    /// is four times as long while another core might come. Lower priorities are refused first.
    pub fn shed_above(self, target: Duration) -> Self {
        Self { shed_above: Some(target), ..self }
    }

    /// Has shutdown [cancel](crate::JoinHandle::cancel) the threads that remain, and wait for them to
    /// unwind, instead of abandoning them. It does so once half of its time has passed, or for a drop, as
    /// soon as all are blocked.
    pub fn cancel_at_shutdown(self, cancels: bool) -> Self {
        Self { cancels_at_shutdown: cancels, ..self }
    }

    /// Hosts a tokio runtime, so that tokio's libraries work in every thread and task with no wrapper, and
    /// this runtime's spawns and futures work in tokio's tasks. It needs the feature `tokio`.
    ///
    /// tokio gets a worker for each core that this runtime may hold, or `TOKIO_WORKER_THREADS` if that is
    /// fewer. Their load counts as demand for cores, they stay on its CPUs, and their stalls are reported.
    /// While up to 32 of its tasks block or compute, spare workers run the rest, unless [takeover](Self::takeover_after) is
    /// off. At shutdown tokio's tasks are dropped, after this
    /// runtime's threads have had their time to finish.
    pub fn tokio(self, hosts_tokio: bool) -> Self {
        Self { hosts_tokio, ..self }
    }

    /// How long a thread or task may keep its worker before that is reported as a [`Stall`]. The
    /// default is 1 s, and `Duration::MAX` reports none. It is noticed up to about 10 ms later.
    pub fn stall_after(mut self, limit: Duration) -> Self {
        self.stalls.after = limit;
        self
    }

    /// Passes each [`Stall`] to `report`, on an OS thread of its own, instead of logging it as a
    /// `tracing` warning.
    pub fn on_stall(mut self, report: impl Fn(&Stall) + Send + Sync + 'static) -> Self {
        self.stalls.report = Arc::new(report);
        self
    }

    /// Adds the culprit's backtrace to each [`Stall`]. It needs the feature `backtrace`.
    ///
    /// The worker is sent `SIGURG`. The program's own handler for that also runs, and a system call
    /// that the kernel does not restart, such as a sleep, fails with `EINTR`. Before glibc 2.35, a
    /// culprit that is itself unwinding can deadlock.
    #[cfg(feature = "backtrace")]
    pub fn stall_backtraces(mut self, takes_them: bool) -> Self {
        self.stalls.takes_backtraces = takes_them;
        self
    }

    /// Has each light thread leave its `tracing` spans while it is blocked or has yielded, so that they
    /// stay its own. It costs each switch a call to the subscriber. By default it is on if a
    /// subscriber that keeps track of spans is installed when the runtime is built.
    pub fn carry_spans(self, carries_them: bool) -> Self {
        Self { carries_spans: Some(carries_them), ..self }
    }

    /// Starts the runtime. It holds its minimum of cores by the time that this returns, or as many
    /// of them as the arbiter grants.
    ///
    /// # Errors
    /// If a setting or environment variable is invalid, the kernel refuses a thread or a
    /// descriptor, or a required arbiter does not answer.
    pub fn build(self) -> Result<Runtime, Error> {
        let min = ConfiguredValue::from("min_cores", self.min_cores, "ARACHNE_MIN_CORES")?;
        let max = ConfiguredValue::from("max_cores", self.max_cores, "ARACHNE_MAX_CORES")?;
        let stack_sizes = StackSizes::new(self.stack_bytes.map(checked_stack_size).transpose()?);
        if self.max_blocking_threads == Some(0) {
            return Err(
                InvalidSetting::new("max_blocking_threads", 0, "it must be at least 1").into()
            );
        }
        if self.shed_above == Some(Duration::ZERO) {
            return Err(InvalidSetting::new("shed_above", "0 s", "it must be above zero").into());
        }
        if self.hosts_tokio && !cfg!(feature = "tokio") {
            let reason = "it needs the Cargo feature `tokio` of arachne-runtime";
            return Err(InvalidSetting::new("tokio", true, reason).into());
        }
        let takeover = self.takeover(max)?;
        let preempt_after = self.preemption(takeover)?;
        let priority = resolve_priority(self.priority)?;
        let arbiter = match self.arbiter {
            UseArbiter::IfRunning if self.oversubscribe => UseArbiter::Never,
            chosen => chosen,
        };
        let mut cpus =
            ambient::thread_factory().map_err(Error::os("read the CPU affinity mask"))?.cpus();
        let session = arbiter.connect(&self.arbiter_options, &cpus)?;
        if let Some(session) = &session {
            // Isolation may have narrowed the mask that was read.
            cpus = CpuMask::of(session.allowed().iter());
        }
        let source = Embedded::new(&cpus, max.map(|max| max.value), self.pin, self.oversubscribe);
        let min =
            min.map(|min| if self.is_for_c { min.at_most(source.capacity(), max) } else { min });
        let (min, max) = limits::resolve(min, max, source.cpu_count(), source.capacity())?;
        let policy = self.policy.unwrap_or_else(|| Box::new(DefaultPolicy::default()));
        let topology = Topology::of_this_machine(cpus.cpus().into_iter().collect());
        let location = |place: &Place| {
            (CoreId::new(place.cpu), CpuLocation::new(place.node, place.physical_core))
        };
        let planner = Planner::start_on(topology.places().iter().map(location), policy, min, max)?;

        fork::LEAVE_WORKER.install();
        if preempt_after.is_some() {
            preempt::prepare();
        }
        let factory = Arc::new(ThreadFactory::new(cpus));
        let settings = Settings {
            stack_sizes,
            thread_kind: self.thread_kind,
            is_for_c: self.is_for_c,
            idle_spin: self.idle_spin,
            threads: Arc::clone(&factory),
            may_pin: (self.pin || session.is_some()).into(),
            takeover,
            preempt_after,
            float_mode: FloatMode::current(),
            shed_above: self.shed_above,
            cancels_at_shutdown: self.cancels_at_shutdown,
            simulation: self.simulation,
            has_smt: affinity::has_hypertwins(),
            carries_spans: self.carries_spans.unwrap_or_else(subscriber_tracks_spans),
        };
        let scheduler = Scheduler::new(
            settings,
            BlockingPool::new(
                self.max_blocking_threads,
                self.blocking_keep_alive,
                Arc::clone(&factory),
            ),
        );
        #[cfg(feature = "tokio")]
        if self.hosts_tokio {
            let workers = max.min(source.capacity()).min(limits::tokio_workers()?);
            super::tokio::host(&scheduler, self.tokio_workers.unwrap_or(workers))
                .map_err(Error::os("start tokio"))?;
        }
        let controller = Controller::new(&scheduler, planner, source);

        // From here on, a failure drops the runtime, which stops whatever has started.
        let mut runtime =
            Runtime { handle: Handle { scheduler: scheduler.clone() }, threads: None };
        let threads = runtime.threads.insert(RuntimeThreads {
            scheduler,
            controller,
            sampler: None,
            monitor: None,
            reconnector: None,
        });
        threads.controller.start()?;
        if !self.thread_kind.is_light() {
            // A runtime that exists can always run a thread.
            threads.scheduler.donors.provide(stack_sizes.independent)?;
        }
        let mut start_watching = None;
        if arbiter != UseArbiter::Never {
            let (controller, settings) =
                (Arc::clone(&threads.controller), (self.arbiter_options, priority));
            let started = Reconnector::start(controller, session.clone(), settings, &factory);
            (threads.reconnector, start_watching) =
                Some(started.map_err(Error::os("watch the arbiter"))?).unzip();
        }
        let monitor = Monitor::start(&threads.scheduler, &threads.controller, self.stalls);
        threads.monitor = Some(monitor.map_err(Error::os("start the monitor"))?);
        let sampler = Sampler::start(&threads.scheduler, &threads.controller, start_watching);
        threads.sampler = Some(sampler.map_err(Error::os("start the controller"))?);
        if let Some(session) = session {
            arbiter.tolerate(threads.controller.join_arbiter(session, priority))?;
            threads.controller.await_arbiter();
        }
        Ok(runtime)
    }

    #[track_caller]
    pub(crate) fn build_or_panic(self) -> Runtime {
        match self.build() {
            Ok(runtime) => runtime,
            Err(error) => panic!("could not start Arachne: {error}"),
        }
    }

    fn takeover(
        &self,
        max_cores: Option<ConfiguredValue>,
    ) -> Result<TakeoverSetting, InvalidSetting> {
        // With light threads on one core, a program may count on one job running at a time.
        let has_one_core = max_cores.is_some_and(|max| max.value == 1);
        let is_off = self.thread_kind.is_light() && (self.is_for_c || has_one_core);
        Ok(match self.takeover_after {
            Some(Some(Duration::ZERO)) => {
                let reason = "it must be above zero; None turns takeover off";
                return Err(InvalidSetting::new("takeover_after", "0 s", reason));
            }
            Some(Some(limit)) => TakeoverSetting::After(clock::span(limit)),
            Some(None) => TakeoverSetting::Never,
            None if is_off => TakeoverSetting::OnceAThreadIsIndependent,
            None => TakeoverSetting::After(LONG_TURN),
        })
    }

    fn preemption(&self, takeover: TakeoverSetting) -> Result<Option<Nanos>, InvalidSetting> {
        let Some(slice) = self.preempt_after else { return Ok(None) };
        let refuse =
            |reason: &str| Err(InvalidSetting::new("preempt_after", format!("{slice:?}"), reason));
        match clock::span(slice) {
            ..SHORTEST_SLICE => {
                refuse(&format!("it must be at least {} µs", SHORTEST_SLICE / MICROSECOND))
            }
            _ if takeover == TakeoverSetting::Never => {
                refuse("it needs takeover, which is turned off")
            }
            slice => Ok(Some(slice).filter(|&slice| slice != NEVER)),
        }
    }
}

fn subscriber_tracks_spans() -> bool {
    tracing::dispatcher::get_default(|subscriber| subscriber.current_span().is_known())
}

debug_as!(RuntimeBuilder, |it| min_cores = it.min_cores, max_cores = it.max_cores, pin = it.pin);
