//! What `#[arachne::main]` and `#[arachne::test]` expand to. It may change in any release, so this
//! crate depends on an exact version of theirs.

use std::any::Any;
use std::future::poll_fn;
use std::panic::{self, AssertUnwindSafe};
use std::pin::pin;
use std::process::{ExitCode, Termination};
use std::sync::{Arc, mpsc};
use std::thread;

use crate::context::current;
use crate::inspect::dump_of;
use crate::ops::{ambient, hosting, timer_clock};
use crate::sched::{DEADLOCKED_AFTER, HostedTokio, Simulation};
use crate::sys::clock::MILLISECOND;
use crate::unwind::explain;
use crate::{Builder, Runtime, RuntimeBuilder, UseArbiter};

/// For the body of a simulated test. It is what Linux usually gives a program's first thread.
const BODY_STACK_BYTES: usize = 8 << 20;

/// The settings before the attribute's own. tokio's timers and order cannot be simulated.
pub fn builder(is_simulated: bool) -> RuntimeBuilder {
    Runtime::builder().tokio(cfg!(feature = "tokio") && !is_simulated)
}

/// Runs `body` on the calling thread, inside a new runtime, and shuts that down. So no work on the runtime can
/// hold it up.
#[track_caller]
pub fn run<T>(builder: RuntimeBuilder, body: impl FnOnce() -> T) -> T {
    // On the current thread, the body waits in tokio's way, and so could not run our local tasks.
    let can_host = builder.tokio_workers != Some(0);
    let runtime = builder.build_or_panic();
    let body = || if can_host { hosting::host_during(body) } else { body() };
    let main = AssertUnwindSafe(|| runtime.handle().enter(body));
    let ended = panic::catch_unwind(main);
    runtime.shut_down_after_main();
    ended.unwrap_or_else(|payload| panic::resume_unwind(explain(payload)))
}

/// Runs `body` as a thread of a new runtime, on one worker that pauses the clock or shuffles its work, and notices a deadlock.
#[track_caller]
pub fn simulate<T: Send + 'static>(
    builder: RuntimeBuilder,
    is_paused: bool,
    seed: Option<u64>,
    body: impl FnOnce() -> T + Send + 'static,
) -> T {
    let (report, reports) = mpsc::channel::<Option<thread::Result<T>>>();
    let report_deadlock = report.clone();
    let mut builder =
        builder.min_cores(1).max_cores(1).takeover_after(None).arbiter(UseArbiter::Never);
    builder.simulation =
        Some(Arc::new(Simulation::new(is_paused, seed, move || _ = report_deadlock.send(None))));
    timer_clock::allow_simulations();
    let runtime = builder.build_or_panic();
    let main = move || _ = report.send(Some(panic::catch_unwind(AssertUnwindSafe(body))));
    if let Err(error) =
        Builder::new().name("main").stack_size(BODY_STACK_BYTES).spawn_on(&runtime.handle(), main)
    {
        panic!("could not start Arachne: {error}");
    }
    let ended = reports.recv().expect("the runtime has a sender");
    let ended = ended.ok_or_else(|| dump_of(&runtime.handle().scheduler.layout()));
    if let Some(seed) = seed.filter(|_| !matches!(&ended, Ok(Ok(result)) if !is_failure(result))) {
        eprintln!("the test failed with seed = {seed}");
    }
    runtime.shut_down_and_wait();
    match ended {
        Ok(ended) => ended.unwrap_or_else(|payload| panic::resume_unwind(payload)),
        Err(dump) => panic!(
            "deadlock: every thread and task is waiting, no timer is set, and no other OS thread \
             has woken any for {} ms\n{dump}",
            DEADLOCKED_AFTER / MILLISECOND
        ),
    }
}

fn is_failure(result: &dyn Any) -> bool {
    result.downcast_ref().is_some_and(|&code: &ExitCode| code != ExitCode::SUCCESS)
}

/// Has `body` report its result as `main` would.
pub fn reporting<T: Termination>(
    body: impl FnOnce() -> T + Send,
) -> impl FnOnce() -> ExitCode + Send {
    move || body().report()
}

/// As [`wait`](crate::wait), but blocking calls panic inside the future, as they do in a task. To a hosted tokio, it is as
/// the body of `#[tokio::main]`.
pub fn wait_as_task<T>(future: impl Future<Output = T>) -> T {
    let mut future = pin!(future);
    let task = poll_fn(|cx| current::as_task(|| future.as_mut().poll(cx)));
    match ambient::scheduler().and_then(|it| it.tokio.get().cloned()) {
        Some(tokio) if tokio.metrics().workers == 0 => block_on(&*tokio, task),
        // Our way of waiting runs the local tasks.
        Some(tokio) => block_on(&*tokio, async { crate::wait(task) }),
        None => crate::wait(task),
    }
}

fn block_on<T>(tokio: &dyn HostedTokio, future: impl Future<Output = T>) -> T {
    let mut output = None;
    tokio.block_on(pin!(async { output = Some(future.await) }));
    output.expect("it has finished")
}

/// tokio's `flavor = "current_thread"`.
pub fn current_thread(mut builder: RuntimeBuilder) -> RuntimeBuilder {
    builder.tokio_workers = Some(0);
    builder
}

/// tokio's setting of this name.
#[track_caller]
pub fn worker_threads(mut builder: RuntimeBuilder, count: usize) -> RuntimeBuilder {
    assert!(count > 0, "`worker_threads` must be at least 1");
    builder.tokio_workers = Some(count);
    builder
}
