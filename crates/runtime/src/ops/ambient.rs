//! Finding the current runtime, for calls such as `spawn` that name none. It is the one that the
//! caller has entered, or else the one whose worker the caller is running on.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::{io, ptr};

use arachne_policy::Class;
use crossbeam_utils::CachePadded;
use scopeguard::defer;

use crate::context::current::{self, Current};
use crate::sched::Scheduler;
use crate::sys::affinity::{CpuMask, Tid};
use crate::sys::donor;
use crate::sys::threads::ThreadFactory;
use crate::worker::current::{with_runner, worker};

/// Only its address is used, as the key under which a context stores the runtime that it has
/// entered. A thread-local would not do, since all the threads on a worker would share it.
static ENTERED: AtomicBool = AtomicBool::new(false);

fn with_entered<R>(context: Current, access: impl FnOnce(&Cell<Option<Arc<Scheduler>>>) -> R) -> R {
    context.with_local(ptr::from_ref(&ENTERED).addr(), Cell::default, access)
}

/// How many calls to [`enter`] are in progress on all workers. It is nearly always zero, and then a
/// spawn skips the look-up in its context.
static ENTERED_ON_WORKERS: CachePadded<AtomicUsize> = CachePadded::new(AtomicUsize::new(0));

/// Makes `scheduler`, and any tokio runtime that it hosts, the caller's runtime during `body`.
pub(crate) fn enter<R>(scheduler: &Arc<Scheduler>, body: impl FnOnce() -> R) -> R {
    let is_on_worker = runner_number().is_some();
    if is_on_worker {
        ENTERED_ON_WORKERS.fetch_add(1, Relaxed);
    }
    let outer =
        with_entered(current::get(), |entered| entered.replace(Some(Arc::clone(scheduler))));
    defer! {
        drop(with_entered(current::get(), |entered| entered.replace(outer)));
        if is_on_worker {
            ENTERED_ON_WORKERS.fetch_sub(1, Relaxed);
        }
    }
    // tokio's context is a thread-local, which a light thread shares with its neighbours.
    let owns_thread_locals = !is_on_worker || current::get().is_task() || donor::is_borrower();
    let Some(tokio) = scheduler.tokio.get().filter(|_| owns_thread_locals) else { return body() };
    let (mut body, mut result) = (Some(body), None);
    tokio.enter(&mut || result = body.take().map(|body| body()));
    result.expect("it has been called")
}

/// Makes `scheduler` the runtime of a kernel thread that is not a worker, until that exits.
#[cfg(feature = "tokio")]
pub(crate) fn enter_for_life(scheduler: Arc<Scheduler>) {
    with_entered(current::get(), |entered| entered.set(Some(scheduler)));
}

/// Whether the caller has entered a runtime, which then takes precedence over its worker's. The
/// answer holds only for a caller that is on a worker.
#[inline]
pub(super) fn is_entered_on_worker() -> bool {
    ENTERED_ON_WORKERS.load(Relaxed) != 0 && entered_by(current::get()).is_some()
}

#[inline(never)]
fn entered_by(context: Current) -> Option<Arc<Scheduler>> {
    let clone = |entered: &Cell<Option<Arc<Scheduler>>>| {
        let scheduler = entered.take();
        entered.set(scheduler.clone());
        scheduler
    };
    if context.may_have_locals() { with_entered(context, clone) } else { None }
}

pub(crate) fn scheduler() -> Option<Arc<Scheduler>> {
    entered_by(current::get())
        .or_else(of_worker)
        .or_else(|| entered_by(current::hosting_kernel_thread()?))
}

/// The runtime whose worker the caller is running on.
pub(crate) fn of_worker() -> Option<Arc<Scheduler>> {
    with_runner(|runner| Arc::clone(&runner.scheduler))
}

/// What starts a kernel thread for the caller. On a pinned worker it gives the runtime's CPUs, and
/// not the worker's single one.
pub(crate) fn thread_factory() -> io::Result<Arc<ThreadFactory>> {
    match of_worker() {
        Some(scheduler) => Ok(Arc::clone(&scheduler.settings.threads)),
        None => Ok(Arc::new(ThreadFactory::new(CpuMask::of_thread(Tid::current())?))),
    }
}

/// `None` on any kernel thread but a runner.
#[inline]
pub(crate) fn runner_number() -> Option<usize> {
    with_runner(|runner| runner.number)
}

/// The core that the caller's worker holds. A turn that has lost its worker has also lost any pin, and so is no longer
/// on that core.
pub(crate) fn core() -> Option<arachne_policy::CoreId> {
    if let Some(mut worker) = worker() {
        worker.refresh_layout();
        return worker.layout.assignment(worker.id)?.core;
    }
    with_runner(|runner| {
        let is_pinned = runner.scheduler.may_pin() && runner.worker.is_empty();
        runner.scheduler.layout().assignment(runner.shared.id())?.core.filter(|_| !is_pinned)
    })?
}

/// Picks the `index`th of the cores that take shared work, wrapping around if there are fewer.
/// Returns its index among all the cores held, and whether the caller is running on it.
pub(crate) fn open_core(index: usize) -> Option<(usize, bool)> {
    let mut worker = worker()?;
    worker.refresh_layout();
    let open = || (0..).zip(&worker.layout.cores).filter_map(|(at, id)| Some((at, (*id)?)));
    let (at, worker_id) = open().nth(index.checked_rem(open().count())?)?;
    Some((at, worker_id == worker.id))
}

/// Prepares to send the caller to a worker that serves `class`. Returns false if there is none,
/// because the class is unknown or dedicated.
#[inline]
pub(crate) fn prepare_to_move(class: Class) -> bool {
    let Some(mut worker) = worker() else {
        return of_worker().is_some_and(|scheduler| scheduler.layout().route(class).is_some());
    };
    worker.outbox.prefetch_next_slot();
    worker.refresh_layout();
    worker.layout.route(class).is_some()
}
