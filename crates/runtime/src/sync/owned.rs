//! Guards and permits that keep their lock alive by an `Arc`, and so can be given to a spawn.
//!
//! Each is made by forgetting the borrowing form, and does that form's unlock when it is dropped.

#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::{fmt, mem};

use super::rwlock::ALL;
use super::{Mutex, MutexGuard, RwLock, RwLockReadGuard, RwLockWriteGuard, Semaphore};
use crate::ops::wait::BlockingScope;

/// Defines a guard, and the blocking, async and `try_` methods that return it.
macro_rules! owned_guard {
    (
        $guard:ident of $lock:ident for $borrowed:ident, unlocked by |$held:ident| $unlock:expr;
        $block:ident from $plain:ident, $future:ident from $plain_future:ident, $try:ident from $plain_try:ident
    ) => {
        impl<T: ?Sized> $lock<T> {
            #[doc = concat!("As [`", stringify!($plain), "`](Self::", stringify!($plain), "), for a guard that borrows nothing.")]
            #[track_caller]
            pub fn $block(self: Arc<Self>) -> $guard<T> {
                BlockingScope::enter_without_budget(stringify!($block), None);
                mem::forget($borrowed::uncounted(self.$plain()));
                $guard { lock: self, value: PhantomData }
            }

            #[doc = concat!("[`", stringify!($block), "`](Self::", stringify!($block), ") as a future.")]
            pub async fn $future(self: Arc<Self>) -> $guard<T> {
                mem::forget($borrowed::uncounted(self.$plain_future().await));
                $guard { lock: self, value: PhantomData }
            }

            #[doc = concat!("As [`", stringify!($plain_try), "`](Self::", stringify!($plain_try), "), for a guard that borrows nothing.")]
            pub fn $try(self: Arc<Self>) -> Option<$guard<T>> {
                mem::forget($borrowed::uncounted(self.$plain_try()?));
                Some($guard { lock: self, value: PhantomData })
            }
        }

        #[doc = concat!("The guard that [`", stringify!($lock), "::", stringify!($block), "`] returns. Dropping it unlocks. It does not hold a cancellation back.")]
        #[must_use = "dropping it unlocks"]
        pub struct $guard<T: ?Sized> {
            lock: Arc<$lock<T>>,
            /// Makes the guard `Sync` only if `T` is, because a shared guard gives out `&T`.
            value: PhantomData<Box<T>>,
        }

        impl<T: ?Sized> Deref for $guard<T> {
            type Target = T;

            fn deref(&self) -> &T {
                // SAFETY: L1.
                unsafe { &*self.lock.value.get() }
            }
        }

        impl<T: ?Sized> Drop for $guard<T> {
            fn drop(&mut self) {
                let $held = &self.lock;
                $unlock;
            }
        }

        impl<T: ?Sized + fmt::Debug> fmt::Debug for $guard<T> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                (**self).fmt(f)
            }
        }
    };
}

owned_guard! {
    OwnedMutexGuard of Mutex for MutexGuard, unlocked by |mutex| mutex.raw.unlock();
    lock_owned from lock, lock_owned_async from lock_async, try_lock_owned from try_lock
}
owned_guard! {
    OwnedRwLockReadGuard of RwLock for RwLockReadGuard, unlocked by |lock| lock.permits.release(1);
    read_owned from read, read_owned_async from read_async, try_read_owned from try_read
}
owned_guard! {
    OwnedRwLockWriteGuard of RwLock for RwLockWriteGuard, unlocked by |lock| lock.permits.release(ALL);
    write_owned from write, write_owned_async from write_async, try_write_owned from try_write
}

impl<T: ?Sized> DerefMut for OwnedMutexGuard<T> {
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: L1.
        unsafe { &mut *self.lock.value.get() }
    }
}

impl<T: ?Sized> DerefMut for OwnedRwLockWriteGuard<T> {
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: L1.
        unsafe { &mut *self.lock.value.get() }
    }
}

impl Semaphore {
    /// As [`acquire`](Self::acquire), for a permit that borrows nothing.
    #[track_caller]
    pub fn acquire_owned(self: Arc<Self>) -> OwnedSemaphorePermit {
        BlockingScope::enter_without_budget("acquire_owned", None);
        self.acquire_many_owned(1)
    }

    /// As [`acquire_many`](Self::acquire_many), for permits that borrow nothing.
    #[track_caller]
    pub fn acquire_many_owned(self: Arc<Self>, permits: usize) -> OwnedSemaphorePermit {
        self.acquire_as(BlockingScope::enter("acquire_many_owned"), permits).forget();
        OwnedSemaphorePermit { semaphore: self, permits }
    }

    /// [`acquire_owned`](Self::acquire_owned) as a future.
    pub async fn acquire_owned_async(self: Arc<Self>) -> OwnedSemaphorePermit {
        self.acquire_many_owned_async(1).await
    }

    /// [`acquire_many_owned`](Self::acquire_many_owned) as a future.
    pub async fn acquire_many_owned_async(self: Arc<Self>, permits: usize) -> OwnedSemaphorePermit {
        self.acquire_many_async(permits).await.forget();
        OwnedSemaphorePermit { semaphore: self, permits }
    }

    /// As [`try_acquire`](Self::try_acquire), for a permit that borrows nothing.
    pub fn try_acquire_owned(self: Arc<Self>) -> Option<OwnedSemaphorePermit> {
        self.try_acquire_many_owned(1)
    }

    /// As [`try_acquire_many`](Self::try_acquire_many), for permits that borrow nothing.
    pub fn try_acquire_many_owned(self: Arc<Self>, permits: usize) -> Option<OwnedSemaphorePermit> {
        self.try_acquire_many(permits)?.forget();
        Some(OwnedSemaphorePermit { semaphore: self, permits })
    }
}

/// The permits that [`Semaphore::acquire_owned`] returns. They go back to it on drop.
#[derive(Debug)]
#[must_use = "dropping it returns the permits"]
pub struct OwnedSemaphorePermit {
    semaphore: Arc<Semaphore>,
    permits: usize,
}

impl OwnedSemaphorePermit {
    /// Consumes the permits without returning them to the semaphore.
    pub fn forget(mut self) {
        self.permits = 0;
    }
}

impl Drop for OwnedSemaphorePermit {
    fn drop(&mut self) {
        self.semaphore.release(self.permits);
    }
}
