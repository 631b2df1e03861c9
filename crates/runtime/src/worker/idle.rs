//! What a worker does while it has no work: how long it spins, when it steals, and how it sleeps.

use std::sync::Arc;

use super::WorkerRefs;
use super::rescue::Rescuer;
use super::spin_limit::SpinLimit;
use crate::context::{Runnable, SchedFlags, WorkerId};
use crate::driver::Driver;
use crate::sched::{Activity, BACKLOG, NAP, Phase, StuckFor, WorkerShared};
use crate::sys::clock::{self, MICROSECOND, NEVER, Nanos};
use crate::sys::heap::Shrink;
use crate::sys::parking;

/// Reading another worker's status takes a cache line that its next hand-off needs, so a spinning
/// worker checks on one other worker only this often.
const STEAL_PERIOD: Nanos = 8 * MICROSECOND;
const MOST_STOLEN: usize = 64;
/// How long a worker keeps checking for mail after it has announced that it will sleep. That gives
/// a sender's store buffer time to drain: see [`SleepState`](crate::queue::SleepState).
const STORE_BUFFER_GRACE: Nanos = MICROSECOND;
/// A worker that has been busy for this long on a hand-off can afford to look for more at once.
const WORTH_SHARING: Nanos = 2 * MICROSECOND;

pub(super) struct Idle<'a> {
    refs: WorkerRefs<'a>,
    /// When the worker ran out of work. `None` while it has some.
    since: Option<Nanos>,
    /// When a hand-off ended the last idle period, or [`NEVER`] if something else did.
    handed_off_at: Nanos,
    spin: SpinLimit,
    /// The workers to steal from: those whose movable work could all run here. The monitor looks
    /// after the others.
    victims: Vec<Arc<WorkerShared>>,
    next_victim: usize,
    next_steal_at: Nanos,
    rescuer: Rescuer,
    /// Empty between calls, and kept only to save allocations.
    stolen: Vec<Runnable>,
    /// The worker has slept since it last ran or spun, so the monitor may have gone to sleep too.
    has_slept: bool,
    /// It has napped in this idle period.
    has_napped: bool,
}

impl<'a> Idle<'a> {
    pub(super) fn new(refs: WorkerRefs<'a>) -> Idle<'a> {
        Idle {
            refs,
            since: None,
            handed_off_at: NEVER,
            spin: SpinLimit::new(refs.scheduler.settings.idle_spin),
            victims: Vec::new(),
            // Workers start at different victims, so that they do not all read the same one.
            next_victim: refs.id.index(),
            next_steal_at: 0,
            rescuer: Rescuer::default(),
            stolen: Vec::new(),
            has_slept: true,
            has_napped: false,
        }
    }

    #[inline(always)]
    pub(super) fn is_idle(&self) -> bool {
        self.since.is_some()
    }

    /// When the worker ran out of work.
    pub(super) fn since(&self) -> Option<Nanos> {
        self.since
    }

    #[inline(always)]
    pub(super) fn begin(&mut self, now: Nanos) {
        (self.since, self.has_napped) = (Some(now), false);
        let has_fanned_out = self.refs.local.borrow().spawned_elsewhere > 1;
        if has_fanned_out || now.saturating_sub(self.handed_off_at) >= WORTH_SHARING {
            self.share_parts(now);
        } else {
            self.refs.local().spawned_elsewhere = 0;
        }
    }

    /// Ends the idle period, because work of normal priority has come.
    #[inline(always)]
    pub(super) fn end(&mut self, now: Nanos, is_hand_off: bool) {
        if let Some(since) = self.since.take() {
            self.handed_off_at = if is_hand_off { now } else { NEVER };
            self.spin.record_idle_period(now - since, is_hand_off);
        }
    }

    /// Ends the idle period for low-priority work, which says nothing of whether spinning pays.
    pub(super) fn interrupt(&mut self) {
        self.since = None;
    }

    #[inline(always)]
    pub(super) fn may_spin(&self, now: Nanos) -> bool {
        self.refs.local.borrow().layout.has_core
            && self.since.is_some_and(|since| now - since < self.spin.limit())
            && self.refs.scheduler.is_in(Phase::Running)
            && self.refs.shared.long_job().is_none()
    }

    /// Call it before running or spinning. The monitor sleeps once every worker does, and has to be
    /// awake in case this one gets stuck.
    #[inline(always)]
    pub(super) fn wake_monitor_after_sleep(&mut self) {
        if self.has_slept {
            self.has_slept = false;
            self.refs.scheduler.wake_monitor();
        }
    }

    /// Sleeps until `deadline`, or until the driver or another thread wakes the worker. It returns
    /// at once if there is work to steal, or if the worker `is_needed`.
    pub(super) fn sleep(
        &mut self,
        driver: &mut Driver,
        deadline: Nanos,
        mut is_needed: impl FnMut() -> bool,
    ) {
        let WorkerRefs { shared, scheduler, .. } = self.refs;
        if let Some(job) = shared.long_job().filter(|_| scheduler.takeover.is_full())
            && !self.refs.local.borrow().layout.classes.serves.is_empty()
            && !self.has_napped
        {
            return self.nap(driver, deadline, job, is_needed);
        }
        shared.mailbox.sleep.announce();
        let announced_at = clock::now();
        if self.has_slept {
            self.refs.local().outbox.wake_peers_with_unread_mail();
        }
        let mut stays_unneeded = || loop {
            let now = clock::now();
            if is_needed() || deadline <= now || scheduler.is_in(Phase::Stopped) {
                break false;
            } else if now >= announced_at + STORE_BUFFER_GRACE {
                break true;
            }
        };
        if self.steal_from_any(announced_at) || !stays_unneeded() || !shared.mailbox.sleep.commit()
        {
            return shared.mailbox.sleep.wake_up();
        }
        shared.counters.sleeps.add(1);
        self.has_slept = true;
        shared.long_job().inspect(|job| parking::Slot(job.index()).resume());
        driver.park(deadline);
        shared.mailbox.sleep.wake_up();
        scheduler.alarm.let_monitor_finish();
    }

    /// Leaves the CPU to a long `job` for a [`NAP`]. The worker counts as awake meanwhile.
    fn nap(
        &mut self,
        driver: &mut Driver,
        deadline: Nanos,
        job: WorkerId,
        mut is_needed: impl FnMut() -> bool,
    ) {
        let now = clock::now();
        if !self.steal_from_any(now) && !is_needed() {
            self.refs.shared.counters.sleeps.add(1);
            self.refs.scheduler.alarm.even_out_with_monitor();
            self.has_napped = true;
            parking::Slot(job.index()).resume();
            driver.park(deadline.min(clock::now() + NAP));
        }
    }
}

/// Stealing.
impl Idle<'_> {
    pub(super) fn shrink_buffers(&mut self) {
        self.stolen.shrink();
    }

