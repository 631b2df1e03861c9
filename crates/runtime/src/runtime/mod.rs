//! A runtime's life: building it, using it from outside, and shutting it down.

mod arbitration;
mod builder;
mod export;
mod handle;
mod histogram;
mod limits;
mod metrics;
mod report;
mod shutdown;
#[cfg(feature = "tokio")]
pub(crate) mod tokio;

use std::fmt;
use std::time::Duration;

pub use arbitration::UseArbiter;
pub use builder::RuntimeBuilder;
pub use handle::Handle;
pub use histogram::Histogram;
pub use metrics::{Metrics, WorkerMetrics};
use shutdown::{MayBlock, RuntimeThreads, WaitUntil};

use crate::{Error, JoinHandle, task, thread};

const WAIT_ON_DROP: WaitUntil = WaitUntil::Quiet(Duration::from_secs(1));

/// Runs `f` as a thread on a runtime with the default settings, and shuts that down afterwards.
///
/// # Panics
/// If `f` does, or if the runtime cannot be built, as when `ARACHNE_MAX_CORES` is not a number.
#[track_caller]
pub fn run<F, T>(f: F) -> T
where
    F: FnOnce() -> T + Send,
    T: Send,
{
    let runtime = Runtime::builder().build_or_panic();
    let result = runtime.run(f);
    runtime.shut_down_and_wait();
    result
}

/// A set of workers and the cores that they hold. A process may have several.
///
/// # Shutdown
/// Dropping it cancels its tasks, its unstarted threads and its queued blocking jobs, whose joiners
/// get an error. Started threads and blocking jobs go on while they can run, for up to a second. A
/// thread that is still unfinished then, or is blocked, is *abandoned*: it never runs again, its
/// joiner gets an error, and its stack and its thread-locals are kept until the process
/// exits, because other threads may hold borrows of them. It also keeps its locks, and its place in
/// the queue of any lock or channel, where it holds up those behind it. Join the threads that
/// matter first, or use [`shutdown_timeout`](Self::shutdown_timeout).
///
/// Whatever is cancelled or abandoned is logged as a `tracing` warning, with its spawn site. What the
/// workers have yet to reach when time runs out is only counted. On a worker of any runtime, a drop starts
/// the shutdown and returns at once, so that it holds up no other work.
///
/// Nothing can stop a thread that does not yield. It runs on without a core. Started threads that
/// were queued behind it on the same worker are abandoned, and their joiners get their error, only
/// once it does yield.
pub struct Runtime {
    handle: Handle,
    /// `None` once shut down.
    threads: Option<RuntimeThreads>,
}

impl Runtime {
    /// A runtime with the default settings.
    ///
    /// # Errors
    /// As [`RuntimeBuilder::build`].
    pub fn new() -> Result<Runtime, Error> {
        Runtime::builder().build()
    }

    /// Settings for a new runtime.
    pub fn builder() -> RuntimeBuilder {
        RuntimeBuilder::default()
    }

    /// A handle by which other threads can spawn here.
    pub fn handle(&self) -> Handle {
        self.handle.clone()
    }

    /// Runs `f` as a thread, and blocks until it ends. It may borrow from the caller.
    ///
    /// # Panics
    /// If `f` does, or inside a task.
    #[track_caller]
    pub fn run<F, T>(&self, f: F) -> T
    where
        F: FnOnce() -> T + Send,
        T: Send,
    {
        thread::run_on(&self.handle.scheduler, f)
    }

    /// See [`Handle::block_on`].
    #[track_caller]
    pub fn block_on<F: IntoFuture>(&self, future: F) -> F::Output {
        self.handle.block_on(future)
    }

    /// See [`Handle::spawn`].
    #[track_caller]
    pub fn spawn<F, T>(&self, f: F) -> JoinHandle<T>
    where
        F: FnOnce() -> T + Send + 'static,
        T: Send + 'static,
    {
        self.handle.spawn(f)
    }

    /// See [`Handle::spawn_task`].
    #[track_caller]
    pub fn spawn_task<F>(&self, future: F) -> task::JoinHandle<F::Output>
    where
        F: Future + Send + 'static,
        F::Output: Send + 'static,
    {
        self.handle.spawn_task(future)
    }

    /// See [`Handle::spawn_blocking`].
    #[track_caller]
    pub fn spawn_blocking<F, T>(&self, f: F) -> JoinHandle<T>
    where
        F: FnOnce() -> T + Send + 'static,
        T: Send + 'static,
    {
        self.handle.spawn_blocking(f)
    }

    /// See [`Handle::metrics`].
    pub fn metrics(&self) -> Metrics {
        self.handle.metrics()
    }

    /// Shuts down as a drop does, but gives started threads and blocking jobs `timeout` to finish,
    /// whether they are running or blocked. It returns by then, and the cores go back, even if
    /// some never yield. Inside a task, or on this same runtime, it returns at once.
    pub fn shutdown_timeout(mut self, timeout: Duration) {
        self.shut_down(WaitUntil::Finished(timeout), MayBlock::Yes);
    }

    /// As a drop, for a call that may block.
    pub(crate) fn shut_down_and_wait(mut self) {
        self.shut_down(WAIT_ON_DROP, MayBlock::Yes);
    }

    /// As the end of `#[tokio::main]`.
    pub(crate) fn shut_down_after_main(mut self) {
        if !self.handle.scheduler.process.is_ancestor() {
            self.handle.scheduler.blocking_pool.finish_all();
        }
        self.shut_down(WAIT_ON_DROP, MayBlock::Yes);
    }

    fn shut_down(&mut self, until: WaitUntil, may_block: MayBlock) {
        if let Some(threads) = self.threads.take() {
            threads.shut_down(until, may_block);
        }
    }
}

impl Drop for Runtime {
    fn drop(&mut self) {
        self.shut_down(WAIT_ON_DROP, MayBlock::No);
    }
}

impl fmt::Debug for Runtime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Runtime");
        if !self.handle.scheduler.process.is_ancestor() {
            fields.field("cores", &self.metrics().cores());
        }
        fields.finish_non_exhaustive()
    }
}
