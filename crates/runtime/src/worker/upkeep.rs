//! What a worker does between turns: collect mail, poll its drivers and follow the layout.

use std::mem;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use arachne_arbiter::internal::Watch;
use arachne_policy::Class;

use super::Worker;
use crate::context::SchedFlags;
use crate::ops::wake;
use crate::sched::{Activity, BACKLOG, ClassSet, Mailbox, Phase, Turns, WorkerShared};
use crate::sys::clock;
use crate::sys::clock::Nanos;

/// What the layout last asked of this worker.
#[derive(Default)]
pub(super) struct Duty {
    pub(super) layout_version: u64,
    serves: ClassSet,
    /// Classes whose work must not skip the queue: those of low priority, and under a trace, all.
    queued_first: ClassSet,
    pub(super) has_core: bool,
    /// The program has no open core and could get one, so any normal work here should ask.
    asks_for_core: bool,
    has_helpers: bool,
    watch: Option<Watch>,
    /// Some worker waits for a stack, so this one keeps none that it is not using.
    pub(super) is_short_of_stacks: bool,
    /// The workers whose movable work could all run here. The monitor looks after the rest.
    pub(super) victims: Vec<Arc<WorkerShared>>,
    pub(super) trace: Option<Arc<Turns>>,
}

impl Duty {
    /// Whether such work belongs here, and may run as it arrives.
    #[inline(always)]
    pub(super) fn runs_promptly(&self, flags: SchedFlags) -> bool {
        let belongs = flags.has(SchedFlags::BOUND) || self.serves.contains(flags.class());
        belongs && !self.queued_first.contains(flags.class())
    }
}

