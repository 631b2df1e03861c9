//! The mutex.

use std::cell::Cell;
use std::ffi::c_int;
use std::ptr;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use arachne::internal::{RawThread, keep_locked, take_guard};
use arachne::sync::{Mutex, MutexGuard};
use libc::timespec;

use super::lazy_in_place::{LazyInPlace, clear};
use crate::boundary::{Errno, Result, cancellable, error_number};
use crate::{clock, sanitizers};

/// A mutex that may be held across calls that block. Initialise it with ARACHNE_MUTEX_INITIALIZER,
/// arachne_mutex_init() or zeros. For a recursive one, use ARACHNE_RECURSIVE_MUTEX_INITIALIZER or
/// arachne_mutex_init_recursive(). Like the other locks, it works between Arachne threads and pthreads,
/// within one process.
#[repr(C)]
pub struct arachne_mutex_t {
    opaque: [u64; 8],
}

/// This word of the storage is 1 in a recursive mutex. It lies beyond the [`Lock`].
const KIND: usize = 7;
const _: () = assert!(size_of::<LazyInPlace<Lock>>() <= KIND * 8);

const NOBODY: u64 = 0;
const NOT_HELD: Errno = Errno(libc::EPERM);

type Guard = MutexGuard<'static, ()>;

/// Only the holder touches the cells (F3).
#[derive(Default)]
#[repr(C)]
pub(super) struct Lock {
    mutex: Mutex<()>,
    /// Who holds a recursive mutex. A thread finds itself here only if it wrote that, so no order is needed.
    holder: AtomicU64,
    /// How many more times the holder has locked it.
    depth: Cell<u32>,
    /// Its guard has been forgotten, as it is between C's lock and unlock calls.
    is_held: Cell<bool>,
    is_recursive: bool,
}

impl Lock {
    /// # Safety
    /// F1.
    #[inline(always)]
    pub(super) unsafe fn at(mutex: *mut arachne_mutex_t) -> Result<&'static Lock> {
        // SAFETY: F1; nothing writes the kind while the mutex is in use.
        unsafe {
            LazyInPlace::at(mutex.cast())?
                .get(|| Lock { is_recursive: (*mutex).opaque[KIND] == 1, ..Lock::default() })
        }
    }

    #[inline(always)]
    fn lock(
        &'static self,
        acquire: impl FnOnce(&'static Mutex<()>) -> Result<Guard>,
    ) -> Result<()> {
        if self.is_recursive && self.holder.load(Relaxed) == caller() {
            self.depth.set(self.depth.get().checked_add(1).ok_or(Errno(libc::EAGAIN))?);
        } else {
            self.store_guard(acquire(&self.mutex)?);
        }
        Ok(())
    }

    #[inline(always)]
    fn unlock(&'static self) -> Result<()> {
        self.check_holder()?;
        match self.is_recursive.then(|| self.depth.get().checked_sub(1)).flatten() {
            Some(depth) => self.depth.set(depth),
            None => drop(self.take_guard()?),
        }
        Ok(())
    }

    /// Runs a condition variable's `wait`, and keeps the guard that it returns. If it is cancelled, this
    /// locks the mutex again.
    #[inline(always)]
    pub(super) fn wait<T>(&'static self, wait: impl FnOnce(Guard) -> (Guard, T)) -> Result<T> {
        self.check_holder()?;
        let (guard, depth) = (self.take_guard()?, self.depth.take());
        let (guard, result) = match cancellable(|| wait(guard)) {
            Ok((guard, value)) => (guard, Ok(value)),
            Err(errno) => {
                // A loop that ignores the error must still let others run.
                (arachne::shield(|| (arachne::yield_now(), self.mutex.lock()).1), Err(errno))
            }
        };
        self.store_guard(guard);
        self.depth.set(depth);
        result
    }

    #[inline(always)]
    fn check_holder(&self) -> Result<()> {
        (!self.is_recursive || self.holder.load(Relaxed) == caller()).then_some(()).ok_or(NOT_HELD)
    }

    #[inline(always)]
    fn store_guard(&self, guard: Guard) {
        keep_locked(guard);
        self.is_held.set(true);
        if self.is_recursive {
            self.holder.store(caller(), Relaxed);
        }
        sanitizers::acquire(ptr::from_ref(self).addr());
    }

    #[inline(always)]
    fn take_guard(&'static self) -> Result<Guard> {
        // SAFETY: F3; `store_guard` has forgotten the guard.
        let guard =
            self.is_held.take().then(|| unsafe { take_guard(&self.mutex) }).ok_or(NOT_HELD)?;
        self.holder.store(NOBODY, Relaxed);
        sanitizers::release(ptr::from_ref(self).addr());
        Ok(guard)
    }
}

/// A number that no other live thread has. With part of the generation in it, the next thread in a context
/// does not inherit a mutex that the last one left locked.
fn caller() -> u64 {
    let (context, generation) = RawThread::current().into_parts();
    context.addr().get() as u64 | u64::from(generation) << 48
}

/// # Safety
/// F1.
#[inline(always)]
unsafe fn lock_with(
    mutex: *mut arachne_mutex_t,
    acquire: impl FnOnce(&'static Mutex<()>) -> Result<Guard>,
) -> c_int {
    // SAFETY: F1.
    error_number(|| unsafe { Lock::at(mutex) }?.lock(acquire))
}

/// As pthread_mutex_init, with no attributes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn arachne_mutex_init(mutex: *mut arachne_mutex_t) -> c_int {
    // SAFETY: F1.
    error_number(|| unsafe { clear(mutex) })
}

/// As pthread_mutex_init, with PTHREAD_MUTEX_RECURSIVE. The mutex belongs to the Arachne thread that locks
/// it, and not to its kernel thread. A wait on a condition variable releases it at any depth.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn arachne_mutex_init_recursive(mutex: *mut arachne_mutex_t) -> c_int {
    // SAFETY: F1.
    error_number(|| unsafe { clear(mutex).map(|()| (*mutex).opaque[KIND] = 1) })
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
    unsafe { lock_with(mutex, |mutex| Ok(mutex.lock())) }
}

/// As pthread_mutex_trylock.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn arachne_mutex_trylock(mutex: *mut arachne_mutex_t) -> c_int {
    // SAFETY: F1.
    unsafe { lock_with(mutex, |mutex| mutex.try_lock().ok_or(Errno(libc::EBUSY))) }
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
        lock_with(mutex, |mutex| {
            mutex.lock_timeout(clock::until(deadline)?).ok_or(Errno(libc::ETIMEDOUT))
        })
    }
}

/// As pthread_mutex_unlock, with EPERM if it is not locked, or is recursive and another thread's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn arachne_mutex_unlock(mutex: *mut arachne_mutex_t) -> c_int {
    // SAFETY: F1.
    error_number(|| unsafe { Lock::at(mutex) }?.unlock())
}
