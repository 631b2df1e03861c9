//! A Rust value that lives inside a C struct, such as `arachne_mutex_t`. C's static initialisers
//! can only fill the struct with zeros, so the value is constructed on first use.

#[cfg(all(test, loom))]
mod models;

use std::cell::UnsafeCell;
use std::mem::MaybeUninit;
use std::ptr::NonNull;
use std::sync::atomic::Ordering::{Acquire, Release};
#[cfg(not(all(test, loom)))]
use std::{sync::atomic::AtomicU64, thread::yield_now};

#[cfg(all(test, loom))]
use loom::{sync::atomic::AtomicU64, thread::yield_now};

use crate::boundary::{Required, Result, invalid};

/// The `opaque` field of each C struct. It is larger than today's values need, so that they can
/// grow without changing the ABI.
type Storage = [u64; 8];

pub(super) const LOCK: &str = "the pointer to a lock, condition variable or semaphore";

const UNINITIALIZED: u64 = 0;
const INITIALIZING: u64 = 1;
/// An improbable number, so that a struct full of garbage gives `EINVAL` instead of passing for an
/// initialised one.
const INITIALIZED: u64 = 0xA4AC_44E5_0F7E_AD01;

#[repr(C)]
pub(super) struct LazyInPlace<T> {
    /// The first field, so that a dump shows a mutex at the address by which C knows it.
    value: UnsafeCell<MaybeUninit<T>>,
    state: AtomicU64,
}

impl<T> LazyInPlace<T> {
    /// # Safety
    /// F1 and F3; `storage` is only ever used for this one type `T`.
    #[inline(always)]
    pub(super) unsafe fn at(storage: *mut Storage) -> Result<&'static LazyInPlace<T>> {
        const {
            assert!(
                size_of::<Self>() <= size_of::<Storage>()
                    && align_of::<Self>() <= align_of::<Storage>()
            )
        };
        // SAFETY: F3; `Self` fits in the storage, and any bytes are a valid `LazyInPlace`.
        unsafe { storage.cast::<Self>().as_ref() }.required(LOCK)
    }

    #[inline(always)]
    pub(super) fn get(&self, make: impl FnOnce() -> T) -> Result<&T> {
        if self.state.load(Acquire) != INITIALIZED {
            self.initialize(make)?;
        }
        // SAFETY: F3; the state is `INITIALIZED`, so the value has been written.
        Ok(unsafe { (*self.value.get()).assume_init_ref() })
    }

    #[cold]
    fn initialize(&self, make: impl FnOnce() -> T) -> Result<()> {
        loop {
            match self.state.compare_exchange(UNINITIALIZED, INITIALIZING, Acquire, Acquire) {
                Ok(_) => break,
                Err(INITIALIZED) => return Ok(()),
                Err(INITIALIZING) => yield_now(),
                Err(_) => {
                    return Err(invalid(
                        "a lock, condition variable or semaphore has not been initialised",
                    ));
                }
            }
        }
        // SAFETY: F3; the exchange made this the only writer, and nobody reads yet.
        unsafe { (*self.value.get()).write(make()) };
        self.state.store(INITIALIZED, Release);
        Ok(())
    }

    /// # Safety
    /// F3: no other thread is using the value.
    pub(super) unsafe fn destroy(&self) {
        if self.state.swap(UNINITIALIZED, Acquire) == INITIALIZED {
            // SAFETY: F3.
            unsafe { (*self.value.get()).assume_init_drop() };
        }
    }
}

/// Fills a C struct with zeros, which is all that an `_init` function has to do.
///
/// # Safety
/// F1.
pub(super) unsafe fn clear<S>(object: *mut S) -> Result<()> {
    // SAFETY: F1.
    NonNull::new(object).map(|object| unsafe { object.write_bytes(0, 1) }).required(LOCK)
}
