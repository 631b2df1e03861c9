//! The semaphore.

use std::ffi::{c_int, c_uint};
use std::mem::MaybeUninit;
use std::sync::Arc;

use arachne::sync::Semaphore;
use libc::timespec;

use super::lazy_in_place::{LOCK, LazyInPlace};
use crate::boundary::{Errno, Required, Result, invalid, status};
use crate::{clock, sanitizers};

const MAX_VALUE: usize = c_int::MAX as usize;

/// A semaphore, whose waiters are served in order. Initialise it with
/// ARACHNE_SEM_INITIALIZER(value) or arachne_sem_init().
#[repr(C)]
pub struct arachne_sem_t {
    initial: c_uint,
    opaque: [u64; 8],
}

/// How long a caller will wait for permits.
pub(super) enum Wait<'a> {
    Never,
    Until(Option<&'a timespec>),
    Forever,
}

/// Acquires `permits`, which the caller must later add back. `busy` is the error if they are not
/// free and `wait` is [`Wait::Never`].
pub(super) fn take(
    semaphore: &Semaphore,
    permits: usize,
    wait: Wait<'_>,
    busy: c_int,
) -> Result<()> {
    let permit = match wait {
        Wait::Never => semaphore.try_acquire_many(permits).ok_or(Errno(busy))?,
        Wait::Forever => semaphore.acquire_many(permits),
        Wait::Until(deadline) => {
            let limited = arachne::time::timeout(
                clock::until(deadline)?,
                semaphore.acquire_many_async(permits),
            );
            arachne::wait(limited).map_err(|_| Errno(libc::ETIMEDOUT))?
        }
    };
    permit.forget();
    Ok(())
}

/// # Safety
/// F1.
unsafe fn lazy_at(sem: *mut arachne_sem_t) -> Result<&'static LazyInPlace<Arc<Semaphore>>> {
    // SAFETY: F1.
    unsafe { LazyInPlace::at(if sem.is_null() { sem.cast() } else { &raw mut (*sem).opaque }) }
}

/// # Safety
/// F1.
unsafe fn with(sem: *mut arachne_sem_t, body: impl FnOnce(&Arc<Semaphore>) -> Result<()>) -> c_int {
    status(|| {
        // SAFETY: F1; nothing writes `initial` while the semaphore is in use.
        body(unsafe { lazy_at(sem)?.get(|| Arc::new(Semaphore::new((*sem).initial as usize))) }?)
    })
}

/// # Safety
/// F1.
unsafe fn take_one(sem: *mut arachne_sem_t, wait: Wait<'_>) -> c_int {
    let take = |it: &Arc<Semaphore>| take(&Arc::clone(it), 1, wait, libc::EAGAIN);
    // SAFETY: F1.
    unsafe { with(sem, |it| take(it).map(|()| sanitizers::acquire(sem.addr()))) }
}

/// As sem_init, within one process.
#[unsafe(no_mangle)]
pub extern "C" fn arachne_sem_init(
    sem: Option<&mut MaybeUninit<arachne_sem_t>>,
    value: c_uint,
) -> c_int {
    let fresh = arachne_sem_t { initial: value, opaque: [0; 8] };
    status(|| {
        if value as usize > MAX_VALUE {
            return Err(invalid(format_args!("a semaphore's value can be at most {MAX_VALUE}")));
        }
        sem.map(|sem| _ = sem.write(fresh)).required(LOCK)
    })
}

/// As sem_destroy.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn arachne_sem_destroy(sem: *mut arachne_sem_t) -> c_int {
    // SAFETY: F1 and F3.
    status(|| unsafe { lazy_at(sem).map(|lazy| lazy.destroy()) })
}

/// As sem_wait. No signal interrupts it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn arachne_sem_wait(sem: *mut arachne_sem_t) -> c_int {
    // SAFETY: F1.
    unsafe { take_one(sem, Wait::Forever) }
}

/// As sem_trywait.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn arachne_sem_trywait(sem: *mut arachne_sem_t) -> c_int {
    // SAFETY: F1.
    unsafe { take_one(sem, Wait::Never) }
}

/// As sem_timedwait.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn arachne_sem_timedwait(
    sem: *mut arachne_sem_t,
    deadline: Option<&timespec>,
) -> c_int {
    // SAFETY: F1.
    unsafe { take_one(sem, Wait::Until(deadline)) }
}

/// As sem_post, except that a signal handler must not call it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn arachne_sem_post(sem: *mut arachne_sem_t) -> c_int {
    let post = |it: &Arc<Semaphore>| {
        sanitizers::release(sem.addr());
        (it.available_permits() < MAX_VALUE)
            .then(|| Arc::clone(it).add_permits(1))
            .ok_or(Errno(libc::EOVERFLOW))
    };
    // SAFETY: F1.
    unsafe { with(sem, post) }
}

/// As sem_getvalue.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn arachne_sem_getvalue(
    sem: *mut arachne_sem_t,
    value: Option<&mut MaybeUninit<c_int>>,
) -> c_int {
    let get = |it: &Arc<Semaphore>| {
        value.map(|out| _ = out.write(it.available_permits().min(MAX_VALUE) as c_int))
    };
    // SAFETY: F1.
    unsafe { with(sem, |it| get(it).required("the place for the value")) }
}
