//! A worker: the queues, timers and descriptors of one core, and the choice of what runs next there.
//!
//! A worker is only state. A kernel thread, its [`Runner`], asks it for each [`Step`] and carries that out. Nothing in
//! this module runs a turn, a waker or the policy, so in between, the whole worker can pass to another runner.
//!
//! | File | Job |
//! |---|---|
//! | `current` | How running work finds its worker |
//! | `step` | Chooses the next step, and does the upkeep |
//! | `queueing` | Queues work here, or sends it to where it belongs |
//! | `outbox`, `inbound` | The two halves of a hand-off |
//! | `nesting` | Keeps trees of threads in few stacks |
//! | `preempted` | Resumes preempted threads |
//! | `idle`, `spin_limit`, `steal` | Spinning, sleeping and stealing |
//! | `meter`, `delay` | Accounts for time, and measures queueing delay |
//! | `updates` | Acts on a new layout |
//! | `fibers`, `trim` | Caches stacks, and frees what a burst has left |
//! | `simulation` | The steps of a test's worker |

pub(crate) mod current;
mod delay;
mod fibers;
mod idle;
mod inbound;
mod meter;
#[cfg(all(test, loom))]
mod models;
mod nesting;
mod outbox;
mod preempted;
mod queueing;
mod simulation;
mod spin_limit;
mod steal;
mod step;
mod trim;
mod updates;

use std::any::Any;
use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::task::Waker;

use arachne_policy::Shedder;
pub(crate) use current::Runner;
use fibers::Fibers;
use idle::Idle;
use inbound::Inbound;
use meter::Meter;
use outbox::Outbox;
use simulation::Simulator;
use steal::Thief;
pub(crate) use step::Step;
use trim::TrimSchedule;
use updates::{LayoutCache, Updates};

use crate::context::{
    ContextCache, ContextId, Detached, Runnable, SchedFlags, WorkerDebugInfo, WorkerId,
};
use crate::driver::{Driver, DriverHandle};
use crate::queue::{ReadyQueue, RunQueue};
use crate::sched::{Mailbox, Scheduler, Turns, WorkerShared};
use crate::stack::Shortage;
use crate::sys::clock::NEVER;

/// Other threads see only its [`WorkerShared`].
pub(crate) struct Worker {
    pub(crate) scheduler: Arc<Scheduler>,
    pub(crate) shared: Arc<WorkerShared>,
    /// These four are copies, which save the hot paths a dependent load.
    pub(crate) id: WorkerId,
    pub(crate) mailbox: &'static Mailbox,
    debug_info: &'static WorkerDebugInfo,
    /// The flags for the runtime's kind of thread.
    pub(crate) thread_flags: SchedFlags,
    pub(crate) layout: LayoutCache,
    pub(crate) ready: ReadyQueue,
    /// The work of classes of low priority.
    background: RunQueue,
    /// Work that has yielded, and will be queued behind what the present upkeep brings in.
    yielded: Option<Runnable>,
    turns: u64,
    pub(crate) outbox: Outbox,
    inbound: Inbound,
    idle: Idle,
    thief: Thief,
    driver: Driver,
    pub(crate) meter: Meter,
    updates: Updates,
    trims: TrimSchedule,
    fibers: Fibers,
    pub(crate) contexts: ContextCache,
    /// Join handles that have been dropped. They are released in batches.
    detached: VecDeque<Detached>,
    /// What the next [`Step::Callbacks`] must do.
    pub(crate) wakers: Vec<Waker>,
    pub(crate) callbacks: Vec<Callback>,
    /// The last step was [`Step::Callbacks`].
    has_called_back: bool,
    /// The last thread here that asked another core for a reply. See `BlockingScope::may_spin_for_reply`.
    pub(crate) last_to_ask: Option<ContextId>,
    /// The last work that was both spawned and queued here. See `BlockingScope::give_way_to`.
    pub(crate) last_kept: Option<ContextId>,
    /// Where it records its turns, while a trace is on.
    trace: Option<Arc<Turns>>,
    simulator: Option<Box<Simulator>>,
    /// It runs nothing more, and is only cancelling what is left.
    pub(crate) has_stopped: bool,
}

/// Something that may run the program's code, and so is left to the runner.
pub(crate) enum Callback {
    RequestCore,
    PollArbiter,
    /// Work for a worker that has stopped.
    Cancel(WorkerId, Runnable),
    /// The payload of a panic that nobody will join.
    Drop(Box<dyn Any + Send>),
    LogShortage(Shortage),
    /// The runner must say whether anything is bound to it: see `cores::tenants`.
    AnswerLoan {
        layout_version: u64,
    },
    ReportDeadlock,
}

impl Worker {
    /// A worker with no core. It sleeps until a layout gives it something to do.
    pub(crate) fn new(scheduler: &Arc<Scheduler>, number: usize) -> io::Result<Box<Worker>> {
        let (handle, settings) = (DriverHandle::new(), &scheduler.settings);
        let driver = Driver::with_epoll(&handle)?;
        let mailbox = Mailbox::acquire(handle.clone())?;
        let (ready, background) = (ReadyQueue::new(), RunQueue::new());
        let stealable = ready.stealable(&background);
        let (shedder, slice) =
            (settings.shed_above.map(Shedder::new), settings.preempt_after.unwrap_or(NEVER));
        let shared =
            Arc::new(WorkerShared::new(number, mailbox, handle, stealable, shedder, slice));
        shared.debug_info.set_number(number);
        let mut worker = Box::new(Worker {
            scheduler: Arc::clone(scheduler),
            id: shared.id(),
            mailbox,
            debug_info: shared.debug_info,
            thread_flags: settings.thread_kind.flags(),
            layout: LayoutCache::default(),
            ready,
            background,
            yielded: None,
            turns: 0,
            outbox: Outbox::new(shared.id()),
            inbound: Inbound::default(),
            idle: Idle::new(settings.idle_spin),
            thief: Thief::new(number),
            driver,
            meter: Meter::new(),
            updates: Updates::default(),
            trims: TrimSchedule::default(),
            fibers: Fibers::new(scheduler),
            contexts: ContextCache::new(),
            detached: VecDeque::new(),
            wakers: Vec::new(),
            callbacks: Vec::new(),
            has_called_back: false,
            last_to_ask: None,
            last_kept: None,
            trace: None,
            simulator: settings.simulation.as_ref().filter(|_| number == 0).map(Simulator::new),
            has_stopped: false,
            shared,
        });
        worker.load_layout();
        Ok(worker)
    }
}
