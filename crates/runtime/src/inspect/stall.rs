//! Noticing work that has held a worker for too long, and reporting it.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use std::{fmt, thread};

use super::Entry;
use crate::context::ContextSnapshot;
use crate::sched::{Layout, Scheduler, StuckFor, WorkerShared};
use crate::sys::clock::{self, Nanos};

/// A thread or task that has kept its worker for longer than
/// [`stall_after`](crate::RuntimeBuilder::stall_after), without blocking or yielding.
///
/// Threads that have started on that worker cannot run until it does. The usual causes are a long
/// computation, a call that blocks in the kernel, and waiting for a `std::sync::Mutex` that a
/// blocked thread holds. Each stall is reported once. Exclusive threads are never reported.
#[derive(Clone, Debug)]
pub struct Stall {
    culprit: Entry,
    duration: Duration,
    backtrace: Option<String>,
}

impl Stall {
    /// The thread or task that is keeping its worker.
    pub fn culprit(&self) -> &Entry {
        &self.culprit
    }

    /// How long it had run when it was noticed.
    pub fn duration(&self) -> Duration {
        self.duration
    }

    /// Its stack, one frame to a line. This is `None` unless the runtime was built with
    /// `stall_backtraces` and the stall lasted until the backtrace had been taken.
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

/// Detects and reports stalls. The monitor calls it periodically.
pub(crate) struct StallWatch {
    settings: StallSettings,
    scheduler: Arc<Scheduler>,
    /// One for each worker, in the order in which the workers were created.
    long_turns: Vec<LongTurn>,
}

/// The latest turn on one worker that seemed long enough to be a stall.
#[derive(Default)]
struct LongTurn {
    /// The time in the worker's status when the turn was noticed, which is taken as the turn's
    /// start. The status changes once the turn is over.
    since: Nanos,
    is_reported: bool,
    /// The thread that is delivering the last report. The callback may need a lock that the stalled
    /// work holds, so it must not run on the monitor's thread.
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
            // An old status does not prove a stall: the time may span many turns, or the process
            // may have been stopped. So first request an upkeep, which renews the status as soon as
            // the current turn ends. Report only if a later check finds it unchanged.
            if since != long_turn.since {
                (long_turn.since, long_turn.is_reported) = (since, false);
                worker.request_upkeep();
            } else if !long_turn.is_reported
                && long_turn.reporter.as_ref().is_none_or(thread::JoinHandle::is_finished)
                && let Some(culprit) = Some(
                    debug_info
                        .snapshot()
                        .unwrap_or_else(|| ContextSnapshot::of_callback(debug_info)),
                )
                .filter(|_| worker.status.since() == since)
            {
                let duration = Duration::from_nanos(now.saturating_sub(since));
                let stall = Stall { culprit: Entry(culprit), duration, backtrace: None };
                let (settings, worker) = (self.settings.clone(), Arc::clone(worker));
                let builder = thread::Builder::new().name("arachne-stall".to_owned());
                let main = move || settings.deliver(stall, &worker, since);
                self.scheduler.stalls.fetch_add(1, Relaxed);
                long_turn.is_reported = true;
                long_turn.reporter = self.scheduler.settings.threads.spawn(builder, main).ok();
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
            .then(|| of_kernel_thread(worker.debug_info.tid().0))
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
