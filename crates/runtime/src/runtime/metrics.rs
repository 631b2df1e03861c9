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

/// A runtime's state and running totals.
///
/// Workers are read one at a time while they run, so the figures may describe slightly different
/// moments. A thread is counted as finished slightly after a join of it can return. With the
/// feature `serde`, this type is `Serialize`, under the names that [`prometheus`](Self::prometheus)
/// uses.
#[derive(Clone, Debug)]
pub struct Metrics {
    cores: usize,
    has_arbiter: bool,
    cores_gained: u64,
    cores_released: u64,
    spawned: u64,
    finished: u64,
    blocking_threads: usize,
    blocking_queue: usize,
    http_connections: usize,
    expired_deadlines: u64,
    cancellations: u64,
    stalls: u64,
    takeovers: u64,
    preemptions: u64,
    refusals: u64,
    scheduling_delay: Histogram,
    workers: Vec<WorkerMetrics>,
    tokio: Option<TokioMetrics>,
}

impl Metrics {
    pub(super) fn of(scheduler: &Scheduler) -> Metrics {
        let (layout, now) = (scheduler.layout(), clock::now());
        let (spawned, finished) = scheduler.totals();
        let mut workers = vec![WorkerMetrics::unstarted(); layout.worker_numbers];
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
            takeovers: scheduler.takeover.count.load(Relaxed),
            preemptions: scheduler.preemptions.load(Relaxed),
            refusals: scheduler.refusals.load(Relaxed),
            scheduling_delay,
            workers,
            tokio: scheduler.tokio.get().map(|tokio| tokio.metrics()),
        }
    }

    /// The cores held now.
    pub fn cores(&self) -> usize {
        self.cores
    }

    /// Whether the cores come from the arbiter now.
    pub fn has_arbiter(&self) -> bool {
        self.has_arbiter
    }

    /// How many times a core has been gained.
    pub fn cores_gained(&self) -> u64 {
        self.cores_gained
    }

    /// How many times a core has been given back.
    pub fn cores_released(&self) -> u64 {
        self.cores_released
    }

    /// Threads and tasks spawned, from anywhere. Blocking jobs are not counted.
    pub fn spawned(&self) -> u64 {
        self.spawned
    }

    /// Threads and tasks that have ended.
    pub fn finished(&self) -> u64 {
        self.finished
    }

    /// The number of OS threads now in the pool behind [`spawn_blocking`](crate::spawn_blocking).
    pub fn blocking_threads(&self) -> usize {
        self.blocking_threads
    }

    /// The jobs that are waiting for one of those.
    pub fn blocking_queue(&self) -> usize {
        self.blocking_queue
    }

    /// The connections that its HTTP servers have open, upgraded ones included.
    pub fn http_connections(&self) -> usize {
        self.http_connections
    }

    /// How many times a thread has been unwound by a [deadline](crate::with_deadline).
    pub fn expired_deadlines(&self) -> u64 {
        self.expired_deadlines
    }

    /// How many times a thread has been unwound because it was [cancelled](crate::JoinHandle::cancel).
    pub fn cancellations(&self) -> u64 {
        self.cancellations
    }

    /// How many [stalls](crate::inspect::Stall) have been reported.
    pub fn stalls(&self) -> u64 {
        self.stalls
    }

    /// How many times a spare has [taken over](crate::RuntimeBuilder::takeover_after) from a long turn. It
    /// includes the [stalls](TokioMetrics::stalls) of a hosted tokio.
    pub fn takeovers(&self) -> u64 {
        self.takeovers + self.tokio.map_or(0, |tokio| tokio.stalls)
    }

    /// How many times a thread has been [preempted](crate::RuntimeBuilder::preempt_after).
    pub fn preemptions(&self) -> u64 {
        self.preemptions
    }

    /// The state of the tokio runtime that this one [hosts](crate::RuntimeBuilder::tokio), if any.
    pub fn tokio(&self) -> Option<&TokioMetrics> {
        self.tokio.as_ref()
    }

    /// How many requests [`admit`](crate::admit) has refused.
    pub fn refusals(&self) -> u64 {
        self.refusals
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
#[derive(Clone, Debug)]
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
    fn unstarted() -> WorkerMetrics {
        WorkerMetrics {
            core: None,
            waiting: 0,
            core_time: Duration::ZERO,
            busy_time: Duration::ZERO,
            idle_time: Duration::ZERO,
            runnable_time: Duration::ZERO,
            scheduling_delay: Histogram::default(),
            spawned: 0,
            finished: 0,
            turns: 0,
            overflows: 0,
            stolen: 0,
            sleeps: 0,
        }
    }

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
