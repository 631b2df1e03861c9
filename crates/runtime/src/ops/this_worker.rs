//! How a job finds the worker that it is running on.
//!
//! # Rule
//! **W1.** The thread word points to the worker's state only while that is alive. No user code runs
//! while the state is borrowed, so a borrow begins and ends on one kernel thread.

#![allow(unsafe_code)]

use std::cell::{RefCell, RefMut};
use std::ptr;

use super::local::WorkerLocal;
use crate::sys::thread_word::ThreadWord;

/// Makes the calling kernel thread a worker during `body`.
pub(crate) fn install<R>(local: &RefCell<WorkerLocal>, body: impl FnOnce() -> R) -> R {
    struct Uninstall;
    impl Drop for Uninstall {
        fn drop(&mut self) {
            ThreadWord::Worker.set(ptr::null::<()>());
        }
    }
    let _uninstall = Uninstall;
    ThreadWord::Worker.set(local);
    body()
}

/// The worker that the caller is running on, if any. Keep it only briefly (W1).
#[inline(always)]
pub(crate) fn borrow() -> Option<RefMut<'static, WorkerLocal>> {
    // SAFETY: W1.
    unsafe { ThreadWord::Worker.get::<RefCell<WorkerLocal>>().as_ref() }?.try_borrow_mut().ok()
}

#[inline(always)]
pub(crate) fn with_local<R>(access: impl FnOnce(Option<&mut WorkerLocal>) -> R) -> R {
    access(borrow().as_deref_mut())
}
