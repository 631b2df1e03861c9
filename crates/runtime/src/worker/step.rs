//! What a runner does next: usually, give the oldest runnable work a turn.
//!
//! Everything else that a worker must do is its *upkeep*: collect mail, gather the wakers of timers and descriptors, and act on a
//! new layout. An upkeep comes every few microseconds, which is after every turn if turns are long, and after many if they
//! are short.

use std::mem;
use std::sync::atomic::Ordering::Relaxed;

use super::Worker;
use crate::context::{self, Arrived, Runnable};
use crate::sched::{Activity, BACKLOG, Phase};
use crate::sys::clock::{self, NEVER, Nanos};

pub(crate) enum Step {
    Turn(Runnable),
    /// A new thread has come by lane, and is in the caller's [`Arrived`].
    Arrival,
    /// Wake the worker's `wakers`, and carry out its `callbacks`.
    Callbacks,
    /// The runtime has stopped, or the last turn forked and this is the child.
    Stop,
}

impl Worker {
    /// The work for the next turn, unless an upkeep is due or there is none. It takes `yielded`, which is the work of the last
    /// turn if that is still runnable. After `None`, call [`find_work`](Self::find_work).
    #[inline]
    pub(crate) fn next(&mut self, yielded: &mut Option<Runnable>) -> Option<Runnable> {
        if self.is_upkeep_due() { None } else { self.next_after(yielded.take()) }
    }

    /// Counts a new turn for a bound thread that would yield, if [`next`](Self::next) would only pick it again.
    #[inline(always)]
    pub(crate) fn renew_turn(&mut self) -> bool {
        let is_alone =
            !self.is_upkeep_due() && !self.ready.is_mixed() && self.ready.plain().is_empty();
        self.turns += is_alone as u64;
        is_alone
    }

    #[inline]
    fn is_upkeep_due(&self) -> bool {
        self.turns >= self.shared.upkeep_at.load(Relaxed)
    }

    #[inline]
    pub(crate) fn count_turn(&mut self, runnable: &Runnable) {
        self.turns += 1;
        self.debug_info.begin_turn(runnable);
    }

    /// Does the upkeep. While there is nothing to do, it spins or sleeps.
    #[inline(never)]
    pub(crate) fn find_work(&mut self, yielded: Option<Runnable>, arrived: &mut Arrived) -> Step {
        if self.scheduler.process.is_ancestor() {
            return Step::Stop;
        } else if !self.is_upkeep_due() {
            // A stream of short hand-offs need not wait for a reading of the clock.
            self.collect_mail();
            if let Some(next) = self.ready.pop() {
                return Step::Turn(next);
            }
        }
        self.end_turn(yielded);
        if self.simulator.is_some() {
            return self.simulate();
        }
        let mut now = clock::now();
        loop {
            if let Some(step) = self
                .upkeep(now)
                .or_else(|| self.resume_preempted(now))
                .or_else(|| self.next_turn(now))
            {
                return step;
            } else if self.become_idle(now) || self.steal_if_due(now) {
                continue;
            } else if let Some(runnable) = self.background.pop() {
                self.idle.interrupt();
                self.enter(Activity::Background, now);
                self.shared.request_upkeep();
                return self.turn_for(runnable);
            } else if !self.may_spin(now) {
                now = self.sleep(self.next_deadline());
            } else if self.driver.poll_io(now, true, &mut self.wakers) {
                now = clock::now();
            } else if let Some(step) = self.spin(&mut now, arrived) {
                return step;
            }
        }
    }

    /// Brings the worker up to date with what the last step did.
    #[inline]
    fn end_turn(&mut self, yielded: Option<Runnable>) {
        if let Some(arrived_at) = self.idle.handed_off_at.take() {
            self.become_busy(arrived_at, true);
        } else if self.has_called_back && self.idle.is_idle() {
            self.shared.status.publish_activity(Activity::Idle, self.meter.now());
        }
        self.settle_nested();
        let classes = self.layout.classes;
        match yielded {
            Some(work) if self.yielded.is_none() && classes.is_ready_here(work.flags()) => {
                self.yielded = Some(work);
            }
            Some(work) => self.admit(work),
            None => {}
        }
    }

    /// Returns the step that must come before any turn, if there is one.
    #[inline]
    pub(super) fn upkeep(&mut self, now: Nanos) -> Option<Step> {
        if self.has_updates() {
            self.apply_updates();
        }
        self.collect_mail();
        self.collect_shared(now);
        self.retry_for_fibers(now);
        if now >= self.trims.next {
            self.trim(now);
        }
        if self.scheduler.is_in(Phase::Stopped) {
            return Some(Step::Stop);
        }
        let has_work = self.has_work();
        if has_work {
            self.request_first_core();
        }
        // A turn comes between two rounds of wakers, or a timer that was always due would keep it out.
        if !(mem::take(&mut self.has_called_back) && has_work) {
            self.driver.expire_timers(now, &mut self.wakers);
            if has_work || !self.background.is_empty() || self.shared.preempted.len() > 0 {
                self.driver.poll_io(now, false, &mut self.wakers);
            }
        }
        self.has_callbacks().then(|| self.call_back(now))
    }

