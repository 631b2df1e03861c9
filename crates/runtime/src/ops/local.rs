//! The state of a worker that the work running on it may use, and how that work finds it.
//!
//! # Rules
//! - **W1.** The worker's thread-local word points to its [`WorkerLocal`] only while that is alive.
//!   No user code runs while it is borrowed, so a borrow begins and ends on one kernel thread.
//! - **W2.** The budget's thread-local word is null, or points into a mailbox, which is never freed.

use std::cell::{RefCell, RefMut};
use std::collections::VecDeque;
use std::ops::Deref;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use super::admission::Admission;
use super::outbox::Outbox;
use crate::context::{
    ContextCache, ContextId, Detached, Level, Runnable, SchedFlags, WakeReasons, Woken, WorkerId,
};
use crate::queue::{Message, ReadyQueue, RunQueue};
use crate::sched::{BACKLOG, ClassSet, Layout, Mailbox, Phase, Scheduler, WorkerShared};
use crate::sys::clock;
use crate::sys::thread_word::ThreadWord;

/// Makes the calling kernel thread a worker during `body`.
pub(crate) fn install<R>(local: &RefCell<WorkerLocal>, body: impl FnOnce() -> R) -> R {
    struct Uninstall;
    impl Drop for Uninstall {
        fn drop(&mut self) {
            uninstall();
        }
    }
    let _uninstall = Uninstall;
    ThreadWord::Worker.set(local);
    ThreadWord::Budget.set::<AtomicUsize>(&*local.borrow().shared.mailbox.calls_this_turn);
    body()
}

pub(super) fn uninstall() {
    ThreadWord::Worker.set(ptr::null::<()>());
    ThreadWord::Budget.set(ptr::null::<()>());
}

/// The count behind the running turn's budget. `None` on a thread that is not a worker.
#[inline(always)]
#[allow(unsafe_code)]
pub(super) fn calls_this_turn() -> Option<&'static AtomicUsize> {
    // SAFETY: W2.
    unsafe { ThreadWord::Budget.get::<AtomicUsize>().as_ref() }
}

/// The worker that the caller is running on. `None` on any other thread, and while the worker's
/// state is borrowed already. Drop it before any user code runs (W1).
#[inline(always)]
#[allow(unsafe_code)]
pub(super) fn borrow_local() -> Option<RefMut<'static, WorkerLocal>> {
    // SAFETY: W1.
    unsafe { ThreadWord::Worker.get::<RefCell<WorkerLocal>>().as_ref() }?.try_borrow_mut().ok()
}

#[inline(always)]
pub(super) fn with_local<R>(access: impl FnOnce(Option<&mut WorkerLocal>) -> R) -> R {
    access(borrow_local().as_deref_mut())
}

pub(crate) struct WorkerLocal {
    pub(crate) scheduler: Arc<Scheduler>,
    pub(crate) shared: Arc<WorkerShared>,
    pub(super) id: WorkerId,
    pub(crate) layout: LayoutCache,
    /// Copied from `shared`, to save a dependent load.
    pub(super) mailbox: &'static Mailbox,
    /// The flags for the runtime's kind of thread, copied likewise.
    pub(super) thread_flags: SchedFlags,
    pub(crate) ready: ReadyQueue,
    /// The work of classes of low priority.
    pub(crate) background: RunQueue,
    pub(super) admission: Option<Box<Admission>>,
    pub(crate) outbox: Outbox,
    /// The last thread here that asked another core for a reply. See
    /// [`may_spin_for_reply`](super::wait::BlockingScope::may_spin_for_reply).
    pub(super) last_to_ask: Option<ContextId>,
    /// The last work that was both spawned and queued here. See
    /// [`give_way_to`](super::wait::BlockingScope::give_way_to).
    pub(super) last_kept: Option<ContextId>,
    /// How much it has spawned onto other workers since it was last idle.
    pub(crate) spawned_elsewhere: usize,
    pub(crate) contexts: ContextCache,
    /// Join handles that have been dropped. They are released in batches.
    pub(crate) detached: VecDeque<Detached>,
    /// The worker's loop has ended, and it is only cancelling what is left.
    pub(crate) has_stopped: bool,
}

