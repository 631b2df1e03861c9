//! A worker's kernel thread: how it starts, and how it ends.

use std::cell::RefCell;
use std::sync::{Arc, mpsc};
use std::time::Duration;
use std::{io, mem, panic, process, thread};

use super::{Worker, WorkerRefs};
use crate::driver::Driver;
use crate::ops::local::{self, WorkerLocal};
use crate::queue::RunQueue;
use crate::sched::{Mailbox, Scheduler, WorkerShared};
use crate::stack::OverflowWatch;
use crate::sys::affinity::Tid;
use crate::sys::pin_mark;

/// The stack that std gives a kernel thread by default.
const STD_STACK_BYTES: usize = 2 << 20;

pub(crate) struct WorkerThread {
    pub(crate) worker: Arc<WorkerShared>,
    pub(crate) tid: Tid,
    handle: thread::JoinHandle<()>,
    stopped: mpsc::Receiver<AfterStop>,
}

/// What a worker's kernel thread does once its loop has ended.
#[derive(Clone, Copy, PartialEq, Eq)]
enum AfterStop {
    Exit,
    /// It has abandoned threads, which may have lent its thread-locals to other kernel threads. An
    /// exit would free those while they are in use.
    ParkForever,
}

impl WorkerThread {
    /// Waits for a worker that has been told to stop. One that is still in a turn after `timeout` is
    /// left to stop by itself, and the result is false.
    pub(crate) fn wait(self, timeout: Duration) -> bool {
        let stopped = self.stopped.recv_timeout(timeout);
        if stopped == Ok(AfterStop::Exit) {
            let _ = self.handle.join();
        }
        stopped.is_ok()
    }
}

/// Starts a worker with no core. It sleeps until a layout gives it something to do.
pub(crate) fn start_worker(scheduler: &Arc<Scheduler>, number: usize) -> io::Result<WorkerThread> {
    let (driver, driver_handle) = Driver::new()?;
    let mailbox = Mailbox::acquire(driver_handle.clone())?;
    let queues = [RunQueue::new(), RunQueue::new()];
    let stealable = queues.each_ref().map(RunQueue::stealable);
    let worker = Arc::new(WorkerShared::new(number, mailbox, driver_handle, stealable));
    let local = WorkerLocal::new(Arc::clone(scheduler), Arc::clone(&worker), queues);

    let (report_start, started) = mpsc::channel();
    let (report_stop, stopped) = mpsc::channel();
    let main = move || {
        let overflow_watch = match OverflowWatch::start(&local.scheduler.stacks) {
            Ok(watch) => watch,
            Err(error) => return drop(report_start.send(Err(error))),
        };
        local.shared.debug_info.assign_to_caller(number);
        let _ = report_start.send(Ok(Tid::current()));
        if local.scheduler.settings.may_pin {
            pin_mark::set_on_caller();
        }
        let Some(after_stop) = run_worker(local, driver) else {
            return mem::forget((overflow_watch, report_start, report_stop));
        };
        drop(overflow_watch);
        let _ = report_stop.send(after_stop);
        if after_stop == AfterStop::ParkForever {
            loop {
                thread::park();
            }
        }
    };
    let mut builder = thread::Builder::new().name(format!("arachne-{number}"));
    // Tasks run on the worker's own stack.
    let stack_bytes = scheduler.settings.stack_size.bytes();
    if stack_bytes >= STD_STACK_BYTES {
        builder = builder.stack_size(stack_bytes + STD_STACK_BYTES);
    }
    let spawned = scheduler.settings.threads.spawn(builder, main).and_then(|handle| {
        let tid = started.recv().map_err(io::Error::other)??;
        Ok(WorkerThread { worker, tid, handle, stopped })
    });
    spawned.inspect_err(|_| {
        mailbox.close(&mut Vec::new());
        mailbox.recycle();
    })
}

/// Returns `None` in the child of a fork, where nothing of the runtime may be dropped.
fn run_worker(local: WorkerLocal, driver: Driver) -> Option<AfterStop> {
    let (scheduler, shared) = (&*Arc::clone(&local.scheduler), &*Arc::clone(&local.shared));
    let state = RefCell::new(local);
    let (local, debug_info) = (&state, shared.debug_info);
    let refs = WorkerRefs { local, shared, scheduler, debug_info, id: shared.id() };
    let mut worker = Worker::new(refs, driver);
    let ran = panic::catch_unwind(panic::AssertUnwindSafe(|| {
        local::install(local, || {
            worker.run();
            if !scheduler.process.is_ancestor() {
                worker.cancel_remaining_work();
            }
        });
    }));
    // Panics of user code are caught before this, so here the runtime itself has failed. Unwinding
    // further would end the kernel thread, and free thread-locals that its threads have lent out.
    if ran.is_err() {
        process::abort();
    }
    if scheduler.process.is_ancestor() {
        mem::forget(worker);
        mem::forget(state);
        return None;
    }
    Some(if worker.runner.has_bound_threads() { AfterStop::ParkForever } else { AfterStop::Exit })
}
