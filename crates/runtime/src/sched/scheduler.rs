//! What all the workers of one runtime share.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, OnceLock, PoisonError, RwLock, RwLockReadGuard, Weak};
use std::thread::Thread;
use std::time::Duration;

use arachne_policy::{Class, Tenant};
use crossbeam_utils::CachePadded;

use super::shortages::Shortages;
use super::{
    Activity, Assignment, BlockingPool, ClassSet, FiberKind, HostedTokio, Layout, Mailbox,
    Recorder, Simulation, StackSizes, Takeover, TakeoverSetting, Turns, WorkerShared,
};
use crate::Error;
use crate::context::{self, ContextId, Site, ThreadKind, WorkerId};
use crate::queue::{AfterNotify, SharedQueue, SleepState};
use crate::stack::{DonorPool, GuardSize, OverflowWatch, Shortage, StackPool};
use crate::sys::affinity::Tid;
use crate::sys::arch::FloatMode;
use crate::sys::atomics::lock;
use crate::sys::clock::{MICROSECOND, NEVER, Nanos};
use crate::sys::fork::Process;
use crate::sys::threads::ThreadFactory;

/// Waking another worker costs the caller a few microseconds, so a lasting backlog wakes one at most
/// this often.
const BETWEEN_CALLS_FOR_HELP: Nanos = 100 * MICROSECOND;

