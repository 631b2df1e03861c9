//! The worker loop: take the next runnable context, and give it a turn.
//!
//! Everything else that a worker must do is its *upkeep*: collect mail, fire timers, and act on a
//! new layout. An upkeep comes every few microseconds, which is after every turn if turns are long,
//! and after many if they are short.
//!
//! [`Worker`] only puts its parts in order. Each part has one job and its own state:
//!
//! | Part | Job |
//! |---|---|
//! | [`Runner`] | Gives one turn to a thread or task |
//! | [`Inbound`] | Receives work from lanes and inboxes |
//! | [`Idle`] | Decides whether to spin, steals, and sleeps |
//! | [`Driver`] | Fires timers and polls descriptors |
//! | [`Meter`] | Accounts for time, and paces the upkeep |
//! | [`Updates`] | Acts on a new layout, and on news from the arbiter |
//! | [`TrimSchedule`] | Says when to free what a burst has left |

mod idle;
mod inbound;
mod lifetimes;
mod meter;
mod rescue;
mod runner;
mod simulation;
mod spin_limit;
mod thread;
mod trim;
mod updates;

use std::cell::{RefCell, RefMut};
use std::ops::ControlFlow::{self, Break, Continue};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use idle::Idle;
use inbound::{Inbound, Spun};
use meter::Meter;
pub(crate) use rescue::Rescuer;
use runner::Runner;
pub(crate) use thread::{Role, WorkerThread};
use trim::TrimSchedule;
use updates::Updates;

use crate::context::{self, Runnable, WorkerDebugInfo, WorkerId};
use crate::driver::Driver;
use crate::ops::local::WorkerLocal;
use crate::ops::{interrupt, wake};
use crate::sched::{Activity, BACKLOG, Phase, Scheduler, Turns, WorkerShared};
use crate::sys::clock::{self, MILLISECOND, NEVER, Nanos};
use crate::sys::threads;

/// A spare's thread exits once it has been idle for this long.
const SPARE_KEEP_ALIVE: Nanos = 500 * MILLISECOND;

/// The state that only a worker's loop uses. The work that it runs sees [`WorkerLocal`], and other
/// threads see [`WorkerShared`].
struct Worker<'a> {
    refs: WorkerRefs<'a>,
    runner: Runner<'a>,
    inbound: Inbound<'a>,
    idle: Idle<'a>,
    driver: Driver,
    meter: Meter<'a>,
    updates: Updates<'a>,
    trims: TrimSchedule,
    is_spare: bool,
    sheds_load: bool,
    /// Where this worker records its turns, while a trace is on.
    trace: Option<Arc<Turns>>,
}

/// What every part of a worker borrows.
#[derive(Clone, Copy)]
struct WorkerRefs<'a> {
    local: &'a RefCell<WorkerLocal>,
    shared: &'a WorkerShared,
    scheduler: &'a Scheduler,
    /// This and `id` are copied from `shared`, to save every turn a dependent load.
    debug_info: &'static WorkerDebugInfo,
    id: WorkerId,
}

impl<'a> WorkerRefs<'a> {
    #[inline(always)]
    fn local(&self) -> RefMut<'a, WorkerLocal> {
        self.local.borrow_mut()
    }
}

/// What one [`Worker::step`] came to.
enum Step {
    /// It ran or queued some work. This holds the work that ran, if that is still runnable.
    Ran(Option<Runnable>),
    /// There is nothing to do before this time, unless another thread or a descriptor brings work.
    IdleUntil(Nanos),
    Stopped,
}

/// Why [`Worker::run`] returned.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Exit {
    Stop,
    Retire,
}

