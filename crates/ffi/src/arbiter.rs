//! The arbiter's client, for programs that manage their own pthreads.

use std::ffi::{CStr, OsStr, c_char, c_int, c_uint};
use std::os::unix::ffi::OsStrExt;
use std::ptr::{self, NonNull};

use ::arachne_arbiter::{Client, Core, CoreThread, Error, Options, Priority};

use crate::boundary::{Errno, Required, invalid, misuse, no_result, or_else, status};
use crate::{clock, log};

/// Accept no core whose hypertwin another program has.
pub const ARACHNE_ARBITER_NO_SHARED_HYPERTWINS: c_uint = 1;
/// Accept cores from only one NUMA node at a time.
pub const ARACHNE_ARBITER_ONE_NUMA_NODE: c_uint = 2;

/// A connection to the arbiter, for a program that manages its own pthreads. It needs no
/// arachne_init(), and any thread may use it.
pub struct arachne_arbiter(Client);

/// A pthread that can be granted a core. Only that pthread may use it.
pub struct arachne_arbiter_thread {
    /// The granted core, if any. It really borrows `thread`, so it must be dropped first.
    core: Option<Core<'static>>,
    /// A leaked box, which `drop` frees.
    thread: NonNull<CoreThread>,
}

impl Drop for arachne_arbiter_thread {
    fn drop(&mut self) {
        self.core = None;
        // SAFETY: F4; `core`, the only borrower of `thread`, has been dropped.
        drop(unsafe { Box::from_raw(self.thread.as_ptr()) });
    }
}

/// Writes `error` to the error stream, and converts it to an error number.
fn log_error(error: Error) -> Errno {
    log::report(&error);
    Errno(if matches!(error, Error::Disconnected) { libc::ECONNRESET } else { libc::ECONNREFUSED })
}

/// Connects to the daemon at `socket_path`. If that is NULL, it uses ARACHNE_SOCKET, or else tries
/// the system's daemon and then the user's own. `flags` are ARACHNE_ARBITER_ values. Errors:
/// ECONNREFUSED, with the reason on the error stream.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn arachne_arbiter_connect(
    socket_path: *const c_char,
    flags: c_uint,
) -> *mut arachne_arbiter {
    or_else(ptr::null_mut(), || {
        if flags & !(ARACHNE_ARBITER_NO_SHARED_HYPERTWINS | ARACHNE_ARBITER_ONE_NUMA_NODE) != 0 {
            return Err(invalid(format_args!(
                "{flags:#x} has a flag that is no ARACHNE_ARBITER_ value"
            )));
        }
        let mut options = Options::new()
            .no_shared_hypertwins(flags & ARACHNE_ARBITER_NO_SHARED_HYPERTWINS != 0)
            .one_numa_node(flags & ARACHNE_ARBITER_ONE_NUMA_NODE != 0);
        if !socket_path.is_null() {
            // SAFETY: F1.
            options = options
                .socket(OsStr::from_bytes(unsafe { CStr::from_ptr(socket_path) }.to_bytes()));
        }
        Ok(Box::into_raw(Box::new(arachne_arbiter(
            Client::connect_with(&options).map_err(log_error)?,
        ))))
    })
}

/// Frees `arbiter`. The connection closes once every enrolled thread has called
/// arachne_arbiter_leave(). NULL is allowed.
#[unsafe(no_mangle)]
pub extern "C" fn arachne_arbiter_disconnect(arbiter: Option<Box<arachne_arbiter>>) {
    no_result(|| drop(arbiter));
}

/// Asks for this many cores in all, in place of any earlier request. `priority` is from 0, the
/// highest, to 7, and is usually 4. Cores go only to threads that are in arachne_arbiter_wait().
#[unsafe(no_mangle)]
pub extern "C" fn arachne_arbiter_request(
    arbiter: Option<&arachne_arbiter>,
    cores: usize,
    priority: c_int,
) -> c_int {
    status(|| {
        let level = u8::try_from(priority).ok().and_then(Priority::new);
        let level =
            level.ok_or_else(|| invalid(format_args!("priority {priority} is not from 0 to 7")))?;
        arbiter.map(|arbiter| arbiter.0.request(cores, level)).required("the arbiter")
    })
}

/// Lets the daemon set the calling pthread's affinity until arachne_arbiter_leave(). Errors:
/// ECONNRESET if the daemon has gone, ECONNREFUSED if it refuses, and EPERM on an Arachne thread.
#[unsafe(no_mangle)]
pub extern "C" fn arachne_arbiter_enroll(
    arbiter: Option<&arachne_arbiter>,
) -> *mut arachne_arbiter_thread {
    or_else(ptr::null_mut(), || {
        if arachne::internal::runner_number().is_some() {
            return Err(misuse(libc::EPERM, "only a plain pthread can be enrolled"));
        }
        let thread =
            arbiter.required("the arbiter")?.0.enroll_current_thread().map_err(log_error)?;
        let thread = NonNull::from(Box::leak(Box::new(thread)));
        Ok(Box::into_raw(Box::new(arachne_arbiter_thread { core: None, thread })))
    })
}

/// Releases any core that the thread has, sleeps until it has been pinned to one, and returns that
/// CPU's number. A negative `milliseconds` means no limit. Errors: ETIMEDOUT, and ECONNRESET if the
/// daemon has gone. If the daemon is stopped, a timeout can be up to 2 s late.
#[unsafe(no_mangle)]
pub extern "C" fn arachne_arbiter_wait(
    thread: Option<&mut arachne_arbiter_thread>,
    milliseconds: c_int,
) -> c_int {
    or_else(-1, || {
        let thread = thread.required("the enrolled thread")?;
        thread.core = None;
        // SAFETY: F4; `core` was the only borrower of the `CoreThread`, which outlives the new
        // borrow.
        let granted = unsafe { thread.thread.as_mut() }
            .wait_for_core_timeout(clock::milliseconds(milliseconds));
        let core = granted.map_err(log_error)?.ok_or(Errno(libc::ETIMEDOUT))?;
        Ok(thread.core.insert(core).cpu() as c_int)
    })
}

/// Returns 0 while the thread may keep its core, and otherwise 1. It costs one load. A thread that
/// does not release in time, which is 10 ms by default, is moved to the shared CPUs.
#[unsafe(no_mangle)]
pub extern "C" fn arachne_arbiter_must_release(thread: Option<&arachne_arbiter_thread>) -> c_int {
    thread.and_then(|thread| thread.core.as_ref()).is_none_or(Core::must_release).into()
}

/// Gives back the thread's core, if it has one.
#[unsafe(no_mangle)]
pub extern "C" fn arachne_arbiter_release(thread: Option<&mut arachne_arbiter_thread>) -> c_int {
    status(|| thread.map(|thread| thread.core = None).required("the enrolled thread"))
}

/// Releases any core, ends the enrolment and frees `thread`. NULL is allowed. It waits, for up to
/// 2 s, until the daemon has stopped setting the thread's affinity.
#[unsafe(no_mangle)]
pub extern "C" fn arachne_arbiter_leave(thread: Option<Box<arachne_arbiter_thread>>) {
    no_result(|| drop(thread));
}