/// What the scheduler asks of the controller in `cores`. It is a trait because that module is a
/// layer above this one.
pub(crate) trait CoreControl: Send + Sync {
    /// Asks for another core, if some waiting work has no free core to go to. `reporter` is a
    /// coreless worker that is awake, and so the best one to get it.
    fn report_backlog(&self, reporter: Option<WorkerId>);
    /// Finds a core, and an empty worker on it, for a thread of a dedicated class.
    fn admit_tenant(&self, class: Class) -> Result<(Tenant, WorkerId), Error>;
    fn remove_tenant(&self, tenant: Tenant);
    /// Acts on any cores that the arbiter has granted or recalled.
    fn poll_arbiter(&self);
    /// Waits briefly until the arbiter, if there is one, has answered all that was asked of it.
    /// Returns false if the caller is a worker and gave up early, because the arbiter seems to hang.
    fn await_arbiter(&self) -> bool;
    /// Starts one more coreless worker, if the runtime may have one and the kernel allows it.
    fn add_worker(&self) -> Option<WorkerId>;
    /// Has the controller's own thread catch up with the arbiter, and with any worker that has changed runners.
    /// It takes no lock.
    fn review_soon(&self);
    /// Call it before a runner's thread exits, since the kernel reuses its id.
    fn forget_thread(&self, thread: Tid);
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Phase {
    Running,
    /// Only started threads run, and those that end with their lenders. All other work is cancelled.
    Closing,
    /// As `Closing`, and each thread is cancelled before its next turn.
    Cancelling,
    /// Workers stop at their next turn.
    Stopped,
}

/// The settings that workers need.
pub(crate) struct Settings {
    pub(crate) stack_sizes: StackSizes,
    /// The kind of a thread that does not ask for one.
    pub(crate) thread_kind: ThreadKind,
    /// The runtime is the C library's.
    pub(crate) is_for_c: bool,
    /// How long an idle worker spins. `None` adapts that to the load.
    pub(crate) idle_spin: Option<Duration>,
    pub(crate) threads: Arc<ThreadFactory>,
    /// Workers are pinned to their cores, by the runtime or by an arbiter that it has ever joined.
    pub(crate) may_pin: AtomicBool,
    /// Some CPUs share a physical core, so a spinning worker should pause for its sibling's sake.
    pub(crate) has_smt: bool,
    pub(crate) carries_spans: bool,
    pub(crate) takeover: TakeoverSetting,
    pub(crate) preempt_after: Option<Nanos>,
    /// What runners inherit. The kernel starts a signal handler in another.
    pub(crate) float_mode: FloatMode,
    pub(crate) shed_above: Option<Duration>,
    pub(crate) cancels_at_shutdown: bool,
    pub(crate) simulation: Option<Arc<Simulation>>,
}

pub(crate) struct Scheduler {
    hot: CachePadded<ReadOnEverySpawn>,
    layout: CachePadded<RwLock<Arc<Layout>>>,
    /// For work that has no good home: see [`Layout::may_share`].
    pub(crate) queue: SharedQueue,
    next_call_for_help: CachePadded<AtomicU64>,
    /// How many spawns took the slow path, as those from outside this runtime's workers do. Each
    /// worker counts its other spawns itself.
    pub(crate) spawned_outside: CachePadded<AtomicU64>,
    pub(crate) stalls: AtomicU64,
    pub(crate) expired_deadlines: AtomicU64,
    pub(crate) cancellations: AtomicU64,
    /// Of its HTTP servers.
    pub(crate) connections: AtomicUsize,
    pub(crate) preemptions: CachePadded<AtomicU64>,
    pub(crate) refusals: CachePadded<AtomicU64>,
    /// The recording in progress. Each `Trace` holds a strong reference to it.
    recorder: Mutex<Weak<Recorder>>,
    pub(crate) monitor: OnceLock<Thread>,
    pub(crate) monitor_sleep: CachePadded<SleepState>,
    pub(crate) takeover: Takeover,
    /// For each number, whether a runner has it.
    pub(crate) runner_numbers: Mutex<Vec<bool>>,
    /// There has been an independent thread, or a delegate's server on a shared core. A worker does not count those that
    /// are bound to it.
    pub(crate) has_uncounted_work: AtomicBool,
    pub(crate) control: OnceLock<Weak<dyn CoreControl>>,
    pub(crate) tokio: OnceLock<Arc<dyn HostedTokio>>,
    pub(crate) settings: Settings,
    pub(crate) blocking_pool: Arc<BlockingPool>,
    /// Collects the output of child processes. It has no bound, since a child may run for any time.
    pub(crate) child_pool: Arc<BlockingPool>,
    /// For light threads.
    pub(crate) stacks: Arc<StackPool>,
    pub(crate) donors: Arc<DonorPool>,
    shortages: Shortages,
    /// The last [`totals`](Self::totals), once the mailboxes have gone to other runtimes.
    retired: OnceLock<(u64, u64)>,
    pub(crate) process: Process,
}

#[derive(Default)]
struct ReadOnEverySpawn {
    /// Changes with the layout, with the two fields below, and when a trace starts or ends. So one
    /// load tells a worker that none of those has changed.
    layout_version: AtomicU64,
    phase: AtomicU8,
    /// How many entries [`Scheduler::shortages`] has.
    stack_shortages: AtomicUsize,
}

impl Scheduler {
    pub(crate) fn new(settings: Settings, blocking_pool: Arc<BlockingPool>) -> Arc<Scheduler> {
        OverflowWatch::install_handler(context::describe_running);
        let guard = if settings.is_for_c { GuardSize::for_c() } else { GuardSize::FOR_RUST };
        let uses_slow_path = settings.is_for_c || settings.preempt_after.is_some();
        Arc::new(Scheduler {
            hot: CachePadded::default(),
            layout: CachePadded::default(),
            next_call_for_help: CachePadded::default(),
            spawned_outside: CachePadded::default(),
            stalls: AtomicU64::new(0),
            expired_deadlines: AtomicU64::new(0),
            cancellations: AtomicU64::new(0),
            connections: AtomicUsize::new(0),
            preemptions: CachePadded::default(),
            refusals: CachePadded::default(),
            recorder: Mutex::default(),
            monitor_sleep: SleepState::new().into(),
            monitor: OnceLock::new(),
            runner_numbers: Mutex::default(),
            queue: SharedQueue::default(),
            takeover: Takeover::new(settings.takeover),
            donors: DonorPool::new(Arc::clone(&settings.threads), guard, uses_slow_path),
            control: OnceLock::new(),
            tokio: OnceLock::new(),
            child_pool: BlockingPool::new(Some(usize::MAX), None, Arc::clone(&settings.threads)),
            has_uncounted_work: AtomicBool::new(false),
            stacks: StackPool::new(guard),
            settings,
            blocking_pool,
            shortages: Shortages::default(),
            retired: OnceLock::new(),
            process: Process::current(),
        })
    }

    #[inline]
    pub(crate) fn layout_version(&self) -> u64 {
        self.hot.layout_version.load(Acquire)
    }

    pub(crate) fn layout(&self) -> Arc<Layout> {
        Arc::clone(&self.read_layout())
    }

    /// The layout, without a change to its reference count. Keep the guard only briefly: it blocks
    /// [`publish`](Self::publish).
    pub(crate) fn read_layout(&self) -> RwLockReadGuard<'_, Arc<Layout>> {
        self.layout.read().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn publish(&self, layout: Layout) {
        for assignment in &layout.assignments {
            assignment.worker.debug_info.set_core(assignment.core);
        }
        let recording = lock(&self.recorder);
        if let Some(recorder) = recording.upgrade() {
            recorder.record_cores(&layout);
        }
        *self.layout.write().unwrap_or_else(PoisonError::into_inner) = Arc::new(layout);
        self.bump_layout_version();
    }

