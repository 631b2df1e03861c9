//! Keeps the panics of user code out of the scheduler.

use std::mem;
use std::panic::{self, AssertUnwindSafe};

/// Runs user code whose panic has no caller to propagate to, such as a destructor or a waker, and
/// discards any panic. The panic hook has already reported the panic when it is caught here.
#[inline]
pub(crate) fn contain(user_code: impl FnOnce()) {
    if let Err(payload) = panic::catch_unwind(AssertUnwindSafe(user_code)) {
        discard(payload);
    }
}

#[cold]
fn discard(payload: Box<dyn Send>) {
    tracing::error!("a destructor or waker panicked inside the runtime");
    // The payload's destructor is user code too, and may panic with another such payload. Leak that
    // second payload, to end the chain.
    if let Err(second) = panic::catch_unwind(AssertUnwindSafe(|| drop(payload))) {
        mem::forget(second);
    }
}
