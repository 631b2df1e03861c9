//! The atomics and cells that lock-free code uses: std's, or loom's while it is being modelled.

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

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Whether capacities should be tiny, so that a model reaches the paths that handle a full queue.
pub(crate) const MODELLED: bool = cfg!(all(test, loom));

/// A `SeqCst` fence that directly follows a successful read-modify-write. On x86-64 that is a full
/// fence already.
#[inline(always)]
pub(crate) fn fence_after_update() {
    if cfg!(target_arch = "x86_64") && !MODELLED {
        std::sync::atomic::compiler_fence(atomic::Ordering::SeqCst);
    } else {
        atomic::fence(atomic::Ordering::SeqCst);
    }
}

/// Has the compiler lay the caller's branch out of line. The CPU predicts where a switch goes from its
/// last few taken branches, so the path from one switch to the next must take few.
#[cold]
#[inline]
pub(crate) fn out_of_line() {}

/// Locks a mutex regardless of poison. A thread that blocks while it unwinds makes its neighbours
/// look as if they were panicking, so poison here would prove nothing.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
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
