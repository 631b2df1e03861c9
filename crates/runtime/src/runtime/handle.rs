//! Using a runtime from any thread.

use std::panic::{self, AssertUnwindSafe, RefUnwindSafe, UnwindSafe};
use std::sync::Arc;

use super::{Metrics, Runtime};
use crate::context::Origin;
use crate::inspect::Trace;
use crate::ops::wait::BlockingScope;
use crate::ops::{ambient, spawn};
use crate::sched::Scheduler;
use crate::unwind::explain;
use crate::{Builder, Error, Full, JoinHandle, task, thread};

/// A reference to a [`Runtime`] that any thread may clone and use.
///
/// A handle does not keep the runtime running. Work that is spawned after shutdown is cancelled at
/// once.
#[derive(Clone)]
pub struct Handle {
    pub(crate) scheduler: Arc<Scheduler>,
}

impl Handle {
    /// The runtime that the caller is running on.
    ///
    /// # Panics
    /// Outside a runtime.
    #[track_caller]
    pub fn current() -> Handle {
        let Ok(handle) = Handle::try_current() else { spawn::no_runtime() };
        handle
    }

    /// The runtime that the caller is running on.
    ///
    /// # Errors
    /// [`Error::NoRuntime`].
    pub fn try_current() -> Result<Handle, Error> {
        ambient::scheduler().map(|scheduler| Handle { scheduler }).ok_or(Error::NoRuntime)
    }

    /// As [`spawn`](crate::spawn), on this runtime.
    #[track_caller]
    pub fn spawn<F, T>(&self, f: F) -> JoinHandle<T>
    where
        F: FnOnce() -> T + Send + 'static,
        T: Send + 'static,
    {
        thread::spawn_on(Some(&self.scheduler), Origin::caller(), f)
    }

    /// As [`try_spawn`](crate::try_spawn), on this runtime.
    ///
    /// # Errors
    /// Returns the closure if there is no room for it.
    #[track_caller]
    pub fn try_spawn<F, T>(&self, f: F) -> Result<JoinHandle<T>, Full<F>>
    where
        F: FnOnce() -> T + Send + 'static,
        T: Send + 'static,
    {
        thread::try_spawn_on(Some(&self.scheduler), f)
    }

    /// As [`task::spawn`], on this runtime.
    #[track_caller]
    pub fn spawn_task<F>(&self, future: F) -> task::JoinHandle<F::Output>
    where
        F: Future + Send + 'static,
        F::Output: Send + 'static,
    {
        task::spawn_on(Some(&self.scheduler), future)
    }

    /// As [`spawn_blocking`](crate::spawn_blocking), on this runtime.
    #[track_caller]
    pub fn spawn_blocking<F, T>(&self, f: F) -> JoinHandle<T>
    where
        F: FnOnce() -> T + Send + 'static,
        T: Send + 'static,
    {
        thread::spawn_blocking_on(Arc::clone(&self.scheduler), f)
    }

    /// As [`wait`](crate::wait), with this as the current runtime. The future is polled by the
    /// calling thread, and what it spawns runs on the workers.
    ///
    /// # Panics
    /// Inside a task.
    #[track_caller]
    pub fn block_on<F: IntoFuture>(&self, future: F) -> F::Output {
        let blocking = BlockingScope::enter_or("block_on", "the `_async` form, `.await`,");
        let wait = AssertUnwindSafe(|| self.enter(|| thread::wait_as(blocking, future)));
        panic::catch_unwind(wait).unwrap_or_else(|payload| panic::resume_unwind(explain(payload)))
    }

    /// Calls `f` with this as the current runtime, so that a plain OS thread can use
    /// [`spawn`](crate::spawn), [`scope`](crate::scope) and the like.
    pub fn enter<T>(&self, f: impl FnOnce() -> T) -> T {
        ambient::enter(&self.scheduler, f)
    }

    /// A snapshot of the runtime's counters.
    #[track_caller]
    pub fn metrics(&self) -> Metrics {
        self.scheduler.assert_not_inherited();
        Metrics::of(&self.scheduler)
    }

    /// Starts to record every turn and every change of cores, or shares the recording that is
    /// already in progress. Each worker starts recording within microseconds, or when its current
    /// turn ends.
    #[track_caller]
    pub fn trace(&self) -> Trace {
        self.scheduler.assert_not_inherited();
        Trace::start(&self.scheduler)
    }
}

impl Builder {
    /// Starts the thread on the runtime that `handle` names. The handle comes first, where
    /// [a task's builder](task::Builder::spawn_on) takes it last.
    ///
    /// # Errors
    /// As [`spawn`](Self::spawn).
    #[track_caller]
    pub fn spawn_on<F, T>(self, handle: &Handle, f: F) -> Result<JoinHandle<T>, Error>
    where
        F: FnOnce() -> T + Send + 'static,
        T: Send + 'static,
    {
        self.spawn_with(Some(&handle.scheduler), f)
    }
}

impl task::Builder {
    /// Starts the task on the runtime of `handle`. The handle comes last, as in tokio, where
    /// [a thread's builder](Builder::spawn_on) takes it first.
    ///
    /// # Errors
    /// As [`spawn`](Self::spawn).
    #[track_caller]
    pub fn spawn_on<F>(
        self,
        future: F,
        handle: &Handle,
    ) -> Result<task::JoinHandle<F::Output>, Error>
    where
        F: Future<Output: Send + 'static> + Send + 'static,
    {
        self.spawn_with(Some(&handle.scheduler), future)
    }
}

debug_as!(Handle);

// Panics in user code are caught before they can unwind through the runtime's own state, so that
// state stays consistent.
impl UnwindSafe for Handle {}
impl RefUnwindSafe for Handle {}
impl UnwindSafe for Runtime {}
impl RefUnwindSafe for Runtime {}
