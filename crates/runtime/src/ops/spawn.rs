//! Spawning: choose a worker, move the work into a context, and send it.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release};

use arachne_policy::{Class, Tenant};

use super::local::WorkerLocal;
use super::{ambient, this_worker, wake};
use crate::context::{Joiner, Origin, Runnable, SchedFlags, Vacant, WorkerId};
use crate::sched::placement::{FULL, Reading, two_choices};
use crate::sched::{BACKLOG, Layout, Mailbox, Phase, Scheduler};
use crate::sys::clock;
use crate::{Error, context};

/// Where a spawn wants to run, and which conditions should fail it.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct SpawnOptions {
    pub(crate) class: Class,
    pub(crate) core: Option<usize>,
    pub(crate) fail_on: FailOn,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum FailOn {
    /// After shutdown, the work is cancelled instead.
    #[default]
    Nothing,
    /// Shutdown, or a lack of stacks.
    Unavailable,
    /// Those, or a full core.
    Backlog,
}

pub(crate) enum Refusal {
    Full,
    Error(Error),
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Refusal {
        Refusal::Error(error)
    }
}

/// A place for new work.
pub(crate) struct SpawnSlot {
    pub(crate) vacant: Vacant,
    pub(crate) flags: SchedFlags,
    /// There if the class is dedicated. The work should hold it for as long as it runs.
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

/// Whether to box a closure or future before anything else. It would be boxed in the end anyway,
/// and an unoptimised build would first copy it into each frame on the way.
pub(crate) const fn is_bulky<W>() -> bool {
    size_of::<W>() > 256
}

/// Spawns `work`, which `fill` moves into its berth, or hands it back untouched. `runtime` is
/// `None` for the caller's own.
///
/// The common case, in which a worker spawns on its own runtime and nothing is amiss, is inlined
/// whole. The caller's wish is usually constant, and most of the tests fold away.
#[inline(always)]
pub(crate) fn spawn<W, T>(
    runtime: Option<&Arc<Scheduler>>,
    options: SpawnOptions,
    origin: Origin,
    work: W,
    fill: impl FnOnce(W, SpawnSlot) -> (Runnable, Joiner<T>),
) -> Result<Joiner<T>, (Refusal, W)> {
    if (runtime.is_some() || !ambient::is_entered_on_worker())
        && let Some(mut local) = this_worker::borrow()
        && runtime.is_none_or(|scheduler| Arc::ptr_eq(scheduler, &local.scheduler))
        && let Some(worker_id) = local.choose_worker(options)
    {
        if options.fail_on == FailOn::Backlog && local.is_full(worker_id) {
            return Err((Refusal::Full, work));
        }
        let slot = SpawnSlot { vacant: local.contexts.take(), flags: options.flags(), lease: None };
        let (runnable, joiner) = fill(work, slot);
        origin.label(&runnable);
        local.worker.counters.spawned.add(1);
        local.send(worker_id, runnable);
        local.prepare_for_next_spawn(worker_id);
        return Ok(joiner);
    }
    spawn_by_inbox(runtime, options.class, options.core, options.fail_on, origin, work, fill)
}

/// Spawns normal work that cannot be refused.
///
/// # Panics
/// Outside a runtime.
#[inline(always)]
#[track_caller]
pub(crate) fn spawn_plain<W, T>(
    runtime: Option<&Arc<Scheduler>>,
    origin: Origin,
    work: W,
    fill: impl FnOnce(W, SpawnSlot) -> (Runnable, Joiner<T>),
) -> Joiner<T> {
    let Ok(joiner) = spawn(runtime, SpawnOptions::default(), origin, work, fill) else {
        no_runtime()
    };
    joiner
}

#[cold]
#[track_caller]
pub(crate) fn no_runtime() -> ! {
    panic!("{}", Error::NoRuntime)
}

/// It takes the wish in pieces, so that the common case need not build one in memory.
#[cold]
#[inline(never)]
fn spawn_by_inbox<W, T>(
    runtime: Option<&Arc<Scheduler>>,
    class: Class,
    core: Option<usize>,
    fail_on: FailOn,
    origin: Origin,
    work: W,
    fill: impl FnOnce(W, SpawnSlot) -> (Runnable, Joiner<T>),
) -> Result<Joiner<T>, (Refusal, W)> {
    let (slot, worker_id) = match find_slot(runtime, SpawnOptions { class, core, fail_on }) {
        Ok(found) => found,
        Err(refusal) => return Err((refusal, work)),
    };
    let (runnable, joiner) = fill(work, slot);
    origin.label(&runnable);
    match worker_id {
        Some(worker_id) => wake::post(Mailbox::at(worker_id), runnable),
        None => wake::conclude(runnable.cancel()),
    }
    Ok(joiner)
}

/// Serves any caller. There is no worker if the runtime has shut down.
fn find_slot(
    runtime: Option<&Arc<Scheduler>>,
    options: SpawnOptions,
) -> Result<(SpawnSlot, Option<WorkerId>), Refusal> {
    let scheduler = runtime.cloned().or_else(ambient::scheduler).ok_or(Error::NoRuntime)?;
    let slot = |flags, lease| SpawnSlot { vacant: context::take_vacant(), flags, lease };
    match (scheduler.is_in(Phase::Running), options.fail_on) {
        (false, FailOn::Nothing) => return Ok((slot(options.flags(), None), None)),
        (false, _) => return Err(Error::ShutDown.into()),
        (true, FailOn::Nothing) => {}
        (true, _) if scheduler.is_short_of_stacks() => return Err(Error::StacksExhausted.into()),
        (true, _) => {}
    }
    if options.core.is_some()
        && !scheduler.read_layout().has_open_core()
        && let Some(control) = scheduler.control()
    {
        control.report_backlog(None);
        control.await_arbiter();
    }
    let shared = choose_from_outside(&scheduler, &scheduler.read_layout(), options)?;
    let (worker_id, slot) = match shared {
        Some(worker_id) => (worker_id, slot(options.flags(), None)),
        None => {
            let control = scheduler.control().ok_or(Error::ShutDown)?;
            let (tenant, worker_id) = control.admit_tenant(options.class)?;
            let lease = Lease { scheduler: Arc::clone(&scheduler), tenant };
            (worker_id, slot(options.flags() | SchedFlags::BOUND, Some(lease)))
        }
    };
    scheduler.spawned_outside.fetch_add(1, Release);
    Ok((slot, Some(worker_id)))
}

impl SpawnOptions {
    #[inline(always)]
    fn flags(self) -> SchedFlags {
        let flags = SchedFlags::of(self.class);
        if self.core.is_some() { flags | SchedFlags::BOUND } else { flags }
    }
}

impl WorkerLocal {
    #[inline(always)]
    fn choose_worker(&mut self, options: SpawnOptions) -> Option<WorkerId> {
        self.outbox.anticipate();
        self.refresh_layout();
        if !self.is_untroubled {
            return None;
        }
        let route = self.layout.route(options.class)?;
        match options.core {
            Some(index) => *self.layout.cores.get(index)?,
            None => {
                Some(self.outbox.choose(route.near(|| self.layout.current_node()), &self.normal))
            }
        }
    }

