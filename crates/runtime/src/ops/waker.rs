//! `Waker`s for contexts. They hold no count, so to clone or drop one costs nothing.

#![allow(unsafe_code)]

use std::ptr::NonNull;
use std::task::{RawWaker, RawWakerVTable, Waker};

use super::wake::{schedule, send_reason};
use crate::context::{ContextId, WakeReasons};

static WAKE: RawWakerVTable = vtable::<false>();
static NOTIFY: RawWakerVTable = vtable::<true>();

/// For a future that a task, or a thread in `wait`, is polling.
#[inline]
pub(crate) fn for_future(id: ContextId) -> Waker {
    // SAFETY: C1; the word stays valid for ever, on any thread.
    unsafe { Waker::new(id.to_word(), &WAKE) }
}

/// For one of the runtime's own waits.
#[inline]
pub(crate) fn for_notify(id: ContextId) -> Waker {
    // SAFETY: C1; the word stays valid for ever, on any thread.
    unsafe { Waker::new(id.to_word(), &NOTIFY) }
}

/// What [`for_notify`] makes, in one word whose two lowest bits are clear.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct ThreadWaker(NonNull<()>);

// SAFETY: C1; the word stays valid for ever, on any thread.
unsafe impl Send for ThreadWaker {}

impl ThreadWaker {
    #[cfg(not(all(test, loom)))]
    #[inline(always)]
    pub(super) fn of(id: ContextId) -> ThreadWaker {
        ThreadWaker(NonNull::new(id.to_word().cast_mut()).expect("a context has an address"))
    }

    #[inline(always)]
    pub(crate) fn into_raw(self) -> NonNull<()> {
        self.0
    }

    /// # Safety
    /// `raw` came from [`into_raw`](Self::into_raw).
    #[inline(always)]
    pub(crate) unsafe fn from_raw(raw: NonNull<()>) -> ThreadWaker {
        ThreadWaker(raw)
    }

    #[cfg(not(all(test, loom)))]
    #[inline(always)]
    pub(crate) fn wake(self) {
        // SAFETY: C1; the word came from a `ContextId`.
        unsafe { wake::<true>(self.0.as_ptr()) }
    }
}

/// A model has no workers, so there the word points to any waker.
#[cfg(all(test, loom))]
impl ThreadWaker {
    pub(super) fn of(id: ContextId) -> ThreadWaker {
        ThreadWaker::modelled(Box::leak(Box::new(for_notify(id))))
    }

    pub(crate) fn modelled(waker: &'static Waker) -> ThreadWaker {
        ThreadWaker(NonNull::from(waker).cast())
    }

    pub(crate) fn wake(self) {
        // SAFETY: C1 holds for what `modelled` was given, and a model makes no other kind.
        unsafe { self.0.cast::<Waker>().as_ref() }.wake_by_ref();
    }
}

const fn vtable<const IS_NOTIFY: bool>() -> RawWakerVTable {
    RawWakerVTable::new(clone::<IS_NOTIFY>, wake::<IS_NOTIFY>, wake::<IS_NOTIFY>, drop)
}

fn clone<const IS_NOTIFY: bool>(word: *const ()) -> RawWaker {
    RawWaker::new(word, if IS_NOTIFY { &NOTIFY } else { &WAKE })
}

unsafe fn wake<const IS_NOTIFY: bool>(word: *const ()) {
    let reason = if IS_NOTIFY { WakeReasons::NOTIFY } else { WakeReasons::WAKE };
    // SAFETY: C1; only the functions above pair a word with these tables.
    unsafe {
        if !ContextId::route_of_word(word)
            .is_some_and(|(id, worker_id)| send_reason(id, worker_id, reason))
        {
            schedule(ContextId::wake_word(word, reason));
        }
    }
}
