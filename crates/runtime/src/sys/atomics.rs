//! The atomics and cells that lock-free code uses: std's, or loom's in a build of the models.

#[cfg(all(test, loom))]
pub(crate) use loom::{cell::UnsafeCell, sync::atomic};
#[cfg(not(all(test, loom)))]
pub(crate) use {plain::UnsafeCell, std::sync::atomic};

#[cfg(all(test, loom))]
pub(crate) use loom::sync::{Mutex as ModelledMutex, MutexGuard as ModelledMutexGuard};
#[cfg(not(all(test, loom)))]
pub(crate) use std::sync::{Mutex as ModelledMutex, MutexGuard as ModelledMutexGuard};

#[cfg(all(test, loom))]
pub(crate) use loom::thread::yield_now as yield_cpu;
#[cfg(not(all(test, loom)))]
pub(crate) use std::thread::yield_now as yield_cpu;

use std::ops::{Deref, DerefMut};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use super::preemptible::NoPreemption;

/// True in a build of the loom models. Queues then have tiny capacities, so that a model reaches
/// the paths that handle a full one.
pub(crate) const MODELLED: bool = cfg!(all(test, loom));

/// A `SeqCst` fence, for use directly after a successful read-modify-write. On x86-64 that
/// instruction is already a full fence, so only the compiler needs to be restrained.
#[inline]
pub(crate) fn fence_after_update() {
    if cfg!(target_arch = "x86_64") && !MODELLED {
        std::sync::atomic::compiler_fence(atomic::Ordering::SeqCst);
    } else {
        atomic::fence(atomic::Ordering::SeqCst);
    }
}

/// Marks the caller's branch as cold, so that the compiler moves it off the straight path.
///
/// The CPU predicts the target of a stack switch from its last few taken branches, so the path from
/// one switch to the next must take few.
#[cold]
#[inline]
pub(crate) fn out_of_line() {}

/// Locks a mutex, ignoring poison. While an Arachne thread is blocked in the middle of unwinding,
/// `std::thread::panicking()` is true for the others on its worker, so they can poison a mutex
/// without having panicked.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> Locked<'_, T> {
    let no_preemption = NoPreemption::begin();
    Locked(mutex.lock().unwrap_or_else(PoisonError::into_inner), no_preemption)
}

/// Its holder is not preempted, since a worker may need the lock next.
pub(crate) struct Locked<'a, T>(MutexGuard<'a, T>, NoPreemption);

impl<T> Locked<'_, T> {
    /// Also returns whether the time ran out.
    pub(crate) fn wait(self, condvar: &Condvar, timeout: Duration) -> (Self, bool) {
        let waited = condvar.wait_timeout(self.0, timeout);
        let (guard, timeout) = waited.unwrap_or_else(PoisonError::into_inner);
        (Locked(guard, self.1), timeout.timed_out())
    }

    pub(crate) fn wait_while(
        self,
        condvar: &Condvar,
        timeout: Duration,
        must_wait: impl FnMut(&mut T) -> bool,
    ) -> Self {
        let waited = condvar.wait_timeout_while(self.0, timeout, must_wait);
        Locked(waited.unwrap_or_else(PoisonError::into_inner).0, self.1)
    }
}

impl<T> Deref for Locked<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T> DerefMut for Locked<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.0
    }
}

#[cfg(not(all(test, loom)))]
mod plain {
    /// std's cell with loom's interface.
    pub(crate) struct UnsafeCell<T>(std::cell::UnsafeCell<T>);

    impl<T> UnsafeCell<T> {
        pub(crate) const fn new(value: T) -> Self {
            Self(std::cell::UnsafeCell::new(value))
        }

        #[inline(always)]
        pub(crate) fn with<R>(&self, read: impl FnOnce(*const T) -> R) -> R {
            read(self.0.get())
        }

        #[inline(always)]
        pub(crate) fn with_mut<R>(&self, write: impl FnOnce(*mut T) -> R) -> R {
            write(self.0.get())
        }
    }
}
