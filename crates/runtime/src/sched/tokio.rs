//! What the rest of the runtime needs of the tokio runtime that it hosts.

use std::time::Duration;

use crate::sys::affinity::{CpuMask, Tid};
use crate::sys::clock::Nanos;

/// It is a trait so that only its implementation, in `runtime`, depends on the feature `tokio`.
pub(crate) trait HostedTokio: Send + Sync {
    /// Makes it the current tokio runtime during `body`, which must not switch stacks.
    fn enter(&self, body: &mut dyn FnMut());
    fn workers(&self) -> Vec<TokioProgress>;
    /// How many tasks are in its shared queue. tokio does not show its workers' own.
    fn queued(&self) -> usize;
    /// Its workers' kernel threads, and whether each is parked. tokio does not say which worker is on which.
    fn threads(&self) -> Vec<(Tid, bool)>;
    fn confine_workers_to(&self, cpus: &CpuMask);
    /// Drops its tasks, and waits at most `timeout` for its threads to exit.
    fn shut_down(&self, timeout: Duration);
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
