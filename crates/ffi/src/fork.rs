//! What a `fork` does to the library's global state.
//!
//! The child has only the thread that forked, so a lock that another thread held would never be
//! released. The forking thread therefore holds them all across the fork.

use std::any::Any;
use std::cell::Cell;
use std::sync::Once;
use std::sync::atomic::Ordering::Release;

use crate::runtime::{FORKED, PHASE};
use crate::thread::{exit, keys};
use crate::{io, log, policy, stalls};

thread_local! {
    static GUARDS: Cell<Option<Box<dyn Any>>> = const { Cell::new(None) };
}

pub(crate) fn install_handlers() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        // SAFETY: F2; the handlers are static, and take no arguments.
        unsafe { libc::pthread_atfork(Some(lock_all), Some(unlock_all), Some(enter_child)) };
    });
}

extern "C" fn lock_all() {
    // The log comes last, because it is written to under some of the other locks.
    let guards = (
        policy::lock_for_fork(),
        stalls::lock_for_fork(),
        keys::lock_for_fork(),
        exit::lock_for_fork(),
        io::table::lock_for_fork(),
        log::lock_for_fork(),
    );
    let _ = GUARDS.try_with(|held| held.set(Some(Box::new(guards))));
}

extern "C" fn unlock_all() {
    let _ = GUARDS.try_with(Cell::take);
}

extern "C" fn enter_child() {
    unlock_all();
    exit::forget_inherited();
    io::table::forget_inherited();
    PHASE.store(FORKED, Release);
}
