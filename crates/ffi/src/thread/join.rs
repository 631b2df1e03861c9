//! Joining and detaching threads.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;

use arachne::JoinHandle;
use arachne::internal::{RawThread, join_in_place};

use super::exit::{self, CLAIMED, ENDED, JOINABLE, PTHREAD};
use super::id::{arachne_thread_id, thread_of};
use crate::boundary::{
    CANCELLED, Errno, INVALID, Opaque, Result, cancellable, error_number, invalid, misuse, or_else,
    to_the_end,
};
use crate::runtime::{FORKED, not_running};
use crate::sanitizers::{self, Event};

const STOPPED_FIRST: Errno = Errno(libc::ESHUTDOWN);

/// Waits until the thread has ended. If it already has, however long ago, this returns at once. Any
/// number of threads may wait for the same one. For a joinable thread this counts as the join, and
/// discards the result.
///
/// If it cannot wait, it returns and sets errno: ESRCH for an id of zeros, EDEADLK for the caller's
/// own, EINVAL for a pthread's, and ESHUTDOWN if the runtime stopped before the thread had ended.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn arachne_thread_join(id: *mut arachne_thread_id) {
    or_else((), || {
        // SAFETY: F1.
        let thread = other_thread(unsafe { id.as_ref() })?;
        match claim(thread) {
            Ok(mut handle) => {
                to_the_end(|| join_in_place(&mut handle)).map(drop).map_err(|_| STOPPED_FIRST)
            }
            Err(_) if exit::flags(thread).is_some_and(|flags| flags & PTHREAD != 0) => {
                Err(invalid("the id is that of a pthread, which only pthread_join can wait for"))
            }
            Err(_) => to_the_end(|| exit::wait(thread)).then_some(()).ok_or(STOPPED_FIRST),
        }
        .map(|()| sanitizers::acquire(Event::End.of(thread)))
    });
}

/// As pthread_join, for a joinable thread of arachne_thread_spawn(). `result` may be NULL.
///
/// Errors: ESRCH if the thread has ended and has no result left, EINVAL if it is running but is not
/// joinable, EDEADLK if it is the caller, and ESHUTDOWN if the runtime stopped before it had ended.
/// After ECANCELED the thread is still joinable.
#[unsafe(no_mangle)]
pub extern "C" fn arachne_thread_join_result(
    id: Option<&arachne_thread_id>,
    result: Option<&mut MaybeUninit<*mut c_void>>,
) -> c_int {
    error_number(|| {
        let thread = other_thread(id)?;
        let mut handle = claim(thread)?;
        let Ok(joined) = cancellable(|| join_in_place(&mut handle)) else {
            std::mem::forget(handle);
            exit::unclaim(thread);
            return Err(CANCELLED);
        };
        let value = joined.map_err(|_| STOPPED_FIRST)?;
        sanitizers::acquire(Event::End.of(thread));
        result.map(|result| result.write(value.get()));
        Ok(())
    })
}

/// As pthread_detach. Errors are ESRCH and EINVAL, as for arachne_thread_join_result().
#[unsafe(no_mangle)]
pub extern "C" fn arachne_thread_detach(id: Option<&arachne_thread_id>) -> c_int {
    error_number(|| claim(thread_of(id)?).map(drop))
}

/// Resolves the id of a thread to wait for. Fails where the wait could never end: for the caller's
/// own id, and for a thread of the parent process.
fn other_thread(id: Option<&arachne_thread_id>) -> Result<RawThread> {
    match thread_of(id)? {
        thread if thread.is_inherited() => Err(not_running(FORKED)),
        thread if thread == RawThread::current() => {
            Err(misuse(libc::EDEADLK, "a thread cannot join itself"))
        }
        thread => Ok(thread),
    }
}

/// Takes a joinable thread's `JoinHandle`, which only the first caller gets. Others get `EINVAL`
/// while the thread runs, and `ESRCH` once it has ended.
fn claim(thread: RawThread) -> Result<JoinHandle<Opaque>> {
    let seen = exit::flags(thread);
    let is_joinable = seen.is_some_and(|flags| flags & JOINABLE != 0);
    match if is_joinable { exit::set(thread, CLAIMED) } else { seen.map(|flags| flags | CLAIMED) } {
        // SAFETY: F4; `arachne_thread_spawn` forgets the handle of a joinable thread, and this call
        // was the one to set `CLAIMED`.
        Some(flags) if flags & CLAIMED == 0 => Ok(unsafe { thread.into_join_handle() }),
        Some(flags) if flags & ENDED == 0 => Err(INVALID),
        _ => Err(Errno(libc::ESRCH)),
    }
}
