//! What the monitor knows of one turn that has run long.

use std::sync::Arc;

use crate::context::WorkerId;
use crate::sched::{Assignment, WorkerShared};
use crate::sys::affinity::Tid;
use crate::sys::clock::{MICROSECOND, MILLISECOND, Nanos};
use crate::sys::parking::{self, Slot};
use crate::sys::poller::{Interest, Poller};
use crate::sys::thread_state::{self, ThreadState, Urgency};

/// A turn that is blocked is looked at ever more rarely, down to this.
const LONGEST_BETWEEN_LOOKS: Nanos = 10 * MILLISECOND;
/// A worker that uses this much CPU time after its turn was noticed, and is still in that turn, is computing.
const SIGN_OF_WORK: Nanos = 200 * MICROSECOND;

const _: () = assert!(parking::SLOTS >= WorkerId::LIMIT);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Doing {
    Computing,
    /// It is asleep in the kernel.
    Blocked,
}

pub(super) struct LongTurn {
    pub(super) worker: Arc<WorkerShared>,
    /// The time in the worker's status, which is taken as the turn's start.
    pub(super) since: Nanos,
    pub(super) noticed_at: Nanos,
    /// The worker's CPU time then.
    cpu_time_when_noticed: Nanos,
    last_look: Option<Look>,
    /// The monitor's epoll set, and the worker's, while the first contains the second.
    nested: Option<(Arc<Poller>, Arc<Poller>)>,
    /// The monitor has parked the job, and has not resumed it.
    pub(super) was_parked: bool,
    is_spare: bool,
    is_demoted: bool,
    /// The job is not parked before this.
    pub(super) runs_until: Nanos,
}

#[derive(Clone, Copy)]
struct Look {
    at: Nanos,
    cpu_time: Nanos,
    doing: Doing,
}

impl LongTurn {
    pub(super) fn new(assignment: &Assignment, since: Nanos, now: Nanos) -> LongTurn {
        let worker = Arc::clone(&assignment.worker);
        LongTurn {
            cpu_time_when_noticed: thread_state::cpu_time(worker.debug_info.tid()),
            worker,
            since,
            noticed_at: now,
            last_look: None,
            nested: None,
            was_parked: false,
            is_spare: assignment.is_spare,
            is_demoted: false,
            runs_until: 0,
        }
    }

    /// Under the full form, a turn is taken to compute until its CPU time says otherwise.
    pub(super) fn presume_computing(&mut self) {
        let (at, cpu_time) = (self.noticed_at, self.cpu_time_when_noticed);
        self.last_look = Some(Look { at, cpu_time, doing: Doing::Computing });
    }

    /// Whether the turn may look long only because the kernel has kept the worker off its CPU.
    pub(super) fn may_be_descheduled(&mut self, now: Nanos) -> bool {
        self.look(now) == Doing::Computing
            && self
                .last_look
                .is_some_and(|it| it.cpu_time < self.cpu_time_when_noticed + SIGN_OF_WORK)
    }

    /// Parks the job, and for the rest of its turn, lets workers that wake preempt it. A signal can
    /// make a system call fail, so this does nothing unless the job is running at this moment.
    pub(super) fn park(&mut self) {
        let tid = self.worker.debug_info.tid();
        let is_running =
            || ThreadState::of(tid).is_some_and(|state| state.may_take(parking::SIGNAL));
        if self.parking().is_parked()
            || !is_running()
            || !self.worker.status.is_in_period(self.since)
        {
            return;
        }
        self.parking().park(tid);
        self.was_parked = true;
        self.is_demoted = self.is_demoted || thread_state::set_urgency(tid, Urgency::Low);
    }

    pub(super) fn parking(&self) -> Slot {
        Slot(self.worker.id().index())
    }

    /// What it was doing at the last [`look`](Self::look).
    pub(super) fn last_seen(&self) -> Option<Doing> {
        self.last_look.map(|look| look.doing)
    }

    /// Finds out what it is doing. Its CPU time usually tells, and is far cheaper to read than `/proc`.
    pub(super) fn look(&mut self, now: Nanos) -> Doing {
        let stays_valid_for = |look: Look| match look.doing {
            Doing::Blocked => (look.at.saturating_sub(self.since) / 4).min(LONGEST_BETWEEN_LOOKS),
            Doing::Computing => 0,
        };
        if let Some(last) = self.last_look.filter(|&last| now <= last.at + stays_valid_for(last)) {
            return last.doing;
        }
        let tid = self.worker.debug_info.tid();
        let cpu_time = thread_state::cpu_time(tid);
        let used = self.last_look.map(|last| (cpu_time.saturating_sub(last.cpu_time), last));
        let doing = match used {
            _ if self.parking().is_asleep() => Doing::Computing,
            Some((0, last)) if last.doing == Doing::Blocked => Doing::Blocked,
            Some((used, last)) if 3 * used >= now - last.at => Doing::Computing,
            _ => {
                let has_run = || used.is_none_or(|(used, _)| used > 0);
                let is_runnable = ThreadState::of(tid).map_or_else(has_run, |it| it.is_runnable);
                if is_runnable { Doing::Computing } else { Doing::Blocked }
            }
        };
        self.last_look = Some(Look { at: now, cpu_time, doing });
        doing
    }

    /// Has the worker's next mail, and any event on its descriptors, wake the `monitor`, with this
    /// `key`. Returns false if the worker has no epoll set through which that could happen.
    pub(super) fn watch(&mut self, monitor: &Arc<Poller>, key: usize) -> bool {
        if self.nested.is_none()
            && let Some(own) = self.worker.driver.poller()
            && monitor.add(own.as_fd(), key, Interest::Read).is_ok()
        {
            self.nested = Some((Arc::clone(monitor), own));
        }
        self.nested.is_some().then(|| self.worker.mailbox.sleep.watch()).is_some()
    }

    pub(super) fn stop_watching(&mut self) {
        self.worker.mailbox.sleep.unwatch();
        self.nested.take().inspect(|(monitor, own)| _ = monitor.remove(own.as_fd()));
    }
}

impl Drop for LongTurn {
    fn drop(&mut self) {
        self.stop_watching();
        self.parking().resume();
        // A worker that has exited has no id.
        if let tid @ Tid(1..) = self.worker.debug_info.tid()
            && self.is_demoted
        {
            thread_state::set_urgency(
                tid,
                if self.is_spare { Urgency::Spare } else { Urgency::Usual },
            );
        }
    }
}
