//! Whether a signal handler may suspend the running thread at its present instruction.
//!
//! The answer is a count in the thread's own thread-locals, so it moves with the thread. Only the thread writes it, and
//! only its own handler reads it, so compiler fences order it.

use std::marker::PhantomData;
use std::ptr;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::compiler_fence;

use super::thread_word::ThreadWord;

#[inline(always)]
fn count() -> isize {
    ThreadWord::Preemptible.get::<()>().addr() as isize
}

#[inline(always)]
fn set_count(count: isize) {
    compiler_fence(SeqCst);
    ThreadWord::Preemptible.set(ptr::without_provenance::<()>(count as usize));
    compiler_fence(SeqCst);
}

/// A thread is preemptible from the start of its closure to the end, except under a [`NoPreemption`].
#[inline(always)]
pub(crate) fn set(is_preemptible: bool) {
    set_count(is_preemptible.into());
}

pub(crate) fn get() -> bool {
    count() > 0
}

/// Keeps the calling thread from being preempted while it lives.
pub(crate) struct NoPreemption(PhantomData<*const ()>);

impl NoPreemption {
    #[inline(always)]
    pub(crate) fn begin() -> NoPreemption {
        set_count(count().wrapping_sub(1));
        NoPreemption(PhantomData)
    }
}

impl Drop for NoPreemption {
    #[inline(always)]
    fn drop(&mut self) {
        set_count(count().wrapping_add(1));
    }
}
