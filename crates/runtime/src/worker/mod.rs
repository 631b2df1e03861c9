//! The worker loop: take the next runnable context, give it a turn, and file it by how that ended.
//!
//! Everything else that a worker must do is its *upkeep*, which runs every few microseconds: after
//! every turn if turns are long, and after many if they are short.

mod delay;
mod idle;
mod lifetimes;
mod meter;
pub(crate) mod rescue;
mod sockets;
mod spin;
mod starved;
mod thread;
mod upkeep;

use std::cell::{RefCell, RefMut};
use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use arachne_policy::Class;
pub(crate) use thread::{WorkerThread, start_worker};

use crate::context::{Ended, Ran, Runnable, SchedFlags, Unstarted, WakeReasons, WorkerId};
use crate::ops::local::WorkerLocal;
use crate::ops::wake;
use crate::queue::{LaneReader, Message};
use crate::sched::{Phase, Scheduler, WorkerShared};
use crate::stack::{Fiber, FiberCache, StackSize};
use crate::sys::atomics::out_of_line;
use crate::sys::clock::{MILLISECOND, Nanos};
use crate::sys::poller::Poller;
use crate::unwind::contain;

/// The memo of a fiber whose thread may move, and so is nobody's resident.
const NOT_RESIDENT: usize = 0;

/// The state that only the loop needs. What jobs need too is in [`WorkerLocal`].
struct Worker<'a> {
    local: &'a RefCell<WorkerLocal>,
    scheduler: Arc<Scheduler>,
    worker: Arc<WorkerShared>,
    worker_id: WorkerId,
    poller: Arc<Poller>,
    lanes: Vec<LaneReader>,
    fibers: FiberCache,
    stack_size: StackSize,
    lifetimes: lifetimes::LifetimeStats,
    starved: starved::StackWaiters,
    meter: meter::Meter,
    spin: spin::SpinBudget,
    sockets: sockets::Sockets,
    duty: upkeep::Duty,
    turns: u64,
    /// How long the last full round of spinning took.
    round_time: Nanos,
    next_look: Nanos,
    looks: usize,
    /// It has slept since it last ran anything, so the monitor may have gone to sleep too.
    has_slept: bool,
    /// Buffers that are kept to save allocations.
    messages: Vec<Message>,
    runnables: Vec<Runnable>,
}

