//! Thread-local pointers that are safe to use on both sides of a switch.
//!
//! The compiler assumes that a function stays on one kernel thread, and keeps the address of a
//! `thread_local!` across calls. A movable thread would then use its last worker's. The words here
//! are found afresh at each use, on x86-64 in one instruction, even from a shared library.

use std::ptr;

use super::arch::{load_thread_word, store_thread_word, thread_pointer};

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
        ptr::with_exposed_provenance(match self {
            ThreadWord::Fiber => load_thread_word::<0>(),
            ThreadWord::Context => load_thread_word::<1>(),
            ThreadWord::Worker => load_thread_word::<2>(),
            ThreadWord::Budget => load_thread_word::<3>(),
        })
    }

    #[inline(always)]
    pub(crate) fn set<T>(self, pointer: *const T) {
        // The compiler cannot see the word, so it must be told that the pointer has escaped.
        let word = pointer.expose_provenance();
        match self {
            ThreadWord::Fiber => store_thread_word::<0>(word),
            ThreadWord::Context => store_thread_word::<1>(word),
            ThreadWord::Worker => store_thread_word::<2>(word),
            ThreadWord::Budget => store_thread_word::<3>(word),
        }
    }
}

/// Differs between any two kernel threads that are alive, and is never zero.
#[inline(always)]
pub(crate) fn kernel_thread_key() -> usize {
    thread_pointer()
}
