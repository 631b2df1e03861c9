//! When a worker goes back to the threads that it has preempted.

use super::{Step, Worker};
use crate::context::{Level, Runnable, SchedFlags};
use crate::queue::Preempted;
use crate::sched::{Activity, WorkerShared};
use crate::sys::clock::Nanos;

impl Worker {
    /// Queues the thread of the turn that has just ended. Fails if there is no room.
    pub(crate) fn queue_preempted(&mut self, thread: Runnable, now: Nanos) -> Result<(), Runnable> {
        let (classes, flags) = (self.layout.classes, thread.flags());
        let level = if classes.is_background(flags) { Level::Low } else { classes.level_of(flags) };
        let time_at_front = self.shared.preempted.time_at_front(self.meter.now(), now).unwrap_or(0);
        self.shared.preempted.push(Preempted { thread, level, time_at_front }, now)?;
        self.shared.request_upkeep();
        self.call_for_help();
        Ok(())
    }

    /// Ends an upkeep with a turn for the oldest, if it is owed one or there is no fresh work.
    pub(super) fn resume_preempted(&mut self, now: Nanos) -> Option<Step> {
        let queue = &self.shared.preempted;
        (queue.len() > 0 && (!self.has_work() || queue.is_owed_a_turn(now)))
            .then(|| self.resume_oldest(now))?
    }

    /// It takes the thread last, since the rest may allocate.
    #[cold]
    fn resume_oldest(&mut self, now: Nanos) -> Option<Step> {
        let (id, flags) = self.shared.preempted.front()?;
        let is_background = self.layout.classes.is_background(flags);
        self.idle.interrupt();
        if let Some(yielded) = self.yielded.take() {
            self.admit(yielded);
        }
        self.enter_taking(
            0,
            if is_background { Activity::Background } else { Activity::Busy },
            now,
        );
        self.shared.request_upkeep();
        if let Some(trace) = &self.trace {
            trace.record(id.snapshot());
        }
        self.shared.preempted.pop(now).map(Step::Turn)
    }

    /// Returns whether it has moved one of the victim's to this worker's queue.
    pub(super) fn steal_preempted(&mut self, victim: &WorkerShared, now: Nanos) -> bool {
        let serves = self.layout.classes.serves;
        let may_move = |it: SchedFlags| !it.has(SchedFlags::BOUND) && serves.contains(it.class());
        let is_stolen = victim.preempted.len() > 0
            && self.shared.preempted.steal(&victim.preempted, now, may_move);
        self.shared.counters.stolen.add(is_stolen.into());
        is_stolen
    }
}
