//! The worker loop: take the next runnable context, give it a turn, and file it by how that ended.
//!
//! Everything else that a worker must do is its *upkeep*, which runs every few microseconds: after
//! every turn if turns are long, and after many if they are short.

mod idle;
mod lineage;
mod meter;
mod spin;
mod starved;
mod thread;
mod upkeep;

use std::cell::RefMut;
use std::sync::Arc;
use std::task::Waker;

use arachne_policy::Class;
pub(crate) use thread::{WorkerThread, start_worker};

use super::local::{Local, LocalSlot};
use super::{Phase, Scheduler, Worker, waker};
use crate::context::{Ended, Home, Ran, Runnable, Tokens, Traits, Unstarted};
use crate::handoff::{LaneReader, Message};
use crate::stack::{Fiber, FiberCache};
use crate::sys::clock::{MILLISECOND, Nanos};
use crate::sys::poller::Poller;
use crate::unwind::contain;

/// The memo of a fiber whose thread may move, and so is nobody's resident.
const NOT_RESIDENT: usize = 0;

/// The state that only the loop needs. What jobs need too is in [`Local`].
struct Loop<'a> {
    local: &'a LocalSlot,
    scheduler: Arc<Scheduler>,
    worker: Arc<Worker>,
    home: Home,
    poller: Arc<Poller>,
    lanes: Vec<LaneReader>,
    fibers: FiberCache,
    lineages: lineage::Lineages,
    starved: starved::Starved,
    meter: meter::Meter,
    spin: spin::SpinBudget,
    duty: upkeep::Duty,
    turns_until_upkeep: u32,
    next_look: Nanos,
    looks: usize,
    /// It has slept since it last ran anything, so the monitor may have gone to sleep too.
    has_slept: bool,
    /// Buffers that are kept to save allocations.
    messages: Vec<Message>,
    runnables: Vec<Runnable>,
    wakers: Vec<Waker>,
}

/// What the loop does next.
enum Next {
    Start(Unstarted),
    Run(Runnable),
    LookAgain,
    Stop,
}

impl<'a> Loop<'a> {
    #[inline(always)]
    fn local(&self) -> RefMut<'a, Local> {
        RefMut::map(self.local.borrow_mut(), |slot| slot.as_deref_mut().expect("it is a worker"))
    }

    /// Returns when the runtime has stopped.
    fn run(&mut self) {
        let mut yielded: Option<Runnable> = None;
        loop {
            // A thread that yields is queued after the upkeep, behind what that brings in.
            if self.turns_until_upkeep == 0 && !self.upkeep_between_turns(yielded.as_ref()) {
                return yielded.into_iter().for_each(|runnable| self.local().admit(runnable));
            }
            let queued = {
                let mut local = self.local();
                if let Some(runnable) = yielded.take() {
                    local.admit(runnable);
                }
                local.normal.pop()
            };
            let runnable = match queued {
                Some(runnable) => runnable,
                None => match self.find_work() {
                    Next::Run(runnable) => runnable,
                    Next::Start(thread) => {
                        self.count_turn();
                        yielded = self.start(thread);
                        continue;
                    }
                    Next::LookAgain => continue,
                    Next::Stop => return,
                },
            };
            self.count_turn();
            yielded = if runnable.traits().is_started_thread() {
                self.resume(runnable)
            } else {
                match runnable.into_unstarted() {
                    Ok(thread) => self.start(thread),
                    Err(task) => self.poll(task),
                }
            };
        }
    }

    #[inline(always)]
    fn count_turn(&mut self) {
        self.turns_until_upkeep = self.turns_until_upkeep.saturating_sub(1);
        self.worker.counters.turns.add(1);
    }

    /// Like `resume` and `poll`, returns the context if it is still runnable after its turn.
    #[inline(always)]
    fn start(&mut self, thread: Unstarted) -> Option<Runnable> {
        if !self.scheduler.is_in(Phase::Running) {
            return self.cancel(thread.into_runnable());
        }
        let traits = thread.runnable().traits();
        let entry = if traits.is_movable_thread() { NOT_RESIDENT } else { thread.entry_point() };
        if !traits.has(Traits::PINNED | Traits::SETTLED)
            && let Some(turn) = self.lineages.turn_to_spread(entry, self.meter.now())
            && let Some(elsewhere) = self.settlement(traits.class(), turn)
        {
            self.local().send(elsewhere, thread.into_runnable().settled());
            return None;
        }
        let size = thread.stack_size().unwrap_or(self.scheduler.tuning.stack_size);
        let mut fiber = match self.fibers.take(size) {
            Ok(fiber) => fiber,
            Err(error) => return self.starve(thread, &error),
        };
        fiber.set_memo(entry);
        thread.runnable().prefetch();
        match thread.start(fiber) {
            Ran::Paused(runnable, waits) => {
                if entry != NOT_RESIDENT {
                    self.lineages.moved_in(entry);
                }
                self.park(runnable, waits)
            }
            Ran::Ended(ended, fiber) => {
                self.lineages.passed_through(entry);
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
                    self.lineages.moved_out(fiber.memo());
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
        let waker = waker::for_future(task.id());
        match task.poll(&waker) {
            Ok(ended) => {
                self.conclude(ended);
                None
            }
            Err(task) => task.park(Tokens::WAKE, self.home),
        }
    }

    #[inline(always)]
    fn park(&mut self, thread: Runnable, waits: Tokens) -> Option<Runnable> {
        if waits == Tokens::NONE { Some(thread) } else { thread.park(waits, self.home) }
    }

    #[inline(always)]
    fn retire(&mut self, ended: Ended, fiber: Fiber) -> Option<Runnable> {
        self.fibers.put(fiber);
        self.starved.stack_freed();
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
    fn settlement(&self, class: Class, turn: usize) -> Option<Home> {
        let local = self.local();
        let workers = &local.layout.route(class)?.settlements;
        let own = workers.iter().position(|&home| home == self.home)?;
        let chosen = &local.layout.role(workers[(own + turn) % workers.len()])?.worker;
        let is_free = !chosen.status.is_stuck(self.meter.now(), MILLISECOND);
        (chosen.home() != self.home && is_free).then(|| chosen.home())
    }
}
