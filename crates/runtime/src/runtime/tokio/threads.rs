//! The kernel threads of tokio's workers, as its hooks show them. tokio does not say which worker is on which.

use std::cell::{Cell, OnceCell};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Weak};
use std::thread;

use crate::ops::ambient;
use crate::sched::Scheduler;
use crate::stack::OverflowWatch;
use crate::sys::affinity::Tid;
use crate::sys::atomics::lock;
use crate::sys::clock::{self, NEVER, Nanos};
use crate::sys::pin_mark;
use crate::sys::threads::ThreadFactory;

pub(super) const WORKER_NAME: &str = "arachne-tokio";

thread_local! {
    /// Set on the threads that are, or have been, tokio's workers.
    static WORKER: OnceCell<Arc<WorkerThread>> = const { OnceCell::new() };
    static SIGNAL_STACK: Cell<Option<OverflowWatch>> = const { Cell::new(None) };
}

pub(super) struct Hooks {
    /// Dangling for the bridge's own runtime, which nothing hosts.
    pub(super) host: Weak<Scheduler>,
    pub(super) threads: Arc<ThreadFactory>,
    /// A thread leaves this before it exits, so its id is valid while the lock is held.
    pub(super) workers: Mutex<Vec<Arc<WorkerThread>>>,
}

pub(super) struct WorkerThread {
    pub(super) tid: Tid,
    /// [`NEVER`] while it is parked or held.
    pub(super) awake_since: AtomicU64,
}

impl Hooks {
    pub(super) fn start(&self) {
        self.threads.adopt_caller();
        SIGNAL_STACK.set(self.enlarge_signal_stack());
        if let Some(host) = self.host.upgrade() {
            ambient::enter_for_life(host);
        }
        if thread::current().name() == Some(WORKER_NAME) {
            self.set_awake_since(clock::now());
        }
    }

    pub(super) fn stop(&self) {
        let caller = Tid::current();
        lock(&self.workers).retain(|worker| worker.tid != caller);
        // This puts back std's stack, which is freed before any thread-local is.
        SIGNAL_STACK.set(None);
    }

    /// A stall's backtrace is taken on the caller's signal stack, and can overflow the one that std gives a thread.
    pub(super) fn enlarge_signal_stack(&self) -> Option<OverflowWatch> {
        let host = self.host.upgrade().filter(|_| cfg!(feature = "backtrace"))?;
        OverflowWatch::start(&host.stacks).ok()
    }

    pub(super) fn park(&self) {
        self.set_awake_since(NEVER);
    }

    pub(super) fn unpark(&self) {
        self.set_awake_since(clock::now());
        if let Some(scheduler) = self.host.upgrade() {
            scheduler.wake_monitor();
        }
    }

    /// It enlists the caller as a worker, since `block_in_place` can make any of tokio's threads one.
    fn set_awake_since(&self, time: Nanos) {
        thread_local!(static IS_MARKED: Cell<bool> = const { Cell::new(false) });
        if !IS_MARKED.get() && self.host.upgrade().is_some_and(|it| it.may_pin()) {
            IS_MARKED.set(true);
            pin_mark::set_on_caller();
        }
        let enlist = || {
            let worker = Arc::new(WorkerThread { tid: Tid::current(), awake_since: time.into() });
            lock(&self.workers).push(Arc::clone(&worker));
            worker
        };
        WORKER.with(|worker| worker.get_or_init(enlist).awake_since.store(time, Relaxed));
    }
}
