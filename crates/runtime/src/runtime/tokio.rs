//! Hosting a tokio runtime.
//!
//! tokio's scheduler and driver are private, so it keeps threads of its own. Its hooks make those
//! part of this runtime, and every thread that this runtime starts enters its context.

use std::cell::{Cell, OnceCell};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;
use std::{io, mem, panic, thread};

use tokio::runtime::{Builder, Handle, Runtime, RuntimeMetrics};

use crate::ops::ambient;
use crate::sched::{HostedTokio, Scheduler, TokioProgress};
use crate::sys::affinity::{CpuMask, Tid};
use crate::sys::atomics::lock;
use crate::sys::threads::ThreadFactory;
use crate::sys::{clock, pin_mark};

const WORKER_NAME: &str = "arachne-tokio";

thread_local! {
    /// Set on the threads that are, or have been, tokio's workers.
    static WORKER: OnceCell<Arc<WorkerThread>> = const { OnceCell::new() };
}

pub(crate) struct Tokio {
    pub(crate) handle: Handle,
    metrics: RuntimeMetrics,
    /// `None` once shut down.
    runtime: Mutex<Option<Runtime>>,
    hooks: Arc<Hooks>,
}

struct Hooks {
    /// Dangling for the bridge's own runtime, which nothing hosts.
    host: Weak<Scheduler>,
    threads: Arc<ThreadFactory>,
    /// A thread leaves this before it exits, so its id is valid while the lock is held.
    workers: Mutex<Vec<Arc<WorkerThread>>>,
}

struct WorkerThread {
    tid: Tid,
    is_parked: AtomicBool,
}

/// Gives `scheduler` a tokio runtime. Call it before the scheduler has any threads.
pub(super) fn host(scheduler: &Arc<Scheduler>, workers: usize) -> io::Result<()> {
    let threads = &scheduler.settings.threads;
    let tokio = Arc::new(Tokio::start(Arc::downgrade(scheduler), Arc::clone(threads), workers)?);
    let hosted = Arc::downgrade(&tokio);
    // tokio's guards must be dropped in order, so none can be held across a stack switch. This one
    // needs no drop: the thread's exit releases what it has set.
    threads.on_start(move || {
        if let Some(hosted) = hosted.upgrade() {
            mem::forget(hosted.handle.enter());
        }
    });
    scheduler.tokio.get_or_init(|| tokio);
    Ok(())
}

impl Tokio {
    pub(crate) fn start(
        host: Weak<Scheduler>,
        threads: Arc<ThreadFactory>,
        workers: usize,
    ) -> io::Result<Tokio> {
        let hooks = Arc::new(Hooks { host, threads, workers: Mutex::default() });
        let hook = |call: fn(&Hooks)| {
            let hooks = Arc::clone(&hooks);
            move || call(&hooks)
        };
        // tokio starts its workers first. Its later threads are for `spawn_blocking`.
        let started = AtomicUsize::new(0);
        let name = move || match started.fetch_add(1, Relaxed) < workers {
            true => WORKER_NAME.to_owned(),
            false => "arachne-blocking".to_owned(),
        };
        let mut builder = Builder::new_multi_thread();
        builder.enable_all().worker_threads(workers).thread_name_fn(name);
        builder.on_thread_start(hook(Hooks::start)).on_thread_stop(hook(Hooks::stop));
        builder.on_thread_park(hook(Hooks::park)).on_thread_unpark(hook(Hooks::unpark));
        // tokio panics if the kernel refuses its first thread.
        let built = panic::catch_unwind(panic::AssertUnwindSafe(|| builder.build()));
        let runtime = built.unwrap_or(Err(io::Error::from_raw_os_error(libc::EAGAIN)))?;
        let (handle, metrics) = (runtime.handle().clone(), runtime.metrics());
        Ok(Tokio { handle, metrics, runtime: Mutex::new(Some(runtime)), hooks })
    }
}

impl Hooks {
    fn start(&self) {
        self.threads.adopt_caller();
        if let Some(host) = self.host.upgrade() {
            ambient::enter_for_life(host);
        }
        if thread::current().name() == Some(WORKER_NAME) {
            self.set_parked(false);
        }
    }

    fn stop(&self) {
        let caller = Tid::current();
        lock(&self.workers).retain(|worker| worker.tid != caller);
    }

    fn park(&self) {
        self.set_parked(true);
    }

    fn unpark(&self) {
        self.set_parked(false);
        if let Some(scheduler) = self.host.upgrade() {
            scheduler.wake_monitor();
        }
    }

    /// It enlists the caller as a worker, since `block_in_place` can make any of tokio's threads one.
    fn set_parked(&self, is_parked: bool) {
        thread_local!(static IS_MARKED: Cell<bool> = const { Cell::new(false) });
        if !IS_MARKED.get() && self.host.upgrade().is_some_and(|it| it.may_pin()) {
            IS_MARKED.set(true);
            pin_mark::set_on_caller();
        }
        let enlist = || {
            let worker = Arc::new(WorkerThread { tid: Tid::current(), is_parked: false.into() });
            lock(&self.workers).push(Arc::clone(&worker));
            worker
        };
        WORKER.with(|worker| worker.get_or_init(enlist).is_parked.store(is_parked, Relaxed));
    }
}

impl HostedTokio for Tokio {
    fn enter(&self, body: &mut dyn FnMut()) {
        let _entered = self.handle.enter();
        body();
    }

    fn workers(&self) -> Vec<TokioProgress> {
        let of_worker = |index| TokioProgress {
            busy: clock::span(self.metrics.worker_total_busy_duration(index)),
            parks_and_wakes: self.metrics.worker_park_unpark_count(index),
        };
        (0..self.metrics.num_workers()).map(of_worker).collect()
    }

    fn queued(&self) -> usize {
        self.metrics.global_queue_depth()
    }

    fn threads(&self) -> Vec<(Tid, bool)> {
        lock(&self.hooks.workers).iter().map(|it| (it.tid, it.is_parked.load(Relaxed))).collect()
    }

    fn confine_workers_to(&self, cpus: &CpuMask) {
        // A failure means that the cpuset has lost those CPUs, and the next tick will have others.
        lock(&self.hooks.workers).iter().for_each(|worker| _ = cpus.apply_to(worker.tid));
    }

    fn shut_down(&self, timeout: Duration) {
        let runtime = lock(&self.runtime).take();
        if let Some(runtime) = runtime {
            runtime.shutdown_timeout(timeout);
        }
    }
}

impl Drop for Tokio {
    /// tokio's own drop would wait, and so panic inside one of its tasks.
    fn drop(&mut self) {
        self.shut_down(Duration::ZERO);
    }
}