    pub(super) fn has_work(&self) -> bool {
        self.yielded.is_some() || !self.ready.is_empty()
    }

    pub(crate) fn has_callbacks(&self) -> bool {
        !self.wakers.is_empty() || !self.callbacks.is_empty()
    }

    /// An idle worker does not count as idle during callbacks, so that if they hang, it is taken over and reported.
    pub(super) fn call_back(&mut self, now: Nanos) -> Step {
        if self.idle.is_idle() {
            self.shared.status.publish_activity(Activity::Callbacks, now);
        }
        self.has_called_back = true;
        self.shared.request_upkeep();
        Step::Callbacks
    }

    /// Ends an upkeep that has left work of normal priority to run.
    #[inline]
    fn next_turn(&mut self, now: Nanos) -> Option<Step> {
        if !self.has_work() {
            return None;
        } else if self.idle.is_idle() {
            let is_hand_off = self.inbound.had_hand_off || self.idle.since() == Some(now);
            self.become_busy(now, is_hand_off);
        }
        self.shared.upkeep_at.store(self.turns + self.meter.next_stride(now), Relaxed);
        self.enter(Activity::Busy, now);
        if self.ready.movable_len() >= BACKLOG {
            self.scheduler.call_for_help(&self.layout, self.id, now);
        }
        let yielded = self.yielded.take();
        let next = self.next_after(yielded)?;
        Some(self.turn_for(next))
    }

    /// A trace and a shutdown each have something to do before every turn. They force an upkeep each time, so that
    /// other turns need no check for them.
    #[inline]
    pub(super) fn turn_for(&mut self, next: Runnable) -> Step {
        if let Some(trace) = &self.trace {
            trace.record(next.id().snapshot());
            self.shared.request_upkeep();
        }
        if self.scheduler.is_in(Phase::Cancelling) {
            // Shutdown itself finds only the threads that are blocked. This one is not, so no wake-up comes of it.
            if next.flags().is_started_thread() && !next.id().ends_with_lender() {
                let _ = next.id().cancel();
            }
            self.shared.request_upkeep();
        }
        Step::Turn(next)
    }

    /// Returns whether that has left callbacks to carry out.
    #[inline]
    pub(super) fn become_idle(&mut self, now: Nanos) -> bool {
        if self.idle.is_idle() {
            return false;
        }
        self.enter(Activity::Idle, now);
        self.forget_turn();
        self.inbound.had_hand_off = false;
        self.idle.begin(now);
        // The step after a hand-off must do the accounting for it.
        self.shared.request_upkeep();
        self.release_detached(usize::MAX);
        self.has_callbacks()
    }

    pub(super) fn become_busy(&mut self, now: Nanos, is_hand_off: bool) {
        self.idle.end(now, is_hand_off);
        self.meter.leave_idle(&self.shared, now);
    }

    fn forget_turn(&mut self) {
        self.debug_info.clear();
        if let Some(trace) = &self.trace {
            trace.record(None);
        }
    }

    /// When an idle worker next has something to do, other than for a timer.
    pub(super) fn next_deadline(&self) -> Nanos {
        let next_trim = if self.needs_trim() { self.trims.next } else { NEVER };
        self.fibers.retry_at.min(next_trim)
    }

    /// Prepares a worker that has been taken from a runner for the next one. To the worker, the turn has ended.
    pub(crate) fn leave_turn(&mut self, now: Nanos) {
        self.end_turn(None);
        self.forget_turn();
        if self.idle.is_idle() {
            self.call_back(now);
        } else {
            self.enter(Activity::Busy, now);
            self.shared.request_upkeep();
        }
    }

    /// Takes the work that is left after [`Step::Stop`], for the runner to cancel. That runs destructors and wakers,
    /// which can send more work here, so call it until it gives none and leaves no callbacks.
    pub(crate) fn take_remaining_work(&mut self) -> Vec<Runnable> {
        let mut left = Vec::from_iter(self.yielded.take());
        if !mem::replace(&mut self.has_stopped, true) {
            self.forget_turn();
            self.stop_simulating(&mut left);
            self.fibers.give_up(&mut left);
            self.scheduler.queue.close(&mut left);
            self.mailbox.close(&mut left);
            if self.scheduler.has_unfinished_work() {
                let parked = context::seize_parked(|worker, _| worker == self.id);
                left.extend(parked.into_iter().map(|woken| woken.runnable));
            }
            self.driver.expire_timers(NEVER, &mut self.wakers);
        }
        self.collect_mail();
        while let Some(runnable) = self.ready.pop().or_else(|| self.background.pop()) {
            left.push(runnable);
        }
        self.outbox.recall_from_stopped(&mut self.callbacks);
        self.release_detached(usize::MAX);
        left
    }
}