    /// Makes each worker refresh its cached layout, at its next spawn or upkeep.
    fn bump_layout_version(&self) {
        self.hot.layout_version.fetch_add(1, Release);
    }

    /// Starts a recording, or shares the one that is in progress.
    pub(crate) fn start_recording(&self) -> Arc<Recorder> {
        let mut recording = lock(&self.recorder);
        let recorder = recording.upgrade().unwrap_or_default();
        *recording = Arc::downgrade(&recorder);
        recorder.record_cores(&self.layout());
        self.bump_layout_version();
        recorder
    }

    /// Drops one trace's reference to the recording. Apart from the traces, everyone takes and drops
    /// references only under the lock. So once the last trace has left, no worker can find the
    /// recording alive, and go on recording for ever.
    pub(crate) fn leave_recording(&self, recorder: Arc<Recorder>) {
        let _recording = lock(&self.recorder);
        drop(recorder);
        self.bump_layout_version();
    }

    pub(crate) fn record_takeover(&self, stuck: &WorkerShared, site: Site) {
        if let Some(recorder) = lock(&self.recorder).upgrade() {
            recorder.record_long_turn("takeover", stuck.number, site);
        }
    }

    pub(crate) fn record_preemption(&self, worker: &WorkerShared, thread: ContextId) {
        self.preemptions.fetch_add(1, Relaxed);
        if let Some(recorder) = lock(&self.recorder).upgrade()
            && let Some(thread) = thread.snapshot()
        {
            recorder.record_long_turn("preemption", worker.number, thread.site);
        }
    }

    pub(crate) fn may_pin(&self) -> bool {
        self.settings.may_pin.load(Relaxed)
    }

    pub(crate) fn note_independent_thread(&self) {
        if !self.has_uncounted_work.load(Relaxed) || self.takeover.threshold() == NEVER {
            self.has_uncounted_work.store(true, SeqCst);
            self.takeover.note_independent_thread();
        }
    }

    pub(crate) fn recording_of(&self, worker: &WorkerShared) -> Option<Arc<Turns>> {
        lock(&self.recorder).upgrade().map(|recorder| recorder.turns_of(worker.number))
    }

    #[inline]
    pub(crate) fn is_in(&self, phase: Phase) -> bool {
        self.hot.phase.load(Acquire) == phase as u8
    }

    /// It never goes back to an earlier phase.
    pub(crate) fn enter(&self, phase: Phase) {
        self.hot.phase.fetch_max(phase as u8, Release);
        self.bump_layout_version();
    }

    #[inline]
    pub(crate) fn is_short_of_stacks(&self) -> bool {
        self.hot.stack_shortages.load(Relaxed) > 0
    }

    /// A worker calls it with the cause when it first fails to get a fiber of this kind, and with `None` when
    /// none of its threads is waiting for one any more.
    pub(crate) fn set_shortage(&self, kind: FiberKind, shortage: Option<Shortage>) {
        if let Some(shortage) = shortage {
            self.shortages.add(kind, shortage);
            self.hot.stack_shortages.fetch_add(1, Relaxed);
        } else {
            self.shortages.remove(kind);
            self.hot.stack_shortages.fetch_sub(1, Relaxed);
        }
        self.bump_layout_version();
    }

    /// Fails if a new thread that needs this kind of fiber would probably have to wait for it.
    pub(crate) fn check_supply(&self, kind: FiberKind) -> Result<(), Shortage> {
        match self.is_short_of_stacks().then(|| self.shortages.of(kind)).flatten() {
            Some(shortage) => Err(shortage),
            None if kind.is_light && kind.size <= self.settings.stack_sizes.light => Ok(()),
            None if kind.is_light => {
                self.stacks.can_provide(kind.size).then_some(()).ok_or(Shortage::Stacks)
            }
            None => self.donors.provide(kind.size),
        }
    }

    pub(crate) fn pools(&self) -> impl Iterator<Item = &Arc<BlockingPool>> {
        [&self.blocking_pool, &self.child_pool].into_iter()
    }

    /// # Panics
    /// In a forked child, where the scheduler's locks may be held for ever.
    #[track_caller]
    pub(crate) fn assert_not_inherited(&self) {
        assert!(!self.process.is_ancestor(), "{}", Error::Forked);
    }

