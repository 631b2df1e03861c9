//! Tasks: futures that run on the same workers as threads.
//!
//! A task has no stack of its own, so it is smaller than a thread, and it may move between workers
//! whenever it is pending. It must not block: a blocking call panics inside a task, with a message
//! that names the async form.
//!
//! ```
//! let total = arachne::run(|| {
//!     let task = arachne::task::spawn(async {
//!         let thread = arachne::spawn(|| 40);
//!         thread.await.unwrap() + 2
//!     });
//!     arachne::wait(task).unwrap()
//! });
//! assert_eq!(total, 42);
//! ```

mod builder;
mod join;
mod join_set;
mod local;
mod scoped;

use std::future;
use std::sync::Arc;
use std::task::Poll;

pub use builder::Builder;
pub use join::{AbortHandle, JoinError, JoinHandle};
pub use join_set::JoinSet;
pub use local::spawn_local;
pub use scoped::{AccessError, LocalKey, Scoped};

use crate::context::Origin;
use crate::ops::budget;
use crate::ops::spawn::{SpawnOptions, is_bulky, spawn_plain};
use crate::sched::Scheduler;
use crate::thread::RawJoinHandle;

/// Starts a task on the current runtime. A future of up to 40 bytes needs no allocation.
///
/// # Panics
/// Outside a runtime.
#[inline]
#[track_caller]
pub fn spawn<F>(future: F) -> JoinHandle<F::Output>
where
    F: Future + Send + 'static,
    F::Output: Send + 'static,
{
    spawn_on(None, future)
}

#[inline(always)]
#[track_caller]
pub(crate) fn spawn_on<F>(runtime: Option<&Arc<Scheduler>>, future: F) -> JoinHandle<F::Output>
where
    F: Future + Send + 'static,
    F::Output: Send + 'static,
{
    let (options, origin) = (SpawnOptions::task(), Origin::caller());
    JoinHandle(RawJoinHandle::new(if const { is_bulky::<F>() } {
        spawn_plain(runtime, options, origin, Box::pin(future), |it, to| {
            to.vacant.task(to.flags, it)
        })
    } else {
        spawn_plain(runtime, options, origin, future, |it, to| to.vacant.task(to.flags, it))
    }))
}

/// Yields, so that the other runnable work on this worker runs first.
pub async fn yield_now() {
    let mut has_yielded = false;
    future::poll_fn(|cx| {
        if std::mem::replace(&mut has_yielded, true) {
            return Poll::Ready(());
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}

/// [`checkpoint`](crate::checkpoint) as a future.
pub async fn checkpoint() {
    if budget::has_turn_run_long() {
        yield_now().await;
    }
}
