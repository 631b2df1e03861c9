//! Calls that block in the kernel, made on OS threads outside the workers.

use std::any::Any;
use std::sync::Arc;
use std::{io, panic};

use super::{JoinHandle, RawJoinHandle, scope};
use crate::Error;
use crate::context::{self, Origin, ThreadOptions, current};
use crate::ops::wait::BlockingScope;
use crate::ops::{ambient, interrupt, request, spawn};
use crate::sched::{BlockingPool, Scheduler};
use crate::sys::fork::PerProcess;
use crate::sys::threads;

/// Runs `f` on an OS thread outside the workers, where it may block in the kernel. It sees the caller's
/// `tracing` span and [`task_local!`](crate::task_local) values.
///
/// The pool has at most [`max_blocking_threads`](crate::RuntimeBuilder::max_blocking_threads)
/// threads. While they are all busy, further jobs wait in a queue. If it has none and cannot start
/// one, the join fails with an [`Error`] that names the limit.
///
/// # Panics
/// Outside a runtime.
#[track_caller]
pub fn spawn_blocking<F, T>(f: F) -> JoinHandle<T>
where
    F: FnOnce() -> T + Send + 'static,
    T: Send + 'static,
{
    let Some(scheduler) = ambient::scheduler() else { spawn::no_runtime() };
    spawn_blocking_on(scheduler, f)
}

#[track_caller]
pub(crate) fn spawn_blocking_on<T: Send + 'static>(
    scheduler: Arc<Scheduler>,
    f: impl FnOnce() -> T + Send + 'static,
) -> JoinHandle<T> {
    scheduler.assert_not_inherited();
    let pool = Arc::clone(&scheduler.blocking_pool);
    let f = request::carry(f);
    submit(&pool, move || ambient::enter(&scheduler, f))
}

#[track_caller]
fn submit<T: Send + 'static>(
    pool: &Arc<BlockingPool>,
    job: impl FnOnce() -> T + Send + 'static,
) -> JoinHandle<T> {
    let (runnable, joiner) =
        context::take_vacant().thread(current::priority(), ThreadOptions::default(), job);
    pool.submit(runnable, Origin::caller());
    JoinHandle(RawJoinHandle::new(joiner))
}

/// As [`spawn_blocking`] followed by a join, so the closure may borrow. If the caller is not on a
/// worker, its runtime is shutting down, or no OS thread can be started, the closure runs on the calling thread.
///
/// If the caller is cancelled, so is `f`. That cannot end a wait in the kernel, so the caller still
/// waits for `f`, and gets its result.
///
/// ```
/// let mut text = String::new();
/// arachne::run(|| {
///     arachne::run_blocking(|| text = std::fs::read_to_string("/proc/version").unwrap())
/// });
/// assert!(text.starts_with("Linux"));
/// ```
///
/// # Panics
/// If `f` panics, or if this is called inside a task.
#[track_caller]
pub fn run_blocking<T: Send>(f: impl FnOnce() -> T + Send) -> T {
    run_blocking_as(
        BlockingScope::enter_or("run_blocking", "`spawn_blocking(..).join_async().await`"),
        f,
    )
}

#[track_caller]
pub(crate) fn run_blocking_as<T: Send>(blocking: BlockingScope, f: impl FnOnce() -> T + Send) -> T {
    interrupt::check();
    let (mut unused, origin) = (Some(f), Origin::caller());
    let mut call = || unused.take().expect("it is called once")();
    // A thread that has its own credentials has its own kernel thread too, and the call may need them.
    ambient::of_worker()
        .filter(|_| !threads::has_own_credentials())
        .and_then(|scheduler| scope::run_on_pool(scheduler, blocking, origin, &mut call))
        .unwrap_or_else(call)
}

/// Runs a blocking I/O call on the blocking pool, and awaits its result.
pub(crate) async fn offload<T: Send + 'static>(
    call: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    offload_to(Pool::Bounded, call).await
}

pub(crate) async fn offload_to<T: Send + 'static>(
    pool: Pool,
    call: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    pool.submit(call)?.await.unwrap_or_else(|cause| Err(io::Error::other(refusal(cause))))
}

/// Makes a blocking I/O call that may never end. If the caller is interrupted, `leave` is given the job, which goes on without it.
pub(crate) fn run_or_leave<T: Send + 'static>(
    pool: Pool,
    blocking: BlockingScope,
    call: impl FnOnce() -> io::Result<T> + Clone + Send + 'static,
    leave: impl FnOnce(&mut JoinHandle<io::Result<T>>),
) -> io::Result<T> {
    let can_be_interrupted =
        ambient::runner_number().is_some() || blocking.current().may_be_interrupted();
    blocking.io_call(|| {
        interrupt::check();
        let uses_pool = can_be_interrupted && !threads::has_own_credentials();
        let Some(mut job) = uses_pool.then(|| pool.submit(call.clone()).ok()).flatten() else {
            return call();
        };
        match panic::catch_unwind(panic::AssertUnwindSafe(|| job.join_in_place())) {
            Ok(ended) => ended.map_err(refusal).unwrap_or_else(|_| call()),
            Err(interrupt) => {
                interrupt::shield(|| leave(&mut job));
                panic::resume_unwind(interrupt)
            }
        }
    })
}

/// Why a job never ran. If it panicked, so does this.
fn refusal(cause: Box<dyn Any + Send>) -> Error {
    *cause.downcast().unwrap_or_else(|payload| panic::resume_unwind(payload))
}

/// Runs `job` on an OS thread that no runtime waits for. If there is none to be had, `job` is
/// dropped, and that is logged.
pub(crate) fn run_detached(job: impl FnOnce() + Send + 'static) {
    drop(Pool::Unbounded.of_process().map(|pool| submit(pool, job)));
}

/// Each runtime has both of these pools. So does the process, for callers outside any runtime.
#[derive(Clone, Copy)]
pub(crate) enum Pool {
    Bounded,
    /// For calls that wait for a child process. They may take any time, so they must not use up the
    /// threads that files and lookups need.
    Unbounded,
}

impl Pool {
    fn submit<T: Send + 'static>(
        self,
        call: impl FnOnce() -> T + Send + 'static,
    ) -> io::Result<JoinHandle<T>> {
        Ok(match ambient::scheduler().filter(|scheduler| !scheduler.process.is_ancestor()) {
            Some(scheduler) => {
                submit(&Arc::clone(self.of(&scheduler)), move || ambient::enter(&scheduler, call))
            }
            None => submit(self.of_process()?, call),
        })
    }

    fn of(self, scheduler: &Scheduler) -> &Arc<BlockingPool> {
        match self {
            Pool::Bounded => &scheduler.blocking_pool,
            Pool::Unbounded => &scheduler.child_pool,
        }
    }

    fn of_process(self) -> io::Result<&'static Arc<BlockingPool>> {
        static POOLS: [PerProcess<Arc<BlockingPool>>; 2] = [const { PerProcess::new() }; 2];
        let pool = &POOLS[self as usize];
        if let Some(pool) = pool.get() {
            return Ok(pool);
        }
        let max_threads = matches!(self, Pool::Unbounded).then_some(usize::MAX);
        let factory = ambient::thread_factory()?;
        Ok(pool.get_or_init(|| BlockingPool::new(max_threads, None, factory)))
    }
}