impl<'a> Worker<'a> {
    fn new(refs: WorkerRefs<'a>, driver: Driver, is_spare: bool) -> Worker<'a> {
        Worker {
            refs,
            runner: Runner::new(refs),
            inbound: Inbound::new(refs),
            idle: Idle::new(refs),
            driver,
            meter: Meter::new(refs),
            updates: Updates::new(refs),
            trims: TrimSchedule::default(),
            is_spare,
            sheds_load: refs.scheduler.settings.shed_above.is_some(),
            trace: None,
        }
    }

    /// Runs work until the runtime stops, or until it is a spare that should retire.
    fn run(&mut self) -> Exit {
        let mut yielded = None;
        loop {
            yielded = match self.step(yielded) {
                Step::Ran(yielded) => yielded,
                Step::IdleUntil(deadline) => match self.sleep(deadline) {
                    Continue(()) => None,
                    Break(()) => return Exit::Retire,
                },
                Step::Stopped => return Exit::Stop,
            };
        }
    }

    /// Gives the next work a turn, or looks for work if there is none. `yielded` is what the last
    /// step returned: it is queued here, behind anything that the upkeep brings in.
    #[inline(always)]
    fn step(&mut self, yielded: Option<Runnable>) -> Step {
        let next = if self.runner.turns() < self.refs.shared.upkeep_at.load(Relaxed) {
            self.refs.local().next_after(yielded)
        } else {
            let Continue(next) = self.next_after_upkeep(yielded) else { return Step::Stopped };
            next
        };
        match next {
            Some(runnable) => Step::Ran(self.runner.give_turn(runnable, self.meter.now())),
            None => self.find_work(),
        }
    }

    /// Does a busy worker's upkeep, and takes the next work. Breaks if the runtime has stopped,
    /// or if the last turn forked and this is the child.
    #[inline(never)]
    fn next_after_upkeep(
        &mut self,
        yielded: Option<Runnable>,
    ) -> ControlFlow<(), Option<Runnable>> {
        if self.refs.scheduler.process.is_ancestor() {
            return Break(());
        }
        self.refs.local().settle_nested();
        if yielded.is_none() && (self.idle.is_idle() || self.refs.local().ready.is_empty()) {
            // `find_work` comes next, and does the upkeep itself.
            return Continue(None);
        }
        let now = clock::now();
        self.run_callbacks(now);
        if self.upkeep(now).is_break() {
            yielded.into_iter().for_each(|runnable| self.refs.local().admit(runnable));
            return Break(());
        }
        self.driver.poll_io_while_busy(now);
        let next_upkeep = self.runner.turns() + self.meter.next_stride(now);
        self.refs.shared.upkeep_at.store(next_upkeep, Relaxed);
        self.enter(Activity::Busy, now, yielded.is_some());
        let mut local = self.refs.local();
        if local.ready.movable_len() >= BACKLOG && local.layout.assignments.len() > 1 {
            local.refresh_layout();
            self.refs.scheduler.call_for_help(&local.layout, local.layout.classes.serves, now);
        }
        let next = local.next_after(yielded);
        drop(local);
        self.record_turn(next.as_ref());
        if self.refs.scheduler.is_in(Phase::Cancelling) {
            self.cancel_before_turn(next.as_ref());
        }
        Continue(next)
    }

    /// Shutdown itself finds only the threads that are blocked.
    #[cold]
    fn cancel_before_turn(&self, next: Option<&Runnable>) {
        let thread = next.filter(|it| it.flags().is_started_thread()).map(Runnable::id);
        thread.into_iter().for_each(interrupt::cancel_for_shutdown);
        self.refs.shared.request_upkeep();
    }

    /// What busy and idle workers alike do every few microseconds. Breaks if the runtime has
    /// stopped.
    #[inline(always)]
    fn upkeep(&mut self, now: Nanos) -> ControlFlow<()> {
        self.inbound.collect();
        self.runner.retry_if_due(now);
        if self.trims.is_due(now) {
            self.trim(now);
        }
        if self.refs.scheduler.alarm.needs_postponing(now) {
            self.postpone_alarm(now);
        }
        if self.refs.scheduler.is_in(Phase::Stopped) { Break(()) } else { Continue(()) }
    }

    /// The part of the upkeep that may call the policy, wakers and destructors.
    #[inline(always)]
    fn run_callbacks(&mut self, now: Nanos) {
        if self.updates.are_pending() {
            self.apply_updates();
        }
        self.driver.fire_timers(now);
    }

    #[cold]
    fn apply_updates(&mut self) {
        self.updates.apply();
        self.updates.answer_loan(|| self.runner.is_needed());
        self.idle.choose_victims();
        self.trace = self.refs.scheduler.recording_of(self.refs.shared);
        self.runner.share_stacks_if_short();
    }

    #[cold]
    fn postpone_alarm(&self, now: Nanos) {
        let Scheduler { alarm, takeover, .. } = self.refs.scheduler;
        alarm.postpone(&self.refs.local.borrow().layout, takeover, now);
    }

    /// Frees what a burst has left unused. The monitor then returns the memory to the kernel.
    #[cold]
    fn trim(&mut self, now: Nanos) {
        let is_needed = self.needs_trim();
        let is_done = self.runner.trim();
        self.trims.record(now, self.runner.turns(), is_done);
        if is_needed {
            let mut local = self.refs.local();
            local.ready.shrink();
            local.background.shrink();
            if is_done {
                local.outbox.trim();
            }
            self.inbound.shrink_buffers();
            self.idle.shrink_buffers();
            self.driver.shrink_buffers();
            self.refs.scheduler.wake_monitor();
        }
    }

    fn needs_trim(&self) -> bool {
        self.trims.has_seen_burst(self.runner.turns())
            || self.runner.needs_trim()
            || self.refs.local.borrow().outbox.has_surplus_lanes()
    }

    /// When an idle worker next has something to do.
    fn next_deadline(&self) -> Nanos {
        let next_trim = if self.needs_trim() { self.trims.next() } else { NEVER };
        self.runner.next_retry().min(self.driver.next_deadline()).min(next_trim)
    }

    /// Runs `body`, in which an idle worker may call wakers or the policy. Meanwhile it does not
    /// count as idle, so that if they hang, it is rescued and reported like any stuck worker.
    #[inline(always)]
    fn with_callbacks<R>(&mut self, now: Nanos, body: impl FnOnce(&mut Self) -> R) -> R {
        self.refs.shared.status.publish_activity(Activity::Callbacks, now);
        self.idle.wake_monitor_after_sleep();
        let result = body(self);
        self.refs.shared.status.publish_activity(Activity::Idle, self.meter.now());
        result
    }

    #[inline(always)]
    fn dispatch_io_while_idle(&mut self, now: Nanos) {
        if self.driver.has_io_events() {
            self.with_callbacks(now, |worker| worker.driver.dispatch_io(now));
        } else {
            self.driver.dispatch_io(now);
        }
    }

    /// Handles an empty run queue: steals, runs background work, or spins for a hand-off. It
    /// returns once it has run or queued something, or when the worker should sleep.
    #[inline(never)]
    fn find_work(&mut self) -> Step {
        let mut now = if self.idle.is_idle() {
            clock::now()
        } else {
            self.inbound.collect();
            if !self.refs.local().ready.is_empty() {
                return Step::Ran(None);
            }
            self.become_idle()
        };
        loop {
            if self.updates.are_pending() || self.driver.next_deadline() <= now {
                self.with_callbacks(now, |worker| worker.run_callbacks(now));
            }
            if self.upkeep(now).is_break() {
                return Step::Stopped;
            }
            self.idle.steal_if_due(now);
            if !self.refs.local().ready.is_empty() {
                self.driver.poll_io_while_busy(now);
                let is_hand_off =
                    self.inbound.take_had_hand_off() || self.idle.since() == Some(now);
                self.become_busy(now, is_hand_off);
                self.enter(Activity::Busy, now, false);
                return Step::Ran(None);
            }
            let background = self.refs.local().background.pop();
            if let Some(runnable) = background {
                self.run_in_background(runnable, now);
                return Step::Ran(None);
            }
            if !self.idle.may_spin(now) {
                return Step::IdleUntil(self.next_deadline());
            }
            if self.driver.poll_io_while_idle(now) {
                self.dispatch_io_while_idle(now);
                now = clock::now();
                continue;
            }
            self.idle.wake_monitor_after_sleep();
            // Under a trace, all work goes through the queue, where its turns are recorded.
            match self.inbound.spin(&mut self.runner, now, self.trace.is_none()) {
                Spun::Ran { waited, yielded } => {
                    self.become_busy(now + waited, true);
                    return Step::Ran(yielded);
                }
                Spun::Until(later) => now = later,
            }
        }
    }

    /// Returns the time.
    #[inline(always)]
    fn become_idle(&mut self) -> Nanos {
        while !self.refs.local().detached.is_empty() {
            wake::release_detached(usize::MAX);
        }
        let now = clock::now();
        self.enter(Activity::Idle, now, false);
        self.refs.debug_info.clear();
        self.record_turn(None);
        self.inbound.take_had_hand_off();
        self.idle.begin(now);
        now
    }

    fn become_busy(&mut self, now: Nanos, is_hand_off: bool) {
        self.idle.end(now, is_hand_off);
        self.meter.leave_idle(now);
        self.refs.shared.request_upkeep();
    }

    #[inline(never)]
    fn run_in_background(&mut self, runnable: Runnable, now: Nanos) {
        // Background work may never run out, so descriptors are polled between its turns.
        if self.driver.poll_io_while_idle(now) {
            self.dispatch_io_while_idle(now);
        }
        self.idle.interrupt();
        self.enter(Activity::Background, now, false);
        self.record_turn(Some(&runnable));
        if self.refs.scheduler.is_in(Phase::Cancelling) {
            self.cancel_before_turn(Some(&runnable));
        }
        if let Some(yielded) = self.runner.give_turn(runnable, now) {
            self.refs.local().admit(yielded);
        }
        self.refs.shared.request_upkeep();
    }

    /// Breaks, instead of sleeping, if this is a spare that should retire.
    #[inline(never)]
    fn sleep(&mut self, deadline: Nanos) -> ControlFlow<()> {
        let mut retires_at = self.retirement();
        if retires_at != NEVER && retires_at <= clock::now() {
            let control = self.refs.scheduler.control();
            if threads::has_children() {
                // A child may have asked to be killed when the thread that started it exits.
                retires_at = NEVER;
            } else if control.is_some_and(|control| control.retire_spare(self.refs.id)) {
                return Break(());
            }
        }
        self.idle.sleep(&mut self.driver, deadline.min(retires_at), || {
            self.inbound.has_mail() || self.updates.are_pending()
        });
        self.dispatch_io_while_idle(clock::now());
        // This sends the next step back to `find_work`, even if waking has queued some work.
        self.refs.shared.request_upkeep();
        Continue(())
    }

    /// When this worker should retire, if it stays idle.
    fn retirement(&self) -> Nanos {
        let is_free = || {
            self.refs.local.borrow().layout.classes.serves.is_empty() && !self.runner.is_needed()
        };
        let is_free_spare = self.is_spare && self.refs.scheduler.is_in(Phase::Running) && is_free();
        self.idle.since().filter(|_| is_free_spare).map_or(NEVER, |since| since + SPARE_KEEP_ALIVE)
    }

    /// Sends the waiters of a retiring spare's timers and descriptors to other workers, and leaves its
    /// mail to the monitor.
    fn hand_over(&mut self) {
        let WorkerRefs { shared, scheduler, .. } = self.refs;
        self.refs.local().has_stopped = true;
        self.driver.evict_timers();
        shared.driver.close_io();
        wake::release_detached(usize::MAX);
        self.updates.cancel_undeliverable();
        // A waker or a destructor may just have spawned work here.
        let mut local = self.refs.local();
        while let Some(runnable) = local.ready.pop().or_else(|| local.background.pop()) {
            assert!(shared.mailbox.post(runnable).is_ok(), "only its own thread closes it");
        }
        local.outbox.wake_peers_with_unread_mail();
        self.runner.share_stacks();
        self.inbound.return_lanes();
        shared.mailbox.set_driver(scheduler.alarm.driver.clone());
        shared.set_retired(true);
        shared.mailbox.unpark();
    }

    /// Publishes a change of activity, or that the same one goes on. `holds_yielded` says that some
    /// runnable work is in hand, and not yet in the queue.
    #[inline(always)]
    fn enter(&mut self, activity: Activity, now: Nanos, holds_yielded: bool) {
        self.refs.shared.counters.turns.set(self.runner.turns());
        self.meter.enter(activity, now, holds_yielded);
        if self.sheds_load {
            self.refs.local().mark_queues(activity, now);
        }
        if activity == Activity::Busy {
            self.updates.request_first_core();
        }
        if activity != Activity::Idle {
            self.idle.wake_monitor_after_sleep();
        }
    }

    /// If a trace is on, records that `next` is about to run, or with `None`, that nothing is.
    ///
    /// Tracing forces an upkeep before each turn and records there, so the fast path needs no
    /// tracing check.
    #[inline(always)]
    fn record_turn(&self, next: Option<&Runnable>) {
        if let Some(trace) = &self.trace {
            trace.record(next.and_then(Runnable::snapshot));
            self.refs.shared.request_upkeep();
        }
    }

    /// Cancels all the work that is left after [`run`](Self::run), so that no joiner waits for ever.
    fn cancel_remaining_work(&mut self) {
        self.refs.debug_info.clear();
        self.record_turn(None);
        self.runner.share_stacks();
        let mut left = self.runner.take_waiters();
        self.refs.shared.mailbox.close(&mut left);
        if self.refs.scheduler.has_unfinished_work() {
            let parked = context::seize_parked(|worker, _| worker == self.refs.id);
            left.extend(parked.into_iter().map(|woken| woken.runnable));
        }
        self.refs.local().has_stopped = true;
        self.driver.evict_timers();
        // A cancellation runs destructors and wakers, which can send more work here.
        loop {
            self.inbound.collect();
            let mut local = self.refs.local();
            while let Some(runnable) = local.ready.pop().or_else(|| local.background.pop()) {
                left.push(runnable);
            }
            local.outbox.recall_from_stopped();
            if left.is_empty() && !local.outbox.has_undeliverable() && local.detached.is_empty() {
                return;
            }
            drop(local);
            left.drain(..).for_each(|runnable| self.runner.cancel(runnable));
            self.updates.cancel_undeliverable();
            wake::release_detached(usize::MAX);
        }
    }
}
