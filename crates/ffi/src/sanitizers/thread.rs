//! Tells ThreadSanitizer which thread is running, and whose code.
//!
//! It sees the library's calls to `memcpy` and `free`, but not the atomics that order them. So it is told
//! to ignore all accesses except while the program's code runs.
//!
//! Each Arachne thread is one of its *fibers*, which has a call stack of its own. A switch orders the
//! threads that share a set of thread-locals, as the worker really does.
//!
//! The functions that use a thread-local are never inlined, since the thread may move between calls.

use std::cell::{Cell, RefCell};
use std::ffi::{c_char, c_int, c_uint, c_void};
use std::ptr::{self, NonNull};

use super::ordering::{acquire, has_thread_sanitizer, release};
use crate::weak::weak;

weak! {
    static BEGIN_IGNORING = AnnotateIgnoreWritesBegin(*const c_char, c_int);
    static END_IGNORING = AnnotateIgnoreWritesEnd(*const c_char, c_int);
    static CURRENT_FIBER = __tsan_get_current_fiber() -> *mut c_void;
    static CREATE_FIBER = __tsan_create_fiber(c_uint) -> *mut c_void;
    static DESTROY_FIBER = __tsan_destroy_fiber(*mut c_void);
    static SWITCH_TO_FIBER = __tsan_switch_to_fiber(*mut c_void, c_uint);
}

/// A key that every thread releases whenever it calls the library.
static EVERY_THREAD: u64 = 0;

thread_local! {
    static IS_IGNORING: Cell<bool> = const { Cell::new(false) };
    /// The kernel thread's own fiber, while an Arachne thread's is current.
    static HOST: Cell<Option<NonNull<c_void>>> = const { Cell::new(None) };
    /// Fibers are costly to make. Reusing one on the same kernel thread implies no further order.
    static UNUSED: RefCell<Vec<Fiber>> = const { RefCell::new(Vec::new()) };
    static UNTIL_EXIT: IgnoreUntilExit = const { IgnoreUntilExit };
}

/// A fiber that is not current.
pub(super) struct Fiber(*mut c_void);

impl Drop for Fiber {
    fn drop(&mut self) {
        if let Some(destroy) = DESTROY_FIBER {
            // SAFETY: F5.
            unsafe { destroy(self.0) };
        }
    }
}

/// The sanitizer ends the process if a thread exits while it is being ignored.
struct IgnoreUntilExit;

impl Drop for IgnoreUntilExit {
    fn drop(&mut self) {
        set_ignoring(false);
    }
}

pub(super) fn ignore_until_exit() {
    if has_thread_sanitizer() {
        UNTIL_EXIT.with(|_| set_ignoring(true));
    }
}

/// Runs the library's code. `body` must not unwind.
#[inline(always)]
pub(crate) fn as_library<T>(body: impl FnOnce() -> T) -> T {
    with_ignoring(true, body)
}

/// Runs the program's code.
#[inline(always)]
pub(crate) fn as_program<T>(body: impl FnOnce() -> T) -> T {
    with_ignoring(false, body)
}

#[inline(always)]
fn with_ignoring<T>(ignores: bool, body: impl FnOnce() -> T) -> T {
    let before = has_thread_sanitizer().then(|| set_ignoring(ignores));
    (body(), before.map(set_ignoring)).0
}

/// Returns the previous setting.
#[cold]
#[inline(never)]
fn set_ignoring(ignores: bool) -> bool {
    let before = IS_IGNORING.replace(ignores);
    if before != ignores {
        release(ptr::from_ref(&EVERY_THREAD).addr());
        let annotate = if ignores { BEGIN_IGNORING } else { END_IGNORING };
        if let Some(annotate) = annotate {
            // SAFETY: F5.
            unsafe { annotate(c"arachne".as_ptr(), 0) };
        }
    }
    before
}

/// What follows happens after all that any thread did before its last call of the library.
pub(crate) fn acquire_all() {
    acquire(ptr::from_ref(&EVERY_THREAD).addr());
}

/// Gives a new thread a fiber, and starts to watch it.
#[inline(never)]
pub(super) fn begin() {
    if let Some(create) = CREATE_FIBER {
        // SAFETY: F5.
        resume(UNUSED.with_borrow_mut(Vec::pop).unwrap_or_else(|| Fiber(unsafe { create(0) })));
        set_ignoring(false);
    }
}

#[inline(never)]
pub(super) fn end() {
    if let Some(fiber) = suspend() {
        UNUSED.with_borrow_mut(|unused| unused.push(fiber));
    }
}

/// Returns the thread's fiber, unless it is before [`begin`] or after [`end`].
#[inline(never)]
pub(super) fn suspend() -> Option<Fiber> {
    let host = HOST.take()?;
    set_ignoring(false);
    let own = switch_to(host.as_ptr());
    // The host has been ignored all along.
    IS_IGNORING.set(true);
    own.map(Fiber)
}

#[inline(never)]
pub(super) fn resume(fiber: Fiber) {
    HOST.set(switch_to(std::mem::ManuallyDrop::new(fiber).0).and_then(NonNull::new));
    IS_IGNORING.set(false);
    set_ignoring(true);
}

/// Returns the fiber that was current.
fn switch_to(fiber: *mut c_void) -> Option<*mut c_void> {
    // SAFETY: F5; no other kernel thread has `fiber` as its current one.
    unsafe { Some((CURRENT_FIBER?(), SWITCH_TO_FIBER?(fiber, 0)).0) }
}