impl<'a> Worker<'a> {
    #[inline(always)]
    fn local(&self) -> RefMut<'a, WorkerLocal> {
        self.local.borrow_mut()
    }

    /// Returns when the runtime has stopped.
    fn run(&mut self) {
        let mut yielded: Option<Runnable> = None;
        loop {
            // A thread that yields is queued after the upkeep, behind what that brings in.
            let next = if self.turns < self.worker.upkeep_at.load(Relaxed) {
                self.local().next_after(yielded)
            } else if self.upkeep_between_turns(yielded.is_some()) {
                let next = self.local().next_after(yielded);
                self.trace(next.as_ref());
                next
            } else {
                return yielded.into_iter().for_each(|runnable| self.local().admit(runnable));
            };
            yielded = match next {
                Some(runnable) => self.give_turn(runnable),
                None => match self.find_work() {
                    ControlFlow::Continue(yielded) => yielded,
                    ControlFlow::Break(()) => return,
                },
            };
        }
    }

    /// Like the three that it chooses from, returns the context if it is runnable after its turn.
    #[inline(always)]
    fn give_turn(&mut self, runnable: Runnable) -> Option<Runnable> {
        self.count_turn(&runnable);
        if runnable.flags().is_started_thread() {
            return self.resume(runnable);
        }
        match runnable.into_unstarted() {
            Ok(thread) => self.start(thread),
            Err(task) => self.poll(task),
        }
    }

    #[inline(always)]
    fn count_turn(&mut self, runnable: &Runnable) {
        self.turns += 1;
        self.meter.debug_info.begin_turn(runnable);
    }

    /// While there is a trace, an upkeep comes before every turn, so that others need not look.
    #[inline(always)]
    fn trace(&self, next: Option<&Runnable>) {
        if let Some(trace) = &self.duty.trace {
            trace.record(next.and_then(Runnable::snapshot));
            self.worker.request_upkeep();
        }
    }

    /// Movable work that has left for another class goes at once, and not after the upkeep.
    #[inline(always)]
    fn unless_reclassed(&mut self, yielded: Runnable) -> Option<Runnable> {
        if yielded.flags().class() == self.meter.debug_info.class() {
            return Some(yielded);
        }
        self.local().admit(yielded);
        None
    }

    #[inline(always)]
    fn start(&mut self, thread: Unstarted<'_>) -> Option<Runnable> {
        if !self.scheduler.is_in(Phase::Running) {
            return self.cancel(thread.into_runnable());
        }
        let flags = thread.runnable().flags();
        let entry = if flags.is_movable_thread() { NOT_RESIDENT } else { thread.entry_point() };
        if !flags.has(SchedFlags::BOUND | SchedFlags::SPREAD)
            && let Some(turn) = self.lifetimes.turn_to_spread(entry, self.meter.now())
            && let Some(elsewhere) = self.settlement(flags.class(), turn)
        {
            self.local().send(elsewhere, thread.into_runnable().spread());
            return None;
        }
        let size = thread.stack_size().unwrap_or(self.stack_size);
        let fiber = match self.fibers.take(size) {
            Ok(fiber) => fiber,
            Err(error) => return self.starve(thread.into_runnable(), size, &error),
        };
        thread.runnable().prefetch();
        match thread.start(fiber, entry) {
            Ran::Paused(runnable, waits) => {
                if entry != NOT_RESIDENT {
                    self.lifetimes.moved_in(entry);
                }
                self.park(runnable, waits)
            }
            Ran::Ended(ended, fiber) => {
                self.lifetimes.passed_through(entry);
                self.retire(ended, fiber)
            }
        }
    }

    #[inline(always)]
    fn resume(&mut self, thread: Runnable) -> Option<Runnable> {
        match thread.resume() {
            Ran::Paused(runnable, waits) => self.park(runnable, waits),
            Ran::Ended(ended, fiber) => {
                if fiber.memo() != NOT_RESIDENT {
                    self.lifetimes.moved_out(fiber.memo());
                }
                self.retire(ended, fiber)
            }
        }
    }

    #[inline(always)]
    fn poll(&mut self, task: Runnable) -> Option<Runnable> {
        if !self.scheduler.is_in(Phase::Running) {
            return self.cancel(task);
        }
        let waker = wake::future_waker(task.id());
        match task.poll(&waker) {
            Ok(ended) => {
                self.conclude(ended);
                None
            }
            Err(task) => task
                .park(WakeReasons::WAKE, self.worker_id)
                .and_then(|it| self.unless_reclassed(it)),
        }
    }

    #[inline(always)]
    fn park(&mut self, thread: Runnable, waits: WakeReasons) -> Option<Runnable> {
        match waits {
            WakeReasons::NONE if thread.flags().has(SchedFlags::BOUND) => Some(thread),
            WakeReasons::NONE => {
                out_of_line();
                self.unless_reclassed(thread)
            }
            _ => thread.park(waits, self.worker_id),
        }
    }

    #[inline(always)]
    fn retire(&mut self, ended: Ended, fiber: Fiber) -> Option<Runnable> {
        self.fibers.put(fiber);
        if self.duty.is_short_of_stacks {
            self.share_stacks();
        }
        self.conclude(ended);
        None
    }

    #[cold]
    fn cancel(&mut self, runnable: Runnable) -> Option<Runnable> {
        self.conclude(runnable.cancel());
        None
    }

    #[inline(always)]
    fn conclude(&mut self, Ended { joiner, vacant }: Ended) {
        self.worker.counters.finished.add(1);
        if let Some(vacant) = vacant {
            self.local().contexts.put(vacant);
        }
        if let Some(joiner) = joiner {
            contain(|| joiner.wake());
        }
    }

    /// The worker whose turn it is to take a long-lived thread, if that is another one.
    #[cold]
    fn settlement(&self, class: Class, turn: usize) -> Option<WorkerId> {
        let local = self.local();
        let workers = &local.layout.route(class)?.spread_targets;
        let own = workers.iter().position(|&worker_id| worker_id == self.worker_id)?;
        let chosen = &local.layout.assignment(workers[(own + turn) % workers.len()])?.worker;
        let is_free = !chosen.status.is_stuck(self.meter.now(), MILLISECOND);
        (chosen.worker_id() != self.worker_id && is_free).then(|| chosen.worker_id())
    }
}