    #[inline(never)]
    fn prepare_for_next_spawn(&mut self, last_sent_to: WorkerId) {
        self.outbox.renew_stale_reading(last_sent_to);
        self.contexts.prefetch_ahead();
    }

    #[inline(always)]
    fn is_full(&mut self, worker_id: WorkerId) -> bool {
        if worker_id == self.worker_id {
            self.normal.len() >= FULL
        } else {
            self.outbox.has_waiting(worker_id, FULL)
        }
    }
}

/// A thread that is no worker keeps no readings, so it takes fresh ones. Returns `None` if the
/// class is dedicated.
fn choose_from_outside(
    scheduler: &Scheduler,
    layout: &Layout,
    options: SpawnOptions,
) -> Result<Option<WorkerId>, Refusal> {
    let route =
        match (layout.route(options.class), layout.dedicated.contains(options.class), options.core)
        {
            (Some(route), ..) => route,
            (None, true, None) => return Ok(None),
            (None, true, Some(index)) => {
                let reason = format!("the policy picks the core of a {} thread", options.class);
                return Err(Error::from(arachne_policy::InvalidSetting::new(
                    "on_core", index, reason,
                ))
                .into());
            }
            (None, false, _) => return Err(Error::UnknownClass(options.class).into()),
        };
    if let Some(index) = options.core {
        let core = layout.cores.get(index);
        let core = core.ok_or(Error::NoSuchCore { index, held: layout.cores.len() })?;
        return Ok(Some(core.ok_or(Error::CoreNotOpen(index))?));
    }
    let now = clock::now();
    let read = |worker_id| {
        let worker = &layout.assignment(worker_id).expect("a route names workers").worker;
        (Reading::of(worker, now), worker.mailbox.sleep.is_parking_or_asleep(), worker_id)
    };
    let (first, second) = two_choices(route.near(|| layout.current_node()), || {
        scheduler.spawned_outside.load(Relaxed)
    });
    let (reading, _, worker_id) =
        std::cmp::min_by_key(read(first), read(second), |&(reading, rests, _)| {
            (reading.load(), rests)
        });
    if options.fail_on == FailOn::Backlog && reading.waiting >= FULL {
        return Err(Refusal::Full);
    }
    if reading.waiting + 1 >= BACKLOG && !layout.low_priority.contains(options.class) {
        scheduler.call_for_help(layout, options.class, now);
    }
    Ok(Some(worker_id))
}
