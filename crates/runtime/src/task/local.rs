//! Spawning a future that is not `Send`.

use std::sync::Arc;

use arachne_policy::Priority;

use super::JoinHandle;
use crate::context::{Origin, current};
use crate::ops::{ambient, spawn};
use crate::sys::donor;
use crate::thread::RawJoinHandle;

/// Starts a task that stays on the caller's worker, so its future need not be `Send`. It needs no
/// `LocalSet`.
///
/// Like a started thread, it waits out any long turn on that worker. If the worker is stuck when the
/// runtime shuts down, the future is leaked, and not dropped elsewhere.
///
/// ```
/// use std::{cell::Cell, rc::Rc};
///
/// let count = arachne::run(|| {
///     let count = Rc::new(Cell::new(0));
///     let shared = Rc::clone(&count);
///     arachne::wait(arachne::task::spawn_local(async move { shared.set(1) })).unwrap();
///     count.get()
/// });
/// assert_eq!(count, 1);
/// ```
///
/// # Panics
/// Off a worker, as in `block_on`, a blocking job or a task of tokio's. Also in an
/// [independent](crate::Builder::independent) or [movable](crate::Builder::movable) thread, which could
/// take a value that it shares with the task to another worker.
#[track_caller]
pub fn spawn_local<F: Future<Output: 'static> + 'static>(future: F) -> JoinHandle<F::Output> {
    spawn_local_with(None, None, future)
}

#[track_caller]
pub(super) fn spawn_local_with<F: Future<Output: 'static> + 'static>(
    name: Option<Arc<String>>,
    priority: Option<Priority>,
    future: F,
) -> JoinHandle<F::Output> {
    if let Some(place) = unfit_caller() {
        panic!("`spawn_local` cannot be called {place}; use `task::spawn`, or call it in a thread");
    }
    let joiner = spawn::spawn_here(priority, Origin::caller(), |vacant, flags| {
        let flags = vacant.name_task(flags, name);
        // SAFETY: C10; the caller is a task or a bound thread, with its worker's thread-locals.
        #[allow(unsafe_code)]
        unsafe {
            vacant.local_task(flags, future)
        }
    });
    JoinHandle(RawJoinHandle::new(joiner))
}

/// Where the caller is, if that rules out a local task. A task may move, but only while it holds
/// nothing that is not `Send`.
fn unfit_caller() -> Option<&'static str> {
    let caller = current::get();
    if caller.is_kernel_thread() || ambient::worker_number().is_none() {
        #[cfg(feature = "tokio")]
        if tokio::task::try_id().is_some() {
            return Some("in a tokio task, which is off a worker");
        }
        Some("off a worker, as in `block_on`, a blocking job or an OS thread")
    } else if donor::is_lent() {
        Some("in an independent thread, which moves between workers")
    } else if !caller.is_task() && caller.may_move() {
        Some("in a movable thread, which moves between workers")
    } else {
        None
    }
}
