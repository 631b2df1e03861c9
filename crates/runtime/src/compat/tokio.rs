//! Awaiting libraries that need tokio's reactor, in a runtime that may not
//! [host](crate::RuntimeBuilder::tokio) one. A program that builds its own runtime has no need of this.
//!
//! A [`bridge`]d future is still polled by whoever awaits it, but inside the context of a tokio
//! runtime. That runtime, on threads of its own, watches the future's sockets and timers and runs
//! whatever it spawns. Each wait therefore costs one more wake-up than under tokio alone.
//!
//! ```
//! use std::time::Duration;
//! use arachne::compat::tokio::bridge;
//!
//! // Call `sleep` inside the async block, because it looks for tokio's runtime at once.
//! let nap = bridge(async { tokio::time::sleep(Duration::from_millis(1)).await });
//! arachne::run(|| arachne::wait(nap));
//! ```

use std::io;
use std::pin::Pin;
use std::sync::{Mutex, Weak};
use std::task::{Context, Poll};

use tokio::runtime::Handle;

use crate::context::current;
use crate::ops::{ambient, budget};
use crate::runtime::tokio::Tokio;
use crate::sys::atomics::lock;
use crate::sys::fork::PerProcess;

/// Lets `future` use the tokio runtime that the caller's runtime hosts, or else one that the whole
/// process shares. That has one worker, starts on first use, and sleeps while it has nothing to do.
///
/// Blocking calls panic inside the future, as they do in a task. tokio keeps its context in a
/// thread-local, which must not stay set while the worker runs another thread.
///
/// # Panics
/// If the shared runtime cannot start, because the kernel refuses it a thread or descriptors.
#[track_caller]
pub fn bridge<F: IntoFuture>(future: F) -> Bridged<F::IntoFuture> {
    let handle = match handle() {
        Ok(handle) => handle,
        Err(error) => panic!("could not start tokio for the bridge: {error}"),
    };
    Bridged {
        future: Some(in_tokio_context(&handle, || future.into_future())),
        handle,
        has_started: false,
    }
}

/// A handle to the tokio runtime that [`bridge`] uses. Starts that runtime if it is not running
/// yet.
fn handle() -> io::Result<Handle> {
    static SHARED: PerProcess<Mutex<Option<Tokio>>> = PerProcess::new();
    let mut hosted = None;
    if let Some(scheduler) = ambient::scheduler().filter(|it| !it.process.is_ancestor())
        && let Some(it) = scheduler.tokio.get()
    {
        it.enter(&mut || hosted = Some(Handle::current()));
    }
    hosted.map(Ok).unwrap_or_else(|| match &mut *lock(SHARED.get_or_init(Mutex::default)) {
        Some(shared) => Ok(shared.handle.clone()),
        not_started => {
            let started = Tokio::start(Weak::new(), ambient::thread_factory()?, 1, 0)?;
            Ok(not_started.insert(started).handle.clone())
        }
    })
}

/// Runs `body` with `handle` as the current tokio runtime, and with blocking calls forbidden.
fn in_tokio_context<R>(handle: &Handle, body: impl FnOnce() -> R) -> R {
    current::as_task(|| {
        let _entered = handle.enter();
        body()
    })
}

pin_project_lite::pin_project! {
    /// The future that [`bridge`] returns.
    #[derive(Debug)]
    #[must_use = "a future does nothing unless it is awaited"]
    pub struct Bridged<F> {
        #[pin]
        future: Option<F>,
        handle: Handle,
        has_started: bool,
    }

    impl<F> PinnedDrop for Bridged<F> {
        fn drop(this: Pin<&mut Self>) {
            // Drop the future in tokio's context too, since a destructor may spawn. A pooled
            // connection does so to return to its pool.
            let mut this = this.project();
            in_tokio_context(this.handle, || this.future.set(None));
        }
    }
}

impl<F: Future> Future for Bridged<F> {
    type Output = F::Output;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<F::Output> {
        let this = self.project();
        // tokio's futures know nothing of this runtime's budget.
        if !std::mem::replace(this.has_started, true) {
            std::task::ready!(budget::poll_proceed(cx.waker()));
        }
        let future = this.future.as_pin_mut().expect("it is there until the drop");
        in_tokio_context(this.handle, || future.poll(cx))
    }
}
