//! Preemption: suspending an independent thread in the middle of a long turn, so that waiting work can run.
//!
//! ```text
//!  monitor --signal--> handler --switch--> runner --> the worker's `PreemptedQueue` --> a later turn
//! ```
//!
//! This file is the monitor's part. It signals a turn that has lasted for a *slice*, which is the setting `preempt_after`, if
//! other work waits. A signal can make a system call fail, so it sends one only to a thread that it has just seen running.

mod handler;

use std::mem;
use std::sync::Arc;

use arachne_policy::Class;
pub(crate) use handler::prepare;

use crate::context::WorkerId;
use crate::runner::Crew;
use crate::sched::{Activity, Assignment, Layout, Scheduler};
use crate::sys::affinity::Tid;
use crate::sys::clock::{self, MICROSECOND, MILLISECOND, NEVER, Nanos};
use crate::sys::thread_state::{StatFile, cpu_time};

/// A preemption takes about 10 µs, so with a shorter slice the CPU would do little else.
pub(crate) const SHORTEST_SLICE: Nanos = 50 * MICROSECOND;
/// After a long turn, the monitor looks once in each slice for this long. At other times it keeps its usual tick.
const ALERT_FOR: Nanos = 1000 * MILLISECOND;
/// A turn is left to takeover once it has ignored the signal, or lacked a standby, for this long.
const GIVE_UP_AFTER: Nanos = 5 * MILLISECOND;
/// Likewise once it has lasted this long, if the slice is longer still.
const LONGEST_WAIT_FOR_SLICE: Nanos = 100 * MILLISECOND;

pub(crate) struct Preempter {
    scheduler: Arc<Scheduler>,
    /// An entry for each worker, in the layout's order.
    watches: Vec<Watch>,
    alert_until: Nanos,
}

#[derive(Default)]
struct Watch {
    turn: Option<Turn>,
    /// The kernel thread that ran the worker's turns at the last look, and its CPU time then.
    last_look: Option<(Tid, Nanos)>,
    looked_at: Nanos,
    /// It is kept from turn to turn, since opening it takes longer than reading it.
    stat: Option<(Tid, StatFile)>,
}

/// A turn of an independent thread.
#[derive(Default)]
struct Turn {
    /// The time in the worker's status.
    since: Nanos,
    /// Only CPU time shows that a turn is long, since the kernel may have kept the runner waiting in a short one.
    used: Nanos,
    used_at_first_signal: Option<Nanos>,
    has_called_for_help: bool,
    is_left_to_takeover: bool,
}

impl Preempter {
    /// `None` if the runtime does not preempt.
    pub(crate) fn new(scheduler: &Arc<Scheduler>) -> Option<Preempter> {
        let new =
            |_| Preempter { scheduler: Arc::clone(scheduler), watches: Vec::new(), alert_until: 0 };
        scheduler.settings.preempt_after.map(new)
    }

    /// Whether a turn that computes on this worker will be preempted, and so needs no takeover.
    pub(crate) fn sees_to(&self, layout: &Layout, worker: WorkerId) -> bool {
        self.watches[layout.indexes[&worker]]
            .turn
            .as_ref()
            .is_some_and(|turn| !turn.is_left_to_takeover)
    }

    /// Returns the time by which it must be called again.
    pub(crate) fn check(&mut self, layout: &Layout, crews: &[Arc<Crew>], now: Nanos) -> Nanos {
        self.watches.resize_with(layout.assignments.len(), Watch::default);
        // It must know of a turn before that could be taken over.
        let (noticed_after, mut next) = (self.scheduler.takeover.threshold(), NEVER);
        for (index, (assignment, crew)) in layout.assignments.iter().zip(crews).enumerate() {
            let is_dedicated = layout.dedicated.contains(crew.shared.debug_info.class());
            let is_alert = now < self.alert_until && !assignment.serves.is_empty();
            let (watch, slice) = (&mut self.watches[index], crew.shared.preempted.slice());
            if is_dedicated
                || (!is_alert && !crew.shared.status.is_busy_for(noticed_after.min(slice / 4), now))
            {
                (watch.turn, watch.last_look) = (None, None);
            } else {
                watch.look(crew, now);
                let due = self.attend(index, layout, assignment, now);
                let is_alert = now < self.alert_until;
                next = next.min(
                    due.or(is_alert.then(|| clock::now().saturating_add(slice))).unwrap_or(NEVER),
                );
            }
        }
        next
    }

