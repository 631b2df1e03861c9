//! What the monitor does about workers that are stuck in a long turn.
//!
//! It does such a worker's upkeep, and moves the waiting work to the cheapest place that will do:
//!
//! 1. Another worker that is free.
//! 2. A new core, if the policy asks for one.
//! 3. A spare, which takes over the stuck worker's place until the turn ends.
//!
//! With takeover on, it then watches the worker's mail and descriptors, so that later work moves at
//! once, and not at the next tick.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::Controller;
use super::long_jobs::LongJobs;
use super::long_turn::{Doing, LongTurn};
use super::rescue::{Rescue, forward_late_threads, forward_mail, keep_back_pressure};
use super::spares::NoSpare;
use crate::inspect::TakeoverLog;
use crate::ops::wake;
use crate::sched::{
    Activity, Assignment, BACKLOG, CoreControl, Layout, NAP, Scheduler, StuckFor, WorkerShared,
};
use crate::sys::clock::{MICROSECOND, MILLISECOND, NEVER, Nanos};
use crate::sys::poller::Poller;
use crate::sys::thread_state;
use crate::worker::Rescuer;

/// Every stuck worker is attended to this often, in case of work that woke nobody.
const SWEEP_PERIOD: Nanos = MILLISECOND;
/// One takeover makes others likely, so for this long after it the monitor ticks at every sweep.
const ALERT_FOR: Nanos = 1000 * MILLISECOND;
/// An old status may span several turns, or a time when the whole process was stopped. So where a
/// short delay does not matter, the worker first gets this long to do the upkeep that it was asked for.
const GRACE: Nanos = 100 * MICROSECOND;
/// After this many events in a row that freed no movable work, a worker is not watched until the next
/// sweep. They are probably for its bound threads.
const MAX_IDLE_EVENTS: u8 = 4;
/// The search for a started thread visits all waiting work, so it is made only this often.
const SEARCH_PERIOD: Nanos = 5 * MILLISECOND;
/// The limit on long jobs that compute is twice the number of cores, but at least this.
const MIN_COMPUTING_LIMIT: usize = 8;

pub(super) struct StuckWorkers {
    scheduler: Arc<Scheduler>,
    poller: Arc<Poller>,
    /// These two have an entry for each worker, in the layout's order.
    turns: Vec<Option<LongTurn>>,
    idle_events: Vec<u8>,
    rescuer: Rescuer,
    long_jobs: LongJobs,
    log: TakeoverLog,
    checked_at: Nanos,
    swept_at: Nanos,
    searched_at: Nanos,
    alert_until: Nanos,
}

/// What stays the same during one check.
#[derive(Clone, Copy)]
struct Check<'a> {
    /// `None` if it is locked. A worker may be stuck inside the policy.
    controller: Option<&'a Controller>,
    after: Nanos,
    limit: StuckFor,
    now: Nanos,
}

impl StuckWorkers {
    /// The monitor sleeps in `poller`.
    pub(super) fn new(scheduler: &Arc<Scheduler>, poller: &Arc<Poller>) -> StuckWorkers {
        StuckWorkers {
            scheduler: Arc::clone(scheduler),
            poller: Arc::clone(poller),
            turns: Vec::new(),
            idle_events: Vec::new(),
            rescuer: Rescuer::default(),
            long_jobs: LongJobs::default(),
            log: TakeoverLog::default(),
            checked_at: 0,
            swept_at: 0,
            searched_at: 0,
            alert_until: 0,
        }
    }

    /// Whether the worker at this index was last seen asleep in the kernel, in a long turn.
    pub(super) fn is_blocked(&self, index: usize) -> bool {
        self.turns.get(index).and_then(Option::as_ref).and_then(LongTurn::last_seen)
            == Some(Doing::Blocked)
    }

