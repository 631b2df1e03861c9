//! Keeps the panics of user code out of the scheduler.

use std::any::Any;
use std::io::{self, Write};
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

/// Call it with the payload of a thread's or task's panic. If that is tokio's complaint that it has no
/// runtime, this says which setting gives it one.
#[cold]
#[inline(never)]
pub(crate) fn explain(mut payload: Box<dyn Any + Send>) -> Box<dyn Any + Send> {
    const COMPLAINT: &str = "must be called from the context of a Tokio 1.x runtime";
    const ADVICE: &str = "under Arachne, tokio's calls need `Runtime::builder().tokio(true)`, and \
                          the feature `tokio` of arachne-runtime";
    if let Some(text) = payload.downcast_mut::<String>().filter(|text| text.ends_with(COMPLAINT)) {
        // The panic hook has printed the complaint, and the payload may never be looked at.
        let _ = writeln!(io::stderr(), "note: {ADVICE}");
        *text = format!("{text}; {ADVICE}");
    }
    payload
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