    /// Signals the worker's turn, if that is due. Returns when to look at it again, if not after a slice.
    fn attend(
        &mut self,
        index: usize,
        layout: &Layout,
        own: &Assignment,
        now: Nanos,
    ) -> Option<Nanos> {
        let (Watch { turn, last_look, stat, .. }, worker) =
            (&mut self.watches[index], &*own.worker);
        let (turn, (thread, _), queue) = (turn.as_mut()?, (*last_look)?, &worker.preempted);
        let (age, slice) = (now.saturating_sub(turn.since), queue.slice());
        turn.is_left_to_takeover = queue.is_full()
            || (LONGEST_WAIT_FOR_SLICE..slice).contains(&age)
            || turn.used_at_first_signal.is_some_and(|used| turn.used - used > GIVE_UP_AFTER);
        // Once the program is known to have long turns, it is not worth another look to be exact.
        if age < if now < self.alert_until { slice / 4 * 3 } else { slice } {
            return Some(turn.since.saturating_add(slice));
        } else if turn.used < slice / 4 {
            return Some(now + age / 4);
        }
        self.alert_until = now + ALERT_FOR;
        if queue.needs_standby() && !own.serves.is_empty() {
            self.scheduler.review_cores_soon();
        }
        let is_waited_for = worker.stealable.len() > 0
            || worker.status.waiting() > 0
            || worker.status.has_work_for_core()
            || queue.waits_for_turn(turn.since, now)
            || (own.serves.contains(Class::NORMAL) && !self.scheduler.queue.is_empty())
            || worker.has_mail()
            || worker.driver.has_events(now);
        if !is_waited_for || turn.is_left_to_takeover {
            return None;
        } else if !turn.has_called_for_help && self.scheduler.find_help(layout, worker.id()) {
            // Another core is better for both threads, so it gets the first chance.
            turn.has_called_for_help = true;
            return Some(now + slice / 2);
        }
        if stat.as_ref().is_none_or(|(of, _)| *of != thread) {
            *stat = StatFile::of(thread).map(|file| (thread, file));
        }
        if stat.as_ref().and_then(|(_, file)| file.is_runnable()) != Some(false) {
            turn.used_at_first_signal.get_or_insert(turn.used);
            if queue.has_room() {
                handler::send(thread, turn.since);
            }
        }
        None
    }
}

impl Watch {
    fn look(&mut self, crew: &Crew, now: Nanos) {
        let (worker, since) = (&*crew.shared, crew.shared.status.since());
        let thread = crew.holder().map(|it| it.running_thread()).filter(|tid| tid.0 != 0);
        let before = mem::replace(&mut self.last_look, thread.map(|tid| (tid, cpu_time(tid))));
        let gained = match (before, self.last_look) {
            (Some((earlier, from)), Some((thread, to))) if earlier == thread => {
                to.saturating_sub(from)
            }
            _ => 0,
        };
        let is_in_turn = matches!(worker.status.activity(), Activity::Busy | Activity::Background);
        self.turn = match self.turn.take() {
            _ if !is_in_turn || !worker.debug_info.runs_independent_thread() => None,
            Some(turn) if turn.since == since => Some(Turn { used: turn.used + gained, ..turn }),
            _ => {
                // The status may span several turns. After this, it changes as soon as the present one ends.
                worker.request_upkeep();
                let before_turn = since.saturating_sub(self.looked_at);
                Some(Turn { since, used: gained.saturating_sub(before_turn), ..Turn::default() })
            }
        };
        self.looked_at = now;
    }
}
