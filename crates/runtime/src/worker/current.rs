//! The record of a runner, and how the work that it is running finds it and its worker.
//!
//! # Rules
//! - **W1.** The thread-local word points to a [`Runner`] only on that runner's kernel thread, or in the turn that it is
//!   running, and only while the record is alive.
//! - **W2.** No turn begins or ends while the worker is borrowed, or during [`with_runner`]. So each of those begins and
//!   ends on one runner. Preemption keeps to this too (P2).

#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ptr;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64, AtomicUsize};
use std::sync::{Arc, Condvar};

use super::Worker;
use crate::context::WorkerDebugInfo;
use crate::sched::{Scheduler, WorkerShared};
use crate::sys::affinity::Tid;
use crate::sys::biased::{Biased, Borrow};
use crate::sys::carrier::CarrierWatch;
use crate::sys::preemptible::NoPreemption;
use crate::sys::thread_word::ThreadWord;

/// Set in the thread-local word if the runtime preempts. It is the sign bit, so that one comparison tests for it and for null.
const PREEMPTS: usize = 1 << (usize::BITS - 1);

/// A kernel thread that runs the work of one worker. At any time, one of a worker's runners *holds* it.
#[repr(align(128))]
pub(crate) struct Runner {
    /// Empty unless it holds its worker.
    pub(crate) worker: Biased<Worker>,
    /// How many budgeted calls the present turn has made. The runner counts without atomic instructions, so it can
    /// overwrite what another thread stores here.
    pub(crate) calls: AtomicUsize,
    /// How many checkpoints may pass before one reads the clock.
    pub(crate) unchecked: AtomicU8,
    pub(crate) shared: Arc<WorkerShared>,
    pub(crate) scheduler: Arc<Scheduler>,
    /// No two runners of a runtime have the same. A worker's first runner has that worker's.
    pub(crate) number: usize,
    /// Shows its turn while it does not hold its worker.
    pub(crate) debug_info: &'static WorkerDebugInfo,
    /// When the turn began that it was taken over from, or zero once that has ended.
    pub(crate) taken_over_since: AtomicU64,
    /// Its turn counts among `Takeover::computing`.
    pub(crate) is_computing: AtomicBool,
    pub(crate) woken: Condvar,
    pub(crate) carriers: CarrierWatch,
}

/// Proof that the calling kernel thread is this runner.
#[derive(Clone, Copy)]
pub(crate) struct Installed<'a>(&'a Runner, PhantomData<*const ()>);

impl Runner {
    pub(crate) fn new(
        scheduler: &Arc<Scheduler>,
        shared: &Arc<WorkerShared>,
        number: usize,
    ) -> Runner {
        let debug_info = WorkerDebugInfo::for_runner();
        debug_info.set_number(shared.number);
        Runner {
            worker: Biased::empty(),
            calls: 0.into(),
            unchecked: 0.into(),
            shared: Arc::clone(shared),
            scheduler: Arc::clone(scheduler),
            number,
            debug_info,
            taken_over_since: 0.into(),
            is_computing: false.into(),
            woken: Condvar::new(),
            carriers: CarrierWatch::default(),
        }
    }

    /// The kernel thread that is running its turn: its own, or a carrier.
    pub(crate) fn running_thread(&self) -> Tid {
        self.carriers.carrier().unwrap_or(self.debug_info.tid())
    }

    /// # Safety
    /// No other kernel thread ever installs this runner, and the caller calls [`uninstall`] before it is dropped (W1).
    pub(crate) unsafe fn install(&self) -> Installed<'_> {
        let tag = if self.scheduler.settings.preempt_after.is_some() { PREEMPTS } else { 0 };
        ThreadWord::Runner.set(ptr::from_ref(self).map_addr(|at| at | tag));
        self.carriers.follow_caller();
        Installed(self, PhantomData)
    }
}

impl<'a> Installed<'a> {
    pub(crate) fn runner(self) -> &'a Runner {
        self.0
    }

    /// As [`worker`], for the runner's own loop.
    #[inline(always)]
    pub(crate) fn worker(self) -> Option<Borrow<'a, Worker>> {
        // SAFETY: K7; the promise made to `install` makes this thread the owner.
        unsafe { self.0.worker.borrow() }
    }
}

pub(crate) fn uninstall() {
    ThreadWord::Runner.set(ptr::null::<()>());
}

/// The worker that the caller is running on. It is `None` off a runner, in a turn that has no worker, and while the worker is
/// borrowed already. Drop it before anything can switch threads (W2).
#[inline(always)]
pub(crate) fn worker() -> Option<Borrow<'static, Worker>> {
    // SAFETY: W1 and W2. The caller is in the runner's turn, and so is the owner of K7.
    with_runner(|runner| unsafe { (*ptr::from_ref(runner)).worker.borrow() })?
}

/// Lends the caller's runner, if it has one, to `access`, which must not switch threads (W2).
#[inline(always)]
pub(crate) fn with_runner<R>(access: impl FnOnce(&Runner) -> R) -> Option<R> {
    #[cold]
    #[inline(never)]
    fn without_preemption<R>(access: impl FnOnce(&Runner) -> R) -> Option<R> {
        let _no_preemption = NoPreemption::begin();
        // The thread may have moved since the first reading.
        let runner = ThreadWord::Runner.get::<Runner>().map_addr(|at| at & !PREEMPTS);
        // SAFETY: W1 and W2.
        unsafe { runner.as_ref() }.map(access)
    }
    let runner = ThreadWord::Runner.get::<Runner>();
    match runner.addr() as isize {
        // SAFETY: W1 and W2.
        1.. => Some(access(unsafe { &*runner })),
        0 => None,
        _ => without_preemption(access),
    }
}

/// Identifies the caller's runner among those that are running. It is zero off a runner.
pub(crate) fn runner_key() -> usize {
    ThreadWord::Runner.get::<()>().addr()
}

/// Counts a spawn, if the caller is on a runner.
pub(crate) fn count_spawn() {
    match worker() {
        Some(worker) => worker.shared.counters.spawned.add(1),
        None => _ = with_runner(|runner| runner.scheduler.spawned_outside.fetch_add(1, Release)),
    }
}

/// Counts the end of a thread or task, if the caller is on a runner.
pub(crate) fn count_end() {
    match worker() {
        Some(worker) => worker.shared.counters.finished.add(1),
        None => {
            _ = with_runner(|runner| runner.shared.mailbox.finished_elsewhere.fetch_add(1, Release))
        }
    }
}

impl Runner {
    pub(crate) fn set_computing(&self, is_computing: bool) {
        let count = &self.scheduler.takeover.computing;
        match (self.is_computing.swap(is_computing, Relaxed), is_computing) {
            (false, true) => _ = count.fetch_add(1, Relaxed),
            (true, false) => _ = count.fetch_sub(1, Relaxed),
            _ => {}
        }
    }
}

impl Drop for Runner {
    fn drop(&mut self) {
        self.debug_info.release();
    }
}