    /// `events` has the indexes of the watched workers that have woken the monitor. Returns the time by
    /// which it must be called again.
    pub(super) fn check(
        &mut self,
        controller: Option<&Controller>,
        events: &[usize],
        now: Nanos,
    ) -> Nanos {
        if self.scheduler.settings.simulation.is_some() {
            // A rescue would make the order of its turns depend on the time.
            return NEVER;
        }
        let (layout, after) = (self.scheduler.layout(), self.scheduler.takeover.after());
        let check =
            Check { controller, after, limit: StuckFor(after.min(StuckFor::RESCUE.0)), now };
        let is_sweep = after == NEVER || now >= self.swept_at + SWEEP_PERIOD;
        self.swept_at = if is_sweep { now } else { self.swept_at };
        let mut next = NEVER;
        self.grow_to(&layout);
        for (index, worker) in layout.workers().enumerate() {
            let since = worker.status.since();
            self.turns[index].take_if(|turn| !worker.status.is_in_period(turn.since));
            if worker.is_retired() {
                forward_mail(worker, &layout, &mut self.rescuer);
            } else if !worker.status.is_stuck(now, check.limit) {
                worker.status.set_displaced(0);
            } else if after == NEVER || layout.dedicated.contains(worker.debug_info.class()) {
                is_sweep.then(|| self.rescue(index, false, check));
            } else {
                let turn = self.turns[index]
                    .get_or_insert_with(|| LongTurn::new(&layout.assignments[index], since, now));
                let is_fresh = is_sweep || turn.noticed_at == now;
                if turn.noticed_at == now && self.scheduler.takeover.is_full() {
                    turn.presume_computing();
                }
                self.idle_events[index] *= u8::from(!is_fresh);
                next = next.min(self.attend(index, is_fresh, events.contains(&index), check));
            }
        }
        self.checked_at = now;

        let (layout, may_park) = (self.scheduler.layout(), self.scheduler.takeover.is_full());
        self.grow_to(&layout);
        self.long_jobs.share_cpus(&layout, &mut self.turns, may_park, now);
        if self.long_jobs.are_competing() {
            self.alert_until = now + ALERT_FOR;
        }
        if now >= self.alert_until {
            return next;
        }
        keep_back_pressure(&layout);
        next.min(self.swept_at + SWEEP_PERIOD)
    }

    fn grow_to(&mut self, layout: &Layout) {
        self.turns.resize_with(layout.assignments.len(), || None);
        self.idle_events.resize(layout.assignments.len(), 0);
    }

    fn turn(&mut self, index: usize) -> &mut LongTurn {
        self.turns[index].as_mut().expect("the worker is stuck")
    }

    /// Rescues a watched worker's work, if there is a reason to. Returns when it is next due.
    fn attend(&mut self, index: usize, is_fresh: bool, has_event: bool, check: Check<'_>) -> Nanos {
        let (Check { after, now, .. }, checked_at) = (check, self.checked_at);
        let is_full = self.scheduler.takeover.is_full();
        let is_serving = !self.scheduler.layout().assignments[index].serves.is_empty();
        let turn = self.turn(index);
        let grace = if after > StuckFor::RESCUE.0 { GRACE } else { 0 };
        let takeover_at = turn.since.saturating_add(after).max(turn.noticed_at + grace);
        let worker = Arc::clone(&turn.worker);
        let mut next = if takeover_at > now { takeover_at } else { NEVER };
        if is_full && is_serving && turn.look(now) == Doing::Computing {
            // If an event woke the monitor just after it had run, the kernel would leave it waiting behind
            // the job for milliseconds. So until its takeover, the worker is polled and not watched.
            turn.stop_watching();
            self.rescue(index, takeover_at <= now, check);
            if self.scheduler.layout().assignments[index].serves.is_empty() {
                return self.watch(index, true, check);
            }
            return next.min(now + after.clamp(NAP, SWEEP_PERIOD));
        }
        let has_come_due =
            (checked_at + 1..=now).contains(&takeover_at) || worker.driver.next_deadline() <= now;
        if is_fresh || has_event || has_come_due || worker.has_movable_work() {
            worker.mailbox.sleep.unwatch();
            let has_moved = self.rescue(index, takeover_at <= now, check);
            let idle_events = &mut self.idle_events[index];
            *idle_events = if has_moved { 0 } else { idle_events.saturating_add(has_event.into()) };
            next = next.min(self.watch(index, has_moved, check));
        }
        next.min(worker.driver.next_deadline().max(now + GRACE / 4))
    }