impl Worker<'_> {
    /// Returns false if the runtime has stopped.
    #[inline(never)]
    pub(super) fn upkeep_between_turns(&mut self, holds_one: bool) -> bool {
        if !holds_one && self.local().normal.is_empty() {
            // The search for work is next, and it does the same.
            return true;
        }
        let now = clock::now();
        if !self.upkeep(now) {
            return false;
        }
        self.poll_sockets_while_busy(now);
        self.worker.upkeep_at.store(self.turns + self.meter.next_stride(now), Relaxed);
        self.enter(Activity::Busy, now, holds_one);
        let mut local = self.local();
        if self.duty.has_helpers && local.normal.movable_len() >= BACKLOG {
            local.refresh_layout();
            self.scheduler.call_for_help(&local.layout, Class::NORMAL, now);
        }
        true
    }

    /// Returns false if the runtime has stopped.
    #[inline(always)]
    pub(super) fn upkeep(&mut self, now: Nanos) -> bool {
        if self.has_orders() {
            self.follow_orders();
        }
        self.collect_mail();
        self.poll_drivers(now);
        !self.scheduler.is_in(Phase::Stopped)
    }

    /// The poll hook. A source of wake-ups is polled here and gives its next deadline below, and
    /// is then served alike by a busy worker, a spinning one and a sleeping one.
    #[inline(always)]
    fn poll_drivers(&mut self, now: Nanos) {
        self.worker.timers.fire(now, &mut self.sockets.buffers.wakers);
        if self.starved.next_retry() <= now {
            self.retry_starved(now);
        }
        if self.fibers.next_trim() <= now {
            self.fibers.trim(now);
        }
    }

    pub(super) fn next_deadline(&self) -> Nanos {
        self.worker
            .timers
            .next_deadline()
            .min(self.starved.next_retry())
            .min(self.fibers.next_trim())
    }

    #[inline(always)]
    pub(super) fn collect_mail(&mut self) {
        self.worker.claim_lanes(&mut self.lanes);
        for lane in &mut self.lanes {
            lane.take_all(&mut self.messages);
        }
        if !self.messages.is_empty() || !self.worker.mailbox.is_empty() {
            self.file_mail();
        }
    }

    #[inline(never)]
    fn file_mail(&mut self) {
        let mut local = self.local();
        self.messages.drain(..).for_each(|message| local.receive(message));
        if !self.worker.mailbox.is_empty() {
            // Lanes left to fill during a long walk would overflow, and make the next one longer.
            let mut empty_lanes =
                || self.lanes.iter_mut().for_each(|lane| lane.take_all(&mut self.messages));
            self.worker.mailbox.pinned.take_all_pausing(&mut self.runnables, &mut empty_lanes);
            self.worker.mailbox.movable.take_all_pausing(&mut self.runnables, &mut empty_lanes);
            self.runnables.drain(..).for_each(|runnable| local.admit(runnable));
            self.messages.drain(..).for_each(|message| local.receive(message));
        }
        self.worker.status.set_waiting(local.normal.len().saturating_sub(1));
    }

    #[inline(always)]
    pub(super) fn has_orders(&self) -> bool {
        self.scheduler.layout_version() != self.duty.layout_version
            || self.worker.summoned.load(Relaxed)
            || self.duty.watch.as_ref().is_some_and(Watch::has_news)
            || !self.local().undeliverable.is_empty()
    }

    #[cold]
    fn follow_orders(&mut self) {
        if self.worker.summoned.swap(false, Relaxed) {
            self.scheduler.report_backlog(Some(self.worker_id));
        }
        self.follow_layout();
        if self.duty.watch.as_mut().is_some_and(Watch::take_news) {
            self.scheduler.control().inspect(|control| control.hear_arbiter());
            self.follow_layout();
        }
        self.cancel_undeliverable();
        if self.duty.is_short_of_stacks {
            self.share_stacks();
        }
    }

    fn follow_layout(&mut self) {
        let mut local = self.local();
        let served = self.duty.serves;
        local.refresh_layout();
        let layout = &local.layout;
        let has_core =
            layout.assignment(self.worker_id).is_some_and(|assignment| assignment.core.is_some());
        let watch =
            layout.assignment(self.worker_id).and_then(|assignment| assignment.watch.as_ref());
        let victims = layout.assignments.iter().filter(|assignment| {
            assignment.worker.worker_id() != self.worker_id
                && !assignment.serves.is_empty()
                && local.serves().covers(assignment.serves)
        });
        let trace = self.scheduler.recording_of(&self.worker);
        self.meter.dedicated = layout.dedicated;
        self.duty = Duty {
            layout_version: local.layout_version,
            serves: local.serves(),
            queued_first: if trace.is_some() { ClassSet::ALL } else { layout.low_priority },
            has_core,
            // The same watch remembers what it has seen.
            watch: self
                .duty
                .watch
                .take()
                .filter(|old| Some(old) == watch)
                .or_else(|| watch.cloned()),
            is_short_of_stacks: self.scheduler.is_short_of_stacks(),
            asks_for_core: !has_core && layout.core_requester.is_some() && !layout.has_open_core(),
            has_helpers: layout.assignments.len() > 1,
            victims: victims.map(|assignment| Arc::clone(&assignment.worker)).collect(),
            trace,
        };
        if !local.serves().covers(served) {
            while let Some(runnable) =
                local.normal.pop_movable().or_else(|| local.low.pop_movable())
            {
                self.runnables.push(runnable);
            }
            self.runnables.drain(..).for_each(|runnable| local.admit(runnable));
        }
    }

    pub(super) fn cancel_undeliverable(&mut self) {
        let undeliverable = mem::take(&mut self.local().undeliverable);
        undeliverable
            .into_iter()
            .for_each(|(to, runnable)| wake::cancel_for(Mailbox::at(to), runnable));
    }

    /// Closes the meter's period and opens one of `activity`. `holds_one` says that some runnable
    /// work is in hand and not in the queue.
    #[inline(always)]
    pub(super) fn enter(&mut self, activity: Activity, now: Nanos, holds_one: bool) {
        self.worker.counters.turns.set(self.turns);
        self.meter.enter(activity, now, &self.local().normal, holds_one, &self.worker);
        if activity != Activity::Idle && (self.has_slept || self.duty.asks_for_core) {
            self.announce_work(activity);
        }
    }

    #[cold]
    fn announce_work(&mut self, activity: Activity) {
        if activity == Activity::Busy && mem::take(&mut self.duty.asks_for_core) {
            self.scheduler.report_backlog(Some(self.worker_id));
        }
        if mem::take(&mut self.has_slept) {
            self.scheduler.wake_monitor();
        }
    }
}
