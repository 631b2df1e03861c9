//! What the monitor knows of one turn that has run long.

use std::mem;
use std::sync::Arc;

use arachne_arbiter::internal::Watch;

use crate::runner::Crew;
use crate::sched::Assignment;
use crate::sys::affinity::Tid;
use crate::sys::clock::Nanos;
use crate::sys::thread_state::{cpu_time, is_runnable};
use crate::worker::Runner;

#[derive(Clone, Copy)]
pub(super) enum Doing {
    /// It is on a CPU or is waiting for one, and has `used` this much since the first look.
    Computing { used: Nanos },
    /// It is asleep in the kernel, and was last seen to have run at `since`.
    Sleeping { since: Nanos },
}

pub(super) struct LongTurn {
    pub(super) runner: Arc<Runner>,
    /// The time in the worker's status, which is taken as the turn's start.
    pub(super) since: Nanos,
    arbiter: Option<Watch>,
    thread: Tid,
    /// That thread's CPU time at the first look, and at the last.
    cpu_times: Option<(Nanos, Nanos)>,
    ran_at: Nanos,
}

impl LongTurn {
    /// `None` if the worker's runner has yet to start.
    pub(super) fn notice(crew: &Crew, assignment: &Assignment) -> Option<LongTurn> {
        let runner = crew.holder().filter(|runner| runner.debug_info.tid().0 != 0)?;
        let (since, arbiter) = (crew.shared.status.since(), assignment.watch.clone());
        Some(LongTurn { runner, since, arbiter, thread: Tid(0), cpu_times: None, ran_at: 0 })
    }

    /// The worker itself cannot hear that its core has been granted or recalled.
    pub(super) fn has_news_from_arbiter(&mut self) -> bool {
        self.arbiter.as_mut().is_some_and(Watch::take_news)
    }

    pub(super) fn look(&mut self, now: Nanos) -> Doing {
        let tid = self.runner.running_thread();
        if mem::replace(&mut self.thread, tid) != tid {
            self.cpu_times = None;
        }
        let (cpu_time, before) = (cpu_time(tid), self.cpu_times);
        let first = before.map_or(cpu_time, |(first, _)| first);
        let gained = before.map(|(_, last)| cpu_time.saturating_sub(last));
        // Its CPU time often tells, and is far cheaper to read than `/proc`.
        let has_computed = gained.is_some_and(|gained| 2 * gained > now - self.ran_at);
        self.cpu_times = Some((first, cpu_time));
        if gained != Some(0) {
            self.ran_at = now;
        }
        if has_computed || is_runnable(tid).unwrap_or(gained != Some(0)) {
            Doing::Computing { used: cpu_time.saturating_sub(first) }
        } else {
            Doing::Sleeping { since: self.ran_at }
        }
    }
}
