//! Thread-local pointers that are safe to use on both sides of a switch.
//!
//! The compiler assumes that a function stays on one kernel thread, and keeps the address of a
//! `thread_local!` across calls. A movable thread would then use its last worker's. The addresses
//! here are worked out afresh at each use, in two instructions, even from a shared library.

use super::arch::thread_words;

/// Each is null until set, and belongs to the module that it names.
#[derive(Clone, Copy)]
pub(crate) enum ThreadWord {
    Fiber,
    Context,
    Worker,
    /// A count, and not a pointer.
    Budget,
}

impl ThreadWord {
    #[inline(always)]
    pub(crate) fn get<T>(self) -> *const T {
        // SAFETY: K5.
        unsafe { thread_words().add(self as usize).read().cast() }
    }

    #[inline(always)]
    pub(crate) fn set<T>(self, pointer: *const T) {
        // SAFETY: as in `get`.
        unsafe { thread_words().add(self as usize).write(pointer.cast()) }
    }
}

/// Differs between any two kernel threads that are alive, and is never zero.
#[inline(always)]
pub(crate) fn kernel_thread_key() -> usize {
    thread_words().addr()
}
