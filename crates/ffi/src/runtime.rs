//! The process's one runtime: its handle, and how far it is through its life. Only `lifecycle`
//! changes them.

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
/// This process is the child of a fork, and no thread will ever end in it.
pub(crate) const FORKED: u32 = 4;

/// A futex, because a signal handler may change it.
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
