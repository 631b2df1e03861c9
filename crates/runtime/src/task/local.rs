//! Spawning a future that is not `Send`.

use std::sync::Arc;

use arachne_policy::Priority;

use super::JoinHandle;
use crate::context::{self, Origin, Vacant, current};
use crate::ops::{ambient, hosting, spawn};
use crate::thread::RawJoinHandle;

/// Starts a task whose future need not be `Send`. It needs no `LocalSet`.
///
/// The task has its spawner's thread-locals. That of a thread, or of the body of `#[arachne::main]`, runs
/// whenever its spawner blocks or yields. It may outlive a thread, and is dropped when `main` returns. That of
/// a task or a light thread stays on the caller's worker. If the runtime shuts down while the task cannot be
/// run, its future is leaked, and not dropped elsewhere.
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
/// On any other OS thread, as in `block_on`, a blocking job or a task of tokio's. Also in a light thread that is
/// [movable](crate::Builder::movable), which could take a value that it shares with the task to another worker.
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
    let (host, origin) = (hosting::host(), Origin::caller());
    let fill = |vacant: Vacant, flags| {
        let flags = vacant.name_task(flags, name);
        // SAFETY: C10; the caller has its host's thread-locals, or is a task or a bound thread, with its worker's.
        #[allow(unsafe_code)]
        unsafe {
            vacant.local_task(flags, host.as_deref(), future)
        }
    };
    let joiner = if let Some(host) = &host {
        let (task, joiner) = fill(context::take_vacant(), spawn::local_task_flags(priority));
        origin.label(&task);
        hosting::add(host, task);
        joiner
    } else if let Some(place) = unfit_caller() {
        panic!("`spawn_local` cannot be called {place}; use `task::spawn`, or call it in a thread");
    } else {
        spawn::spawn_here(priority, origin, fill)
    };
    JoinHandle(RawJoinHandle::new(joiner))
}

/// Where the caller is, if that rules out a local task. A task may move, but only while it holds
/// nothing that is not `Send`.
fn unfit_caller() -> Option<&'static str> {
    let caller = current::get();
    if caller.is_kernel_thread() || ambient::runner_number().is_none() {
        #[cfg(feature = "tokio")]
        if tokio::task::try_id().is_some() {
            return Some("in a tokio task, which is off a worker");
        }
        Some("off a worker, as in `block_on`, a blocking job or an OS thread")
    } else if !caller.is_task() && caller.may_move() {
        Some("in a movable thread, which moves between workers")
    } else {
        None
    }
}
