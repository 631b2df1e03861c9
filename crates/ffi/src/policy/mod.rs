//! Which policy the runtime has: the default one, with thresholds that may change, or one written
//! in C.

mod custom;
mod plan;
mod tuning;

use std::ffi::c_int;
use std::ptr::NonNull;
use std::sync::Mutex;

use arachne::RuntimeBuilder;
use custom::{Custom, arachne_policy};

use crate::boundary::{Errno, INVALID, lock, status};

enum Choice {
    Default,
    Custom(Custom),
    /// The runtime has started.
    Closed,
}

static CHOICE: Mutex<Choice> = Mutex::new(Choice::Default);

/// Replaces the default policy, or with NULL restores it. `size` is the sizeof of `*policy`, which
/// is copied. Errors: EALREADY after arachne_init() has succeeded.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn arachne_set_policy(policy: *const arachne_policy, size: usize) -> c_int {
    status(|| {
        let mut choice = lock(&CHOICE);
        *choice = match NonNull::new(policy.cast_mut()) {
            _ if matches!(*choice, Choice::Closed) => return Err(Errno(libc::EALREADY)),
            // SAFETY: F1.
            Some(policy) => Choice::Custom(unsafe { Custom::copy(policy, size) }.ok_or(INVALID)?),
            None => Choice::Default,
        };
        Ok(())
    })
}

pub(crate) fn choose(builder: RuntimeBuilder, ignores_load: bool) -> RuntimeBuilder {
    match *lock(&CHOICE) {
        Choice::Custom(custom) => builder.policy(custom),
        _ => builder.policy(tuning::Tuned::new(ignores_load)),
    }
}

pub(crate) fn close_choice() {
    *lock(&CHOICE) = Choice::Closed;
}
