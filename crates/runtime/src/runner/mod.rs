//! A runner's loop: ask the worker for the next step, and carry it out.
//!
//! A *runner* is a kernel thread that runs the work of one worker. The worker's [`Crew`] is all its runners. One of them holds
//! it, and the others have lost it in a takeover, or are spares. Such a runner is given only what the holder should not
//! run: the work that is bound to it, and threads whose turns keep being long.

mod crew;
mod habit;
mod lifetimes;
mod thread;
mod turn;

use std::mem;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;

pub(crate) use crew::{Crew, Crews};
use crew::{Job, Place};
use lifetimes::LifetimeStats;

use crate::Error;
use crate::context::{self, Arrived, Runnable, WorkerId};
use crate::driver::wake_all;
use crate::ops::wake;
use crate::sched::{Mailbox, Phase, Scheduler};
use crate::sys::atomics::lock;
use crate::sys::biased::Borrow;
use crate::sys::heap::Shrink;
use crate::sys::pin_mark;
use crate::sys::thread_word::kernel_thread_key;
use crate::unwind::contain;
use crate::worker::current::Installed;
use crate::worker::{Callback, Step, Worker};

/// The state that only a runner's own loop uses.
struct Loop<'a> {
    current: Installed<'a>,
    crew: &'a Arc<Crew>,
    place: Place,
    /// These two are copies, which save each turn a dependent load.
    scheduler: &'a Scheduler,
    worker_id: WorkerId,
    lifetimes: LifetimeStats,
    /// This is the crew's `anchor`.
    is_anchor: bool,
    /// Empty between calls, and kept only to save allocations.
    wakers: Vec<Waker>,
}

impl<'a> Loop<'a> {
    fn new(current: Installed<'a>, crew: &'a Arc<Crew>, place: Place) -> Loop<'a> {
        let (scheduler, worker_id) = (&*current.runner().scheduler, crew.shared.id());
        let (lifetimes, is_anchor, wakers) = Default::default();
        Loop { current, crew, place, scheduler, worker_id, lifetimes, is_anchor, wakers }
    }

    /// Returns when the runtime has stopped, when this is a spare that has been idle for long, or in the child of a fork.
    fn run(&mut self) {
        while !self.scheduler.process.is_ancestor() {
            match self.crew.next_job(self.place, self.weight()) {
                Job::RunWorker => {
                    if self.scheduler.may_pin() {
                        pin_mark::set_on_caller();
                    }
                    if self.run_worker() && self.cancel_remaining_work() {
                        return;
                    }
                }
                Job::Turn(runnable) => self.give_turn_without_worker(runnable),
                Job::StandBy => {
                    return self.crew.shared.preempted.stand_by(|thread| self.rescue(thread));
                }
                Job::Exit => return,
            }
            self.cancel_parked_after_stop();
        }
    }

    /// How many threads and tasks need this kernel thread to live on.
    fn bound_work(&self) -> usize {
        self.lifetimes.live() + context::local_tasks()
    }

    /// As [`bound_work`](Self::bound_work), with one for the threads that are yet to come to an anchor.
    fn weight(&self) -> usize {
        self.bound_work() + usize::from(self.is_anchor)
    }

    /// Returns true if the runtime has stopped, and false if this runner may have lost its worker.
    #[inline(never)]
    fn run_worker(&mut self) -> bool {
        let (mut yielded, mut arrived) = (None, Arrived::empty());
        let current = self.current;
        while let Some(mut worker) = current.worker() {
            let runnable = match worker.next(&mut yielded) {
                Some(runnable) => runnable,
                None => match worker.find_work(yielded.take(), &mut arrived) {
                    Step::Turn(runnable) => runnable,
                    Step::Arrival => {
                        current.runner().calls.store(0, Relaxed);
                        yielded = self.start(worker, arrived.take().expect("it has arrived"));
                        continue;
                    }
                    Step::Callbacks => {
                        self.call_back(worker);
                        continue;
                    }
                    Step::Stop => return !self.scheduler.process.is_ancestor(),
                },
            };
            current.runner().calls.store(0, Relaxed);
            yielded = self.give_turn(worker, runnable);
        }
        self.send_to_worker(yielded);
        false
    }

    /// Queues work from a turn that had no worker.
    fn send_to_worker(&self, yielded: Option<Runnable>) {
        if let Some(runnable) = yielded.filter(|_| !self.scheduler.process.is_ancestor()) {
            wake::post(self.crew.shared.mailbox, runnable);
        }
    }

    /// Callbacks may run the program's code, and so take any time. Like a turn, they can lose the worker.
    #[inline(never)]
    fn call_back(&mut self, mut worker: Borrow<'a, Worker>) {
        mem::swap(&mut worker.wakers, &mut self.wakers);
        let callbacks = mem::take(&mut worker.callbacks);
        let has_waiters = worker.has_threads_waiting_for_fibers();
        drop(worker);
        wake_all(&mut self.wakers);
        self.wakers.shrink();
        for callback in callbacks {
            match callback {
                Callback::RequestCore => self.scheduler.report_backlog(Some(self.worker_id)),
                Callback::PollArbiter => {
                    if let Some(control) = self.scheduler.control() {
                        control.poll_arbiter();
                    }
                }
                Callback::Cancel(worker, runnable) => {
                    wake::cancel_for(Mailbox::at(worker), runnable)
                }
                Callback::Drop(payload) => contain(|| drop(payload)),
                Callback::LogShortage(shortage) => {
                    tracing::error!("new threads must wait: {}", Error::from(shortage));
                }
                Callback::AnswerLoan { layout_version } => {
                    let has_threads = has_waiters || self.bound_work() > 0;
                    *lock(&self.crew.shared.answer_to_loan) = (layout_version, has_threads);
                }
                Callback::ReportDeadlock => {
                    if let Some(simulation) = &self.scheduler.settings.simulation {
                        (simulation.on_deadlock)();
                    }
                }
            }
        }
    }

    /// Cancels all the work that a stopped worker has left, so that no joiner waits for ever. Returns false if this runner
    /// may have lost the worker meanwhile.
    fn cancel_remaining_work(&mut self) -> bool {
        while let Some(mut worker) = self.current.worker() {
            let left = worker.take_remaining_work();
            if left.is_empty() && !worker.has_callbacks() {
                return true;
            }
            self.call_back(worker);
            left.into_iter().for_each(|runnable| self.cancel_at_home(runnable));
        }
        false
    }

    /// A turn that has outlasted its worker may have ended in a wait, which nobody else will now cancel.
    fn cancel_parked_after_stop(&mut self) {
        if self.scheduler.is_in(Phase::Stopped)
            && !self.scheduler.process.is_ancestor()
            && self.scheduler.has_unfinished_work()
        {
            for woken in context::seize_parked(|worker, _| worker == self.worker_id) {
                self.cancel_at_home(woken.runnable);
            }
        }
    }

    /// A local task can be dropped only by its own runner.
    fn cancel_at_home(&mut self, runnable: Runnable) {
        match runnable.flags().is_task().then(|| runnable.home()).flatten() {
            Some(home) if home != kernel_thread_key() => _ = self.send_home(runnable, home),
            _ => self.cancel(runnable),
        }
    }
}
