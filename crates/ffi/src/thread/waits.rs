//! Yielding, blocking, signalling and sleeping.

use std::ffi::{c_int, c_void};
use std::time::Duration;

use arachne::internal::RawThread;

use super::exit::{self, ENDED};
use super::id::{arachne_thread_id, thread_of};
use crate::boundary::{
    Errno, Opaque, Required, arachne_routine, arachne_set_errno, cancellable, fast_status,
    no_result, or_else,
};
use crate::sanitizers::{self, Event};

/// A cancelled thread's waits end at once. It yields instead, so that a loop of them holds up no other.
#[inline(always)]
fn wait(body: impl FnOnce()) {
    or_else((), || cancellable(body).inspect_err(|_| arachne::shield(arachne::yield_now)));
}

#[inline(always)]
fn await_signal(body: impl FnOnce()) {
    wait(body);
    if sanitizers::has_thread_sanitizer() {
        no_result(|| sanitizers::acquire(Event::Signal.of(RawThread::current())));
    }
}

/// Lets the other threads that can run on this core go first.
#[unsafe(no_mangle)]
pub extern "C" fn arachne_thread_yield() {
    #[inline(never)]
    fn switch() {
        no_result(arachne::yield_now);
    }
    if !arachne::internal::yield_in_place() {
        switch();
    }
}

/// As arachne_thread_yield(), but only if this thread has run for over 20 microseconds. Otherwise it
/// takes a few nanoseconds, so a long loop can call it in each pass.
#[unsafe(no_mangle)]
pub extern "C" fn arachne_checkpoint() {
    no_result(arachne::checkpoint);
}

/// Blocks until this thread is signalled. If it has been signalled since it last blocked, this
/// returns at once. It may also return spuriously, so call it in a loop that checks a condition.
#[unsafe(no_mangle)]
pub extern "C" fn arachne_thread_block() {
    await_signal(arachne::block);
}

/// As arachne_thread_block(), for at most this long.
#[unsafe(no_mangle)]
pub extern "C" fn arachne_thread_block_for(nanoseconds: u64) {
    await_signal(|| arachne::block_timeout(Duration::from_nanos(nanoseconds)));
}

/// Wakes a thread from arachne_thread_block(), or if it is not blocked there, makes its next such
/// call return at once. Signals do not accumulate. The thread sees what the caller wrote before the
/// signal. Errors: ESRCH if the thread has ended.
#[unsafe(no_mangle)]
pub extern "C" fn arachne_thread_signal(id: Option<&arachne_thread_id>) -> c_int {
    fast_status(|| {
        let thread = thread_of(id)?;
        exit::flags(thread).filter(|flags| flags & ENDED == 0).ok_or(Errno(libc::ESRCH))?;
        sanitizers::release(Event::Signal.of(thread));
        thread.signal();
        Ok(())
    })
}

/// Blocks this thread for at least this long. Only cancellation or a deadline ends it early.
#[unsafe(no_mangle)]
pub extern "C" fn arachne_sleep(nanoseconds: u64) {
    wait(|| arachne::sleep(Duration::from_nanos(nanoseconds)));
}

/// Calls `routine(argument)` on a pool of pthreads, where it may block in the kernel, and blocks
/// only this thread meanwhile. It returns the routine's result, and errno is as the routine left
/// it. On a plain pthread, the routine is called in place. If the thread has been cancelled, the routine is
/// not called, and this returns NULL with errno set to ECANCELED.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn arachne_run_blocking(
    routine: arachne_routine,
    argument: *mut c_void,
) -> *mut c_void {
    let (argument, mut errno) = (Opaque(argument), Errno::last());
    let result = or_else(None, || {
        let (routine, key) = (routine.required("the routine")?, (&raw const errno).addr());
        let call = || {
            arachne_set_errno(errno.0);
            // SAFETY: F1.
            let result = Opaque(sanitizers::serve(key, || unsafe { routine(argument.get()) }));
            errno = Errno::last();
            result
        };
        Ok(Some(sanitizers::request(key, || arachne::run_blocking(call))))
    });
    result.inspect(|_| arachne_set_errno(errno.0)).map_or(std::ptr::null_mut(), Opaque::get)
}
