//! What a worker does when its queue is empty: background work, spinning, stealing and sleep.

use std::ops::ControlFlow::{self, Break, Continue};
use std::{hint, mem};

use super::{Worker, rescue};
use crate::context::Runnable;
use crate::ops::wake;
use crate::ops::wake::wake_at_home;
use crate::queue::{AdvanceClaim, Arrival, LaneReader, Message};
use crate::sched::{Activity, BACKLOG, LONG_JOB, Phase, WorkerShared};
use crate::sys::clock;
use crate::sys::clock::{MICROSECOND, Nanos};

/// Lines read between two upkeeps: a few microseconds. A message that arrives during an upkeep
/// waits for its end, so they are rare.
const POLLS_PER_ROUND: u64 = 4096;
/// A `pause` takes about as long as this many polls.
const POLLS_PER_PAUSE: u64 = 32;
/// A round that seems longer was interrupted by the kernel.
const LONGEST_ROUND: Nanos = 4 * MICROSECOND;
/// Reading another worker's status slows its next hand-off, so a spinner does it this rarely.
const BETWEEN_LOOKS: Nanos = 8 * MICROSECOND;
const MOST_STOLEN: usize = 64;
/// How long a worker stays drowsy. See [`SleepState`](crate::queue::SleepState).
const STORE_BUFFER_GRACE: Nanos = MICROSECOND;

enum Spin {
    Ran {
        after_polls: u64,
        yielded: Option<Runnable>,
    },
    /// There is something for the upkeep to deal with.
    Interrupted,
    Nothing,
}

