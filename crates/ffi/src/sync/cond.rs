//! The condition variable.

use std::ffi::{c_int, c_void};
use std::sync::Arc;
use std::time::Duration;

use arachne::internal::{notify_lone_waiter, wait_unlocking};
use arachne::sync::Condvar;
use libc::timespec;

use super::lazy_in_place::{LazyInPlace, clear};
use super::mutex::{Lock, arachne_mutex_t};
use crate::boundary::{Errno, Required, Result, cancellable, error_number};
use crate::{clock, sanitizers};

/// A condition variable. Initialise it with ARACHNE_COND_INITIALIZER, arachne_cond_init() or zeros.
#[repr(C)]
pub struct arachne_cond_t {
    opaque: [u64; 8],
}

/// # Safety
/// F1.
unsafe fn condvar(cond: *mut arachne_cond_t) -> Result<Arc<Condvar>> {
    // SAFETY: F1.
    unsafe { LazyInPlace::at(cond.cast()) }?.get(Arc::default).cloned()
}

/// As pthread_cond_init, with no attributes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn arachne_cond_init(cond: *mut arachne_cond_t) -> c_int {
    // SAFETY: F1.
    error_number(|| unsafe { clear(cond) })
}

/// As pthread_cond_destroy.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn arachne_cond_destroy(cond: *mut arachne_cond_t) -> c_int {
    // SAFETY: F1 and F3.
    error_number(|| unsafe {
        LazyInPlace::<Arc<Condvar>>::at(cond.cast()).map(|lazy| lazy.destroy())
    })
}

/// As pthread_cond_wait, with EPERM if the mutex is not locked.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn arachne_cond_wait(
    cond: *mut arachne_cond_t,
    mutex: *mut arachne_mutex_t,
) -> c_int {
    error_number(|| {
        // SAFETY: F1.
        let (condvar, lock) = unsafe { (condvar(cond)?, Lock::at(mutex)?) };
        lock.wait(|guard| (condvar.wait(guard), ()))
    })
}

/// As pthread_cond_timedwait.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn arachne_cond_timedwait(
    cond: *mut arachne_cond_t,
    mutex: *mut arachne_mutex_t,
    deadline: Option<&timespec>,
) -> c_int {
    error_number(|| {
        // SAFETY: F1.
        let (condvar, lock, limit) =
            unsafe { (condvar(cond)?, Lock::at(mutex)?, clock::until(deadline)?) };
        let result = lock.wait(|guard| condvar.wait_timeout(guard, limit))?;
        if result.timed_out() { Err(Errno(libc::ETIMEDOUT)) } else { Ok(()) }
    })
}

/// As arachne_cond_timedwait(), with a lock of any kind, for at most this long. UINT64_MAX means no limit.
/// It calls `unlock(lock)` once the wait has begun, and before any other thread can run on this core.
/// The caller must lock it again, unless the error is EINVAL or ENOTRECOVERABLE.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn arachne_cond_wait_unlocking(
    cond: *mut arachne_cond_t,
    unlock: Option<unsafe extern "C" fn(lock: *mut c_void)>,
    lock: *mut c_void,
    nanoseconds: u64,
) -> c_int {
    error_number(|| {
        // SAFETY: F1.
        let (condvar, unlock) =
            (unsafe { condvar(cond) }?, unlock.required("the function that unlocks")?);
        // SAFETY: F1.
        let unlock = || sanitizers::as_program(|| unsafe { unlock(lock) });
        let limit =
            if nanoseconds == u64::MAX { Duration::MAX } else { Duration::from_nanos(nanoseconds) };
        let waited = cancellable(|| wait_unlocking(&condvar, limit, unlock));
        // A loop that ignores a cancellation must still let others run.
        let was_notified = waited.inspect_err(|_| arachne::shield(arachne::yield_now))?;
        was_notified.then_some(()).ok_or(Errno(libc::ETIMEDOUT))
    })
}

/// As pthread_cond_signal.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn arachne_cond_signal(cond: *mut arachne_cond_t) -> c_int {
    error_number(|| {
        // SAFETY: F1.
        let condvar = unsafe { LazyInPlace::<Arc<Condvar>>::at(cond.cast()) }?.get(Arc::default)?;
        if !notify_lone_waiter(condvar) {
            Arc::clone(condvar).notify_one();
        }
        Ok(())
    })
}

/// As pthread_cond_broadcast.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn arachne_cond_broadcast(cond: *mut arachne_cond_t) -> c_int {
    // SAFETY: F1.
    error_number(|| unsafe { condvar(cond) }.map(|it| it.notify_all()))
}
