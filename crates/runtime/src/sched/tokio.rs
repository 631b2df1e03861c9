//! What the rest of the runtime needs of the tokio runtime that it hosts.

use std::pin::Pin;
use std::time::Duration;

use super::Scheduler;
use crate::sys::affinity::{CpuMask, Tid};
use crate::sys::clock::Nanos;

/// It is a trait so that only its implementation, in `runtime`, depends on the feature `tokio`.
pub(crate) trait HostedTokio: Send + Sync {
    /// Makes it the current tokio runtime during `body`, which must not switch stacks.
    fn enter(&self, body: &mut dyn FnMut());
    /// Runs `future` as `#[tokio::main]` would.
    fn block_on(&self, future: Pin<&mut dyn Future<Output = ()>>);
    fn workers(&self) -> Vec<TokioProgress>;
    /// How many of those are spares that are held back. They seem to be awake, and to make no progress.
    fn held(&self) -> usize;
    /// The monitor calls it at each tick, to get work past any task that is stuck. Returns the latest time for the next.
    fn attend(&self, scheduler: &Scheduler, now: Nanos) -> Nanos;
    /// How long work waits in its queues, if the runtime sheds load.
    fn delay(&self, now: Nanos) -> Nanos;
    fn metrics(&self) -> TokioMetrics;
    /// Its workers' kernel threads, and since when each has been awake, or `NEVER`.
    fn threads(&self) -> Vec<(Tid, Nanos)>;
    fn confine_workers_to(&self, cpus: &CpuMask);
    /// Drops its tasks, and waits at most `timeout` for its threads to exit.
    fn shut_down(&self, timeout: Duration);
}

/// The state of a hosted tokio runtime.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct TokioMetrics {
    /// How many workers it has while no task is stuck.
    pub workers: usize,
    /// How many more it has now, because tasks are or have just been.
    pub spares_in_use: usize,
    /// How many of all those are running tasks.
    pub busy_workers: usize,
    /// The tasks in its shared queue. tokio does not show its workers' own.
    pub queued: usize,
    /// How many times a worker has been found stuck in a task that blocks or computes.
    pub stalls: u64,
}

/// The running totals of one of tokio's workers. It publishes them when it parks or wakes, and after
/// each batch of 61 polls.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct TokioProgress {
    pub(crate) busy: Nanos,
    pub(crate) parks_and_wakes: u64,
}

impl TokioProgress {
    pub(crate) fn is_awake(self) -> bool {
        self.parks_and_wakes.is_multiple_of(2)
    }
}

/// Each worker's last totals, and when they were first seen.
#[derive(Default)]
pub(crate) struct TokioBatches(Vec<(TokioProgress, Nanos)>);

impl TokioBatches {
    /// Returns whether any worker has made progress.
    pub(crate) fn update(&mut self, workers: Vec<TokioProgress>, now: Nanos) -> bool {
        self.0.resize(workers.len(), (TokioProgress::default(), now));
        let changed = self.0.iter_mut().zip(workers).filter(|((before, _), now)| before != now);
        changed.map(|(batch, progress)| *batch = (progress, now)).count() > 0
    }

    /// How long each worker that is awake has been in its batch of polls.
    pub(crate) fn ages(&self, now: Nanos) -> impl Iterator<Item = Nanos> {
        self.0.iter().filter(|(progress, _)| progress.is_awake()).map(move |(_, since)| now - since)
    }

    #[cfg(feature = "tokio")]
    pub(crate) fn older_than(&self, age: Nanos, now: Nanos) -> usize {
        self.ages(now).filter(|&it| it >= age).count()
    }

    #[cfg(feature = "tokio")]
    pub(crate) fn parked(&self) -> usize {
        self.0.iter().filter(|(progress, _)| !progress.is_awake()).count()
    }
}
