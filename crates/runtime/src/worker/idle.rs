//! A worker that has no work spins for a while, if that has been paying, and then sleeps.

use std::time::Duration;

use super::Worker;
use super::spin_limit::SpinLimit;
use crate::sched::Phase;
use crate::sys::clock::{self, MICROSECOND, Nanos};

/// How long a worker keeps checking for mail after it has announced that it will sleep. That gives
/// a sender's store buffer time to drain: see [`SleepState`](crate::queue::SleepState).
const STORE_BUFFER_GRACE: Nanos = MICROSECOND;

pub(super) struct Idle {
    /// When the worker ran out of work. `None` while it has some.
    since: Option<Nanos>,
    /// When a hand-off ended the idle period, if that has yet to be accounted for.
    pub(super) handed_off_at: Option<Nanos>,
    spin: SpinLimit,
}

impl Idle {
    pub(super) fn new(spin: Option<Duration>) -> Idle {
        Idle { since: None, handed_off_at: None, spin: SpinLimit::new(spin) }
    }

    pub(super) fn is_idle(&self) -> bool {
        self.since.is_some()
    }

    pub(super) fn since(&self) -> Option<Nanos> {
        self.since
    }

    pub(super) fn begin(&mut self, now: Nanos) {
        self.since = Some(now);
    }

    /// Ends the idle period, because work of normal priority has come.
    #[inline]
    pub(super) fn end(&mut self, now: Nanos, is_hand_off: bool) {
        if let Some(since) = self.since.take() {
            self.spin.record_idle_period(now.saturating_sub(since), is_hand_off);
        }
    }

    /// Ends the idle period for low-priority work, which says nothing of whether spinning pays.
    pub(super) fn interrupt(&mut self) {
        self.since = None;
    }
}

impl Worker {
    pub(super) fn may_spin(&self, now: Nanos) -> bool {
        self.layout.has_core
            && self.idle.since.is_some_and(|since| now - since < self.idle.spin.limit())
            && self.scheduler.is_in(Phase::Running)
    }

    /// Sleeps until `deadline`, or until the driver or another thread wakes the worker. It returns
    /// at once if there is work to steal, or anything else to do. Returns the time.
    #[inline(never)]
    pub(super) fn sleep(&mut self, deadline: Nanos) -> Nanos {
        let sleep = &self.mailbox.sleep;
        sleep.announce();
        let (announced_at, mut now) = (clock::now(), 0);
        if !self.layout.takes_shared && !self.scheduler.queue.is_empty() {
            // This worker may have been woken for that work, under an older layout.
            self.scheduler.wake_for_shared_queue(&self.scheduler.layout());
        }
        let mut is_needed = self.steal_before_sleep(announced_at);
        while now == 0 || (!is_needed && now < announced_at + STORE_BUFFER_GRACE) {
            now = clock::now();
            is_needed |= self.has_mail() || self.has_updates() || deadline <= now;
        }
        if is_needed || !sleep.commit() {
            sleep.wake_up();
            return now;
        }
        self.shared.counters.sleeps.add(1);
        let now = self.driver.park(deadline, &mut self.wakers);
        sleep.wake_up();
        // The monitor sleeps once every worker does, and has to be awake in case this one gets stuck.
        self.scheduler.wake_monitor();
        now
    }
}
