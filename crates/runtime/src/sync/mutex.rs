//! A mutual-exclusion lock for threads and tasks.

#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::fmt;
use std::future::poll_fn;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::time::Duration;

use super::raw_mutex::RawMutex;
use crate::ops::interrupt::CriticalSection;
use crate::ops::wait::BlockingScope;
use crate::ops::{budget, timer_clock};

/// A lock that gives one thread or task at a time access to a value. Its guard may be held across a
/// blocking call or an `.await`.
#[repr(C)] // Keeps `raw` first, so that the address that a dump shows is the mutex's own.
pub struct Mutex<T: ?Sized> {
    pub(super) raw: RawMutex,
    pub(super) value: UnsafeCell<T>,
}

// SAFETY: L1.
unsafe impl<T: ?Sized + Send> Sync for Mutex<T> {}

impl<T> Mutex<T> {
    const_unless_modelled! {
        /// Creates an unlocked mutex.
        pub fn new(value: T) -> Mutex<T> {
            Mutex { raw: RawMutex::new(), value: UnsafeCell::new(value) }
        }
    }

    /// Consumes the mutex and returns its value.
    pub fn into_inner(self) -> T {
        self.value.into_inner()
    }
}

impl<T: ?Sized> Mutex<T> {
    /// Blocks until the caller holds the lock.
    #[inline(always)]
    #[track_caller]
    pub fn lock(&self) -> MutexGuard<'_, T> {
        self.lock_as(BlockingScope::enter("lock"))
    }

    /// As [`lock`](Self::lock), for a caller that has already entered a [`BlockingScope`].
    #[inline(always)]
    pub(super) fn lock_as(&self, blocking: BlockingScope) -> MutexGuard<'_, T> {
        #[inline(never)]
        fn wait(raw: &RawMutex, blocking: BlockingScope) {
            let mut acquisition = raw.acquire();
            blocking.until_ready(|waker| acquisition.poll(waker));
        }
        if !self.raw.lock_uncontended() {
            wait(&self.raw, blocking);
        }
        self.guard()
    }

    /// [`lock`](Self::lock) as a future.
    pub async fn lock_async(&self) -> MutexGuard<'_, T> {
        budget::consume().await;
        let mut acquisition = self.raw.acquire();
        poll_fn(|cx| acquisition.poll(cx.waker())).await;
        self.guard()
    }

    /// As [`lock`](Self::lock), but returns `None` once `timeout` has passed.
    #[track_caller]
    pub fn lock_timeout(&self, timeout: Duration) -> Option<MutexGuard<'_, T>> {
        let blocking = BlockingScope::enter("lock_timeout");
        let mut acquisition = self.raw.acquire();
        blocking
            .until_ready_by(timer_clock::deadline_after(timeout), |waker| acquisition.poll(waker))
            .map(|()| self.guard())
    }

    /// Takes the lock if it is free.
    #[inline]
    pub fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
        self.raw.try_lock().then(|| self.guard())
    }

    /// Borrows the value without locking, since `&mut self` is already exclusive.
    pub fn get_mut(&mut self) -> &mut T {
        self.value.get_mut()
    }

    /// Makes a guard that is [uncounted](MutexGuard::uncounted).
    ///
    /// # Safety
    /// The mutex's guard has been forgotten (L1).
    #[inline(always)]
    pub(crate) unsafe fn remake_guard(&self) -> MutexGuard<'_, T> {
        MutexGuard { mutex: self, section: CriticalSection::NONE, value: PhantomData }
    }

    /// Makes the guard. The caller must have just taken the lock (L1).
    #[inline(always)]
    fn guard(&self) -> MutexGuard<'_, T> {
        MutexGuard {
            mutex: self,
            section: CriticalSection::begin(&self.raw.holder),
            value: PhantomData,
        }
    }
}

impl<T: Default> Default for Mutex<T> {
    fn default() -> Mutex<T> {
        Mutex::new(T::default())
    }
}

impl<T> From<T> for Mutex<T> {
    fn from(value: T) -> Mutex<T> {
        Mutex::new(value)
    }
}

impl<T: ?Sized + fmt::Debug> fmt::Debug for Mutex<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Mutex").field(&self.try_lock()).finish()
    }
}

/// Access to a locked [`Mutex`]'s value. Dropping it unlocks the mutex, and any thread may drop it.
///
/// Until then, no cancellation or deadline unwinds the thread that took it: see [`cancel`](crate::JoinHandle::cancel).
#[must_use = "dropping it unlocks"]
pub struct MutexGuard<'a, T: ?Sized> {
    mutex: &'a Mutex<T>,
    section: CriticalSection,
    /// Makes the guard `Sync` only if `T` is, because a shared guard gives out `&T`.
    value: PhantomData<&'a mut T>,
}

impl<'a, T: ?Sized> MutexGuard<'a, T> {
    /// Lets its holder be unwound.
    #[inline(always)]
    pub(crate) fn uncounted(mut guard: Self) -> Self {
        guard.section = CriticalSection::NONE;
        guard
    }

    /// Drops the guard, and returns the mutex so that it can be locked again.
    pub(super) fn unlock(guard: Self) -> &'a Mutex<T> {
        guard.mutex
    }
}

impl<T: ?Sized> Deref for MutexGuard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: L1.
        unsafe { &*self.mutex.value.get() }
    }
}

impl<T: ?Sized> DerefMut for MutexGuard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: L1.
        unsafe { &mut *self.mutex.value.get() }
    }
}

impl<T: ?Sized> Drop for MutexGuard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        self.mutex.raw.unlock();
    }
}

impl<T: ?Sized + fmt::Debug> fmt::Debug for MutexGuard<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (**self).fmt(f)
    }
}
