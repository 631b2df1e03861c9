//! Thread ids, and queries about the calling thread.

use std::ffi::c_int;
use std::ptr::NonNull;

use arachne::internal::{RawThread, runner_number};

use super::exit;
use crate::boundary::{Errno, Required, Result, or_else};

/// The library's record of a thread.
pub struct arachne_thread_context {
    _opaque: (),
}

/// Identifies a thread. It may be copied freely, needs no freeing, and stays safe to use after the
/// thread has ended. An id of all zeros identifies no thread.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct arachne_thread_id {
    pub context: *mut arachne_thread_context,
    pub generation: u32,
}

impl From<RawThread> for arachne_thread_id {
    #[inline(always)]
    fn from(thread: RawThread) -> arachne_thread_id {
        let (context, generation) = thread.into_parts();
        arachne_thread_id { context: context.as_ptr().cast(), generation }
    }
}

#[inline(always)]
pub(super) fn thread_of(id: Option<&arachne_thread_id>) -> Result<RawThread> {
    let id = id.required("the pointer to a thread's id")?;
    let context = NonNull::new(id.context).ok_or(Errno(libc::ESRCH))?;
    // SAFETY: F1; the library made the id.
    Ok(unsafe { RawThread::from_parts(context.cast(), id.generation) })
}

/// Returns the caller's id. A plain pthread has one too, by which it can be signalled but not
/// joined.
#[unsafe(no_mangle)]
pub extern "C" fn arachne_thread_self() -> arachne_thread_id {
    or_else(arachne_thread_id { context: std::ptr::null_mut(), generation: 0 }, || {
        let thread = RawThread::current();
        if runner_number().is_none() {
            exit::set(thread, exit::PTHREAD);
        }
        Ok(thread.into())
    })
}

/// As pthread_equal.
#[unsafe(no_mangle)]
pub extern "C" fn arachne_thread_equal(
    first: arachne_thread_id,
    second: arachne_thread_id,
) -> c_int {
    (first.context == second.context && first.generation == second.generation).into()
}

/// Returns the index of the kernel thread that the caller is running on, or -1 on a plain pthread.
/// Threads with one index never run at the same time.
///
/// Indexes count from 0, and are below the most cores that the program may hold, however often cores
/// come and go. An exclusive thread borrows one of those kernel threads. It gets a further one only if
/// no other would be left, if each holds a started thread, or if the program has made a delegate on a
/// shared core. So indexes are always below twice --maxNumCores, and below twice the number of CPUs.
/// With takeover on, every exclusive thread gets a further one, and spares have higher indexes still.
#[unsafe(no_mangle)]
pub extern "C" fn arachne_thread_getid() -> c_int {
    runner_number().map_or(-1, |number| number as c_int)
}

/// Returns the number of the core that the caller is running on. If workers are pinned, that is the
/// kernel's CPU number. It is -1 on a plain pthread, and while the caller's kernel thread has no
/// core.
#[unsafe(no_mangle)]
pub extern "C" fn arachne_current_core() -> c_int {
    or_else(-1, || Ok(arachne::current_core().map_or(-1, |core| core.number() as c_int)))
}

/// As pthread_getname_np, for the caller. A thread with no name gives "".
#[unsafe(no_mangle)]
pub unsafe extern "C" fn arachne_thread_getname(
    buffer: *mut std::ffi::c_char,
    size: usize,
) -> c_int {
    crate::boundary::error_number(|| {
        let thread = arachne::current();
        let name = [thread.name().unwrap_or_default().as_bytes(), &[0]].concat();
        let buffer = NonNull::new(buffer).required("the buffer for the name")?;
        if name.len() > size {
            return Err(Errno(libc::ERANGE));
        }
        // SAFETY: F1.
        unsafe { buffer.as_ptr().copy_from(name.as_ptr().cast(), name.len()) };
        Ok(())
    })
}
