//! Which runtime a call such as `spawn` means.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::{io, ptr};

use super::Scheduler;
use super::local::with_local;
use crate::context::current;
use crate::sys::affinity::CpuMask;

/// Its address is the key of a context-local. A thread-local would leak to other threads across a
/// switch.
static ENTERED: AtomicBool = AtomicBool::new(false);

fn with_entered<R>(access: impl FnOnce(&Cell<Option<Arc<Scheduler>>>) -> R) -> R {
    current::get().with_local(ptr::from_ref(&ENTERED).addr(), Cell::default, access)
}

/// Makes `scheduler` the caller's runtime during `body`.
pub(crate) fn enter<R>(scheduler: &Arc<Scheduler>, body: impl FnOnce() -> R) -> R {
    struct Restore(Option<Arc<Scheduler>>);
    impl Drop for Restore {
        fn drop(&mut self) {
            drop(with_entered(|entered| entered.replace(self.0.take())));
        }
    }
    let _restore = Restore(with_entered(|entered| entered.replace(Some(Arc::clone(scheduler)))));
    body()
}

/// The runtime that the caller has entered, which takes precedence over its worker's.
#[inline(always)]
pub(super) fn entered() -> Option<Arc<Scheduler>> {
    #[inline(never)]
    fn look_up() -> Option<Arc<Scheduler>> {
        with_entered(|entered| {
            let scheduler = entered.take();
            entered.set(scheduler.clone());
            scheduler
        })
    }
    if current::get().may_have_locals() { look_up() } else { None }
}

pub(crate) fn scheduler() -> Option<Arc<Scheduler>> {
    entered().or_else(of_worker)
}

/// The runtime whose worker the caller is running on.
pub(crate) fn of_worker() -> Option<Arc<Scheduler>> {
    with_local(|local| local.map(|local| Arc::clone(&local.scheduler)))
}

/// The caller's affinity, or on a worker, what it was before the worker was pinned.
pub(crate) fn process_cpus() -> io::Result<CpuMask> {
    of_worker().map_or_else(CpuMask::of_current_thread, |scheduler| Ok(scheduler.tuning.cpus))
}

/// The core that the caller's worker holds.
pub(crate) fn core() -> Option<arachne_policy::CoreId> {
    with_local(|local| {
        let local = local?;
        local.refresh_layout();
        local.layout.role(local.home)?.core
    })
}
