//! What every exported function passes through: it stops panics, keeps `errno`, and reports errors.

use std::ffi::{c_int, c_void};
use std::hint::black_box;
use std::io;
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Mutex, MutexGuard, PoisonError};

use arachne::Class;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Errno(pub(crate) c_int);

pub(crate) type Result<T> = std::result::Result<T, Errno>;

pub(crate) const INVALID: Errno = Errno(libc::EINVAL);

impl Errno {
    pub(crate) fn last() -> Errno {
        Errno(arachne_errno())
    }
}

impl From<io::Error> for Errno {
    fn from(error: io::Error) -> Errno {
        Errno(error.raw_os_error().unwrap_or(libc::EIO))
    }
}

impl From<arachne::Error> for Errno {
    fn from(error: arachne::Error) -> Errno {
        use arachne::Error::*;
        Errno(match error {
            NoRuntime => libc::ENXIO,
            ShutDown => libc::ESHUTDOWN,
            NoCoreAvailable(_) | CoreNotOpen(_) | StacksExhausted => libc::EAGAIN,
            Arbiter(_) => libc::ECONNREFUSED,
            Os { source, .. } => return source.into(),
            _ => libc::EINVAL,
        })
    }
}

/// Returns the calling thread's errno. Compilers keep errno's address across calls, and that is
/// wrong once a movable thread has moved, so such a thread must use this.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn arachne_errno() -> c_int {
    // SAFETY: F2; it is this kernel thread's, and always valid.
    unsafe { errno_location().read_volatile() }
}

/// Sets the calling thread's errno. See arachne_errno().
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn arachne_set_errno(value: c_int) {
    // SAFETY: F2, as in `arachne_errno`.
    unsafe { errno_location().write_volatile(value) }
}

/// The call is hidden from the optimiser, which under LTO might learn that its result is constant.
#[inline(always)]
fn errno_location() -> *mut c_int {
    // SAFETY: F2 asks nothing.
    unsafe { black_box(libc::__errno_location as unsafe extern "C" fn() -> *mut c_int)() }
}

#[inline(always)]
fn without_panic<T>(body: impl FnOnce() -> Result<T>) -> Result<T> {
    // The panic hook has printed it. The payload's destructor could panic again.
    panic::catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|payload| {
        std::mem::forget(payload);
        Err(Errno(libc::ENOTRECOVERABLE))
    })
}

/// Returns the result of `body`, or sets `errno` and returns `failure`.
#[inline(always)]
pub(crate) fn or_else<T>(failure: T, body: impl FnOnce() -> Result<T>) -> T {
    let before = Errno::last();
    let (value, errno) =
        without_panic(body).map_or_else(|errno| (failure, errno), |it| (it, before));
    arachne_set_errno(errno.0);
    value
}

/// 0, or -1 and `errno`.
#[inline(always)]
pub(crate) fn status(body: impl FnOnce() -> Result<()>) -> c_int {
    or_else(-1, || body().map(|()| 0))
}

/// As [`status`], for a `body` that does not block or disturb `errno`, and is in a hurry.
#[inline(always)]
pub(crate) fn fast_status(body: impl FnOnce() -> Result<()>) -> c_int {
    without_panic(body).map_err(|errno| arachne_set_errno(errno.0)).map_or(-1, |()| 0)
}

/// 0, or an error number, as pthreads do.
#[inline(always)]
pub(crate) fn error_number(body: impl FnOnce() -> Result<()>) -> c_int {
    let before = Errno::last();
    let result = without_panic(body);
    arachne_set_errno(before.0);
    result.err().map_or(0, |errno| errno.0)
}

/// For a function that has no error to report.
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
    u8::try_from(number).ok().filter(|&number| number < Class::LIMIT).map(Class::new).ok_or(INVALID)
}

/// What a thread runs.
pub type arachne_routine = Option<unsafe extern "C" fn(*mut c_void) -> *mut c_void>;

/// A pointer that belongs to the C program, which passes it between threads.
#[derive(Clone, Copy)]
pub(crate) struct Opaque(pub(crate) *mut c_void);

// SAFETY: F1; it is only ever handed back.
unsafe impl Send for Opaque {}
// SAFETY: F1, as above.
unsafe impl Sync for Opaque {}

impl Opaque {
    /// A method, so that a closure captures the whole and not the field.
    pub(crate) fn get(self) -> *mut c_void {
        self.0
    }
}

/// No code that can panic runs under these locks.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
