//! The read-write lock, built on a semaphore. A reader takes one permit, and a writer all of them.

use std::ffi::c_int;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use arachne::sync::Semaphore;
use libc::timespec;

use super::lazy_in_place::{LazyInPlace, clear};
use super::semaphore::{Wait, take};
use crate::boundary::{Errno, Result, error_number};
use crate::sanitizers;

const ALL: usize = 1 << 32;

/// A lock for many readers or one writer, granted in the order requested. So a writer cannot
/// starve, but a thread that takes the read lock twice can deadlock. Initialise it with
/// ARACHNE_RWLOCK_INITIALIZER, arachne_rwlock_init() or zeros.
#[repr(C)]
pub struct arachne_rwlock_t {
    opaque: [u64; 8],
}

struct Lock {
    permits: Semaphore,
    has_writer: AtomicBool,
}

/// # Safety
/// F1.
unsafe fn lock_at(rwlock: *mut arachne_rwlock_t) -> Result<&'static Arc<Lock>> {
    let make = || Arc::new(Lock { permits: Semaphore::new(ALL), has_writer: false.into() });
    // SAFETY: F1.
    unsafe { LazyInPlace::at(rwlock.cast()) }?.get(make)
}

/// # Safety
/// F1.
unsafe fn acquire(rwlock: *mut arachne_rwlock_t, permits: usize, wait: Wait<'_>) -> c_int {
    error_number(|| {
        // SAFETY: F1.
        let lock = unsafe { lock_at(rwlock) }?;
        take(&lock.permits, permits, wait, libc::EBUSY)?;
        sanitizers::acquire(unlock_key(rwlock, true));
        if permits == ALL {
            sanitizers::acquire(unlock_key(rwlock, false));
            lock.has_writer.store(true, Relaxed);
        }
        Ok(())
    })
}

/// ThreadSanitizer's key for the unlocks of writers, or of readers. Readers do not order each other.
fn unlock_key(rwlock: *mut arachne_rwlock_t, of_writers: bool) -> usize {
    rwlock.addr() + 8 * usize::from(of_writers)
}

/// As pthread_rwlock_init, with no attributes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn arachne_rwlock_init(rwlock: *mut arachne_rwlock_t) -> c_int {
    // SAFETY: F1.
    error_number(|| unsafe { clear(rwlock) })
}

/// As pthread_rwlock_destroy, with EBUSY if it is locked.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn arachne_rwlock_destroy(rwlock: *mut arachne_rwlock_t) -> c_int {
    // SAFETY: F1 and F3.
    error_number(|| unsafe {
        // Acquire the permits instead of counting them, so that the last unlock happens before the
        // lock is freed.
        drop(lock_at(rwlock)?.permits.try_acquire_many(ALL).ok_or(Errno(libc::EBUSY))?);
        LazyInPlace::<Arc<Lock>>::at(rwlock.cast()).map(|lazy| lazy.destroy())
    })
}

/// As pthread_rwlock_rdlock.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn arachne_rwlock_rdlock(rwlock: *mut arachne_rwlock_t) -> c_int {
    // SAFETY: F1.
    unsafe { acquire(rwlock, 1, Wait::Forever) }
}

/// As pthread_rwlock_tryrdlock.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn arachne_rwlock_tryrdlock(rwlock: *mut arachne_rwlock_t) -> c_int {
    // SAFETY: F1.
    unsafe { acquire(rwlock, 1, Wait::Never) }
}

/// As pthread_rwlock_timedrdlock.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn arachne_rwlock_timedrdlock(
    rwlock: *mut arachne_rwlock_t,
    deadline: Option<&timespec>,
) -> c_int {
    // SAFETY: F1.
    unsafe { acquire(rwlock, 1, Wait::Until(deadline)) }
}

/// As pthread_rwlock_wrlock.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn arachne_rwlock_wrlock(rwlock: *mut arachne_rwlock_t) -> c_int {
    // SAFETY: F1.
    unsafe { acquire(rwlock, ALL, Wait::Forever) }
}

/// As pthread_rwlock_trywrlock.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn arachne_rwlock_trywrlock(rwlock: *mut arachne_rwlock_t) -> c_int {
    // SAFETY: F1.
    unsafe { acquire(rwlock, ALL, Wait::Never) }
}

/// As pthread_rwlock_timedwrlock.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn arachne_rwlock_timedwrlock(
    rwlock: *mut arachne_rwlock_t,
    deadline: Option<&timespec>,
) -> c_int {
    // SAFETY: F1.
    unsafe { acquire(rwlock, ALL, Wait::Until(deadline)) }
}

/// As pthread_rwlock_unlock, with EPERM if it is not locked.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn arachne_rwlock_unlock(rwlock: *mut arachne_rwlock_t) -> c_int {
    error_number(|| {
        // SAFETY: F1.
        let lock = Arc::clone(unsafe { lock_at(rwlock) }?);
        if lock.permits.available_permits() == ALL {
            return Err(Errno(libc::EPERM));
        }
        let is_writer = lock.has_writer.swap(false, Relaxed);
        sanitizers::release(unlock_key(rwlock, is_writer));
        lock.permits.add_permits(if is_writer { ALL } else { 1 });
        Ok(())
    })
}
