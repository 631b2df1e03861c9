//! A lock for critical sections of a few instructions.

#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crossbeam_utils::Backoff;

use crate::sys::preemptible::NoPreemption;

/// A lock that spins and never switches threads, so a task may use it too. It keeps no queue, and
/// so is not fair. Its holder is not preempted.
///
/// Do not block while holding it. Other work on the same worker could then spin on the lock, and
/// keep the holder from ever resuming.
#[derive(Default)]
pub struct SpinLock<T: ?Sized> {
    is_locked: AtomicBool,
    value: UnsafeCell<T>,
}

// SAFETY: L1.
unsafe impl<T: ?Sized + Send> Sync for SpinLock<T> {}

impl<T> SpinLock<T> {
    /// Creates an unlocked lock.
    pub const fn new(value: T) -> SpinLock<T> {
        SpinLock { is_locked: AtomicBool::new(false), value: UnsafeCell::new(value) }
    }

    /// Consumes the lock and returns its value.
    pub fn into_inner(self) -> T {
        self.value.into_inner()
    }
}

impl<T: ?Sized> SpinLock<T> {
    /// Spins until the caller holds the lock. After a while it also yields the CPU to the kernel,
    /// which may have preempted the holder.
    #[inline]
    pub fn lock(&self) -> SpinLockGuard<'_, T> {
        let backoff = Backoff::new();
        loop {
            if let Some(guard) = self.try_lock() {
                return guard;
            }
            while self.is_locked.load(Relaxed) {
                backoff.snooze();
            }
        }
    }

    /// Takes the lock if it is free.
    #[inline]
    pub fn try_lock(&self) -> Option<SpinLockGuard<'_, T>> {
        let no_preemption = NoPreemption::begin();
        (!self.is_locked.swap(true, Acquire)).then(|| SpinLockGuard {
            lock: self,
            _no_preemption: no_preemption,
            not_send: PhantomData,
        })
    }

    /// Borrows the value without locking, since `&mut self` is already exclusive.
    pub fn get_mut(&mut self) -> &mut T {
        self.value.get_mut()
    }
}

debug_as!([T: ?Sized] SpinLock<T>);

/// Access to a locked [`SpinLock`]'s value. The guard is not `Send`, so a task cannot hold it
/// across an `.await`.
#[must_use = "dropping it unlocks"]
pub struct SpinLockGuard<'a, T: ?Sized> {
    lock: &'a SpinLock<T>,
    _no_preemption: NoPreemption,
    not_send: PhantomData<*mut T>,
}

impl<T: ?Sized> Deref for SpinLockGuard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: L1.
        unsafe { &*self.lock.value.get() }
    }
}

impl<T: ?Sized> DerefMut for SpinLockGuard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: L1.
        unsafe { &mut *self.lock.value.get() }
    }
}

impl<T: ?Sized> Drop for SpinLockGuard<'_, T> {
    #[inline]
    fn drop(&mut self) {
        self.lock.is_locked.store(false, Release);
    }
}
