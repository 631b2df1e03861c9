//! Wrappers for the bodies of exported functions. Each catches panics and cancellation, which must not
//! unwind into C, and reports errors in one of C's conventions.
//!
//! Threads on one worker share its `errno`, so the wrappers also save it before the body and
//! restore it afterwards, in case the body blocks and another thread runs. They do the same for C++
//! exceptions.

use std::ffi::{c_int, c_void};
use std::fmt::Display;
use std::hint::black_box;
use std::io;
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Mutex, MutexGuard, PoisonError};

use arachne::Class;

use crate::exceptions::Exceptions;
use crate::{log, sanitizers};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Errno(pub(crate) c_int);

pub(crate) type Result<T> = std::result::Result<T, Errno>;

/// An answer to a question, such as one about an index past the end. A mistake is [`invalid`] instead.
pub(crate) const INVALID: Errno = Errno(libc::EINVAL);
pub(crate) const CANCELLED: Errno = Errno(libc::ECANCELED);

/// Logs a mistake in a call, and returns the error for it.
#[cold]
#[track_caller]
pub(crate) fn misuse(errno: c_int, cause: impl Display) -> Errno {
    log::report_misuse(cause);
    Errno(errno)
}

#[cold]
#[track_caller]
pub(crate) fn invalid(cause: impl Display) -> Errno {
    misuse(libc::EINVAL, cause)
}

/// An argument that must not be NULL.
pub(crate) trait Required<T> {
    fn required(self, what: &str) -> Result<T>;
}

impl<T> Required<T> for Option<T> {
    #[inline(always)]
    #[track_caller]
    fn required(self, what: &str) -> Result<T> {
        #[cold]
        #[track_caller]
        fn is_null(what: &str) -> Errno {
            invalid(format_args!("{what} is NULL"))
        }
        match self {
            Some(value) => Ok(value),
            None => Err(is_null(what)),
        }
    }
}

impl Errno {
    pub(crate) fn last() -> Errno {
        Errno(arachne_errno())
    }

    pub(crate) fn of(error: &arachne::Error) -> Errno {
        use arachne::Error::*;
        Errno(match error {
            NoRuntime => libc::ENXIO,
            ShutDown | Forked => libc::ESHUTDOWN,
            NoCoreAvailable(_) | CoreNotOpen(_) | StacksExhausted => libc::EAGAIN,
            Arbiter(_) => libc::ECONNREFUSED,
            Os { source, .. } => source.raw_os_error().unwrap_or(libc::EIO),
            _ => libc::EINVAL,
        })
    }
}

impl From<io::Error> for Errno {
    fn from(error: io::Error) -> Errno {
        Errno(error.raw_os_error().unwrap_or(libc::EIO))
    }
}

impl From<arachne::Error> for Errno {
    fn from(error: arachne::Error) -> Errno {
        match Errno::of(&error) {
            // A shortage is no mistake.
            Errno(libc::EAGAIN) => Errno(libc::EAGAIN),
            Errno(errno) => misuse(errno, error),
        }
    }
}

/// Returns the calling thread's errno. A movable thread must use this instead of errno itself:
/// compilers cache errno's address across calls, and that address is stale once the thread has
/// moved to another kernel thread.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn arachne_errno() -> c_int {
    // SAFETY: F2; the address is that of this kernel thread's `errno`, and is always valid.
    unsafe { errno_location().read_volatile() }
}

/// Sets the calling thread's errno. See arachne_errno().
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn arachne_set_errno(value: c_int) {
    // SAFETY: F2, as in `arachne_errno`.
    unsafe { errno_location().write_volatile(value) }
}

/// The address of this kernel thread's `errno`. `black_box` hides the callee, because under LTO the
/// optimiser might treat the result as constant and reuse it after the thread has moved.
#[inline(always)]
fn errno_location() -> *mut c_int {
    // SAFETY: F2; the function takes no arguments.
    unsafe { black_box(libc::__errno_location as unsafe extern "C" fn() -> *mut c_int)() }
}

#[inline(always)]
fn without_panic<T>(body: impl FnOnce() -> Result<T>) -> Result<T> {
    panic::catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|payload| {
        if arachne::internal::is_interrupt(&*payload) {
            return Err(CANCELLED);
        }
        // The panic hook has printed the message. Leak the payload, whose destructor could panic too.
        std::mem::forget(payload);
        Err(Errno(libc::ENOTRECOVERABLE))
    })
}

