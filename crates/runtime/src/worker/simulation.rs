//! The steps of the one worker of a [`Simulation`].
//!
//! It does a whole upkeep before every turn, so that the order of turns does not depend on how long
//! they take.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::iter;
use std::sync::Arc;

use super::{Callback, Step, Worker};
use crate::context::Runnable;
use crate::driver::Driver;
use crate::sched::{Activity, DEADLOCKED_AFTER, Phase, Simulation};
use crate::sys::clock::{self, NEVER, Nanos, RETRY_PERIOD};

pub(super) struct Simulator {
    simulation: Arc<Simulation>,
    timers: Driver,
    draws: u64,
    /// With a seed, all runnable work is moved here, whatever its priority.
    runnable: Vec<Runnable>,
    deadlocked_at: Nanos,
}

impl Simulator {
    pub(super) fn new(simulation: &Arc<Simulation>) -> Box<Simulator> {
        let (timers, simulation) =
            (Driver::without_epoll(&simulation.timers), Arc::clone(simulation));
        Box::new(Simulator {
            simulation,
            timers,
            draws: 0,
            runnable: Vec::new(),
            deadlocked_at: NEVER,
        })
    }

    /// Chooses the work for the next turn.
    fn next(&mut self, worker: &mut Worker) -> Option<Runnable> {
        if let Some(yielded) = worker.yielded.take() {
            worker.admit(yielded);
        }
        let mut pop = || worker.ready.pop().or_else(|| worker.background.pop());
        let Some(seed) = self.simulation.seed else { return pop() };
        self.runnable.extend(iter::from_fn(pop));
        let mut random = DefaultHasher::new();
        (seed, self.draws).hash(&mut random);
        let index = (random.finish() as usize).checked_rem(self.runnable.len())?;
        self.draws += 1;
        Some(self.runnable.swap_remove(index))
    }

    fn step(&mut self, worker: &mut Worker) -> Step {
        loop {
            // This is read first, since whatever was still running may yet send mail.
            let (is_alone, now) = (worker.idle.is_idle() && worker.is_alone(), clock::now());
            if !(worker.has_called_back && worker.has_work()) {
                self.timers.expire_timers(self.simulation.now(), &mut worker.wakers);
                worker.driver.park(now, &mut worker.wakers);
            }
            if let Some(step) = worker.upkeep(now) {
                return step;
            } else if let Some(runnable) = self.next(worker) {
                self.deadlocked_at = NEVER;
                if worker.idle.is_idle() {
                    worker.become_busy(now, false);
                }
                worker.enter(Activity::Busy, now);
                return worker.turn_for(runnable);
            } else if !worker.idle.is_idle() {
                worker.become_idle(now);
                continue;
            }
            // Nothing tells the worker that a detached blocking job has ended.
            let mut wakes_at = now + RETRY_PERIOD;
            match self.simulation.next_timer() {
                Some(due) if is_alone && self.simulation.jump_to(due) => {
                    self.timers.expire_timers(due, &mut worker.wakers);
                    continue;
                }
                Some(due) if due > now => wakes_at = wakes_at.min(due),
                None if is_alone && !worker.may_be_woken() => {
                    self.deadlocked_at = self.deadlocked_at.min(now + DEADLOCKED_AFTER);
                    if now >= self.deadlocked_at {
                        worker.callbacks.push(Callback::ReportDeadlock);
                    }
                }
                _ => self.deadlocked_at = NEVER,
            }
            worker.sleep(wakes_at.min(worker.next_deadline()));
        }
    }
}

impl Worker {
    #[cold]
    pub(super) fn simulate(&mut self) -> Step {
        let mut simulator = self.simulator.take().expect("the worker is a simulation's");
        let step = simulator.step(self);
        self.simulator = Some(simulator);
        step
    }

    pub(super) fn stop_simulating(&mut self, left: &mut Vec<Runnable>) {
        if let Some(simulator) = &mut self.simulator {
            left.append(&mut simulator.runnable);
            simulator.timers.expire_timers(NEVER, &mut self.wakers);
        }
    }

    /// Whether the test is under way, and none of it is running on the runtime's other kernel threads.
    fn is_alone(&self) -> bool {
        let (scheduler, layout) = (&self.scheduler, self.scheduler.layout());
        let mut others = layout.workers().filter(|worker| worker.id() != self.id);
        scheduler.is_in(Phase::Running)
            && scheduler.has_unfinished_work()
            && !scheduler.pools().any(|pool| pool.is_busy())
            && others.all(|worker| worker.mailbox.sleep.is_asleep() && !worker.has_mail())
            && scheduler.tokio.get().is_none_or(|it| it.metrics().busy_workers == 0)
    }

    /// Whether some work may be waiting for the world outside.
    fn may_be_woken(&self) -> bool {
        self.scheduler.tokio.get().is_some()
            || self.scheduler.layout().workers().any(|worker| worker.driver.reactor().is_awaited())
    }
}