/// The last layout that a worker loaded, and copies of what its hot paths need from that.
#[derive(Default)]
pub(crate) struct LayoutCache {
    layout: Arc<Layout>,
    pub(crate) version: u64,
    /// The runtime is running and no worker is short of stacks, so a spawn cannot fail.
    pub(super) accepts_spawns: bool,
    /// Some worker has a thread that is waiting for a stack.
    pub(crate) is_short_of_stacks: bool,
    pub(crate) has_core: bool,
    pub(crate) is_lent: bool,
    pub(crate) classes: Classes,
}

/// What one worker does with the work of each class.
#[derive(Clone, Copy)]
pub(crate) struct Classes {
    /// The classes whose movable work it runs.
    pub(crate) serves: ClassSet,
    background: ClassSet,
    /// Those whose priority is low or high.
    prioritised: ClassSet,
    /// It runs work that has one of these flags, whatever the class.
    always: SchedFlags,
}

impl Default for Classes {
    fn default() -> Classes {
        let (serves, background, prioritised) = Default::default();
        Classes { serves, background, prioritised, always: SchedFlags::BOUND | SchedFlags::SPREAD }
    }
}

impl LayoutCache {
    fn load(scheduler: &Scheduler, worker: WorkerId) -> LayoutCache {
        // The version comes first, so that any change during this call causes another load.
        let (version, layout) = (scheduler.layout_version(), scheduler.layout());
        let (own, is_short_of_stacks) = (layout.assignment(worker), scheduler.is_short_of_stacks());
        let is_lent = own.is_some_and(|own| own.is_lent);
        LayoutCache {
            version,
            is_lent,
            accepts_spawns: scheduler.is_in(Phase::Running) && !is_short_of_stacks,
            is_short_of_stacks,
            has_core: own.is_some_and(|own| own.core_in_use().is_some()),
            classes: Classes {
                serves: own.map(|own| own.serves).unwrap_or_default(),
                background: layout.background,
                prioritised: layout.background.union(layout.high_priority),
                always: if is_lent { SchedFlags::NONE } else { Classes::default().always },
            },
            layout,
        }
    }
}

impl Classes {
    /// Whether this worker may run such work, or must send it to one that serves its class.
    #[inline(always)]
    pub(crate) fn belongs_here(self, flags: SchedFlags) -> bool {
        flags.has(self.always) || self.serves.contains(flags.class())
    }

    #[inline(always)]
    pub(crate) fn is_background(self, flags: SchedFlags) -> bool {
        self.background.contains(flags.class())
    }

    /// The level of work that is not background work. Its own priority comes before its class's.
    pub(super) fn level_of(self, flags: SchedFlags) -> Level {
        match flags.level() {
            Level::Normal if self.prioritised.contains(flags.class()) => Level::High,
            own => own,
        }
    }
}

impl Deref for LayoutCache {
    type Target = Layout;

    #[inline(always)]
    fn deref(&self) -> &Layout {
        &self.layout
    }
}

impl WorkerLocal {
    pub(crate) fn new(
        scheduler: Arc<Scheduler>,
        shared: Arc<WorkerShared>,
        (ready, background): (ReadyQueue, RunQueue),
    ) -> WorkerLocal {
        WorkerLocal {
            id: shared.id(),
            outbox: Outbox::new(Arc::clone(&shared)),
            mailbox: shared.mailbox,
            thread_flags: scheduler.settings.thread_kind.flags(),
            admission: scheduler.settings.shed_above.map(|it| Box::new(Admission::new(it))),
            scheduler,
            shared,
            layout: LayoutCache::default(),
            ready,
            background,
            last_to_ask: None,
            last_kept: None,
            spawned_elsewhere: 0,
            contexts: ContextCache::new(),
            detached: VecDeque::new(),
            has_stopped: false,
        }
    }

    #[inline(always)]
    pub(crate) fn refresh_layout(&mut self) {
        if self.scheduler.layout_version() != self.layout.version {
            self.load_layout();
        }
    }

    #[cold]
    fn load_layout(&mut self) {
        self.layout = LayoutCache::load(&self.scheduler, self.id);
        self.outbox.update_peers(&self.layout);
        self.ready.set_stays_mixed(!self.layout.high_priority.is_empty());
    }

    /// Queues work that has reached this worker, or sends it on if its class runs elsewhere.
    #[inline(always)]
    pub(crate) fn admit(&mut self, runnable: Runnable) {
        if self.layout.classes.belongs_here(runnable.flags()) {
            self.enqueue(runnable)
        } else {
            self.reroute(runnable)
        }
    }

