//! Starting a thread.

use std::ffi::{c_int, c_void};
use std::ptr::NonNull;

use arachne::{Builder, Class, internal};

use super::attr::arachne_attr_t;
use super::id::arachne_thread_id;
use super::keys;
use crate::boundary::{Errno, INVALID, Opaque, Result, class_of, number, prompt_status, status};
use crate::{ends, lifecycle};

/// What a thread runs.
pub type arachne_routine = Option<unsafe extern "C" fn(*mut c_void) -> *mut c_void>;

/// Starts a thread that runs `routine(argument)`, and discards its result. Any thread may call it.
/// It writes `*id` before the thread starts, and allocates nothing. The thread need never be
/// joined.
///
/// Errors: EAGAIN if about 256 threads are waiting to run on the chosen core, or no stack can be
/// mapped. Blocked threads do not count. The caller may then do the work itself.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn arachne_thread_create(
    id: *mut arachne_thread_id,
    routine: arachne_routine,
    argument: *mut c_void,
) -> c_int {
    // SAFETY: F1.
    prompt_status(|| unsafe { create::<ORIGINAL>(id, Builder::new(), routine, argument) })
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
    let builder = class_of(thread_class).map(|class: Class| Builder::new().class(class));
    // SAFETY: F1.
    status(|| unsafe { create::<ORIGINAL>(id, builder?, routine, argument) })
}

/// As pthread_create. `attr` may be NULL. Unless that says detached, the thread must be joined or
/// detached. A busy core does not make it fail.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn arachne_thread_spawn(
    id: *mut arachne_thread_id,
    attr: Option<&arachne_attr_t>,
    routine: arachne_routine,
    argument: *mut c_void,
) -> c_int {
    number(|| {
        let builder = attr.map_or_else(Builder::new, arachne_attr_t::builder);
        // SAFETY: F1.
        unsafe {
            match attr.is_none_or(arachne_attr_t::is_joinable) {
                true => create::<JOINABLE>(id, builder, routine, argument),
                false => create::<DETACHED>(id, builder, routine, argument),
            }
        }
    })
}

/// Detached, and refused by a full core.
const ORIGINAL: u8 = 0;
const DETACHED: u8 = 1;
const JOINABLE: u8 = 2;

/// # Safety
/// F1.
#[inline(always)]
unsafe fn create<const MANNER: u8>(
    id: *mut arachne_thread_id,
    builder: Builder,
    routine: arachne_routine,
    argument: *mut c_void,
) -> Result<()> {
    let (id, routine, argument) =
        (NonNull::new(id).ok_or(INVALID)?, routine.ok_or(INVALID)?, Opaque(argument));
    let main = move || {
        // SAFETY: F1.
        let result = Opaque(unsafe { routine(argument.get()) });
        keys::run_destructors();
        ends::announce();
        result
    };
    let announce = move |thread: internal::RawThread| {
        if MANNER == JOINABLE {
            ends::set(thread, ends::JOINABLE);
        }
        // SAFETY: F1.
        unsafe { id.write(thread.into()) };
    };
    match internal::spawn(lifecycle::handle()?, builder, MANNER == ORIGINAL, main, announce) {
        Ok(handle) if MANNER == JOINABLE => std::mem::forget(handle),
        Ok(_detached) => {}
        Err(error) => return Err(error.map_or(Errno(libc::EAGAIN), Errno::from)),
    }
    Ok(())
}
