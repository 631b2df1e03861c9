//! Spawning: choose a worker, move the work into a context, and send it there.

use std::cmp::min_by_key;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release};

use arachne_policy::{Class, InvalidSetting, Priority, Tenant};

use super::{ambient, fork, wake};
use crate::Error;
use crate::context::{
    self, Joiner, Origin, Runnable, SchedFlags, ThreadKind, Vacant, WorkerId, current,
};
use crate::sched::placement::{FULL, LoadReading, two_choices};
use crate::sched::{BACKLOG, FiberKind, Layout, Mailbox, Phase, Scheduler};
use crate::stack::{Shortage, StackSize};
use crate::sys::clock;
use crate::worker::Worker;
use crate::worker::current::{count_spawn, with_runner, worker};

/// Where new work should run, and which conditions should fail its spawn.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct SpawnOptions {
    pub(crate) class: Class,
    /// An index among the cores held. The work is bound to that core's worker.
    pub(crate) core: Option<usize>,
    /// `None` inherits the spawner's.
    pub(crate) priority: Option<Priority>,
    pub(crate) fail_on: FailOn,
    pub(crate) stack: StackNeed,
    /// It carries on what its spawner has queued for already, so on the spawner's worker it does not queue again.
    pub(crate) is_continuation: bool,
}

/// The stack that the work will need, for a spawn that may fail.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) enum StackNeed {
    /// It is a thread with the runtime's defaults.
    #[default]
    Usual,
    /// It is a thread with a size or a kind of its own.
    Own(Option<StackSize>, Option<ThreadKind>),
    /// It is a task.
    Nothing,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum FailOn {
    /// The spawn always succeeds. After shutdown, the work is cancelled at once.
    #[default]
    Nothing,
    /// It fails after shutdown, and while no stack can be mapped.
    Unavailable,
    /// It fails in those cases, and also if the chosen worker is full.
    Backlog,
}

/// Why a spawn failed.
pub(crate) enum Refusal {
    /// The chosen worker has too much work waiting.
    Full,
    Error(Error),
}

impl Refusal {
    /// For a spawn that has not asked for back-pressure.
    #[cold]
    pub(crate) fn into_error(self) -> Error {
        let Refusal::Error(error) = self else {
            unreachable!("only `FailOn::Backlog` finds a worker full")
        };
        error
    }
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Refusal {
        Refusal::Error(error)
    }
}

/// The context that has been reserved for new work.
pub(crate) struct SpawnSlot {
    pub(crate) vacant: Vacant,
    pub(crate) flags: SchedFlags,
    /// The work's own core, if its class is dedicated. The work should hold this until it ends.
    pub(crate) lease: Option<Lease>,
}

/// A dedicated core, which goes back to the policy on drop.
pub(crate) struct Lease {
    scheduler: Arc<Scheduler>,
    tenant: Tenant,
}

impl Drop for Lease {
    fn drop(&mut self) {
        if let Some(control) = self.scheduler.control() {
            control.remove_tenant(self.tenant);
        }
    }
}

/// Whether a closure or future is so large that it should be boxed before it is passed on. It would
/// be boxed in the end anyway, and an unoptimised build would first copy it into every frame.
pub(crate) const fn is_bulky<W>() -> bool {
    size_of::<W>() > 256
}

