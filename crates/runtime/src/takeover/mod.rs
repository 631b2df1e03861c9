//! What the monitor does about a worker that is in a long turn. For the work that waits behind it, it takes the
//! cheapest of these steps that will do:
//!
//! 1. It spends the turn's budget, so that its next call which could wait yields.
//! 2. It wakes an idle worker to steal, or has the runtime ask for another core.
//! 3. If the runtime [preempts](crate::preempt), it suspends the thread.
//! 4. It passes the whole worker to a spare. The turn goes on without it, and nobody looks at that turn again.

mod log;
mod long_turn;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use arachne_policy::Class;
use log::TakeoverLog;
use long_turn::{Doing, LongTurn};

use crate::ops::budget;
use crate::preempt::Preempter;
use crate::runner::Crew;
use crate::sched::{Activity, Assignment, LONG_TURN, Layout, Scheduler};
use crate::sys::clock::{MILLISECOND, NEVER, Nanos};
use crate::worker::Runner;

/// One long turn makes others likely, so for this long after it the monitor looks as soon as any turn could be long.
const ALERT_FOR: Nanos = 100 * MILLISECOND;
/// The monitor looks at a long turn ever more rarely, down to this.
const LONGEST_BETWEEN_LOOKS: Nanos = MILLISECOND;
/// A spare adds no CPU. So a turn that computes may use this much first, while another worker or a new core can take the
/// waiting work, or while long turns are using all the CPUs.
const PATIENT_ALLOWANCE: Nanos = 5 * MILLISECOND;
/// Shedding cannot measure the kernel's queue for the CPUs. So in a runtime that sheds, a turn may use this much for each turn
/// that is computing on a CPU already.
const ALLOWANCE_WHEN_SHEDDING: Nanos = 100 * MILLISECOND;
/// A turn that has slept in the kernel for this long is taken over even if nothing waits, so that the monitor can sleep too.
const LONGEST_WATCHED_SLEEP: Nanos = 250 * MILLISECOND;

pub(crate) struct LongTurns {
    scheduler: Arc<Scheduler>,
    /// An entry for each worker, in the layout's order.
    turns: Vec<Option<LongTurn>>,
    preempter: Option<Preempter>,
    log: TakeoverLog,
    alert_until: Nanos,
    /// The runners that have been taken over, for the caller to take.
    pub(crate) taken_over: Vec<Arc<Runner>>,
}

/// What stays the same during one check.
#[derive(Clone, Copy)]
struct Tick<'a> {
    layout: &'a Layout,
    /// Work waits somewhere in the runtime.
    has_backlog: bool,
    now: Nanos,
}

impl LongTurns {
    pub(crate) fn new(scheduler: &Arc<Scheduler>) -> LongTurns {
        let (turns, log, taken_over) = Default::default();
        let (preempter, scheduler) = (Preempter::new(scheduler), Arc::clone(scheduler));
        LongTurns { scheduler, turns, preempter, log, alert_until: 0, taken_over }
    }

    /// Returns the time by which it must be called again.
    pub(crate) fn check(&mut self, layout: &Layout, crews: &[Arc<Crew>], now: Nanos) -> Nanos {
        if self.scheduler.settings.simulation.is_some() {
            // The order of its turns must not depend on the time.
            return NEVER;
        }
        self.turns.resize_with(layout.assignments.len(), || None);
        let has_backlog =
            !self.scheduler.queue.is_empty() || layout.serving().any(|it| it.worker.waiting() > 0);
        let threshold = self.scheduler.takeover.threshold();
        let period = threshold.min(LONG_TURN);
        let mut next = self.preempter.as_mut().map_or(NEVER, |it| it.check(layout, crews, now));
        for (index, (assignment, crew)) in layout.assignments.iter().zip(crews).enumerate() {
            let (status, earlier) = (&crew.shared.status, self.turns[index].take());
            if !status.is_busy_for(period, now) {
                if now < self.alert_until && !assignment.serves.is_empty() {
                    let began =
                        if status.activity() == Activity::Idle { now } else { status.since() };
                    next = next.min(began + period);
                }
                continue;
            }
            let turn = earlier.filter(|turn| status.is_in_period(turn.since));
            let Some(mut turn) = turn.or_else(|| LongTurn::notice(crew, assignment)) else {
                continue;
            };
            let pause = (status.age(now) / 4).max(period / 2).min(LONGEST_BETWEEN_LOOKS);
            next = next.min(now + pause);
            if !self.attend(&mut turn, crew, Tick { layout, has_backlog, now }, assignment) {
                self.turns[index] = Some(turn);
            } else {
                // The next turn may well be long too.
                next = next.min(now + period);
            }
        }
        next
    }