    pub(crate) fn control(&self) -> Option<Arc<dyn CoreControl>> {
        self.control.get()?.upgrade()
    }

    pub(crate) fn report_backlog(&self, reporter: Option<WorkerId>) {
        if let Some(control) = self.control() {
            control.report_backlog(reporter);
        }
    }

    /// Wakes the monitor, if it went to sleep because every worker had.
    pub(crate) fn wake_monitor(&self) {
        if self.monitor_sleep.notify() == AfterNotify::Unpark
            && let Some(monitor) = self.monitor.get()
        {
            monitor.unpark();
        }
    }

    pub(crate) fn review_cores_soon(&self) {
        if let Some(control) = self.control() {
            control.review_soon();
        }
    }

    /// As [`find_help`](Self::find_help), for a worker that has a backlog and may call again soon.
    #[inline(never)]
    pub(crate) fn call_for_help(&self, layout: &Layout, victim: WorkerId, now: Nanos) {
        if layout.assignments.len() > 1 && now >= self.next_call_for_help.load(Relaxed) {
            self.next_call_for_help.store(now + BETWEEN_CALLS_FOR_HELP, Relaxed);
            self.find_help(layout, victim);
        }
    }

    /// Wakes an idle worker to steal from `victim`, or if there is none, a coreless worker to ask for a core first.
    /// The caller never takes the policy's lock. Returns whether there was either.
    pub(crate) fn find_help(&self, layout: &Layout, victim: WorkerId) -> bool {
        // A worker that serves no class has threads that may spawn and wake any work.
        let serves = layout.assignment(victim).map_or(ClassSet::default(), |it| it.serves);
        let is_thief = |it: &&Assignment| {
            (serves.is_empty() || it.serves.overlaps(serves))
                && it.worker.id() != victim
                && it.worker.status.activity() == Activity::Idle
        };
        let requester = || {
            let requester = layout.assignment(layout.core_requester?)?;
            requester.worker.should_request_core.store(true, Relaxed);
            Some(requester)
        };
        let helper = layout.serving().find(is_thief).or_else(requester);
        helper.map(|helper| helper.worker.ask_to_steal_from(victim)).is_some()
    }

    /// Wakes a sleeping worker that takes from the shared queue.
    pub(crate) fn wake_for_shared_queue(&self, layout: &Layout) {
        let takers =
            || layout.route_or_normal(Class::NORMAL).workers.iter().map(|&it| Mailbox::at(it));
        if let Some(sleeper) = takers().find(|taker| taker.sleep.is_parking_or_asleep()) {
            sleeper.wake();
        }
    }

    /// The totals of threads and tasks spawned and finished. The second never exceeds the first.
    pub(crate) fn totals(&self) -> (u64, u64) {
        if let Some(&totals) = self.retired.get() {
            return totals;
        }
        let finished = |w: &Arc<WorkerShared>| {
            w.counters.finished.get() + w.mailbox.finished_elsewhere.load(Acquire)
        };
        let finished = self.layout().workers().map(finished).sum();
        let spawned =
            |w: &Arc<WorkerShared>| w.counters.spawned.get() + w.mailbox.forks.threads_made();
        let spawned =
            self.layout().workers().map(spawned).sum::<u64>() + self.spawned_outside.load(Acquire);
        (spawned, finished)
    }

    pub(crate) fn has_unfinished_work(&self) -> bool {
        let (spawned, finished) = self.totals();
        spawned != finished
    }

    /// Offers the workers' mailboxes, and so their ids, to later runtimes. Call it once every worker
    /// has stopped. It cannot wait for the drop, since an abandoned thread may hold a reference.
    pub(crate) fn retire(&self) {
        // A spawn checks the phase and counts itself under the read lock. So after this, any that
        // will still post to a mailbox has been counted.
        drop(self.layout.write());
        // If any work is unfinished, a waker could still be about to post it to one of these
        // mailboxes, so they must never serve another runtime.
        let (spawned, finished) = self.totals();
        if spawned == finished && self.retired.set((spawned, finished)).is_ok() {
            self.layout().workers().for_each(|worker| worker.mailbox.recycle());
        }
    }

    pub(crate) fn is_retired(&self) -> bool {
        self.retired.get().is_some()
    }
}

impl Drop for Scheduler {
    fn drop(&mut self) {
        if self.process.is_ancestor() {
            std::mem::forget(self.tokio.take());
        } else {
            self.retire();
        }
    }
}
