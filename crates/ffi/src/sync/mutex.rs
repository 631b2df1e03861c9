//! The mutex, and the condition variable that goes with it.

use std::cell::Cell;
use std::ffi::c_int;
use std::sync::Arc;

use arachne::sync::{Condvar, Mutex, MutexGuard};
use libc::timespec;

use super::lazy_in_place::{LazyInPlace, clear};
use crate::boundary::{Errno, Result, cancellable, error_number};
use crate::clock;

/// A mutex that is not recursive, and may be held across calls that block. Initialise it with
/// ARACHNE_MUTEX_INITIALIZER, arachne_mutex_init() or zeros. Like the other locks, it works between
/// Arachne threads and pthreads, within one process.
#[repr(C)]
pub struct arachne_mutex_t {
    opaque: [u64; 8],
}

/// A condition variable. Initialise it with ARACHNE_COND_INITIALIZER, arachne_cond_init() or zeros.
#[repr(C)]
pub struct arachne_cond_t {
    opaque: [u64; 8],
}

type Guard = MutexGuard<'static, ()>;

#[derive(Default)]
#[repr(C)]
struct Lock {
    mutex: Mutex<()>,
    /// The guard, kept here between C's lock and unlock calls. Only the holder touches it (F3).
    guard: Cell<Option<Guard>>,
}

impl Lock {
    /// # Safety
    /// F1.
    #[inline(always)]
    unsafe fn at(mutex: *mut arachne_mutex_t) -> Result<&'static Lock> {
        // SAFETY: F1.
        unsafe { LazyInPlace::at(mutex.cast()) }?.get(Lock::default)
    }

    /// Keeps `guard` until the unlock, or fails with `otherwise` if the lock was not acquired.
    #[inline(always)]
    fn store_guard(&self, guard: Option<Guard>, otherwise: c_int) -> Result<()> {
        self.guard.set(Some(guard.ok_or(Errno(otherwise))?));
        Ok(())
    }

    /// Runs a condition variable's `wait`, and keeps the guard that it returns. If it is cancelled, this
    /// locks the mutex again.
    #[inline(always)]
    fn wait<T>(&'static self, wait: impl FnOnce(Guard) -> (Guard, T)) -> Result<T> {
        let guard = self.take_guard()?;
        let (guard, result) = match cancellable(|| wait(guard)) {
            Ok((guard, value)) => (guard, Ok(value)),
            Err(errno) => {
                // A loop that ignores the error must still let others run.
                (arachne::shield(|| (arachne::yield_now(), self.mutex.lock()).1), Err(errno))
            }
        };
        self.guard.set(Some(guard));
        result
    }

    #[inline(always)]
    fn take_guard(&self) -> Result<Guard> {
        self.guard.take().ok_or(Errno(libc::EPERM))
    }
}

/// # Safety
/// F1.
#[inline(always)]
unsafe fn with(
    mutex: *mut arachne_mutex_t,
    body: impl FnOnce(&'static Lock) -> Result<()>,
) -> c_int {
    // SAFETY: F1.
    error_number(|| body(unsafe { Lock::at(mutex) }?))
}

/// # Safety
/// F1.
unsafe fn condvar(cond: *mut arachne_cond_t) -> Result<Arc<Condvar>> {
    // SAFETY: F1.
    unsafe { LazyInPlace::at(cond.cast()) }?.get(Arc::default).cloned()
}

/// As pthread_mutex_init, with no attributes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn arachne_mutex_init(mutex: *mut arachne_mutex_t) -> c_int {
    // SAFETY: F1.
    error_number(|| unsafe { clear(mutex) })
}

/// As pthread_mutex_destroy, with EBUSY if it is locked. A lock of any kind may own a little
/// memory until it is destroyed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn arachne_mutex_destroy(mutex: *mut arachne_mutex_t) -> c_int {
    // SAFETY: F1 and F3.
    error_number(|| unsafe {
        drop(Lock::at(mutex)?.mutex.try_lock().ok_or(Errno(libc::EBUSY))?);
        LazyInPlace::<Lock>::at(mutex.cast()).map(|lazy| lazy.destroy())
    })
}

/// As pthread_mutex_lock.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn arachne_mutex_lock(mutex: *mut arachne_mutex_t) -> c_int {
    // SAFETY: F1.
    unsafe { with(mutex, |lock| lock.store_guard(Some(lock.mutex.lock()), 0)) }
}

/// As pthread_mutex_trylock.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn arachne_mutex_trylock(mutex: *mut arachne_mutex_t) -> c_int {
    // SAFETY: F1.
    unsafe { with(mutex, |lock| lock.store_guard(lock.mutex.try_lock(), libc::EBUSY)) }
}

/// As pthread_mutex_timedlock. Like every deadline in this library, `deadline` is on
/// CLOCK_REALTIME, but setting that clock during the wait does not change the wait's length.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn arachne_mutex_timedlock(
    mutex: *mut arachne_mutex_t,
    deadline: Option<&timespec>,
) -> c_int {
    // SAFETY: F1.
    unsafe {
        with(mutex, |lock| {
            lock.store_guard(lock.mutex.lock_timeout(clock::until(deadline)?), libc::ETIMEDOUT)
        })
    }
}

/// As pthread_mutex_unlock, with EPERM if it is not locked.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn arachne_mutex_unlock(mutex: *mut arachne_mutex_t) -> c_int {
    // SAFETY: F1.
    unsafe { with(mutex, |lock| lock.take_guard().map(drop)) }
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
    // SAFETY: F1.
    unsafe {
        with(mutex, |lock| condvar(cond).and_then(|it| lock.wait(|guard| (it.wait(guard), ()))))
    }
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

/// As pthread_cond_signal.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn arachne_cond_signal(cond: *mut arachne_cond_t) -> c_int {
    // SAFETY: F1.
    error_number(|| unsafe { condvar(cond) }.map(|it| it.notify_one()))
}

/// As pthread_cond_broadcast.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn arachne_cond_broadcast(cond: *mut arachne_cond_t) -> c_int {
    // SAFETY: F1.
    error_number(|| unsafe { condvar(cond) }.map(|it| it.notify_all()))
}
