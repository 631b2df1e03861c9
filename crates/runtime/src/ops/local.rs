//! The state of a worker that the jobs running on it share with its loop.

use std::collections::VecDeque;
use std::sync::Arc;

use arachne_policy::Class;

use super::outbox::{Outbox, Unsent};
use super::wake::{ThreadWaker, wake_at_home};
use crate::context::{ContextCache, ContextId, Detached, Runnable, SchedFlags, Woken, WorkerId};
use crate::queue::{Message, RunQueue};
use crate::sched::{BACKLOG, ClassSet, Layout, Mailbox, Phase, Scheduler, WorkerShared};
use crate::sys::clock;

pub(crate) struct WorkerLocal {
    pub(crate) scheduler: Arc<Scheduler>,
    pub(crate) worker: Arc<WorkerShared>,
    pub(crate) worker_id: WorkerId,
    pub(crate) layout: Arc<Layout>,
    pub(crate) layout_version: u64,
    /// The runtime is running and has stacks, as of `layout_version`.
    pub(crate) is_untroubled: bool,
    serves: ClassSet,
    low_priority: ClassSet,
    pub(crate) normal: RunQueue,
    pub(crate) low: RunQueue,
    pub(crate) outbox: Outbox,
    /// See [`BlockingScope::may_spin_for_reply`](super::wait::BlockingScope::may_spin_for_reply).
    pub(crate) last_to_ask: Option<ThreadWaker>,
    /// The work that this worker last sent to itself.
    pub(crate) last_kept: Option<ContextId>,
    pub(crate) contexts: ContextCache,
    /// Join handles that were dropped, and are released in batches.
    pub(crate) detached: VecDeque<Detached>,
    /// Work for workers that have stopped. Cancelling it runs user code, so the loop does that.
    pub(crate) undeliverable: Vec<(WorkerId, Runnable)>,
}

impl WorkerLocal {
    pub(crate) fn new(
        scheduler: Arc<Scheduler>,
        worker: Arc<WorkerShared>,
        [normal, low]: [RunQueue; 2],
    ) -> WorkerLocal {
        WorkerLocal {
            worker_id: worker.worker_id(),
            outbox: Outbox::new(worker.worker_id()),
            scheduler,
            worker,
            layout: Arc::default(),
            layout_version: 0,
            is_untroubled: false,
            serves: ClassSet::default(),
            low_priority: ClassSet::default(),
            normal,
            low,
            last_to_ask: None,
            last_kept: None,
            contexts: ContextCache::new(),
            detached: VecDeque::new(),
            undeliverable: Vec::new(),
        }
    }

    #[inline(always)]
    pub(crate) fn refresh_layout(&mut self) {
        if self.scheduler.layout_version() != self.layout_version {
            self.load_layout();
        }
    }

    #[cold]
    fn load_layout(&mut self) {
        self.layout_version = self.scheduler.layout_version();
        self.layout = self.scheduler.layout();
        self.is_untroubled =
            self.scheduler.is_in(Phase::Running) && !self.scheduler.is_short_of_stacks();
        self.serves = self
            .layout
            .assignment(self.worker_id)
            .map(|assignment| assignment.serves)
            .unwrap_or_default();
        self.low_priority = self.layout.low_priority;
        self.outbox.follow(&self.layout);
    }

    pub(crate) fn serves(&self) -> ClassSet {
        self.serves
    }

    #[inline(always)]
    fn may_run_here(&self, flags: SchedFlags) -> bool {
        flags.has(SchedFlags::BOUND | SchedFlags::SPREAD) || self.serves.contains(flags.class())
    }

    #[inline(always)]
    fn is_low_priority(&self, flags: SchedFlags) -> bool {
        self.low_priority.contains(flags.class())
    }

    /// Queues work that has reached this worker, or sends it on if its class runs elsewhere.
    #[inline(always)]
    pub(crate) fn admit(&mut self, runnable: Runnable) {
        if self.may_run_here(runnable.flags()) {
            self.enqueue(runnable)
        } else {
            self.reroute(runnable)
        }
    }