    /// Queues the work that has just yielded, if any, and takes the next to run.
    #[inline(always)]
    pub(crate) fn next_after(&mut self, yielded: Option<Runnable>) -> Option<Runnable> {
        match yielded {
            Some(bound) if bound.flags().is_plainly_bound() & !self.ready.is_mixed() => {
                return Some(self.ready.plain().rotate(bound));
            }
            Some(other) => self.admit(other),
            None => {}
        }
        self.ready.pop()
    }

    /// Queues work that was spawned on this worker and placed on it too. It is not inlined, because
    /// its caller is inlined wherever a program spawns.
    #[inline(never)]
    pub(super) fn keep(&mut self, runnable: Runnable) {
        self.last_kept = Some(runnable.id());
        self.enqueue(runnable);
    }

    #[inline(always)]
    fn enqueue(&mut self, runnable: Runnable) {
        let flags = runnable.flags();
        if flags.has(SchedFlags::PRIORITY) | self.layout.classes.prioritised.contains(flags.class())
        {
            return self.enqueue_by_priority(runnable);
        }
        let movable = self.ready.plain().push(runnable);
        self.check_backlog(movable);
    }

    #[inline(never)]
    fn enqueue_by_priority(&mut self, runnable: Runnable) {
        let (classes, flags) = (self.layout.classes, runnable.flags());
        if classes.is_background(flags) {
            self.background.push(runnable);
        } else {
            let movable = self.ready.push(runnable, classes.level_of(flags));
            self.check_backlog(movable);
        }
    }

    /// The upkeep also looks for a backlog, but a thread that spawns in a loop may run for long before
    /// the next upkeep. So look here too, each time that a queue doubles.
    #[inline(always)]
    fn check_backlog(&self, movable: usize) {
        if movable >= BACKLOG && movable.is_power_of_two() {
            self.call_for_help();
        }
    }

    #[inline(never)]
    pub(crate) fn call_for_help(&self) {
        if self.layout.assignments.len() > 1 {
            self.scheduler.call_for_help(&self.layout, self.layout.classes.serves, clock::now());
        }
    }

    /// Sends work to a worker that serves its class. Only a lent worker brings bound work here.
    #[inline(never)]
    fn reroute(&mut self, runnable: Runnable) {
        // After shutdown, keep the work, so that this worker cancels it as it stops. Another
        // worker may be stuck, and then nobody would.
        if self.scheduler.is_in(Phase::Stopped) || self.layout.stays_on_lent_worker(&runnable) {
            return self.enqueue(runnable);
        }
        self.refresh_layout();
        let route = self.layout.route_or_normal(runnable.flags().class());
        let to = self.outbox.choose(&route.workers, &self.ready);
        if to == self.id {
            self.enqueue(runnable);
        } else {
            self.outbox.send(to, runnable);
        }
        self.outbox.renew_stale_reading(to);
    }

    /// Sends woken work back to the worker that it parked on, whose cache probably still has its
    /// data. If that worker no longer serves its class, movable work goes to one that does.
    #[inline(always)]
    pub(super) fn wake(&mut self, Woken { runnable, worker_id }: Woken) {
        let flags = runnable.flags();
        if worker_id == self.id {
            self.admit(runnable);
        } else if !flags.has(SchedFlags::BOUND)
            && self.outbox.served_by(worker_id).is_some_and(|it| !it.contains(flags.class()))
        {
            self.reroute(runnable);
        } else {
            self.outbox.send(worker_id, runnable);
        }
    }

    /// Acts on a message from one of this worker's lanes.
    #[inline(always)]
    pub(crate) fn receive(&mut self, message: Message) {
        match message {
            Message::Ready(runnable) => {
                runnable.prefetch();
                self.admit(runnable);
            }
            Message::Signal(id, reason) => {
                if let Some(woken) = deliver_signal(id, reason) {
                    self.wake(woken);
                }
            }
        }
    }
}

/// Wakes work on the worker where it parked, for another worker that asked for that through a lane.
#[inline(always)]
pub(crate) fn deliver_signal(id: ContextId, reason: WakeReasons) -> Option<Woken> {
    if reason == WakeReasons::NOTIFY {
        id.prefetch_awaited();
    }
    id.wake(reason)
}
