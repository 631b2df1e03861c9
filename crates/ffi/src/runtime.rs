//! The handle of the process's one runtime, and its phase, from unstarted to stopped. Only
//! `lifecycle` changes them.

use std::ffi::c_int;
use std::ptr;
use std::sync::OnceLock;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Acquire;

use arachne::Handle;

use crate::boundary::{Errno, Result};

pub(crate) const UNSTARTED: u32 = 0;
pub(crate) const RUNNING: u32 = 1;
pub(crate) const STOPPING: u32 = 2;
pub(crate) const STOPPED: u32 = 3;
/// This process was forked from one with a runtime. It has no workers, so no thread will ever end.
pub(crate) const FORKED: u32 = 4;

/// One of the constants above. Waiters use it as a futex, because `arachne_shutdown` may change it
/// in a signal handler, which cannot take a lock.
pub(crate) static PHASE: AtomicU32 = AtomicU32::new(UNSTARTED);
pub(crate) static HANDLE: OnceLock<Handle> = OnceLock::new();

#[inline(always)]
pub(crate) fn handle() -> Result<&'static Handle> {
    match PHASE.load(Acquire) {
        RUNNING => HANDLE.get().ok_or(Errno(libc::ENXIO)),
        UNSTARTED => Err(Errno(libc::ENXIO)),
        _ => Err(Errno(libc::ESHUTDOWN)),
    }
}

pub(crate) fn is_forked_child() -> bool {
    PHASE.load(Acquire) == FORKED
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
