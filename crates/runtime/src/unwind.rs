//! Keeps the panics of user code out of the scheduler.

use std::mem;
use std::panic::{self, AssertUnwindSafe};

/// Runs a destructor, a waker or the like, whose panic has nobody to go to. The panic hook has
/// reported it by the time that it is caught here.
#[inline]
pub(crate) fn contain(user_code: impl FnOnce()) {
    if let Err(payload) = panic::catch_unwind(AssertUnwindSafe(user_code)) {
        discard(payload);
    }
}

#[cold]
fn discard(payload: Box<dyn Send>) {
    tracing::error!("a destructor or waker panicked inside the runtime");
    // The payload's destructor is user code too, and so on without end.
    if let Err(second) = panic::catch_unwind(AssertUnwindSafe(|| drop(payload))) {
        mem::forget(second);
    }
}
