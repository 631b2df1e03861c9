//! What happens to a worker's kernel thread in the child of a `fork`.
//!
//! The thread that forked goes on as a plain OS thread: it waits in the kernel, and never switches
//! to the worker's other threads, which belong to the parent. When it ends, so does its kernel thread,
//! or if it is independent, the process.

use std::cell::Cell;

use super::local;
use crate::Error;
use crate::context::current;
use crate::sys::affinity::Tid;
use crate::sys::fork::ChildHook;
use crate::sys::pin_mark;

thread_local! {
    static WAS_WORKER: Cell<bool> = const { Cell::new(false) };
}

pub(crate) static LEAVE_WORKER: ChildHook = ChildHook::new(leave_worker);

extern "C" fn leave_worker() {
    let Some(worker) = local::borrow_local() else { return };
    // The loop checks for a fork at its upkeep.
    worker.shared.request_upkeep();
    if worker.scheduler.may_pin() {
        pin_mark::clear_on_caller();
        let shared_cpus = worker.scheduler.settings.threads.reference_cpus();
        shared_cpus.inspect(|cpus| _ = cpus.apply_to(Tid::current()));
    }
    drop(worker);
    local::uninstall();
    current::become_kernel_thread();
    WAS_WORKER.set(true);
}

/// Why the caller has no runtime.
#[inline(never)]
pub(crate) fn no_runtime_error() -> Error {
    if WAS_WORKER.get() { Error::Forked } else { Error::NoRuntime }
}