/// Spawns `work` on `runtime`, or with `None`, on the caller's own. `fill` moves the work into its
/// context. If the spawn fails, `fill` is not called, and the work is returned.
///
/// The fast path is for a worker that spawns on its own runtime. It is inlined into the caller,
/// whose options are usually constants, so that most of its tests fold away.
#[inline(always)]
pub(crate) fn spawn<W, T>(
    runtime: Option<&Arc<Scheduler>>,
    options: SpawnOptions,
    origin: Origin,
    work: W,
    fill: impl FnOnce(W, SpawnSlot) -> (Runnable, Joiner<T>),
) -> Result<Joiner<T>, (Refusal, W)> {
    if (runtime.is_some() || !ambient::is_entered_on_worker())
        && let Some(mut worker) = worker()
        && runtime.is_none_or(|scheduler| Arc::ptr_eq(scheduler, &worker.scheduler))
        && let Some(target) = choose_on_worker(&mut worker, options)
    {
        let (flags, is_thread) = (options.flags(worker.thread_flags), options.is_thread());
        let is_nested = is_thread && worker.has_many_joiners() && worker.should_nest(flags);
        let target = if is_nested { worker.id } else { target };
        if options.fail_on == FailOn::Backlog && is_full(&mut worker, target) {
            return Err((Refusal::Full, work));
        }
        let slot = SpawnSlot { vacant: worker.contexts.take(), flags, lease: None };
        let (runnable, joiner) = fill(work, slot);
        origin.label(&runnable);
        worker.shared.counters.spawned.add(1);
        if is_nested {
            worker.nest(runnable);
        } else if target == worker.id && options.is_continuation {
            worker.keep_continuation(runnable);
        } else if target == worker.id {
            worker.keep(runnable);
        } else {
            worker.send(target, runnable);
        }
        prepare_for_next_spawn(&mut worker, target);
        return Ok(joiner);
    }
    spawn_by_inbox(
        runtime,
        options.class,
        options.core,
        (options.priority, options.fail_on, options.stack),
        origin,
        work,
        fill,
    )
}

/// Spawns work whose `options` do not let it be refused.
///
/// # Panics
/// Outside a runtime.
#[inline(always)]
#[track_caller]
pub(crate) fn spawn_plain<W, T>(
    runtime: Option<&Arc<Scheduler>>,
    options: SpawnOptions,
    origin: Origin,
    work: W,
    fill: impl FnOnce(W, SpawnSlot) -> (Runnable, Joiner<T>),
) -> Joiner<T> {
    match spawn(runtime, options, origin, work, fill) {
        Ok(joiner) => joiner,
        Err((refusal, _)) => panic_with(refusal.into_error()),
    }
}

/// Spawns work on the caller's own worker, whatever the policy says.
///
/// # Panics
/// Off a runner.
pub(crate) fn spawn_here<T>(
    priority: Option<Priority>,
    origin: Origin,
    fill: impl FnOnce(Vacant, SchedFlags) -> (Runnable, Joiner<T>),
) -> Joiner<T> {
    let mailbox = with_runner(|runner| runner.shared.mailbox).expect("the caller is on a runner");
    let vacant = worker().map_or_else(context::take_vacant, |mut it| it.contexts.take());
    let (runnable, joiner) = fill(vacant, local_task_flags(priority));
    origin.label(&runnable);
    count_spawn();
    match worker() {
        Some(mut worker) => worker.keep(runnable),
        None => wake::post(mailbox, runnable),
    }
    joiner
}

pub(crate) fn local_task_flags(priority: Option<Priority>) -> SchedFlags {
    SpawnOptions { priority, ..SpawnOptions::task() }.flags(SchedFlags::NONE)
}

#[cold]
#[track_caller]
pub(crate) fn panic_with(error: Error) -> ! {
    panic!("{error}")
}

#[cold]
#[track_caller]
pub(crate) fn no_runtime() -> ! {
    panic_with(fork::no_runtime_error())
}

impl SpawnOptions {
    pub(crate) fn task() -> SpawnOptions {
        SpawnOptions { stack: StackNeed::Nothing, ..SpawnOptions::default() }
    }

    fn is_thread(self) -> bool {
        !matches!(self.stack, StackNeed::Nothing)
    }

    /// `of_threads` is for the runtime's kind of thread.
    #[inline(always)]
    fn flags(self, of_threads: SchedFlags) -> SchedFlags {
        let priority = self.priority.map_or_else(current::priority, SchedFlags::from);
        let flags = SchedFlags::of(self.class)
            | priority
            | if self.is_thread() { of_threads } else { SchedFlags::NONE };
        if self.core.is_some() { flags | SchedFlags::BOUND } else { flags }
    }
}

/// Returns `None` if the spawn needs the slow path: it may have to fail, or its class is dedicated.
#[inline(always)]
fn choose_on_worker(worker: &mut Worker, options: SpawnOptions) -> Option<WorkerId> {
    worker.outbox.prefetch_next_slot();
    worker.refresh_layout();
    let Worker { layout, outbox, ready, scheduler, .. } = worker;
    if !layout.accepts_spawns {
        return None;
    }
    if matches!(options.stack, StackNeed::Own(..)) && !is_known_to_exist(scheduler, options.stack) {
        return None;
    }
    let route = layout.route(options.class)?;
    match options.core {
        Some(index) => *layout.cores.get(index)?,
        None => Some(outbox.choose(route.near(|| layout.current_node()), ready)),
    }
}

