//! `Waker`s for contexts. They hold no count, so to clone or drop one costs nothing.

#![allow(unsafe_code)]

use std::task::{RawWaker, RawWakerVTable, Waker};

use super::wake::{schedule, send_token};
use crate::context::{ContextId, Tokens};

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

const fn vtable<const IS_NOTIFY: bool>() -> RawWakerVTable {
    RawWakerVTable::new(clone::<IS_NOTIFY>, wake::<IS_NOTIFY>, wake::<IS_NOTIFY>, drop)
}

fn clone<const IS_NOTIFY: bool>(word: *const ()) -> RawWaker {
    RawWaker::new(word, if IS_NOTIFY { &NOTIFY } else { &WAKE })
}

unsafe fn wake<const IS_NOTIFY: bool>(word: *const ()) {
    let token = if IS_NOTIFY { Tokens::NOTIFY } else { Tokens::WAKE };
    // SAFETY: C1; only the functions above pair a word with these tables.
    unsafe {
        if !ContextId::route_of_word(word).is_some_and(|(id, home)| send_token(id, home, token)) {
            schedule(ContextId::wake_word(word, token));
        }
    }
}
