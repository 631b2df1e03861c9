//! The handle of the process's one runtime, and its phase, from unstarted to stopped. Only
//! `lifecycle` and `fork` change them.

use std::ffi::c_int;
use std::ptr;
use std::sync::Once;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Acquire;

use arachne::Handle;
use arachne::internal::PerProcess;

use crate::boundary::{Errno, Result};
use crate::log;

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

#[inline(always)]
pub(crate) fn handle() -> Result<&'static Handle> {
    match PHASE.load(Acquire) {
        RUNNING => HANDLE.get().ok_or(Errno(libc::ENXIO)),
        UNSTARTED => Err(Errno(libc::ENXIO)),
        FORKED => Err(forked_error()),
        _ => Err(Errno(libc::ESHUTDOWN)),
    }
}

pub(crate) fn check_unstarted() -> Result<()> {
    match PHASE.load(Acquire) {
        UNSTARTED | FORKED => Ok(()),
        _ => Err(Errno(libc::EALREADY)),
    }
}

/// The error for using the parent's runtime. The first one in each process is logged, since a
/// program that became a daemon too late may not check for it.
#[cold]
pub(crate) fn forked_error() -> Errno {
    static LOGGED: PerProcess<Once> = PerProcess::new();
    LOGGED.get_or_init(Once::new).call_once(|| {
        log::report(
            "a fork copies none of the runtime's threads, so this process cannot use its \
             parent's; call arachne_init after the fork",
        );
    });
    Errno(libc::ESHUTDOWN)
}

/// Blocks the kernel thread until the phase is `wanted` or later.
pub(crate) fn await_phase(wanted: u32) {
    loop {
        let (phase, no_limit) = (PHASE.load(Acquire), ptr::null::<libc::timespec>());
        if phase >= wanted {
            return;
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