#[inline(always)]
fn is_full(worker: &mut Worker, target: WorkerId) -> bool {
    if !worker.scheduler.queue.is_empty()
        && worker.scheduler.queue.len() >= FULL * worker.layout.serving.len()
    {
        true
    } else if target == worker.id {
        worker.ready.len() >= FULL
    } else {
        worker.outbox.has_waiting(target, FULL)
    }
}

/// Takes the next spawn's cache misses now, when they no longer delay the work that was just sent.
#[inline(never)]
fn prepare_for_next_spawn(worker: &mut Worker, last_sent_to: WorkerId) {
    worker.outbox.renew_stale_reading(last_sent_to);
    worker.contexts.prefetch_ahead();
}

/// The slow path, which serves any caller. It takes the options as separate arguments, so that the
/// fast path need not build them in memory.
#[cold]
#[inline(never)]
fn spawn_by_inbox<W, T>(
    runtime: Option<&Arc<Scheduler>>,
    class: Class,
    core: Option<usize>,
    (priority, fail_on, stack): (Option<Priority>, FailOn, StackNeed),
    origin: Origin,
    work: W,
    fill: impl FnOnce(W, SpawnSlot) -> (Runnable, Joiner<T>),
) -> Result<Joiner<T>, (Refusal, W)> {
    let (slot, destination) = match reserve(
        runtime,
        SpawnOptions { class, core, priority, fail_on, stack, is_continuation: false },
    ) {
        Ok(reserved) => reserved,
        Err(refusal) => return Err((refusal, work)),
    };
    let (runnable, joiner) = fill(work, slot);
    origin.label(&runnable);
    destination.send(runnable);
    Ok(joiner)
}

/// Where the slow path sends new work.
enum Destination {
    Inbox(WorkerId),
    /// With the worker that is woken to take it, unless another is first.
    SharedQueue(Arc<Scheduler>, WorkerId),
    /// The runtime has shut down, and the spawn must not fail.
    Nowhere,
}

impl Destination {
    fn send(self, runnable: Runnable) {
        match self {
            Destination::Inbox(target) => wake::post(Mailbox::at(target), runnable),
            Destination::SharedQueue(scheduler, taker) => {
                for refused in scheduler.queue.push(runnable, clock::now()) {
                    wake::cancel_for(Mailbox::at(taker), refused);
                }
                Mailbox::at(taker).wake();
            }
            Destination::Nowhere => wake::conclude(runnable.cancel()),
        }
    }
}

/// Finds a context, and a place for the work.
fn reserve(
    runtime: Option<&Arc<Scheduler>>,
    options: SpawnOptions,
) -> Result<(SpawnSlot, Destination), Refusal> {
    let scheduler =
        runtime.cloned().or_else(ambient::scheduler).ok_or_else(fork::no_runtime_error)?;
    if scheduler.process.is_ancestor() {
        return Err(Error::Forked.into());
    }
    let flags = options.flags(scheduler.settings.thread_kind.flags());
    let slot = |flags, lease| SpawnSlot { vacant: context::take_vacant(), flags, lease };
    let after_shutdown = || match options.fail_on {
        FailOn::Nothing => Ok((slot(flags, None), Destination::Nowhere)),
        _ => Err(Error::ShutDown.into()),
    };
    if !scheduler.is_in(Phase::Running) {
        return after_shutdown();
    } else if options.fail_on != FailOn::Nothing {
        check_supply(&scheduler, options.stack).map_err(Error::from)?;
    }
    // An idle runtime may hold no core, but `on_core(0)` should still work, so get one first.
    let mut awaits_first_core = false;
    if options.core.is_some()
        && !scheduler.read_layout().has_open_core()
        && let Some(control) = scheduler.control()
    {
        control.report_backlog(None);
        awaits_first_core = !control.await_arbiter();
    }
    let mut layout = scheduler.read_layout();
    let shared_worker = if awaits_first_core && options.core == Some(0) && layout.cores.is_empty() {
        // That worker is the likeliest to get the core, once the arbiter answers.
        Some(layout.route_or_normal(options.class).workers[0])
    } else {
        choose_from_anywhere(&scheduler, &layout, options)?
    };
    let (target, flags, lease) = match shared_worker {
        Some(target) => (target, flags, None),
        None => {
            drop(layout);
            let control = scheduler.control().ok_or(Error::ShutDown)?;
            let (tenant, target) = control.admit_tenant(options.class)?;
            layout = scheduler.read_layout();
            let lease = Lease { scheduler: Arc::clone(&scheduler), tenant };
            (target, flags | SchedFlags::BOUND, Some(lease))
        }
    };
    // The check and the count are both under the layout's lock: see `Scheduler::retire`.
    let is_running = scheduler.is_in(Phase::Running);
    scheduler.spawned_outside.fetch_add(is_running.into(), Release);
    let is_shared = layout.may_share(flags);
    drop(layout);
    match (is_running, is_shared) {
        (false, _) => after_shutdown(),
        (true, false) => Ok((slot(flags, lease), Destination::Inbox(target))),
        (true, true) => Ok((slot(flags, lease), Destination::SharedQueue(scheduler, target))),
    }
}