    /// Watches a worker that has just been rescued. Returns when it is due even without an event.
    fn watch(
        &mut self,
        index: usize,
        has_moved: bool,
        Check { after, now, .. }: Check<'_>,
    ) -> Nanos {
        let (poller, is_noisy) =
            (Arc::clone(&self.poller), self.idle_events[index] >= MAX_IDLE_EVENTS);
        let turn = self.turn(index);
        if is_noisy || !turn.watch(&poller, index) {
            turn.stop_watching();
            now + SWEEP_PERIOD
        } else if turn.worker.has_lane_mail() || turn.worker.has_movable_work() {
            // It came just before the watch began, or else it has nowhere to go yet.
            if has_moved { now } else { now + after.clamp(GRACE, SWEEP_PERIOD) }
        } else {
            NEVER
        }
    }

    /// Does a stuck worker's upkeep, and finds a place for its movable work. Returns whether any moved.
    fn rescue(&mut self, index: usize, may_take_over: bool, check: Check<'_>) -> bool {
        let Check { limit, now, .. } = check;
        let mut layout = self.scheduler.layout();
        let worker = Arc::clone(&layout.assignments[index].worker);
        if let Some(controller) =
            check.controller.filter(|_| layout.assignments[index].watch.is_some())
        {
            controller.poll_arbiter();
        }
        self.rescuer.do_upkeep_for(&worker, now);
        if layout.assignments[index].is_lent {
            forward_late_threads(&worker, &layout);
        }
        worker.mailbox.spend_budget();
        self.offer_half(index, rescue_of(&layout, index, limit, now));
        if let Some(controller) = check.controller {
            if worker.needs_help() && !rescue_of(&layout, index, limit, now).has_helpers(|_| true) {
                controller.report_backlog(None);
                if !self.scheduler.layout().has_open_core() {
                    controller.replace_fallback_worker(now);
                }
            }
            if may_take_over {
                self.take_over_if_needed(index, controller, check);
            }
        }
        layout = self.scheduler.layout();
        rescue_of(&layout, index, limit, now).move_work(&mut self.rescuer)
    }

    /// Makes the half of a join into waiting work, if a CPU is free for it. While all are computing, the
    /// halves are best left where they are.
    fn offer_half(&mut self, index: usize, rescue: Rescue<'_>) {
        let mailbox = rescue.stuck.worker.mailbox;
        let mut is_blocked =
            || self.turns[index].as_mut().is_some_and(|it| it.look(rescue.now) == Doing::Blocked);
        if mailbox.forks.has_any() && (rescue.has_helpers(is_idle) || is_blocked()) {
            mailbox.forks.steal().into_iter().for_each(|thread| wake::post(mailbox, thread));
        }
    }

    fn take_over_if_needed(&mut self, index: usize, controller: &Controller, check: Check<'_>) {
        let (Check { limit, now, .. }, mut layout) = (check, self.scheduler.layout());
        let mut is_needed = self.needs_spare(index, rescue_of(&layout, index, limit, now));
        if is_needed && layout.core_requester.is_some() {
            // A new core comes first, wherever the work is waiting.
            controller.request_core();
            layout = self.scheduler.layout();
            is_needed = self.needs_spare(index, rescue_of(&layout, index, limit, now));
        }
        if is_needed {
            self.take_over(index, rescue_of(&layout, index, limit, now), controller);
        }
    }