    /// Finds help for the work that waits behind `turn`. Returns whether it has taken the worker over.
    fn attend(
        &mut self,
        turn: &mut LongTurn,
        crew: &Arc<Crew>,
        tick: Tick<'_>,
        own: &Assignment,
    ) -> bool {
        let (scheduler, worker, Tick { layout, now, .. }) = (&self.scheduler, &*own.worker, tick);
        // The status may span several turns, so the present one gets the chance to end the period.
        worker.request_upkeep();
        budget::spend(&turn.runner);
        let has_halves = worker.mailbox.forks.has_any();
        let has_movable = worker.needs_help()
            || worker.driver.has_events(now)
            || (own.serves.contains(Class::NORMAL) && !scheduler.queue.is_empty());
        if has_movable || has_halves {
            scheduler.find_help(layout, worker.id());
        }
        if turn.has_news_from_arbiter() || (has_movable && !layout.has_open_core()) {
            scheduler.review_cores_soon();
        }
        let is_exclusive = layout.dedicated.contains(worker.debug_info.class());
        if is_exclusive || now.saturating_sub(turn.since) < scheduler.takeover.threshold() {
            return false;
        }
        let (is_waited_for, doing) =
            (has_movable || worker.status.has_work_for_core(), turn.look(now));
        // The monitor cannot see whose light threads are queued.
        let may_be_waited_for = is_waited_for || crew.has_idle_home();
        let is_due = match doing {
            // Its CPU is idle, so work anywhere is reason enough, and so is work that may come unseen.
            Doing::Sleeping { since } => {
                may_be_waited_for
                    || has_halves
                    || tick.has_backlog
                    || worker.driver.reactor().is_awaited()
                    || now - since >= LONGEST_WATCHED_SLEEP
            }
            Doing::Computing { used } => {
                may_be_waited_for
                    && !self.preempter.as_ref().is_some_and(|it| it.sees_to(layout, worker.id()))
                    && used >= self.allowance(tick, own)
            }
        };
        is_due && self.take_over(turn, crew, doing, is_waited_for, now)
    }

    /// How much CPU time a turn that computes may use once it has been noticed. Only that counts, since the kernel may have
    /// kept the runner waiting in a short turn.
    fn allowance(&self, Tick { layout, now, .. }: Tick<'_>, stuck: &Assignment) -> Nanos {
        let Scheduler { takeover, settings, .. } = &*self.scheduler;
        let is_stuck = |it: &Assignment| it.worker.status.is_busy_for(LONG_TURN, now);
        let has_helper = layout.core_requester.is_some()
            || layout.serving().any(|it| {
                it.worker != stuck.worker && it.serves.overlaps(stuck.serves) && !is_stuck(it)
            });
        let cpus_in_use =
            takeover.computing.load(Relaxed) + layout.serving().filter(|it| is_stuck(it)).count();
        let crowding = takeover.crowding(layout) as Nanos;
        if crowding > 0 && settings.shed_above.is_some() {
            crowding * ALLOWANCE_WHEN_SHEDDING
        } else if has_helper || crowding > 0 || cpus_in_use >= layout.usable_cpus {
            PATIENT_ALLOWANCE
        } else {
            takeover.threshold().min(LONG_TURN) / 4
        }
    }

    fn take_over(
        &mut self,
        turn: &LongTurn,
        crew: &Arc<Crew>,
        doing: Doing,
        is_waited_for: bool,
        now: Nanos,
    ) -> bool {
        let (scheduler, culprit) = (&self.scheduler, crew.shared.debug_info.culprit());
        match crew.take_over(turn.since, matches!(doing, Doing::Computing { .. })) {
            Ok(true) => {}
            Ok(false) => return false,
            Err(error) => {
                self.log.refused(scheduler, error, now);
                return false;
            }
        }
        scheduler.record_takeover(&crew.shared, culprit.site);
        self.taken_over.push(Arc::clone(&turn.runner));
        if is_waited_for {
            self.alert_until = now + ALERT_FOR;
            self.log.taken_over(scheduler, culprit, now.saturating_sub(turn.since), now);
        }
        true
    }
}
