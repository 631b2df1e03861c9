//! A worker's kernel thread: how it starts, and how it ends.

use std::cell::RefCell;
use std::sync::{Arc, mpsc};
use std::time::Duration;
use std::{io, mem, panic, process, thread};

use super::{Exit, Worker, WorkerRefs};
use crate::driver::{Driver, DriverHandle};
use crate::ops::local::{self, WorkerLocal};
use crate::queue::{ReadyQueue, RunQueue};
use crate::sched::{Mailbox, Scheduler, WorkerShared};
use crate::stack::OverflowWatch;
use crate::sys::affinity::Tid;
use crate::sys::thread_state::{Urgency, set_urgency};
use crate::sys::{hooks, pin_mark};

/// The stack that std gives a kernel thread by default.
const STD_STACK_BYTES: usize = 2 << 20;

pub(crate) struct WorkerThread {
    pub(crate) worker: Arc<WorkerShared>,
    pub(crate) tid: Tid,
    /// `None` if the thread is detached.
    handle: Option<thread::JoinHandle<()>>,
    stopped: mpsc::Receiver<AfterStop>,
    /// The state of a spare that has retired, once that has been received.
    retired: Option<Box<WorkerLocal>>,
}

/// What a worker's kernel thread does once its loop has ended.
enum AfterStop {
    Exit,
    /// It has abandoned threads, which may have lent its thread-locals to other kernel threads. An
    /// exit would free those while they are in use.
    ParkForever,
    /// It is a spare, and exits. This is the state with which it can be started again.
    Retire(Box<WorkerLocal>),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Role {
    Permanent,
    /// It retires when it is idle, and does without an epoll set if it cannot have one.
    Spare {
        wants_epoll: bool,
    },
}

impl Role {
    fn driver(self, handle: &DriverHandle) -> io::Result<Driver> {
        match self {
            Role::Permanent => Driver::with_epoll(handle),
            Role::Spare { wants_epoll } => {
                let with_epoll = wants_epoll.then(|| Driver::with_epoll(handle).ok()).flatten();
                Ok(with_epoll.unwrap_or_else(|| Driver::without_epoll(handle)))
            }
        }
    }
}

impl WorkerThread {
    /// Starts a worker with no core. It sleeps until a layout gives it something to do.
    pub(crate) fn start(
        scheduler: &Arc<Scheduler>,
        number: usize,
        role: Role,
    ) -> io::Result<WorkerThread> {
        let handle = DriverHandle::new();
        let driver = role.driver(&handle)?;
        let mailbox = Mailbox::acquire(handle.clone())?;
        let queues = (ReadyQueue::new(), RunQueue::new());
        let stealable = queues.0.stealable(&queues.1);
        let worker = Arc::new(WorkerShared::new(number, mailbox, handle, stealable));
        let local = WorkerLocal::new(Arc::clone(scheduler), worker, queues);
        spawn(&mut Some(Box::new(local)), driver, role).inspect_err(|_| {
            mailbox.close(&mut Vec::new());
            mailbox.recycle();
        })
    }

    /// Gives a spare that has retired a new thread. Returns `None` if its old one has yet to finish.
    /// Only the monitor may call it, since that is reading the spare's mail meanwhile.
    pub(crate) fn restart(&mut self, role: Role) -> Option<io::Result<()>> {
        if let Ok(AfterStop::Retire(local)) = self.stopped.try_recv() {
            self.retired = Some(local);
        }
        self.retired.as_mut()?.has_stopped = false;
        let started =
            role.driver(&self.worker.driver).and_then(|it| spawn(&mut self.retired, it, role));
        Some(started.map(|thread| *self = thread).inspect_err(|_| self.worker.driver.close_io()))
    }