/// Runs the body of an exported function that may block.
#[inline(always)]
fn enter<T>(body: impl FnOnce() -> Result<T>) -> Result<T> {
    let exceptions = Exceptions::take();
    let result = enter_without_blocking(body);
    if let Some(exceptions) = exceptions {
        exceptions.put_back();
    }
    result
}

#[inline(always)]
fn enter_without_blocking<T>(body: impl FnOnce() -> Result<T>) -> Result<T> {
    sanitizers::as_library(
        #[inline(always)]
        || without_panic(body),
    )
}

/// Runs a wait, for a caller that has something to finish if the wait is cancelled.
#[inline(always)]
pub(crate) fn cancellable<T>(wait: impl FnOnce() -> T) -> Result<T> {
    without_panic(|| Ok(wait()))
}

/// Waits even if the caller is cancelled, since it may be about to free what the awaited work is using.
#[inline(always)]
pub(crate) fn to_the_end<T>(mut wait: impl FnMut() -> T) -> T {
    cancellable(&mut wait).unwrap_or_else(|_| arachne::shield(wait))
}

/// Returns the result of `body`, or sets `errno` and returns `failure`.
#[inline(always)]
pub(crate) fn or_else<T>(failure: T, body: impl FnOnce() -> Result<T>) -> T {
    let before = Errno::last();
    let (value, errno) = enter(body).map_or_else(|errno| (failure, errno), |it| (it, before));
    arachne_set_errno(errno.0);
    value
}

/// Returns 0 if `body` succeeds, or sets `errno` and returns -1.
#[inline(always)]
pub(crate) fn status(body: impl FnOnce() -> Result<()>) -> c_int {
    or_else(-1, || body().map(|()| 0))
}

/// As [`status`], for hot paths. It does not save `errno`, so `body` must neither block nor change
/// it.
#[inline(always)]
pub(crate) fn fast_status(body: impl FnOnce() -> Result<()>) -> c_int {
    enter_without_blocking(body).map_err(|errno| arachne_set_errno(errno.0)).map_or(-1, |()| 0)
}

/// Returns 0 or an error number, as the pthread functions do, and leaves `errno` unchanged.
#[inline(always)]
pub(crate) fn error_number(body: impl FnOnce() -> Result<()>) -> c_int {
    let before = Errno::last();
    let result = enter(body);
    arachne_set_errno(before.0);
    result.err().map_or(0, |errno| errno.0)
}

/// Runs `body` for a function that returns nothing and has no error to report.
#[inline(always)]
pub(crate) fn no_result(body: impl FnOnce()) {
    or_else(
        (),
        #[inline(always)]
        || {
            body();
            Ok(())
        },
    );
}

pub(crate) fn class_of(number: c_int) -> Result<Class> {
    let class = u8::try_from(number).ok().filter(|&number| number < Class::LIMIT).map(Class::new);
    class.ok_or_else(|| {
        invalid(format_args!("class {number} is not from 0 to {}", Class::LIMIT - 1))
    })
}

/// As [`class_of`], for the classes that a program may define.
pub(crate) fn own_class_of(number: c_int) -> Result<Class> {
    let class = Some(class_of(number)?).filter(|class| Class::OWN.contains(&class.number()));
    class.ok_or_else(|| {
        invalid(format_args!("class {number} is built in; a program's own start at 8"))
    })
}

/// What a thread runs.
pub type arachne_routine = Option<unsafe extern "C" fn(*mut c_void) -> *mut c_void>;

/// A pointer that belongs to the C program, which passes it between threads.
#[derive(Clone, Copy)]
pub(crate) struct Opaque(pub(crate) *mut c_void);

// SAFETY: F1; the library never dereferences the pointer, and only passes it back to C.
unsafe impl Send for Opaque {}
// SAFETY: F1, as above.
unsafe impl Sync for Opaque {}

impl Opaque {
    /// Returns the pointer. A closure that used the field would capture only the raw pointer, which
    /// is not `Send`.
    pub(crate) fn get(self) -> *mut c_void {
        self.0
    }
}

/// Locks `mutex`, ignoring poison: no code that can panic runs under this library's locks.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
