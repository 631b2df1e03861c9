//! Cancellation, deadlines and admission.

use std::ffi::{c_int, c_void};
use std::time::{Duration, Instant};

use super::exit::{self, ENDED, PTHREAD};
use super::id::{arachne_thread_id, thread_of};
use crate::boundary::{
    Errno, Opaque, Required, arachne_routine, cancellable, error_number, invalid, or_else,
};
use crate::{runtime, sanitizers};

/// Cancels a thread, and returns at once. Nothing is unwound. From then on, each of the thread's calls
/// that has to wait fails with ECANCELED instead, and others sometimes do, so check their results: a
/// lock that fails has not been taken. A condition variable's wait still returns with the mutex held,
/// and a transfer that has begun returns a short count.
///
/// The calls that sleep, block or yield return early, with errno set to ECANCELED. arachne_thread_join(),
/// arachne_close() and any call that has begun on another thread still finish.
///
/// Errors: ESRCH if the thread has ended, and EINVAL for a pthread.
#[unsafe(no_mangle)]
pub extern "C" fn arachne_thread_cancel(id: Option<&arachne_thread_id>) -> c_int {
    error_number(|| {
        let thread = thread_of(id)?;
        let flags = exit::flags(thread).filter(|flags| flags & ENDED == 0);
        let is_pthread = flags.ok_or(Errno(libc::ESRCH))? & PTHREAD != 0;
        (!is_pthread)
            .then(|| thread.cancel())
            .ok_or_else(|| invalid("a pthread cannot be cancelled"))
    })
}

/// Returns 1 if the caller has been cancelled, and otherwise 0.
#[unsafe(no_mangle)]
pub extern "C" fn arachne_is_cancelled() -> c_int {
    arachne::is_cancelled().into()
}

/// Returns `routine(argument)`, which runs with cancellation and any outer deadline held back.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn arachne_shield(
    routine: arachne_routine,
    argument: *mut c_void,
) -> *mut c_void {
    // SAFETY: F1.
    unsafe { call_inside(routine, argument, |call| arachne::shield(call)) }
}

/// Returns `routine(argument)`. Once this long has passed, its calls behave as those of a cancelled
/// thread do. Deadlines nest, and the earliest holds.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn arachne_with_deadline(
    nanoseconds: u64,
    routine: arachne_routine,
    argument: *mut c_void,
) -> *mut c_void {
    let deadline = Instant::now() + Duration::from_nanos(nanoseconds);
    // SAFETY: F1.
    unsafe { call_inside(routine, argument, |call| _ = arachne::with_deadline(deadline, call)) }
}

/// Returns `routine(argument)`. If the caller is cancelled or its deadline passes meanwhile, `hook(argument)` runs on another
/// kernel thread, even while the routine is in a system call. It should make the routine end, as shutdown() does for a read.
/// The hook runs at most once, and has ended before this returns. If the caller was cancelled or out of time already, it runs the hook first.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn arachne_on_cancel(
    hook: Option<unsafe extern "C" fn(*mut c_void)>,
    routine: arachne_routine,
    argument: *mut c_void,
) -> *mut c_void {
    let Some(hook) = or_else(None, || hook.map(Some).required("the hook")) else {
        return std::ptr::null_mut();
    };
    let (shared, key) = (Opaque(argument), (&raw const hook).addr());
    let hook = || {
        sanitizers::acquire(key);
        // SAFETY: F1.
        unsafe { hook(shared.get()) };
        sanitizers::release(key);
    };
    let with_hook = |call: &mut dyn FnMut()| {
        sanitizers::release(key);
        // It is unwound only before the routine starts.
        cancellable(|| arachne::on_cancel(hook, &mut *call)).unwrap_or_else(|_| call());
        sanitizers::acquire(key);
    };
    // SAFETY: F1.
    unsafe { call_inside(routine, argument, with_hook) }
}

/// Leaves `errno` as the routine did.
///
/// # Safety
/// F1.
unsafe fn call_inside(
    routine: arachne_routine,
    argument: *mut c_void,
    wrapper: impl FnOnce(&mut dyn FnMut()),
) -> *mut c_void {
    let mut result = std::ptr::null_mut();
    if let Some(routine) = or_else(None, || routine.map(Some).required("the routine")) {
        // SAFETY: F1.
        wrapper(&mut || result = unsafe { routine(argument) });
    }
    result
}

/// Returns the nanoseconds until the caller's earliest deadline, or UINT64_MAX if it has none.
#[unsafe(no_mangle)]
pub extern "C" fn arachne_time_left() -> u64 {
    arachne::time_left().map_or(u64::MAX, |left| left.as_nanos() as u64)
}

/// Call it as a request starts. It returns 0 if the request should be served, and EBUSY if it should be
/// refused because the program is overloaded. That happens only under --shedAbove.
#[unsafe(no_mangle)]
pub extern "C" fn arachne_admit() -> c_int {
    error_number(|| {
        let is_on_worker = arachne::internal::runner_number().is_some();
        let verdict =
            if is_on_worker { arachne::admit() } else { runtime::handle()?.enter(arachne::admit) };
        verdict.map_err(|_| Errno(libc::EBUSY))
    })
}
