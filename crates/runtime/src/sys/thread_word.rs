//! Thread-local pointers that are safe to use on both sides of a stack switch.
//!
//! The compiler assumes that a function stays on one kernel thread, and reuses the address of a
//! `thread_local!` across calls. A movable thread that resumed on another worker would then use the
//! previous worker's variable. The words here are located again at each use. On x86-64 that takes
//! one instruction, even from a shared library.

use std::ptr;

use super::arch::{load_thread_word, store_thread_word, thread_pointer};

/// Names one of the five thread-local words. Each is null until it is set.
#[derive(Clone, Copy)]
pub(crate) enum ThreadWord {
    /// The fiber that is running, for `stack::fiber`.
    Fiber,
    /// The thread or task that is running, for `context::current`.
    Context,
    /// The runner that this kernel thread is, for `worker::current`.
    Runner,
    /// The donor that these thread-locals belong to, for `sys::donor`.
    Donor,
    /// A count, for `sys::preemptible`.
    Preemptible,
}

impl ThreadWord {
    #[inline(always)]
    pub(crate) fn get<T>(self) -> *const T {
        ptr::with_exposed_provenance(match self {
            ThreadWord::Fiber => load_thread_word::<0>(),
            ThreadWord::Context => load_thread_word::<1>(),
            ThreadWord::Runner => load_thread_word::<2>(),
            ThreadWord::Donor => load_thread_word::<3>(),
            ThreadWord::Preemptible => load_thread_word::<4>(),
        })
    }

    #[inline(always)]
    pub(crate) fn set<T>(self, pointer: *const T) {
        // The word is written by assembly that the compiler takes to touch no memory, so it must be
        // told that the pointer has escaped.
        let word = pointer.expose_provenance();
        match self {
            ThreadWord::Fiber => store_thread_word::<0>(word),
            ThreadWord::Context => store_thread_word::<1>(word),
            ThreadWord::Runner => store_thread_word::<2>(word),
            ThreadWord::Donor => store_thread_word::<3>(word),
            ThreadWord::Preemptible => store_thread_word::<4>(word),
        }
    }
}

/// The words that tell running work where it is. They go with it to other thread-locals.
#[derive(Clone, Copy)]
pub(super) struct Place([*const (); 2]);

impl ThreadWord {
    #[inline(always)]
    pub(super) fn place() -> Place {
        Place([ThreadWord::Context.get(), ThreadWord::Runner.get()])
    }

    pub(super) fn leave_place() {
        Place([ptr::null(); 2]).set();
    }

    pub(super) fn clear_all() {
        ThreadWord::leave_place();
        ThreadWord::Donor.set(ptr::null::<()>());
    }
}

impl Place {
    #[inline(always)]
    pub(super) fn set(self) {
        ThreadWord::Context.set(self.0[0]);
        ThreadWord::Runner.set(self.0[1]);
    }
}

/// Identifies the calling kernel thread, or for an independent thread, its donor.
/// No two live threads share a key, and none is zero.
#[inline(always)]
pub(crate) fn kernel_thread_key() -> usize {
    thread_pointer()
}
