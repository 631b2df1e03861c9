//! What happens to a runner in the child of a `fork`.
//!
//! The thread that forked goes on as a plain OS thread: it waits in the kernel, and never switches
//! to the worker's other threads, which belong to the parent. When it ends, so does its kernel thread,
//! or if it is independent, the process.

use std::cell::Cell;

use crate::Error;
use crate::context::current;
use crate::sys::affinity::Tid;
use crate::sys::fork::ChildHook;
use crate::sys::pin_mark;
use crate::worker::Runner;
use crate::worker::current::{uninstall, with_runner};

thread_local! {
    static WAS_WORKER: Cell<bool> = const { Cell::new(false) };
}

pub(crate) static LEAVE_WORKER: ChildHook = ChildHook::new(leave_worker);

extern "C" fn leave_worker() {
    let leave = |runner: &Runner| {
        // The loop checks for a fork at its upkeep.
        runner.shared.request_upkeep();
        if runner.scheduler.may_pin() {
            pin_mark::clear_on_caller();
            if let Some(shared_cpus) = runner.scheduler.settings.threads.reference_cpus() {
                let _ = shared_cpus.apply_to(Tid::current());
            }
        }
    };
    if with_runner(leave).is_none() {
        return;
    }
    uninstall();
    current::become_kernel_thread();
    WAS_WORKER.set(true);
}

/// Why the caller has no runtime.
#[inline(never)]
pub(crate) fn no_runtime_error() -> Error {
    if WAS_WORKER.get() { Error::Forked } else { Error::NoRuntime }
}
