//! The handle of the process's one runtime, and its phase, from unstarted to stopped. Only
//! `lifecycle` and `fork` change them.

use std::ffi::c_int;
use std::ptr;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Acquire;

use arachne::Handle;
use arachne::internal::PerProcess;

use crate::boundary::{Errno, Result, misuse};
use crate::sanitizers;

pub(crate) const UNSTARTED: u32 = 0;
pub(crate) const RUNNING: u32 = 1;
pub(crate) const STOPPING: u32 = 2;
pub(crate) const STOPPED: u32 = 3;
/// This process was forked from one with a runtime. It has no workers until it starts its own.
pub(crate) const FORKED: u32 = 4;

/// One of the constants above. Waiters use it as a futex, because `arachne_shutdown` may change it
/// in a signal handler, which cannot take a lock.
pub(crate) static PHASE: AtomicU32 = AtomicU32::new(UNSTARTED);
pub(crate) static HANDLE: PerProcess<Handle> = PerProcess::new();
/// Of the process that set [`HANDLE`]. A child of `vfork` or `clone` runs no fork handler, so it still sees that.
pub(crate) static PROCESS_ID: AtomicU32 = AtomicU32::new(0);

#[inline(always)]
pub(crate) fn handle() -> Result<&'static Handle> {
    let phase = PHASE.load(Acquire);
    HANDLE.get().filter(|_| phase == RUNNING).ok_or_else(|| not_running(phase))
}

/// The error for a call that needs the runtime, in a phase that has none.
#[cold]
pub(crate) fn not_running(phase: u32) -> Errno {
    match phase {
        UNSTARTED => misuse(libc::ENXIO, "this call needs the runtime; call arachne_init first"),
        FORKED => misuse(
            libc::ESHUTDOWN,
            "a fork copies none of the runtime's threads, so this process cannot use its parent's; \
             call arachne_init after the fork",
        ),
        _ => misuse(
            libc::ESHUTDOWN,
            "this call needs the runtime, which arachne_shutdown has stopped",
        ),
    }
}

pub(crate) fn check_unstarted() -> Result<()> {
    match PHASE.load(Acquire) {
        UNSTARTED | FORKED => Ok(()),
        RUNNING => Err(Errno(libc::EALREADY)),
        _ => Err(misuse(
            libc::EALREADY,
            "the runtime cannot be started again after arachne_shutdown",
        )),
    }
}

/// Blocks the kernel thread until the phase is `wanted` or later.
pub(crate) fn await_phase(wanted: u32) {
    loop {
        let (phase, no_limit) = (PHASE.load(Acquire), ptr::null::<libc::timespec>());
        if phase >= wanted {
            return;
        } else if sanitizers::has_thread_sanitizer() {
            // SAFETY: F2. The sanitizer holds a signal back until a call that it knows, such as this.
            unsafe { libc::usleep(10_000) };
            continue;
        }
        let operation = libc::FUTEX_WAIT | libc::FUTEX_PRIVATE_FLAG;
        // SAFETY: F2.
        unsafe { libc::syscall(libc::SYS_futex, PHASE.as_ptr(), operation, phase, no_limit) };
    }
}

pub(crate) fn wake_phase_waiters() {
    let operation = libc::FUTEX_WAKE | libc::FUTEX_PRIVATE_FLAG;
    // SAFETY: F2.
    unsafe { libc::syscall(libc::SYS_futex, PHASE.as_ptr(), operation, c_int::MAX) };
}