fn fiber_for(scheduler: &Scheduler, need: StackNeed) -> Option<FiberKind> {
    let (size, kind) = match need {
        StackNeed::Usual => (None, None),
        StackNeed::Own(size, kind) => (size, kind),
        StackNeed::Nothing => return None,
    };
    let is_light = kind.unwrap_or(scheduler.settings.thread_kind).is_light();
    Some(FiberKind { size: size.unwrap_or(scheduler.settings.stack_sizes.of(is_light)), is_light })
}

/// A thread whose fiber can never be made would wait for ever, so its spawn must fail.
fn check_supply(scheduler: &Scheduler, need: StackNeed) -> Result<(), Shortage> {
    fiber_for(scheduler, need).map_or(Ok(()), |kind| scheduler.check_supply(kind))
}

/// As [`check_supply`], while no worker is short of fibers. It never waits, so it may miss one that can be made.
#[inline(never)]
fn is_known_to_exist(scheduler: &Scheduler, need: StackNeed) -> bool {
    fiber_for(scheduler, need).is_none_or(|kind| match kind.is_light {
        true => scheduler.check_supply(kind).is_ok(),
        false => scheduler.donors.has_made(kind.size),
    })
}

/// Chooses a worker from fresh readings of load, since only a worker keeps old ones. Returns `None`
/// if the class is dedicated, and so the work needs a core of its own.
fn choose_from_anywhere(
    scheduler: &Scheduler,
    layout: &Layout,
    SpawnOptions { class, core, fail_on, .. }: SpawnOptions,
) -> Result<Option<WorkerId>, Refusal> {
    let route = match (layout.route(class), layout.dedicated.contains(class), core) {
        (Some(route), ..) => route,
        (None, true, None) => return Ok(None),
        (None, true, Some(index)) => {
            let reason = format!("the policy picks the core of a {class} thread");
            return Err(Error::from(InvalidSetting::new("on_core", index, reason)).into());
        }
        (None, false, _) => return Err(Error::UnknownClass(class).into()),
    };
    if let Some(index) = core {
        let core = layout.cores.get(index);
        let core = core.ok_or(Error::NoSuchCore { index, held: layout.cores.len() })?;
        return Ok(Some(core.ok_or(Error::CoreNotOpen(index))?));
    }
    let now = clock::now();
    let read = |id| {
        let worker = &layout.assignment(id).expect("a route names workers").worker;
        (LoadReading::of(worker, now), worker.mailbox.sleep.is_parking_or_asleep(), id)
    };
    let (first, second) = two_choices(route.near(|| layout.current_node()), || {
        scheduler.spawned_outside.load(Relaxed)
    });
    // Between equal loads, a worker that is awake saves a system call.
    let (reading, _, target) =
        min_by_key(read(first), read(second), |&(it, is_asleep, _)| (it.load(), is_asleep));
    let waiting = reading.waiting + scheduler.queue.len() / route.workers.len();
    if fail_on == FailOn::Backlog && waiting >= FULL {
        return Err(Refusal::Full);
    }
    if waiting + 1 >= BACKLOG && !layout.background.contains(class) {
        scheduler.call_for_help(layout, target, now);
    }
    Ok(Some(target))
}
