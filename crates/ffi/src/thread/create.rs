//! Starting a thread.

use std::ffi::{c_int, c_void};
use std::ptr::NonNull;

use arachne::internal::{self, RawThread, SpawnHooks};
use arachne::{Builder, Class};

use super::attr::arachne_attr_t;
use super::exit;
use super::id::arachne_thread_id;
use super::keys;
use crate::boundary::{
    Errno, INVALID, Opaque, Result, arachne_routine, class_of, error_number, fast_status, status,
};
use crate::runtime;

/// Starts a thread that runs `routine(argument)`, and discards its result. Any thread may call it.
/// It writes `*id` before the thread starts, and allocates nothing. The thread need never be
/// joined.
///
/// Errors: EAGAIN if about 256 threads are waiting to run on the chosen core, not counting blocked
/// ones, or if no stack can be mapped. The caller may then do the work itself.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn arachne_thread_create(
    id: *mut arachne_thread_id,
    routine: arachne_routine,
    argument: *mut c_void,
) -> c_int {
    // SAFETY: F1.
    fast_status(|| unsafe { create(id, Class::NORMAL, routine, argument) })
}

/// As arachne_thread_create(), with an ARACHNE_CLASS_ value or a class of the program's own policy.
/// It also fails with EAGAIN if an exclusive thread can have no core.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn arachne_thread_create_with_class(
    id: *mut arachne_thread_id,
    routine: arachne_routine,
    argument: *mut c_void,
    thread_class: c_int,
) -> c_int {
    // SAFETY: F1.
    status(|| unsafe { create(id, class_of(thread_class)?, routine, argument) })
}

/// As pthread_create. `attr` may be NULL. Unless `attr` makes it detached, the thread must later be
/// joined or detached. Unlike arachne_thread_create(), it does not fail when the core is busy.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn arachne_thread_spawn(
    id: *mut arachne_thread_id,
    attr: Option<&arachne_attr_t>,
    routine: arachne_routine,
    argument: *mut c_void,
) -> c_int {
    error_number(|| {
        let (id, main) = (NonNull::new(id).ok_or(INVALID)?, thread_body(routine, argument)?);
        let builder = attr.map_or_else(Builder::new, arachne_attr_t::builder);
        let is_joinable = attr.is_none_or(arachne_attr_t::is_joinable);
        let announce = move |thread: RawThread| {
            if is_joinable {
                exit::set(thread, exit::JOINABLE);
            }
            // SAFETY: F1.
            unsafe { id.write(thread.into()) };
        };
        let handle =
            internal::spawn(runtime::handle()?, builder, main, spawn_hooks(routine, announce))?;
        if is_joinable {
            std::mem::forget(handle);
        }
        Ok(())
    })
}

/// # Safety
/// F1.
#[inline(always)]
unsafe fn create(
    id: *mut arachne_thread_id,
    class: Class,
    routine: arachne_routine,
    argument: *mut c_void,
) -> Result<()> {
    let (id, main) = (NonNull::new(id).ok_or(INVALID)?, thread_body(routine, argument)?);
    // SAFETY: F1.
    let announce = move |thread: RawThread| unsafe { id.write(thread.into()) };
    let spawned =
        internal::try_spawn(runtime::handle()?, class, main, spawn_hooks(routine, announce));
    spawned.map(drop).map_err(|error| error.map_or(Errno(libc::EAGAIN), Errno::from))
}

/// The hooks for a C thread: `announce` receives its id before it starts, and its exit wakes
/// whoever waits for it.
#[inline(always)]
pub(crate) fn spawn_hooks<A>(
    routine: arachne_routine,
    announce: A,
) -> SpawnHooks<A, impl FnOnce() + Send> {
    let routine = routine.map_or(std::ptr::null(), |routine| routine as *const c_void);
    SpawnHooks { routine, announce, at_end: exit::mark_ended }
}

/// The closure that a C thread runs: its routine, and then the destructors of its keys.
#[inline(always)]
pub(crate) fn thread_body(
    routine: arachne_routine,
    argument: *mut c_void,
) -> Result<impl FnOnce() -> Opaque + Send> {
    let (routine, argument) = (routine.ok_or(INVALID)?, Opaque(argument));
    Ok(move || {
        // SAFETY: F1.
        let result = Opaque(unsafe { routine(argument.get()) });
        keys::run_destructors();
        result
    })
}