    /// Call it when the layout has changed.
    pub(super) fn choose_victims(&mut self) {
        let layout = &self.refs.local.borrow().layout;
        let victims = layout.serving().filter(|other| {
            other.worker.id() != self.refs.id && layout.classes.serves.covers(other.serves)
        });
        self.victims = victims.map(|victim| Arc::clone(&victim.worker)).collect();
    }

    #[inline(always)]
    pub(super) fn steal_if_due(&mut self, now: Nanos) {
        if now >= self.next_steal_at && self.refs.local().ready.is_empty() {
            self.steal_from_next(now, BACKLOG);
        }
    }

    /// A request that has fanned out ends with its last part. So a worker that has spawned or run such parts
    /// takes a share of those that are waiting as soon as it is idle, however few they are.
    #[inline(never)]
    fn share_parts(&mut self, now: Nanos) {
        let mut local = self.refs.local();
        let (serves, stays) = (local.layout.classes.serves, SchedFlags::BOUND | SchedFlags::SPREAD);
        let is_wanted = |flags: SchedFlags| !flags.has(stays) && serves.contains(flags.class());
        if !local.layout.has_core {
            return local.spawned_elsewhere = 0;
        } else if local.spawned_elsewhere > 1 {
            local.outbox.take_back(is_wanted, &mut self.stolen);
        }
        drop(local);
        if !self.admit_stolen() {
            // A worker's figure includes the work that it took next.
            self.steal_from_next(now, 2);
        }
        let mut local = self.refs.local();
        local.spawned_elsewhere *= usize::from(!local.ready.is_empty());
    }

    /// Steals from the next victim in rotation, but only if it has this `backlog`, is stuck, or is in a join.
    /// Otherwise it will reach its own work sooner than a thief could.
    #[inline(never)]
    fn steal_from_next(&mut self, now: Nanos, backlog: usize) {
        self.next_steal_at = now + STEAL_PERIOD;
        self.next_victim = self.next_victim.wrapping_add(1);
        let Some(at) = self.next_victim.checked_rem(self.victims.len()) else { return };
        let WorkerShared { status, mailbox, .. } = &*self.victims[at];
        if status.movable() >= backlog
            || status.is_stuck(now, StuckFor::STEALING)
            || mailbox.forks.is_in_use()
        {
            self.steal_from(at, now);
        }
    }

    /// Steals whatever is waiting on any busy victim, and returns whether there is work here now.
    /// This comes before sleep, because a victim's turn may yet prove long.
    fn steal_from_any(&mut self, now: Nanos) -> bool {
        (0..self.victims.len()).any(|at| {
            self.victims[at].status.activity() != Activity::Idle && self.steal_from(at, now)
        })
    }

    fn steal_from(&mut self, victim: usize, now: Nanos) -> bool {
        self.rescuer.take(&self.victims[victim], MOST_STOLEN, now, &mut self.stolen);
        self.admit_stolen()
    }

    /// Returns whether there is work here now.
    fn admit_stolen(&mut self) -> bool {
        self.refs.shared.counters.stolen.add(self.stolen.len() as u64);
        let mut local = self.refs.local();
        self.stolen.drain(..).for_each(|runnable| local.admit(runnable));
        !local.ready.is_empty() || !local.background.is_empty()
    }
}
