//! What each worker of the process is running, where a dump or a debugger can see it without the
//! worker's help.

use std::ptr::{self, NonNull};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicPtr, AtomicUsize};

use arachne_policy::{Class, CoreId};

use crate::context::{Context, Runnable, SchedFlags, Tagged, WorkerId};
use crate::sys::affinity::Tid;

/// One entry for each worker id. The table starts as all zeros, so the pages that no worker uses
/// take no memory.
pub(super) static WORKER_DEBUG_INFO: [WorkerDebugInfo; WorkerId::LIMIT] =
    [const { WorkerDebugInfo::empty() }; WorkerId::LIMIT];

#[repr(C, align(128))]
pub(crate) struct WorkerDebugInfo {
    /// The work that had the latest turn, tagged with its [`SchedFlags`], or null while the worker
    /// is idle.
    work: AtomicPtr<Context>,
    tid: AtomicUsize,
    /// The worker's number within its runtime, as dumps show it.
    number: AtomicUsize,
    /// Zero if the worker is coreless.
    core_plus_one: AtomicUsize,
}

impl WorkerDebugInfo {
    const fn empty() -> WorkerDebugInfo {
        WorkerDebugInfo {
            work: AtomicPtr::new(ptr::null_mut()),
            tid: AtomicUsize::new(0),
            number: AtomicUsize::new(0),
            core_plus_one: AtomicUsize::new(0),
        }
    }

    pub(crate) fn at(worker_id: WorkerId) -> &'static WorkerDebugInfo {
        &WORKER_DEBUG_INFO[worker_id.index()]
    }

    /// Whether this thread is a worker of any runtime in the process. It may search the whole table.
    pub(crate) fn is_worker(thread: Tid) -> bool {
        WORKER_DEBUG_INFO.iter().any(|entry| entry.tid() == thread)
    }

    /// Records that the calling kernel thread is the worker that this entry describes.
    pub(crate) fn assign_to_caller(&self, number: usize) {
        self.tid.store(Tid::current().0 as usize, Relaxed);
        self.number.store(number, Relaxed);
    }

    /// Records that the worker's kernel thread is about to exit. The kernel reuses its id.
    pub(crate) fn forget_thread(&self) {
        self.tid.store(0, Relaxed);
    }

    pub(crate) fn set_core(&self, core: Option<CoreId>) {
        self.core_plus_one.store(core.map_or(0, |core| core.number() + 1), Relaxed);
    }

    #[inline(always)]
    pub(crate) fn begin_turn(&self, runnable: &Runnable) {
        self.work.store(runnable.tagged().0.as_ptr(), Relaxed);
    }

    #[inline(always)]
    pub(crate) fn clear(&self) {
        self.work.store(ptr::null_mut(), Relaxed);
    }

    /// The class with which the latest turn began.
    #[inline(always)]
    pub(crate) fn class(&self) -> Class {
        self.work().map_or(Class::NORMAL, |work| SchedFlags(work.tag()).class())
    }

    #[inline(always)]
    pub(super) fn work(&self) -> Option<Tagged> {
        NonNull::new(self.work.load(Relaxed)).map(Tagged)
    }

    pub(crate) fn tid(&self) -> Tid {
        Tid(self.tid.load(Relaxed) as i32)
    }

    pub(super) fn number(&self) -> usize {
        self.number.load(Relaxed)
    }

    pub(super) fn core(&self) -> Option<CoreId> {
        self.core_plus_one.load(Relaxed).checked_sub(1).map(CoreId::new)
    }
}