impl Worker<'_> {
    /// Returns when work is queued, or after giving a turn to work that skipped the queue. That
    /// work is returned if it is still runnable. Breaks if the runtime has stopped.
    #[inline(never)]
    pub(super) fn find_work(&mut self) -> ControlFlow<(), Option<Runnable>> {
        self.collect_mail();
        if !self.local().normal.is_empty() {
            return Continue(None);
        }
        while !self.local().detached.is_empty() {
            wake::release_detached(usize::MAX);
        }
        let began = clock::now();
        self.enter(Activity::Idle, began, false);
        self.meter.debug_info.clear();
        self.trace(None);
        let mut now = began;
        loop {
            if !self.upkeep(now) {
                return Break(());
            }
            if now >= self.next_look && self.local().normal.is_empty() {
                self.look_at_one(now);
            }
            if !self.local().normal.is_empty() {
                self.poll_sockets_while_busy(now);
                self.leave_idle(began, now);
                self.enter(Activity::Busy, now, false);
                return Continue(None);
            }
            let background = self.local().low.pop();
            if let Some(runnable) = background {
                // What this wakes waits for one turn.
                self.poll_sockets_while_spinning(now);
                self.run_in_background(runnable, now);
                return Continue(None);
            }
            if !self.may_spin(now - began) {
                now = self.sleep(now);
                continue;
            }
            if self.poll_sockets_while_spinning(now) {
                now = clock::now();
                continue;
            }
            match self.spin_one_round(now) {
                Spin::Ran { after_polls, yielded } => {
                    self.leave_idle(began, now + self.round_time * after_polls / POLLS_PER_ROUND);
                    return Continue(yielded);
                }
                Spin::Interrupted => now = clock::now(),
                Spin::Nothing => {
                    let round_began = mem::replace(&mut now, clock::now());
                    self.round_time = (now - round_began).min(LONGEST_ROUND);
                }
            }
        }
    }

    fn leave_idle(&mut self, began: Nanos, now: Nanos) {
        self.spin.record_gap(now - began);
        self.meter.leave_idle(now, &self.worker.counters);
        self.worker.request_upkeep();
    }

    #[inline(never)]
    fn run_in_background(&mut self, runnable: Runnable, now: Nanos) {
        self.enter(Activity::Background, now, false);
        self.trace(Some(&runnable));
        if let Some(yielded) = self.give_turn(runnable) {
            self.local().admit(yielded);
        }
        self.worker.request_upkeep();
    }

    #[inline(always)]
    fn may_spin(&self, idle_for: Nanos) -> bool {
        self.duty.has_core
            && idle_for < self.spin.allowance()
            && self.scheduler.is_in(Phase::Running)
    }

    /// The receiving half of a hand-off. What arrives here runs at once, and the books are kept
    /// afterwards.
    #[inline(never)]
    fn spin_one_round(&mut self, now: Nanos) -> Spin {
        if mem::take(&mut self.has_slept) {
            self.scheduler.wake_monitor();
        }
        // A pause adds 10 to 20 ns to a hand-off, so it is made only where a hypertwin gains.
        let pauses = self.scheduler.settings.has_hypertwins;
        let mut lanes = mem::take(&mut self.lanes);
        let step = lanes.len() as u64 + if pauses { POLLS_PER_PAUSE } else { 1 };
        let (mailbox, mut polls, mut last_used) = (self.worker.mailbox, 0, 0);
        let spin = {
            // The first lane is the one that was used last.
            let mut claim = lanes.first().and_then(LaneReader::claim_ahead);
            let others = &lanes[usize::from(claim.is_some())..];
            let arrival = loop {
                match claim.take().map(AdvanceClaim::take) {
                    Some(Ok(arrival)) => break Ok(arrival),
                    Some(Err(unused)) => claim = Some(unused),
                    None => {}
                }
                if let Some(at) = others.iter().position(LaneReader::has_arrival) {
                    last_used = at + lanes.len() - others.len();
                    break others[at].take_one().ok_or(Spin::Interrupted);
                }
                polls += step;
                if !mailbox.is_empty() {
                    break Err(Spin::Interrupted);
                } else if polls >= POLLS_PER_ROUND {
                    break Err(Spin::Nothing);
                } else if pauses {
                    hint::spin_loop();
                }
            };
            drop(claim);
            match arrival {
                Ok(arrival) => self.run_at_once(arrival, now, polls),
                Err(spin) => spin,
            }
        };
        if last_used != 0 {
            lanes.swap(0, last_used);
        }
        self.lanes = lanes;
        spin
    }

    #[inline(always)]
    fn run_at_once(&mut self, arrival: Arrival<'_>, now: Nanos, after_polls: u64) -> Spin {
        let runnable = match arrival {
            Arrival::Thread(thread) if self.duty.runs_promptly(thread.runnable().flags()) => {
                self.worker.status.publish_busy(now);
                self.count_turn(thread.runnable());
                return Spin::Ran { after_polls, yielded: self.start(thread) };
            }
            Arrival::Thread(thread) => thread.into_runnable(),
            Arrival::Other(Message::Ready(runnable)) => {
                runnable.prefetch();
                runnable
            }
            // It was sent here because its thread is bound to this worker.
            Arrival::Other(Message::Signal(id, reason)) => {
                let Some(woken) = wake_at_home(id, reason) else { return Spin::Interrupted };
                woken.runnable
            }
        };
        if !self.duty.runs_promptly(runnable.flags()) {
            self.local().admit(runnable);
            return Spin::Interrupted;
        }
        self.worker.status.publish_busy(now);
        Spin::Ran { after_polls, yielded: self.give_turn(runnable) }
    }

    /// Sleeps unless something turns up. Returns the time afterwards.
    #[inline(never)]
    fn sleep(&mut self, now: Nanos) -> Nanos {
        let state = &self.worker.mailbox.sleep;
        state.announce();
        let grace_ends = clock::now() + STORE_BUFFER_GRACE;
        if self.has_slept {
            self.local().outbox.wake_sleepers_with_mail();
        }
        if !self.look_at_all(now) && self.stays_quiet_until(grace_ends) && state.commit() {
            self.worker.counters.sleeps.add(1);
            self.has_slept = true;
            self.poller.wait(clock::until(self.next_deadline()), &mut self.sockets.buffers.events);
            state.wake_up();
            let now = clock::now();
            self.wake_for_events(now);
            return now;
        }
        state.wake_up();
        clock::now()
    }

    fn stays_quiet_until(&mut self, end: Nanos) -> bool {
        loop {
            let now = clock::now();
            self.worker.claim_lanes(&mut self.lanes);
            let is_needed = self.lanes.iter().any(|lane| !lane.is_empty())
                || !self.worker.mailbox.is_empty()
                || self.has_orders()
                || self.next_deadline() <= now
                || self.scheduler.is_in(Phase::Stopped);
            if is_needed || now >= end {
                return !is_needed;
            }
        }
    }

    /// Takes work from the next worker in turn, if it is waiting there in number or behind a long
    /// job. Otherwise its own worker will reach it sooner than a thief would.
    #[inline(never)]
    fn look_at_one(&mut self, now: Nanos) {
        self.next_look = now + BETWEEN_LOOKS;
        let victims = mem::take(&mut self.duty.victims);
        self.looks = self.looks.wrapping_add(1);
        if let Some(victim) = self.looks.checked_rem(victims.len()).map(|turn| &victims[turn])
            && (victim.status.movable() >= BACKLOG || victim.status.is_stuck(now, LONG_JOB))
        {
            self.steal_from(victim, now);
        }
        self.duty.victims = victims;
    }

    /// Before sleep, any waiting work is worth taking: it may yet be stuck behind a long job.
    fn look_at_all(&mut self, now: Nanos) -> bool {
        let victims = mem::take(&mut self.duty.victims);
        let found = victims.iter().any(|victim| {
            victim.status.activity() != Activity::Idle && self.steal_from(victim, now)
        });
        self.duty.victims = victims;
        found
    }

    fn steal_from(&mut self, victim: &WorkerShared, now: Nanos) -> bool {
        let is_stuck = victim.status.is_stuck(now, LONG_JOB);
        if is_stuck {
            victim.drive_for(now, &mut self.sockets.buffers);
            rescue::unload_lanes(victim, &mut self.messages);
        }
        rescue::from_queue(victim, MOST_STOLEN, &mut self.runnables);
        if is_stuck && self.runnables.is_empty() {
            rescue::from_inbox(victim, &mut self.runnables);
        }
        self.worker.counters.stolen.add(self.runnables.len() as u64);
        let mut local = self.local();
        self.runnables.drain(..).for_each(|runnable| local.admit(runnable));
        !local.normal.is_empty() || !local.low.is_empty()
    }
}