    /// Whether work is waiting that no other worker will get to soon, and a spare would.
    fn needs_spare(&mut self, index: usize, rescue: Rescue<'_>) -> bool {
        if rescue.stuck.serves.is_empty() {
            return false;
        }
        let (own, peers) = (rescue.stuck.worker.movable_waiting(), rescue.backlog_of_peers());
        if own + peers == 0 || rescue.has_helpers(is_idle) {
            return false;
        }
        // A spare would wait for a CPU too, and the work that moved to it would lose its age.
        if !self.scheduler.takeover.is_full() && self.turn(index).may_be_descheduled(rescue.now) {
            return false;
        }
        // What a spare has not run by the end of the turn rejoins the queue at the back.
        if self.scheduler.takeover.backs_off.load(Relaxed)
            && !rescue.outlasts_queue_of(&rescue.stuck.worker)
            && self.turn(index).look(rescue.now) != Doing::Blocked
        {
            return false;
        }
        // If the helpers are busy and the job is computing, a spare adds no CPU. It can only take one
        // from the job, which the full form allows. If it is blocked, another core comes first.
        !rescue.has_helpers(|_| true)
            || (self.scheduler.takeover.is_full() && own + peers >= BACKLOG)
            || (rescue.layout.core_requester.is_none()
                && self.turn(index).look(rescue.now) == Doing::Blocked)
    }

    fn take_over(&mut self, index: usize, rescue: Rescue<'_>, controller: &Controller) {
        let (worker, now) = (&rescue.stuck.worker, rescue.now);
        let culprit = worker.debug_info.snapshot();
        let limit = MIN_COMPUTING_LIMIT.max(2 * rescue.layout.shared_cpus());
        let is_long_job = |(it, turn): &(&Assignment, &Option<LongTurn>)| {
            it.serves.is_empty()
                && turn.as_ref().is_some_and(|it| it.last_seen() != Some(Doing::Blocked))
        };
        let computing =
            rescue.layout.assignments.iter().zip(&self.turns).filter(is_long_job).count();
        let mut outcome = if computing >= limit && self.turn(index).look(now) == Doing::Computing {
            Err(NoSpare::TooManyComputing(limit))
        } else {
            // The job is parked first, or it might preempt the monitor half way through.
            if self.scheduler.takeover.is_full()
                && computing + rescue.layout.serving().len() >= rescue.layout.shared_cpus()
            {
                self.turn(index).park();
                thread_state::step_aside();
            }
            controller.take_over(worker.id(), false, now)
        };
        if let Err(at_cap @ NoSpare::AtCap(_)) = &outcome
            && self.may_be_deadlocked(index, rescue)
        {
            // Other work is still refused, though there may never be a check that finds only that.
            self.log.refused(&self.scheduler, at_cap, now);
            outcome = controller.take_over(worker.id(), true, now);
        }
        self.alert_until = now + ALERT_FOR;
        match outcome {
            Ok(()) => {
                self.scheduler.takeover.count.fetch_add(1, Relaxed);
                let length = now.saturating_sub(self.turn(index).since);
                self.log.taken_over(&self.scheduler, worker, culprit, length, now);
            }
            Err(reason) => self.log.refused(&self.scheduler, &reason, now),
        }
    }

    /// Whether this worker is blocked, no other can help, and a started thread is waiting. That
    /// thread may hold the lock that the workers are blocked on, so it is put first.
    fn may_be_deadlocked(&mut self, index: usize, rescue: Rescue<'_>) -> bool {
        let is_due =
            rescue.now >= self.searched_at + SEARCH_PERIOD || rescue.now == self.searched_at;
        if !is_due
            || rescue.has_helpers(|_| true)
            || self.turn(index).look(rescue.now) != Doing::Blocked
        {
            return false;
        }
        let has_started = rescue.promote_started_threads(&mut self.rescuer);
        self.searched_at = if has_started { self.searched_at } else { rescue.now };
        has_started
    }
}

fn is_idle(worker: &WorkerShared) -> bool {
    worker.status.activity() == Activity::Idle
}

fn rescue_of(layout: &Layout, index: usize, limit: StuckFor, now: Nanos) -> Rescue<'_> {
    Rescue { layout, stuck: &layout.assignments[index], limit, now }
}
