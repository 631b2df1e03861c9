//! Preemption: suspending an independent thread in the middle of a long turn, so that waiting work can run.
//!
//! ```text
//!  monitor --signal--> handler --switch--> runner --> the worker's `PreemptedQueue` --> a later turn
//! ```
//!
//! This file is the monitor's part. It signals a turn that has lasted for a *slice*, which is the setting `preempt_after`, if
//! other work waits. A signal can make a system call fail, so it sends one only to a thread that it has just seen running.

mod handler;

use std::sync::Arc;

use arachne_policy::Class;
pub(crate) use handler::unblock_signal;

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
/// A turn is left to takeover once it has ignored the signal for this long.
const GIVE_UP_AFTER: Nanos = 2 * MILLISECOND;
/// Likewise once it has lasted this long, if the slice is longer still.
const LONGEST_WAIT_FOR_SLICE: Nanos = 100 * MILLISECOND;

pub(crate) struct Preempter {
    scheduler: Arc<Scheduler>,
    slice: Nanos,
    /// An entry for each worker, in the layout's order.
    watches: Vec<Watch>,
    alert_until: Nanos,
}

#[derive(Default)]
struct Watch {
    turn: Option<Turn>,
    /// It is kept from turn to turn, since opening it takes longer than reading it.
    stat: Option<(Tid, StatFile)>,
}

/// A turn of an independent thread.
struct Turn {
    /// The time in the worker's status.
    since: Nanos,
    thread: Tid,
    /// The thread's CPU time at the first look.
    cpu_time: Nanos,
    has_called_for_help: bool,
    /// The same, at the first signal.
    signalled_at: Option<Nanos>,
    is_left_to_takeover: bool,
}

impl Preempter {
    /// `None` if the runtime does not preempt.
    pub(crate) fn new(scheduler: &Arc<Scheduler>) -> Option<Preempter> {
        let (slice, scheduler) = (scheduler.settings.preempt_after?, Arc::clone(scheduler));
        Some(Preempter { scheduler, slice, watches: Vec::new(), alert_until: 0 })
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
        let mut next = NEVER;
        for (index, (assignment, crew)) in layout.assignments.iter().zip(crews).enumerate() {
            self.watches[index].turn = self.present_turn(index, layout, crew, now);
            let due = self.attend(index, layout, assignment, now);
            if !assignment.serves.is_empty() || due.is_some() {
                crew.add_standby();
            }
            next = next.min(due.unwrap_or(NEVER));
        }
        // Shortly after a preemption, the worker begins the turn that the next look is for.
        if now < self.alert_until {
            next.min(clock::now().saturating_add(self.slice))
        } else {
            next
        }
    }

    fn present_turn(
        &mut self,
        index: usize,
        layout: &Layout,
        crew: &Crew,
        now: Nanos,
    ) -> Option<Turn> {
        let (worker, since) = (&*crew.shared, crew.shared.status.since());
        let is_independent =
            matches!(worker.status.activity(), Activity::Busy | Activity::Background)
                && worker.debug_info.runs_independent_thread();
        if !is_independent || layout.dedicated.contains(worker.debug_info.class()) {
            return None;
        } else if let Some(turn) = self.watches[index].turn.take_if(|turn| turn.since == since) {
            return Some(turn);
        } else if now >= self.alert_until && now.saturating_sub(since) < self.slice / 4 {
            return None;
        }
        // The status may span several turns. After this, it changes as soon as the present one ends.
        worker.request_upkeep();
        let thread = crew.holder().map(|it| it.running_thread()).filter(|tid| tid.0 != 0)?;
        let (has_called_for_help, signalled_at, is_left_to_takeover) = Default::default();
        let cpu_time = cpu_time(thread);
        Some(Turn {
            since,
            thread,
            cpu_time,
            has_called_for_help,
            signalled_at,
            is_left_to_takeover,
        })
    }

    /// Signals the worker's turn, if that is due. Returns when to look at it again.
    fn attend(
        &mut self,
        index: usize,
        layout: &Layout,
        own: &Assignment,
        now: Nanos,
    ) -> Option<Nanos> {
        let (Watch { turn, stat }, slice, worker) =
            (&mut self.watches[index], self.slice, &*own.worker);
        let turn = turn.as_mut()?;
        let (age, time_at_front) =
            (now.saturating_sub(turn.since), worker.preempted.time_at_front(turn.since, now));
        turn.is_left_to_takeover =
            !worker.preempted.has_room() || (age < slice && age > LONGEST_WAIT_FOR_SLICE);
        // A thread that has been resumed is known to be long, so it is not worth another look to be exact.
        if age < if time_at_front.is_some() { slice / 4 * 3 } else { slice } {
            return Some(turn.since.saturating_add(slice));
        }
        // Only CPU time shows that a turn is long, since the kernel may have kept the runner waiting in a short one.
        let used = cpu_time(turn.thread).saturating_sub(turn.cpu_time);
        if time_at_front.is_none() && used < slice / 8 {
            return Some(now + (age / 8).max(slice / 4));
        }
        self.alert_until = now + ALERT_FOR;
        turn.is_left_to_takeover |= turn.signalled_at.is_some_and(|at| used - at > GIVE_UP_AFTER);
        let has_movable = worker.stealable.len() > 0
            || worker.has_mail()
            || (own.serves.contains(Class::NORMAL) && !self.scheduler.queue.is_empty())
            || worker.driver.has_events(now);
        let is_waited_for = has_movable
            || worker.status.has_work_for_core()
            || worker.status.waiting() > 0
            || (worker.preempted.len() > 0
                && time_at_front.is_none_or(|time| time >= worker.preempted.longest_at_front()));
        if !is_waited_for || turn.is_left_to_takeover {
            return None;
        } else if !turn.has_called_for_help && self.scheduler.find_help(layout, worker.id()) {
            // Another core is better for both threads, so it gets the first chance.
            turn.has_called_for_help = true;
            return Some(now + slice / 2);
        }
        if stat.as_ref().is_none_or(|(thread, _)| *thread != turn.thread) {
            *stat = StatFile::of(turn.thread).map(|file| (turn.thread, file));
        }
        if stat.as_ref().and_then(|(_, file)| file.is_runnable()) != Some(false) {
            turn.signalled_at.get_or_insert(used);
            handler::send(turn.thread, turn.since);
        }
        None
    }
}
