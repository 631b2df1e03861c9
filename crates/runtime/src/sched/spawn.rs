//! Spawning: first a worker and a context are reserved, then the work is moved in and sent.
//!
//! A refusal comes before the closure is touched, so the caller can have it back.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release};

use arachne_policy::{Class, Tenant};

use super::local::{Local, with_local};
use super::mailbox::Mailbox;
use super::placement::{FULL, Reading, two_choices};
use super::scheduler::BACKLOG;
use super::{Layout, Phase, Scheduler, ambient, wake};
use crate::Error;
use crate::context::{self, Home, Joiner, Runnable, Traits, Vacant};
use crate::sys::clock;

/// Where a spawn wants to run, and which conditions should fail it.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Wish {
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
    Trouble,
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

/// A place for new work. It counts as spawned already, so it must be launched.
#[must_use]
pub(crate) struct Reservation {
    vacant: Vacant,
    traits: Traits,
    way: Way,
}

#[derive(Clone, Copy)]
enum Way {
    /// From a worker of the same runtime.
    Lane(Home),
    Inbox(Home),
    Cancel,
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

/// The common case: a worker spawns on its own runtime, and nothing is amiss. `runtime` is `None`
/// for the caller's own. If this declines, [`reserve_anywhere`] knows what to do.
#[inline(always)]
pub(crate) fn reserve_on_worker(
    runtime: Option<&Arc<Scheduler>>,
    wish: Wish,
) -> Option<Result<Reservation, Refusal>> {
    if runtime.is_none() && ambient::entered().is_some() {
        return None;
    }
    let reserved = with_local(|local| {
        let local =
            local.filter(|local| runtime.is_none_or(|s| Arc::ptr_eq(s, &local.scheduler)))?;
        let home = local.choose_worker(wish)?;
        if wish.fail_on == FailOn::Backlog && local.is_full(home) {
            return Some((None, home));
        }
        local.worker.counters.spawned.add(1);
        Some((Some(local.contexts.take()), home))
    });
    let (vacant, home) = reserved?;
    let reserve = |vacant| Reservation { vacant, traits: wish.traits(), way: Way::Lane(home) };
    Some(vacant.map(reserve).ok_or(Refusal::Full))
}

/// Reserves for any caller. The lease is there if the class is dedicated.
#[inline(never)]
pub(crate) fn reserve_anywhere(
    runtime: Option<&Arc<Scheduler>>,
    wish: Wish,
) -> Result<(Reservation, Option<Lease>), Refusal> {
    let scheduler = runtime.cloned().or_else(ambient::scheduler).ok_or(Error::NoRuntime)?;
    let reserve = |traits, way| Reservation { vacant: context::take_vacant(), traits, way };
    match (scheduler.is_in(Phase::Running), wish.fail_on) {
        (false, FailOn::Nothing) => return Ok((reserve(wish.traits(), Way::Cancel), None)),
        (false, _) => return Err(Error::ShutDown.into()),
        (true, FailOn::Nothing) => {}
        (true, _) if scheduler.is_short_of_stacks() => return Err(Error::StacksExhausted.into()),
        (true, _) => {}
    }
    if wish.core.is_some() && !scheduler.read_layout().has_open_core() {
        scheduler.report_backlog(None);
    }
    let shared = choose_from_outside(&scheduler, &scheduler.read_layout(), wish)?;
    let (home, traits, lease) = match shared {
        Some(home) => (home, wish.traits(), None),
        None => {
            let control = scheduler.control().ok_or(Error::ShutDown)?;
            let (tenant, home) = control.admit_tenant(wish.class)?;
            let lease = Lease { scheduler: Arc::clone(&scheduler), tenant };
            (home, wish.traits() | Traits::PINNED, Some(lease))
        }
    };
    scheduler.spawned_outside.fetch_add(1, Release);
    Ok((reserve(traits, Way::Inbox(home)), lease))
}

/// Reserves for normal work that cannot be refused.
///
/// # Panics
/// Outside a runtime.
#[inline(always)]
#[track_caller]
pub(crate) fn reserve(runtime: Option<&Arc<Scheduler>>) -> Reservation {
    if let Some(Ok(reservation)) = reserve_on_worker(runtime, Wish::default()) {
        return reservation;
    }
    match reserve_anywhere(runtime, Wish::default()) {
        Ok((reservation, _)) => reservation,
        Err(_) => no_runtime(),
    }
}

#[cold]
#[track_caller]
pub(crate) fn no_runtime() -> ! {
    panic!("{}", Error::NoRuntime)
}

impl Reservation {
    /// Has `fill` put the work in the context, and sends it.
    #[inline(always)]
    pub(crate) fn launch<T>(
        self,
        fill: impl FnOnce(Vacant, Traits) -> (Runnable, Joiner<T>),
    ) -> Joiner<T> {
        let (runnable, joiner) = fill(self.vacant, self.traits);
        match self.way {
            Way::Lane(home) => send_from_worker(home, runnable),
            Way::Inbox(home) => wake::post(Mailbox::at(home), runnable),
            Way::Cancel => wake::conclude(runnable.cancel()),
        }
        joiner
    }
}

#[inline]
fn send_from_worker(home: Home, runnable: Runnable) {
    with_local(|local| {
        let local = local.expect("the reservation was made on this worker");
        local.send(home, runnable);
        local.outbox.renew_stale_reading(home);
    });
}

impl Wish {
    #[inline(always)]
    fn traits(self) -> Traits {
        let traits = Traits::of(self.class);
        if self.core.is_some() { traits | Traits::PINNED } else { traits }
    }
}

impl Local {
    #[inline(always)]
    fn choose_worker(&mut self, wish: Wish) -> Option<Home> {
        let in_trouble = wish.fail_on != FailOn::Nothing && self.scheduler.is_short_of_stacks();
        if in_trouble || !self.scheduler.is_in(Phase::Running) {
            return None;
        }
        self.refresh_layout();
        let route = self.layout.route(wish.class)?;
        match wish.core {
            Some(index) => *self.layout.cores.get(index)?,
            None => Some(self.outbox.choose(&route.workers, self.normal.len())),
        }
    }

