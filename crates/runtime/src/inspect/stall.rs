//! Noticing work that has held a worker for too long, and reporting it.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use std::{fmt, thread};

use super::Entry;
use crate::context::{ContextSnapshot, Kind};
use crate::sched::{Layout, Scheduler, TokioBatches};
use crate::sys::affinity::Tid;
use crate::sys::clock::{self, NEVER, Nanos};
use crate::sys::threads::Detached;
use crate::worker::Runner;

/// An idle monitor wakes this long after a turn has become a stall, so that it finds others too.
const BATCH_WINDOW: Nanos = 10 * clock::MILLISECOND;

/// A thread or task that has run for longer than [`stall_after`](crate::RuntimeBuilder::stall_after),
/// without blocking or yielding.
///
/// Light threads that share its kernel thread cannot run until it does. The usual causes are a long
/// computation, a call that blocks in the kernel, and waiting for a `std::sync::Mutex` that a
/// blocked thread holds. Each stall is reported once. Exclusive threads are never reported, and nor is a thread while it is
/// [left to the kernel](crate::RuntimeBuilder::takeover_after).
#[derive(Clone, Debug)]
pub struct Stall {
    culprit: Entry,
    duration: Duration,
    backtrace: Option<String>,
}

impl Stall {
    fn new(culprit: ContextSnapshot, length: Nanos) -> Stall {
        Stall { culprit: Entry(culprit), duration: Duration::from_nanos(length), backtrace: None }
    }

    /// The thread or task that is keeping its worker.
    pub fn culprit(&self) -> &Entry {
        &self.culprit
    }

    /// How long it had run when it was noticed.
    pub fn duration(&self) -> Duration {
        self.duration
    }

    /// Its stack, one frame to a line. This is `None` unless the runtime was built with
    /// `stall_backtraces` and the stall lasted until the backtrace had been taken. For a
    /// [task of tokio's](Kind::TokioTask), it has the stack of each of tokio's workers that is awake.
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
            report: Arc::new(
                |stall| tracing::warn!(parent: stall.culprit.span().and_then(tracing::Span::id), "{stall}"),
            ),
        }
    }
}

/// Detects and reports stalls. The monitor calls it periodically.
pub(crate) struct StallWatch {
    settings: StallSettings,
    scheduler: Arc<Scheduler>,
    /// One for each worker, in the order in which the workers were created.
    long_turns: Vec<LongTurn>,
    of_tokio: OfTokio,
    /// The turns that have been taken over and may yet be stalls, with their starts, oldest first.
    taken_over: VecDeque<(Arc<Runner>, Nanos)>,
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
    reporter: Option<Detached>,
}

/// A batch of polls counts as one turn.
#[derive(Default)]
struct OfTokio {
    batches: TokioBatches,
    /// How many of the workers that are stalled have been reported.
    reported: usize,
    long_turn: LongTurn,
}

impl StallWatch {
    pub(crate) fn new(settings: StallSettings, scheduler: Arc<Scheduler>) -> StallWatch {
        let (long_turns, of_tokio, taken_over) = Default::default();
        StallWatch { settings, scheduler, long_turns, of_tokio, taken_over }
    }

    /// Has the turns that these runners have lost their workers in looked at once more, when they would be stalls.
    pub(crate) fn follow(&mut self, runners: impl Iterator<Item = Arc<Runner>>) {
        for runner in runners {
            let since = runner.taken_over_since.load(Relaxed);
            let is_reported = self.long_turns.iter().any(|it| it.since == since && it.is_reported);
            if !is_reported && since.checked_add(clock::span(self.settings.after)).is_some() {
                self.taken_over.push_back((runner, since));
            }
        }
    }

    /// Returns when it must be called again, even if every worker is idle.
    pub(crate) fn check(&mut self, layout: &Layout, now: Nanos) -> Nanos {
        let after = clock::span(self.settings.after);
        self.check_tokio(now);
        self.long_turns.resize_with(layout.assignments.len(), LongTurn::default);
        for (worker, long_turn) in layout.workers().zip(&mut self.long_turns) {
            let (since, debug_info) = (worker.status.since(), worker.debug_info);
            if !worker.status.is_busy_for(after, now)
                || layout.dedicated.contains(debug_info.class())
            {
                continue;
            }
            // An upkeep renews the status as soon as the current turn ends.
            worker.request_upkeep();
            if long_turn.is_due(since) {
                let worker = Arc::clone(worker);
                let suspects = move || {
                    Vec::from_iter((worker.status.since() == since).then(|| debug_info.tid()))
                };
                long_turn.report(
                    &self.scheduler,
                    &self.settings,
                    debug_info.culprit(),
                    now,
                    suspects,
                );
            }
        }
        self.check_taken_over(after, now)
    }