    /// Queues what has just yielded at normal priority, and takes the next to run.
    #[inline(always)]
    pub(crate) fn next_after(&mut self, yielded: Option<Runnable>) -> Option<Runnable> {
        match yielded {
            Some(pinned) if pinned.flags().has(SchedFlags::BOUND) => {
                return Some(self.normal.rotate(pinned));
            }
            Some(movable) => self.admit(movable),
            None => {}
        }
        self.normal.pop()
    }

    #[inline(always)]
    fn enqueue(&mut self, runnable: Runnable) {
        let flags = runnable.flags();
        if self.is_low_priority(flags) {
            return self.enqueue_low(runnable);
        }
        // The job that is adding these may not give the loop a turn for a long time.
        let movable = self.normal.push(runnable);
        if movable >= BACKLOG && movable.is_power_of_two() {
            self.call_for_help(flags.class());
        }
    }

    #[inline(never)]
    fn enqueue_low(&mut self, runnable: Runnable) {
        self.low.push(runnable);
    }

    #[inline(never)]
    fn call_for_help(&self, class: Class) {
        if self.layout.assignments.len() > 1 {
            self.scheduler.call_for_help(&self.layout, class, clock::now());
        }
    }

    #[inline(never)]
    fn reroute(&mut self, runnable: Runnable) {
        // The worker that it would go to may be stuck, with nobody left to take it back.
        if self.scheduler.is_in(Phase::Stopped) {
            return self.enqueue(runnable);
        }
        self.refresh_layout();
        let route = self.layout.route_or_normal(runnable.flags().class());
        let to = self.outbox.choose(&route.workers, &self.normal);
        self.send(to, runnable);
        self.outbox.renew_stale_reading(to);
    }

    /// Makes work runnable on a worker of any runtime.
    #[inline(always)]
    pub(crate) fn send(&mut self, to: WorkerId, runnable: Runnable) {
        if to == self.worker_id {
            self.send_to_self(runnable);
        } else {
            self.send_message(to, Message::Ready(runnable));
        }
    }

    /// Out of line, because `send` is inlined wherever a program spawns.
    #[inline(never)]
    fn send_to_self(&mut self, runnable: Runnable) {
        self.last_kept = Some(runnable.id());
        self.enqueue(runnable);
    }

    #[inline(always)]
    pub(crate) fn send_message(&mut self, to: WorkerId, message: Message) {
        if let Err(unsent) = self.outbox.send(to, message) {
            self.send_another_way(to, unsent);
        }
    }

    #[cold]
    fn send_another_way(&mut self, to: WorkerId, unsent: Unsent) {
        match unsent {
            Unsent::NoLane(Message::Ready(runnable)) => {
                self.worker.counters.overflows.add(1);
                self.undeliverable
                    .extend(Mailbox::at(to).post(runnable).err().map(|refused| (to, refused)));
            }
            // The token coalesces in the context, so a flood of signals takes no memory.
            Unsent::NoLane(signal) => self.receive(signal),
            Unsent::Unread => self.recall_unread(),
        }
    }

    pub(crate) fn recall_unread(&mut self) {
        self.outbox.recall(&mut self.undeliverable);
    }

    /// Sends woken work back to the worker that it parked on, if its class still runs there.
    #[inline(always)]
    pub(crate) fn wake(&mut self, Woken { runnable, worker_id }: Woken) {
        let flags = runnable.flags();
        if worker_id == self.worker_id {
            self.admit(runnable);
        } else if !flags.has(SchedFlags::BOUND)
            && self
                .outbox
                .served_by(worker_id)
                .is_some_and(|classes| !classes.contains(flags.class()))
        {
            self.reroute(runnable);
        } else {
            self.send_message(worker_id, Message::Ready(runnable));
        }
    }

    #[inline(always)]
    pub(crate) fn receive(&mut self, message: Message) {
        match message {
            Message::Ready(runnable) => {
                runnable.prefetch();
                self.admit(runnable);
            }
            Message::Signal(id, reason) => {
                if let Some(woken) = wake_at_home(id, reason) {
                    self.wake(woken);
                }
            }
        }
    }
}
