//! What each worker of the process is running, and each runner that has no worker, where a dump or a debugger can
//! see it without their help.

use std::iter;
use std::ptr::{self, NonNull};
use std::sync::Mutex;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicUsize};

use arachne_policy::{Class, CoreId};

use crate::context::{Context, Runnable, SchedFlags, Tagged, WorkerId};
use crate::sys::affinity::Tid;
use crate::sys::atomics::lock;
use crate::sys::fork::PerProcess;

/// One entry for each worker id. The table starts as all zeros, so the pages that no worker uses
/// take no memory.
pub(super) static WORKER_DEBUG_INFO: [WorkerDebugInfo; WorkerId::LIMIT] =
    [const { WorkerDebugInfo::empty() }; WorkerId::LIMIT];

/// The runners' entries, which are never freed. The list of them all starts at the first worker's `next`.
static UNUSED: PerProcess<Mutex<Vec<&WorkerDebugInfo>>> = PerProcess::new();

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
    next: AtomicPtr<WorkerDebugInfo>,
}

impl WorkerDebugInfo {
    const fn empty() -> WorkerDebugInfo {
        WorkerDebugInfo {
            work: AtomicPtr::new(ptr::null_mut()),
            tid: AtomicUsize::new(0),
            number: AtomicUsize::new(0),
            core_plus_one: AtomicUsize::new(0),
            next: AtomicPtr::new(ptr::null_mut()),
        }
    }

    pub(crate) fn at(worker_id: WorkerId) -> &'static WorkerDebugInfo {
        &WORKER_DEBUG_INFO[worker_id.index()]
    }

    /// An entry for a runner, until [`release`](Self::release).
    pub(crate) fn for_runner() -> &'static WorkerDebugInfo {
        let mut unused = lock(UNUSED.get_or_init(Mutex::default));
        unused.pop().unwrap_or_else(|| {
            let head = &WORKER_DEBUG_INFO[0].next;
            let entry = WorkerDebugInfo { next: head.load(Relaxed).into(), ..Self::empty() };
            let entry: &WorkerDebugInfo = Box::leak(Box::new(entry));
            head.store(ptr::from_ref(entry).cast_mut(), Release);
            entry
        })
    }

    pub(crate) fn release(&'static self) {
        self.set_tid(Tid(0));
        lock(UNUSED.get_or_init(Mutex::default)).push(self);
    }

    fn of_runners() -> impl Iterator<Item = &'static WorkerDebugInfo> {
        // SAFETY: C9.
        let next = |entry: &&WorkerDebugInfo| unsafe { entry.next.load(Acquire).as_ref() };
        iter::successors(Some(&WORKER_DEBUG_INFO[0]), next).skip(1)
    }

    pub(super) fn all() -> impl Iterator<Item = &'static WorkerDebugInfo> {
        WORKER_DEBUG_INFO.iter().chain(Self::of_runners())
    }

    /// Whether this thread is a runner of any runtime in the process.
    pub(crate) fn is_runner(thread: Tid) -> bool {
        Self::of_runners().any(|entry| entry.tid() == thread)
    }

    /// Zero stands for a thread that has exited, whose id the kernel reuses, or that has yet to start.
    pub(crate) fn set_tid(&self, Tid(thread): Tid) {
        self.tid.store(thread as usize, Relaxed);
    }

    pub(crate) fn set_number(&self, number: usize) {
        self.number.store(number, Relaxed);
    }

    /// Moves the record of the present turn to `other`.
    pub(crate) fn pass_turn_to(&self, other: &WorkerDebugInfo) {
        other.work.store(self.work.load(Relaxed), Relaxed);
        self.clear();
    }

    pub(crate) fn set_core(&self, core: Option<CoreId>) {
        self.core_plus_one.store(core.map_or(0, |core| core.number() + 1), Relaxed);
    }

    #[inline]
    pub(crate) fn begin_turn(&self, runnable: &Runnable) {
        self.work.store(runnable.tagged().0.as_ptr(), Relaxed);
    }

    #[inline]
    pub(crate) fn clear(&self) {
        self.work.store(ptr::null_mut(), Relaxed);
    }

    /// The class with which the latest turn began.
    #[inline]
    pub(crate) fn class(&self) -> Class {
        self.work().map_or(Class::NORMAL, |work| SchedFlags(work.tag()).class())
    }

    pub(crate) fn runs_independent_thread(&self) -> bool {
        self.work()
            .is_some_and(|it| !SchedFlags(it.tag()).has(SchedFlags::TASK | SchedFlags::LIGHT))
    }

    #[inline]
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
