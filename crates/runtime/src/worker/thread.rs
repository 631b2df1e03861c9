//! A worker's kernel thread: how it starts, and how it ends.

use std::cell::RefCell;
use std::sync::{Arc, mpsc};
use std::time::Duration;
use std::{io, panic, process, thread};

use super::Worker;
use super::meter::Meter;
use super::spin::SpinBudget;
use super::starved::StackWaiters;
use crate::context;
use crate::context::{Runnable, WorkerDebugInfo};
use crate::driver::Reactor;
use crate::ops::local::WorkerLocal;
use crate::ops::{this_worker, wake};
use crate::queue::RunQueue;
use crate::sched::{Mailbox, Scheduler, WorkerShared};
use crate::stack::{FiberCache, OverflowWatch};
use crate::sys::affinity::Tid;
use crate::sys::poller::Poller;
use crate::sys::{clock, poller};

pub(crate) struct WorkerThread {
    pub(crate) worker: Arc<WorkerShared>,
    pub(crate) tid: Tid,
    handle: thread::JoinHandle<()>,
    farewell: mpsc::Receiver<Farewell>,
}

enum Farewell {
    Exiting,
    ParkedForGood,
}

impl WorkerThread {
    /// Waits for a worker that has been told to stop. One that is still in a job after `patience`
    /// is left to stop by itself.
    pub(crate) fn wait(self, patience: Duration) {
        if let Ok(Farewell::Exiting) = self.farewell.recv_timeout(patience) {
            let _ = self.handle.join();
        }
    }
}

/// Starts a worker with no core. It sleeps until a layout gives it something to do.
pub(crate) fn start_worker(scheduler: &Arc<Scheduler>, number: usize) -> io::Result<WorkerThread> {
    let poller = Arc::new(Poller::new()?);
    let mailbox = Mailbox::acquire(Arc::clone(&poller))?;
    let queues = [RunQueue::new(), RunQueue::new()];
    let worker = Arc::new(WorkerShared::new(
        number,
        mailbox,
        Reactor::new(Arc::clone(&poller)),
        queues.each_ref().map(RunQueue::stealable),
    ));
    let local = WorkerLocal::new(Arc::clone(scheduler), Arc::clone(&worker), queues);

    let (report_start, started) = mpsc::channel();
    let (report_end, farewell) = mpsc::channel();
    let main = move || {
        let watch = match OverflowWatch::start(&local.scheduler.stacks) {
            Ok(watch) => watch,
            Err(error) => return drop(report_start.send(Err(error))),
        };
        let _ = report_start.send(Ok(Tid::current()));
        let farewell = work(local, poller);
        drop(watch);
        let parks = matches!(farewell, Farewell::ParkedForGood);
        let _ = report_end.send(farewell);
        if parks {
            loop {
                thread::park();
            }
        }
    };
    let builder = thread::Builder::new().name(format!("arachne-{number}"));
    let spawned = scheduler.settings.cpus.spawn(builder, main).and_then(|handle| {
        let tid = started.recv().map_err(io::Error::other)??;
        Ok(WorkerThread { worker, tid, handle, farewell })
    });
    spawned.inspect_err(|_| {
        mailbox.close(&mut Vec::new());
        mailbox.recycle();
    })
}

fn work(local: WorkerLocal, poller: Arc<Poller>) -> Farewell {
    poller::sharpen_timeouts();
    let (scheduler, worker) = (Arc::clone(&local.scheduler), Arc::clone(&local.worker));
    let (local, debug_info) = (RefCell::new(local), WorkerDebugInfo::at(worker.worker_id()));
    debug_info.assign_to_caller(worker.number);
    let mut worker_loop = Worker {
        local: &local,
        worker_id: worker.worker_id(),
        poller,
        lanes: Vec::new(),
        fibers: FiberCache::new(Arc::clone(&scheduler.stacks), scheduler.settings.carries_spans),
        lifetimes: Default::default(),
        starved: StackWaiters::new(),
        meter: Meter::new(debug_info, clock::now()),
        spin: SpinBudget::new(scheduler.settings.idle_spin),
        sockets: Default::default(),
        duty: Default::default(),
        turns: 0,
        stack_size: scheduler.settings.stack_size,
        round_time: 0,
        next_look: 0,
        looks: worker.worker_id().index(),
        has_slept: true,
        messages: Vec::new(),
        runnables: Vec::new(),
        scheduler,
        worker,
    };
    let ran = panic::catch_unwind(panic::AssertUnwindSafe(|| {
        this_worker::install(&local, || {
            worker_loop.run();
            debug_info.clear();
            worker_loop.trace(None);
            worker_loop.cancel_everything();
        });
    }));
    // User code cannot unwind to here. If the thread went on to exit, it would free thread-locals
    // that its residents have lent out.
    if ran.is_err() {
        process::abort();
    }
    // Other kernel threads may hold borrows of this one's thread-locals, made by its residents.
    if worker_loop.lifetimes.has_residents() { Farewell::ParkedForGood } else { Farewell::Exiting }
}

impl Worker<'_> {
    /// Leaves no joiner waiting on this worker. Each cancellation may wake more work onto it.
    fn cancel_everything(&mut self) {
        let mut left: Vec<Runnable> = self.starved.take_all().collect();
        self.worker.mailbox.close(&mut left);
        if self.scheduler.has_unfinished_work() {
            let parked = context::seize_parked(|worker_id, _| worker_id == self.worker_id);
            left.extend(parked.into_iter().map(|woken| woken.runnable));
        }
        // A future that outlives the runtime sets its timer again wherever it is polled next.
        self.worker.timers.fire(clock::NEVER, &mut Vec::new());
        loop {
            self.collect_mail();
            let mut local = self.local();
            while let Some(runnable) = local.normal.pop().or_else(|| local.low.pop()) {
                left.push(runnable);
            }
            local.recall_unread();
            let is_done =
                left.is_empty() && local.undeliverable.is_empty() && local.detached.is_empty();
            drop(local);
            if is_done {
                return;
            }
            left.drain(..).for_each(|runnable| self.conclude(runnable.cancel()));
            self.cancel_undeliverable();
            wake::release_detached(usize::MAX);
        }
    }
}