    /// Waits for a worker that has been told to stop. Gives back one that is still in a turn after
    /// `timeout`, which will stop by itself.
    pub(crate) fn wait(mut self, timeout: Duration) -> Option<WorkerThread> {
        let retired = self.retired.take().map(AfterStop::Retire);
        match retired.or_else(|| self.stopped.recv_timeout(timeout).ok()) {
            Some(AfterStop::Exit | AfterStop::Retire(_)) => {
                _ = self.handle.map(thread::JoinHandle::join)
            }
            Some(_) => {}
            None => return Some(self),
        }
        None
    }
}

/// Starts a kernel thread, which takes the `local` state only if that succeeds.
fn spawn(
    local: &mut Option<Box<WorkerLocal>>,
    driver: Driver,
    role: Role,
) -> io::Result<WorkerThread> {
    let WorkerLocal { scheduler, shared, .. } =
        &**local.as_ref().expect("the caller has the state");
    let (worker, stacks) = (Arc::clone(shared), Arc::clone(&scheduler.stacks));
    let (report_start, started) = mpsc::channel();
    let (hand_over, handed) = mpsc::channel::<Box<WorkerLocal>>();
    let (report_stop, stopped) = mpsc::channel();
    let (debug_info, number) = (worker.debug_info, worker.number);
    let main = move || {
        let overflow_watch = match OverflowWatch::start(&stacks) {
            Ok(watch) => watch,
            Err(error) => return drop(report_start.send(Err(error))),
        };
        debug_info.assign_to_caller(number);
        let _ = report_start.send(Ok(Tid::current()));
        let Ok(local) = handed.recv() else { return };
        if role != Role::Permanent && local.scheduler.takeover.is_full() {
            set_urgency(Tid::current(), Urgency::Spare);
        }
        if local.scheduler.may_pin() {
            pin_mark::set_on_caller();
        }
        let Some(after_stop) = run_worker(*local, driver, role) else {
            return mem::forget((overflow_watch, stacks, report_start, handed, report_stop));
        };
        drop((overflow_watch, stacks));
        debug_info.forget_thread();
        let parks = matches!(after_stop, AfterStop::ParkForever);
        let _ = report_stop.send(after_stop);
        if parks {
            loop {
                thread::park();
            }
        }
    };
    let mut builder = thread::Builder::new().name(format!("arachne-{number}"));
    // Tasks run on the worker's own stack.
    let stack_bytes = scheduler.settings.stack_sizes.light.bytes();
    if stack_bytes >= STD_STACK_BYTES {
        builder = builder.stack_size(stack_bytes + STD_STACK_BYTES);
    }
    // ThreadSanitizer would report a spare that had retired, and was not yet joined, as a leak.
    let is_joined = role == Role::Permanent || hooks::installed().is_none();
    let handle = is_joined.then_some(scheduler.settings.threads.spawn(builder, main)?);
    let tid = started.recv().map_err(io::Error::other)??;
    worker.set_retired(false);
    worker.mailbox.set_driver(worker.driver.clone());
    worker.mailbox.sleep.wake_up();
    local.take().into_iter().for_each(|local| hand_over.send(local).expect("it is waiting"));
    Ok(WorkerThread { worker, tid, handle, stopped, retired: None })
}

/// Returns `None` in the child of a fork, where nothing of the runtime may be dropped.
fn run_worker(local: WorkerLocal, driver: Driver, role: Role) -> Option<AfterStop> {
    let (scheduler, shared) = (&*Arc::clone(&local.scheduler), &*Arc::clone(&local.shared));
    let state = RefCell::new(local);
    let (local, debug_info) = (&state, shared.debug_info);
    let refs = WorkerRefs { local, shared, scheduler, debug_info, id: shared.id() };
    let mut worker = Worker::new(refs, driver, role != Role::Permanent);
    let ran = panic::catch_unwind(panic::AssertUnwindSafe(|| {
        local::install(local, || {
            let exit = match &scheduler.settings.simulation {
                Some(simulation) if shared.number == 0 => worker.simulate(simulation),
                _ => worker.run(),
            };
            match exit {
                _ if scheduler.process.is_ancestor() => {}
                Exit::Stop => worker.cancel_remaining_work(),
                Exit::Retire => worker.hand_over(),
            }
            exit
        })
    }));
    // Panics of user code are caught before this, so here the runtime itself has failed. Unwinding
    // further would end the kernel thread, and free thread-locals that its threads have lent out.
    let Ok(exit) = ran else { process::abort() };
    if scheduler.process.is_ancestor() {
        mem::forget(worker);
        mem::forget(state);
        return None;
    }
    if exit == Exit::Retire {
        drop(worker);
        return Some(AfterStop::Retire(Box::new(state.into_inner())));
    }
    Some(if worker.runner.has_bound_threads() { AfterStop::ParkForever } else { AfterStop::Exit })
}
