//! What a worker does when its queue is empty: background work, spinning, stealing and sleep.

use std::hint;

use super::{Loop, Next};
use crate::handoff::Arrival;
use crate::sched::scheduler::BACKLOG;
use crate::sched::worker::LONG_JOB;
use crate::sched::{Activity, Phase, Worker, steal, wake};
use crate::sys::clock::{self, MICROSECOND, Nanos};

/// Lines read between two readings of the clock. A message waits out a reading, so they are rare.
const POLLS_PER_ROUND: usize = 128;
/// About half the time of a round.
const HALF_A_ROUND: Nanos = 100;
/// Reading another worker's status slows its next hand-off, so a spinner does it this rarely.
const BETWEEN_LOOKS: Nanos = 8 * MICROSECOND;
const MOST_STOLEN: usize = 64;
/// How long a worker stays drowsy. See [`SleepState`](crate::handoff::SleepState).
const STORE_BUFFER_GRACE: Nanos = MICROSECOND;

impl Loop<'_> {
    #[inline(always)]
    pub(super) fn find_work(&mut self) -> Next {
        self.collect_mail();
        if !self.local().normal.is_empty() {
            return Next::LookAgain;
        }
        if !self.local().detached.is_empty() {
            wake::release_detached();
        }
        let began = clock::now();
        self.enter(Activity::Idle, began, false);
        let mut now = began;
        let (next, found_at) = loop {
            if !self.upkeep(now) {
                return Next::Stop;
            }
            if now >= self.next_look && self.local().normal.is_empty() {
                self.look_at_one(now);
            }
            if !self.local().normal.is_empty() {
                break (Next::LookAgain, now);
            }
            let background = self.local().low.pop();
            if let Some(runnable) = background {
                self.enter(Activity::Background, now, false);
                self.turns_until_upkeep = 0;
                return Next::Run(runnable);
            }
            if !self.may_spin(now - began) {
                now = self.sleep(now);
            } else if let Some(next) = self.spin_one_round() {
                break (next, now + HALF_A_ROUND);
            } else {
                now = clock::now();
            }
        };
        // The core may have gone during the last round of spinning.
        if self.scheduler.layout_version() != self.duty.layout_version {
            self.follow_orders();
        }
        self.spin.record_gap(now - began);
        self.turns_until_upkeep = self.meter.first_stride();
        self.enter(Activity::Busy, found_at, matches!(next, Next::Start(_)));
        next
    }

    #[inline(always)]
    fn may_spin(&self, idle_for: Nanos) -> bool {
        self.duty.has_core
            && idle_for < self.spin.allowance()
            && self.scheduler.is_in(Phase::Running)
    }

    /// The receiving half of a hand-off. A thread that arrives here skips the queue.
    #[inline(always)]
    fn spin_one_round(&mut self) -> Option<Next> {
        // A pause adds 10 to 20 ns to a hand-off, so it is made only where a hypertwin gains.
        let pauses = self.scheduler.tuning.has_hypertwins;
        let polls = if pauses { POLLS_PER_ROUND / 16 } else { POLLS_PER_ROUND };
        let mailbox = self.worker.mailbox;
        for _ in 0..polls.div_ceil(self.lanes.len() + 1) {
            if let Some(arrival) = self.lanes.iter_mut().find_map(|lane| lane.take_one()) {
                return self.accept(arrival);
            }
            if !mailbox.is_empty() {
                self.collect_mail();
                return (!self.local().normal.is_empty()).then_some(Next::LookAgain);
            }
            if pauses {
                hint::spin_loop();
            }
        }
        None
    }

    #[inline(always)]
    fn accept(&mut self, arrival: Arrival) -> Option<Next> {
        let mut local = self.local();
        match arrival {
            Arrival::Thread(thread) => {
                let traits = thread.runnable().traits();
                if local.may_run_here(traits) && !local.is_low_priority(traits) {
                    return Some(Next::Start(thread));
                }
                local.admit(thread.into_runnable());
            }
            Arrival::Other(message) => local.receive(message),
        }
        (!local.normal.is_empty()).then_some(Next::LookAgain)
    }

    /// Sleeps unless something turns up. Returns the time afterwards.
    #[inline(never)]
    fn sleep(&mut self, now: Nanos) -> Nanos {
        let state = &self.worker.mailbox.sleep;
        state.announce();
        if !self.look_at_all(now)
            && self.stays_quiet_until(now + STORE_BUFFER_GRACE)
            && state.commit()
        {
            self.worker.counters.sleeps.add(1);
            self.has_slept = true;
            self.poller.wait(clock::until(self.next_deadline()));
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
        let victims = std::mem::take(&mut self.duty.victims);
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
        let victims = std::mem::take(&mut self.duty.victims);
        let found = victims.iter().any(|victim| {
            victim.status.activity() != Activity::Idle && self.steal_from(victim, now)
        });
        self.duty.victims = victims;
        found
    }

    fn steal_from(&mut self, victim: &Worker, now: Nanos) -> bool {
        let is_stuck = victim.status.is_stuck(now, LONG_JOB);
        if is_stuck {
            victim.timers.fire(now, &mut self.wakers);
            steal::unload_lanes(victim, &mut self.messages);
        }
        steal::from_queue(victim, MOST_STOLEN, &mut self.runnables);
        if is_stuck && self.runnables.is_empty() {
            steal::from_inbox(victim, &mut self.runnables);
        }
        self.worker.counters.stolen.add(self.runnables.len() as u64);
        let mut local = self.local();
        self.runnables.drain(..).for_each(|runnable| local.admit(runnable));
        !local.normal.is_empty() || !local.low.is_empty()
    }
}
