//! A reader-writer lock, built on a [`Semaphore`]. A reader takes one permit, and a writer takes
//! all of them.

#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::fmt;
use std::ops::{Deref, DerefMut};
use std::time::Duration;

use super::{Semaphore, SemaphorePermit};
use crate::ops::interrupt::CriticalSection;
use crate::ops::timer_clock;
use crate::ops::wait::BlockingScope;

pub(super) const ALL: usize = Semaphore::MAX_PERMITS;

/// A lock that admits many readers or one writer. Requests are served in order, so a waiting writer
/// holds up later readers, and a thread that takes a second read lock can deadlock.
#[repr(C)] // Keeps `permits` first, so that the address that a dump shows is the lock's own.
pub struct RwLock<T: ?Sized> {
    pub(super) permits: Semaphore,
    pub(super) value: UnsafeCell<T>,
}

// SAFETY: L1.
unsafe impl<T: ?Sized + Send + Sync> Sync for RwLock<T> {}

impl<T> RwLock<T> {
    const_unless_modelled! {
        /// Creates an unlocked lock.
        pub fn new(value: T) -> RwLock<T> {
            RwLock { permits: Semaphore::new(ALL), value: UnsafeCell::new(value) }
        }
    }

    /// Consumes the lock and returns its value.
    pub fn into_inner(self) -> T {
        self.value.into_inner()
    }
}

/// Defines the blocking, async, timed and `try_` methods for reading or for writing, and the guard
/// that they return.
macro_rules! access {
    ($what:literal, $permits:expr, $guard:ident, $block:ident, $future:ident, $timeout:ident, $try:ident) => {
        impl<T: ?Sized> RwLock<T> {
            #[doc = concat!("Blocks until the caller may ", $what, ".")]
            #[inline]
            #[track_caller]
            pub fn $block(&self) -> $guard<'_, T> {
                let blocking = BlockingScope::enter($what);
                $guard::new(self, self.permits.acquire_as(blocking, $permits))
            }

            #[doc = concat!("[`", $what, "`](Self::", $what, ") as a future.")]
            pub async fn $future(&self) -> $guard<'_, T> {
                $guard::new(self, self.permits.acquire_many_async($permits).await)
            }

            #[doc = concat!("As [`", $what, "`](Self::", $what, "), for at most `timeout`.")]
            #[track_caller]
            pub fn $timeout(&self, timeout: Duration) -> Option<$guard<'_, T>> {
                let blocking = BlockingScope::enter(stringify!($timeout));
                let permit = self.permits.acquire_by(blocking, $permits, timer_clock::deadline_after(timeout))?;
                Some($guard::new(self, permit))
            }

            #[doc = concat!("Succeeds if the caller may ", $what, " at once, and nobody is waiting.")]
            pub fn $try(&self) -> Option<$guard<'_, T>> {
                Some($guard::new(self, self.permits.try_acquire_many($permits)?))
            }
        }

        #[doc = concat!("The right to ", $what, " an [`RwLock`]'s value. Dropping it unlocks.")]
        #[must_use = "dropping it unlocks"]
        pub struct $guard<'a, T: ?Sized> {
            lock: &'a RwLock<T>,
            _permit: SemaphorePermit<'a>,
            section: CriticalSection,
        }

        impl<'a, T: ?Sized> $guard<'a, T> {
            #[inline(always)]
            fn new(lock: &'a RwLock<T>, permit: SemaphorePermit<'a>) -> Self {
                let holder = &lock.permits.holder;
                holder.set(None);
                let section = if $permits == ALL { CriticalSection::begin(holder) } else { CriticalSection::NONE };
                $guard { lock, _permit: permit, section }
            }

            /// Lets its holder be unwound.
            pub(super) fn uncounted(mut guard: Self) -> Self {
                guard.section = CriticalSection::NONE;
                guard
            }
        }

        impl<T: ?Sized> Deref for $guard<'_, T> {
            type Target = T;

            fn deref(&self) -> &T {
                // SAFETY: L1.
                unsafe { &*self.lock.value.get() }
            }
        }

        impl<T: ?Sized + fmt::Debug> fmt::Debug for $guard<'_, T> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                (**self).fmt(f)
            }
        }
    };
}

access!("read", 1, RwLockReadGuard, read, read_async, read_timeout, try_read);
access!("write", ALL, RwLockWriteGuard, write, write_async, write_timeout, try_write);

impl<T: ?Sized> DerefMut for RwLockWriteGuard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: L1.
        unsafe { &mut *self.lock.value.get() }
    }
}

impl<T: ?Sized> RwLock<T> {
    /// Borrows the value without locking, since `&mut self` is already exclusive.
    pub fn get_mut(&mut self) -> &mut T {
        self.value.get_mut()
    }
}

impl<T: Default> Default for RwLock<T> {
    fn default() -> RwLock<T> {
        RwLock::new(T::default())
    }
}

impl<T: ?Sized + fmt::Debug> fmt::Debug for RwLock<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("RwLock").field(&self.try_read()).finish()
    }
}
