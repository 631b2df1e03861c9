//! Noticing work that has held a worker for too long, and reporting it.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use std::{fmt, thread};

use super::Entry;
use crate::sched::{Layout, Scheduler, StuckFor, WorkerShared};
use crate::sys::clock::{self, Nanos};

/// A thread or task that has kept its worker for longer than
/// [`stall_after`](crate::RuntimeBuilder::stall_after), without blocking or yielding.
///
/// The threads that have started on that worker are waiting for it. The usual causes are a long
/// computation, a call that blocks in the kernel, and a `std::sync::Mutex` that a blocked thread
/// holds. Each stall is reported once. Exclusive threads are never reported.
#[derive(Clone, Debug)]
pub struct Stall {
    culprit: Entry,
    duration: Duration,
    backtrace: Option<String>,
}

impl Stall {
    /// The thread or task.
    pub fn culprit(&self) -> &Entry {
        &self.culprit
    }

    /// How long it had run when it was noticed.
    pub fn duration(&self) -> Duration {
        self.duration
    }

    /// Its stack, one frame to a line, if the runtime was built with `stall_backtraces` and the
    /// stall lasted until that had been taken.
    pub fn backtrace(&self) -> Option<&str> {
        self.backtrace.as_deref()
    }
}

impl fmt::Display for Stall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "stalled for {:.0?} without yielding: {}", self.duration, self.culprit)?;
        self.backtrace().iter().try_for_each(|frames| write!(f, "\n{}", frames.trim_end()))
    }
}

#[derive(Clone)]
pub(crate) struct StallSettings {
    pub(crate) after: Duration,
    #[cfg(feature = "backtrace")]
    pub(crate) takes_backtraces: bool,
    pub(crate) report: Arc<dyn Fn(&Stall) + Send + Sync>,
}

impl Default for StallSettings {
    fn default() -> StallSettings {
        StallSettings {
            after: Duration::from_secs(1),
            #[cfg(feature = "backtrace")]
            takes_backtraces: false,
            report: Arc::new(|stall| tracing::warn!("{stall}")),
        }
    }
}

/// The monitor's record of stalls.
pub(crate) struct StallWatch {
    settings: StallSettings,
    scheduler: Arc<Scheduler>,
    /// For each worker, oldest first.
    long_turns: Vec<LongTurn>,
}

#[derive(Default)]
struct LongTurn {
    /// When the long turn began.
    since: Nanos,
    is_reported: bool,
    /// A report may need a lock that the culprit holds, so it is made off the monitor's thread.
    reporter: Option<thread::JoinHandle<()>>,
}

impl StallWatch {
    pub(crate) fn new(settings: StallSettings, scheduler: Arc<Scheduler>) -> StallWatch {
        StallWatch { settings, scheduler, long_turns: Vec::new() }
    }

    pub(crate) fn check(&mut self, layout: &Layout, now: Nanos) {
        self.long_turns.resize_with(layout.assignments.len(), LongTurn::default);
        for (worker, long_turn) in layout.workers().zip(&mut self.long_turns) {
            let (since, debug_info) = (worker.status.since(), worker.debug_info);
            if !worker.status.is_stuck(now, StuckFor(clock::span(self.settings.after)))
                || layout.dedicated.contains(debug_info.class())
            {
                continue;
            }
            // One sight may be of many turns, or of a process that was stopped. After this, the end
            // of the present turn shows.
            if since != long_turn.since {
                (long_turn.since, long_turn.is_reported) = (since, false);
                worker.request_upkeep();
            } else if !long_turn.is_reported
                && long_turn.reporter.as_ref().is_none_or(thread::JoinHandle::is_finished)
                && let Some(culprit) =
                    debug_info.snapshot().filter(|_| worker.status.since() == since)
            {
                let duration = Duration::from_nanos(now.saturating_sub(since));
                let stall = Stall { culprit: Entry(culprit), duration, backtrace: None };
                let (settings, worker) = (self.settings.clone(), Arc::clone(worker));
                let builder = thread::Builder::new().name("arachne-stall".to_owned());
                let main = move || settings.deliver(stall, &worker, since);
                self.scheduler.stalls.fetch_add(1, Relaxed);
                long_turn.is_reported = true;
                long_turn.reporter = self.scheduler.settings.cpus.spawn(builder, main).ok();
            }
        }
    }
}

impl StallSettings {
    #[cfg(feature = "backtrace")]
    fn deliver(self, stall: Stall, worker: &WorkerShared, since: Nanos) {
        use super::backtrace::{describe_stack, of_kernel_thread};
        let is_unchanged = || worker.status.since() == since;
        let backtrace = (self.takes_backtraces && is_unchanged())
            .then(|| of_kernel_thread(worker.debug_info.tid()))
            .flatten()
            .filter(|_| is_unchanged())
            .map(|addresses| describe_stack(&addresses));
        (self.report)(&Stall { backtrace, ..stall });
    }

    #[cfg(not(feature = "backtrace"))]
    fn deliver(self, stall: Stall, _: &WorkerShared, _: Nanos) {
        (self.report)(&stall);
    }
}
