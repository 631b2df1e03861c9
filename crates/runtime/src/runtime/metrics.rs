//! A snapshot of a runtime's counters.
//!
//! Each worker writes only its own counters, so counting adds no contended write to the hot path.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use arachne_policy::{Class, CoreId};

use super::Histogram;
use crate::sched::{Activity, Assignment, Scheduler, Times, TokioMetrics};
use crate::sys::atomics::lock;
use crate::sys::clock::{self, Nanos};

/// Defines [`Metrics`], with a field and a getter for each plain figure.
macro_rules! metrics {
    ($($(#[$doc:meta])+ $name:ident: $type:ty,)*) => {
        /// A runtime's state and running totals.
        ///
        /// Workers are read one at a time while they run, so the figures may describe slightly different
        /// moments. A thread is counted as finished slightly after a join of it can return. With the
        /// feature `serde`, this type is `Serialize`, under the names that [`prometheus`](Self::prometheus)
        /// uses.
        #[derive(Clone, Debug)]
        pub struct Metrics {
            $($name: $type,)*
            scheduling_delay: Histogram,
            workers: Vec<WorkerMetrics>,
            tokio: Option<TokioMetrics>,
        }

        impl Metrics {
            $($(#[$doc])+ pub fn $name(&self) -> $type { self.$name })*
        }
    };
}

metrics! {
    /// The cores held now.
    cores: usize,
    /// Whether the cores come from the arbiter now.
    has_arbiter: bool,
    /// How many times a core has been gained.
    cores_gained: u64,
    /// How many times a core has been given back.
    cores_released: u64,
    /// Threads and tasks spawned, from anywhere. Blocking jobs are not counted.
    spawned: u64,
    /// Threads and tasks that have ended.
    finished: u64,
    /// The number of OS threads now in the pool behind [`spawn_blocking`](crate::spawn_blocking).
    blocking_threads: usize,
    /// The jobs that are waiting for one of those.
    blocking_queue: usize,
    /// The connections that its HTTP servers have open, upgraded ones included.
    http_connections: usize,
    /// How many times a thread has been unwound by a [deadline](crate::with_deadline).
    expired_deadlines: u64,
    /// How many times a thread has been unwound because it was [cancelled](crate::JoinHandle::cancel).
    cancellations: u64,
    /// How many [stalls](crate::inspect::Stall) have been reported.
    stalls: u64,
    /// How many times a thread has been [preempted](crate::RuntimeBuilder::preempt_after).
    preemptions: u64,
    /// How many requests [`admit`](crate::admit) has refused.
    refusals: u64,
    /// How many times a spare has [taken over](crate::RuntimeBuilder::takeover_after) from a long turn. It
    /// includes the [stalls](TokioMetrics::stalls) of a hosted tokio.
    takeovers: u64,
}

impl Metrics {
    pub(super) fn of(scheduler: &Scheduler) -> Metrics {
        let (layout, now) = (scheduler.layout(), clock::now());
        let (spawned, finished) = scheduler.totals();
        let mut workers = vec![WorkerMetrics::default(); layout.worker_numbers];
        let mut scheduling_delay = Histogram::default();
        for assignment in &layout.assignments {
            let (mut worker, number) =
                (WorkerMetrics::of(assignment, now), assignment.worker.number);
            scheduling_delay = scheduling_delay.merge(&worker.scheduling_delay);
            if assignment.serves.contains(Class::NORMAL) {
                worker.waiting +=
                    scheduler.queue.len() / layout.route_or_normal(Class::NORMAL).workers.len();
            }
            if scheduler.is_retired() {
                // Its inboxes may belong to another runtime by now.
                worker.waiting = 0;
            }
            workers[number] = worker;
        }
        let tokio = scheduler.tokio.get().map(|tokio| tokio.metrics());
        Metrics {
            cores: layout.cores.len(),
            has_arbiter: layout.has_arbiter,
            cores_gained: layout.cores_gained,
            cores_released: layout.cores_released,
            spawned,
            finished,
            blocking_threads: scheduler.blocking_pool.threads(),
            blocking_queue: scheduler.blocking_pool.queued(),
            http_connections: scheduler.connections.load(Relaxed),
            expired_deadlines: scheduler.expired_deadlines.load(Relaxed),
            cancellations: scheduler.cancellations.load(Relaxed),
            stalls: scheduler.stalls.load(Relaxed),
            takeovers: scheduler.takeover.count.load(Relaxed) + tokio.map_or(0, |it| it.stalls),
            preemptions: scheduler.preemptions.load(Relaxed),
            refusals: scheduler.refusals.load(Relaxed),
            scheduling_delay,
            workers,
            tokio,
        }
    }

    /// The state of the tokio runtime that this one [hosts](crate::RuntimeBuilder::tokio), if any.
    pub fn tokio(&self) -> Option<&TokioMetrics> {
        self.tokio.as_ref()
    }

    /// How long runnable work waits before it runs on a busy worker. There is a sample for each 33
    /// µs of busy time, which is the wait that work would have had if it had become runnable at
    /// that moment. Work that finds its worker idle does not queue, and is not sampled.
    pub fn scheduling_delay(&self) -> &Histogram {
        &self.scheduling_delay
    }

    /// The figures of each worker, including coreless ones, and those that will start only if the
    /// runtime grows. A worker's index never changes, even when a spare takes it over.
    pub fn workers(&self) -> &[WorkerMetrics] {
        &self.workers
    }
}

fn duration(nanos: u128) -> Duration {
    Duration::new((nanos / 1_000_000_000) as u64, (nanos % 1_000_000_000) as u32)
}

/// One worker's state and running totals.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct WorkerMetrics {
    /// The core that it holds now.
    pub core: Option<CoreId>,
    /// About how many threads and tasks are waiting to run on it now, with its share of those that any worker may take.
    pub waiting: usize,
    /// Time for which it has held a core.
    pub core_time: Duration,
    /// Time spent running work of normal priority.
    pub busy_time: Duration,
    /// Time spent with nothing to run, spinning or asleep.
    pub idle_time: Duration,
    /// Busy time, weighted by the number of runnable threads and tasks. Its rate of growth is the
    /// load factor.
    pub runnable_time: Duration,
    /// Its part of [`Metrics::scheduling_delay`].
    pub scheduling_delay: Histogram,
    /// Threads and tasks that it spawned, onto any worker.
    pub spawned: u64,
    /// Threads and tasks that ended on it.
    pub finished: u64,
    /// Times that it started or resumed a thread, or polled a task.
    pub turns: u64,
    /// Times that it sent work or a wake-up through another worker's inbox, because its lane to
    /// that worker was full.
    pub overflows: u64,
    /// Threads and tasks that it took from other workers.
    pub stolen: u64,
    /// Times that it slept in the kernel.
    pub sleeps: u64,
}

impl WorkerMetrics {
    fn of(assignment: &Assignment, now: Nanos) -> WorkerMetrics {
        let worker = &*assignment.worker;
        let (counters, status) = (&worker.counters, &worker.status);
        let (busy, idle, runnable) =
            (counters.busy.get(), counters.idle.get(), counters.runnable.get());
        let ongoing = |activity| if status.activity() == activity { status.age(now) } else { 0 };
        let holding = assignment.core.map_or(0, |_| now.saturating_sub(assignment.held_since));
        // The part of a period that is still going on is an estimate, which the worker may later
        // book differently. A total must never fall, so it stays put until the truth catches up.
        let times = lock(&worker.reported).raise_to(Times {
            core: (assignment.held_before + holding).into(),
            busy: (busy + ongoing(Activity::Busy)).into(),
            idle: (idle + ongoing(Activity::Idle)).into(),
            runnable: runnable + u128::from(ongoing(Activity::Busy)),
            delay: worker.delays.sum.get(),
        });
        WorkerMetrics {
            core: assignment.core,
            waiting: worker.waiting(),
            core_time: duration(times.core),
            busy_time: duration(times.busy),
            idle_time: duration(times.idle),
            runnable_time: duration(times.runnable),
            scheduling_delay: Histogram::new(&worker.delays, duration(times.delay)),
            spawned: counters.spawned.get(),
            finished: counters.finished.get(),
            turns: counters.turns.get(),
            overflows: counters.overflows.get(),
            stolen: counters.stolen.get(),
            sleeps: counters.sleeps.get(),
        }
    }
}
