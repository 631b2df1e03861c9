//! The loop of the one worker of a [`Simulation`].
//!
//! It does a whole upkeep before every turn, so that the order of turns does not depend on how long
//! they take.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::iter;

use super::{Exit, Worker};
use crate::context::Runnable;
use crate::driver::Driver;
use crate::ops::local::WorkerLocal;
use crate::sched::{Activity, DEADLOCKED_AFTER, Phase, Simulation};
use crate::sys::clock::{self, MILLISECOND, NEVER, Nanos};

/// Nothing tells the worker that a detached blocking job has ended, so it looks this often.
const LONGEST_SLEEP: Nanos = MILLISECOND;

impl Worker<'_> {
    pub(super) fn simulate(&mut self, simulation: &Simulation) -> Exit {
        let mut timers = Driver::without_epoll(&simulation.timers);
        let mut order = Order { seed: simulation.seed, draws: 0, runnable: Vec::new() };
        let mut deadlocked_at = NEVER;
        while !self.refs.scheduler.process.is_ancestor() {
            // This is read first, since whatever was still running may yet send mail.
            let (is_alone, now) = (self.idle.is_idle() && self.is_alone(), clock::now());
            self.refs.local().settle_nested();
            self.run_callbacks(now);
            timers.fire_timers(simulation.now());
            self.driver.park(now);
            self.driver.dispatch_io(now);
            if self.upkeep(now).is_break() {
                order.runnable.drain(..).for_each(|runnable| self.refs.local().admit(runnable));
                timers.evict_timers();
                break;
            }
            let next = order.next(&mut self.refs.local());
            if let Some(runnable) = next {
                deadlocked_at = NEVER;
                self.simulate_turn(runnable, now);
                continue;
            } else if !self.idle.is_idle() {
                self.become_idle();
                continue;
            }
            let mut wakes_at = now + LONGEST_SLEEP;
            match simulation.next_timer() {
                Some(due) if is_alone && simulation.jump_to(due) => {
                    timers.fire_timers(due);
                    continue;
                }
                Some(due) if due > now => wakes_at = wakes_at.min(due),
                None if is_alone && !self.may_be_woken() => {
                    deadlocked_at = deadlocked_at.min(now + DEADLOCKED_AFTER);
                    (now >= deadlocked_at).then(&simulation.on_deadlock);
                }
                _ => deadlocked_at = NEVER,
            }
            let _ = self.sleep(wakes_at.min(self.next_deadline()));
        }
        Exit::Stop
    }

    fn simulate_turn(&mut self, runnable: Runnable, now: Nanos) {
        if self.idle.is_idle() {
            self.become_busy(now, false);
        }
        self.enter(Activity::Busy, now, true);
        self.record_turn(Some(&runnable));
        if self.refs.scheduler.is_in(Phase::Cancelling) {
            self.cancel_before_turn(Some(&runnable));
        }
        if let Some(yielded) = self.runner.give_turn(runnable, now) {
            self.refs.local().admit(yielded);
        }
    }

    /// Whether the test is under way, and none of it is running on the runtime's other kernel threads.
    fn is_alone(&self) -> bool {
        let (scheduler, layout) = (self.refs.scheduler, self.refs.scheduler.layout());
        let mut others = layout.workers().filter(|worker| worker.id() != self.refs.id);
        scheduler.is_in(Phase::Running)
            && scheduler.has_unfinished_work()
            && !scheduler.pools().any(|pool| pool.is_busy())
            && others.all(|worker| worker.mailbox.sleep.is_asleep() && !worker.has_mail())
            && !scheduler.tokio.get().is_some_and(|it| it.workers().iter().any(|it| it.is_awake()))
    }

    /// Whether some work may be waiting for the world outside.
    fn may_be_woken(&self) -> bool {
        let scheduler = self.refs.scheduler;
        scheduler.tokio.get().is_some()
            || scheduler.layout().workers().any(|worker| worker.driver.reactor().is_awaited())
    }
}

/// Chooses the work for each turn.
struct Order {
    seed: Option<u64>,
    draws: u64,
    /// With a seed, all runnable work is moved here, whatever its priority.
    runnable: Vec<Runnable>,
}

impl Order {
    fn next(&mut self, local: &mut WorkerLocal) -> Option<Runnable> {
        let mut pop = || local.ready.pop().or_else(|| local.background.pop());
        let Some(seed) = self.seed else { return pop() };
        self.runnable.extend(iter::from_fn(pop));
        let mut random = DefaultHasher::new();
        (seed, self.draws).hash(&mut random);
        let index = (random.finish() as usize).checked_rem(self.runnable.len())?;
        self.draws += 1;
        Some(self.runnable.swap_remove(index))
    }
}