    /// Many turns may become stalls together, so one thread reports all that have since the last call.
    fn check_taken_over(&mut self, after: Nanos, now: Nanos) -> Nanos {
        let is_in_turn = |(runner, since): &(Arc<Runner>, Nanos)| {
            *since != 0 && runner.taken_over_since.load(Relaxed) == *since
        };
        let is_settled = |turn: &&(Arc<Runner>, Nanos)| !is_in_turn(turn) || now >= turn.1 + after;
        let settled = self.taken_over.iter().take_while(is_settled).count();
        let describe = |turn: (Arc<Runner>, Nanos)| {
            (Stall::new(turn.0.debug_info.culprit(), now - turn.1), turn)
        };
        let stalls: Vec<_> =
            self.taken_over.drain(..settled).filter(is_in_turn).map(describe).collect();
        if !stalls.is_empty() {
            self.scheduler.stalls.fetch_add(stalls.len() as u64, Relaxed);
            let settings = self.settings.clone();
            start_reporter(&self.scheduler, move || {
                for (stall, turn) in stalls {
                    settings.deliver(stall, || {
                        Vec::from_iter(is_in_turn(&turn).then(|| turn.0.debug_info.tid()))
                    });
                }
            });
        }
        self.taken_over
            .front()
            .map_or(NEVER, |(_, since)| (since + after).saturating_add(BATCH_WINDOW))
    }

    fn check_tokio(&mut self, now: Nanos) {
        let Some(tokio) = self.scheduler.tokio.get() else { return };
        let (OfTokio { batches, reported, long_turn }, after) =
            (&mut self.of_tokio, clock::span(self.settings.after));
        batches.update(tokio.workers(), now);
        // Spares that are held look stalled too. They cannot be told apart, but have mostly been so for longer.
        let old = || batches.ages(now).filter(|&age| age >= after);
        let stalled = old().count().saturating_sub(tokio.held());
        *reported = stalled.min(*reported);
        let Some(age) = old().min().filter(|_| stalled > *reported) else { return };
        if long_turn.is_due(now - age) {
            let (culprit, tokio) =
                (ContextSnapshot::of_other(Kind::TokioTask, None), tokio.clone());
            let suspects = move || {
                let threads = tokio.threads().into_iter();
                threads
                    .filter(|&(_, since)| now.saturating_sub(since) >= after)
                    .map(|(tid, _)| tid)
                    .collect()
            };
            long_turn.report(&self.scheduler, &self.settings, culprit, now, suspects);
            if long_turn.is_reported {
                *reported = stalled;
            }
        }
    }
}

impl LongTurn {
    /// Whether the turn that began at `since` should be reported now. One look does not prove a stall:
    /// the time may span many turns, or the process may have been stopped.
    fn is_due(&mut self, since: Nanos) -> bool {
        let is_new = std::mem::replace(&mut self.since, since) != since;
        self.is_reported &= !is_new;
        !is_new && !self.is_reported && self.reporter.as_ref().is_none_or(Detached::is_finished)
    }

    fn report(
        &mut self,
        scheduler: &Scheduler,
        settings: &StallSettings,
        culprit: ContextSnapshot,
        now: Nanos,
        suspects: impl Fn() -> Vec<Tid> + Send + 'static,
    ) {
        if suspects().is_empty() {
            return;
        }
        let (stall, settings) =
            (Stall::new(culprit, now.saturating_sub(self.since)), settings.clone());
        scheduler.stalls.fetch_add(1, Relaxed);
        self.is_reported = true;
        self.reporter = start_reporter(scheduler, move || settings.deliver(stall, suspects));
    }
}

fn start_reporter(
    scheduler: &Scheduler,
    report: impl FnOnce() + Send + 'static,
) -> Option<Detached> {
    let builder = thread::Builder::new().name("arachne-stall".to_owned());
    scheduler.settings.threads.spawn_detached(builder, report).ok()
}

impl StallSettings {
    /// `suspects` gives the kernel threads that the culprit may be on, and none once the stall is over.
    #[cfg(feature = "backtrace")]
    fn deliver(&self, stall: Stall, suspects: impl Fn() -> Vec<Tid>) {
        use super::backtrace::{describe_stack, of_kernel_thread};
        let threads = if self.takes_backtraces { suspects() } else { Vec::new() };
        let stacks: Vec<_> =
            threads.into_iter().filter_map(|Tid(id)| of_kernel_thread(id)).collect();
        let backtrace = (!stacks.is_empty() && !suspects().is_empty())
            .then(|| Vec::from_iter(stacks.iter().map(|it| describe_stack(it))).join("\n"));
        (self.report)(&Stall { backtrace, ..stall });
    }

    #[cfg(not(feature = "backtrace"))]
    fn deliver(&self, stall: Stall, _: impl Fn() -> Vec<Tid>) {
        (self.report)(&stall);
    }
}