    fn is_full(&mut self, home: Home) -> bool {
        if home == self.home {
            self.normal.len() >= FULL
        } else {
            self.outbox.has_waiting(home, FULL)
        }
    }
}

/// A thread that is no worker keeps no readings, so it takes fresh ones. Returns `None` if the
/// class is dedicated.
fn choose_from_outside(
    scheduler: &Scheduler,
    layout: &Layout,
    wish: Wish,
) -> Result<Option<Home>, Refusal> {
    let route = match (layout.route(wish.class), layout.dedicated.contains(wish.class), wish.core) {
        (Some(route), ..) => route,
        (None, true, None) => return Ok(None),
        (None, true, Some(index)) => {
            let reason = format!("the policy picks the core of a {} thread", wish.class);
            return Err(
                Error::from(arachne_policy::InvalidSetting::new("on_core", index, reason)).into()
            );
        }
        (None, false, _) => return Err(Error::UnknownClass(wish.class).into()),
    };
    if let Some(index) = wish.core {
        let core = layout.cores.get(index);
        let core = core.ok_or(Error::NoSuchCore { index, held: layout.cores.len() })?;
        return Ok(Some(core.ok_or(Error::CoreNotOpen(index))?));
    }
    let now = clock::now();
    let read = |home| {
        let worker = &layout.role(home).expect("a route names workers").worker;
        (Reading::of(worker, now), worker.mailbox.sleep.is_resting(), home)
    };
    let (first, second) = two_choices(&route.workers, || scheduler.spawned_outside.load(Relaxed));
    let (reading, _, home) =
        std::cmp::min_by_key(read(first), read(second), |&(reading, rests, _)| {
            (reading.load(), rests)
        });
    if wish.fail_on == FailOn::Backlog && reading.waiting >= FULL {
        return Err(Refusal::Full);
    }
    if reading.waiting + 1 >= BACKLOG && !layout.low_priority.contains(wish.class) {
        scheduler.call_for_help(layout, wish.class, now);
    }
    Ok(Some(home))
}
