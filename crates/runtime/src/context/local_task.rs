//! Tasks whose futures are not `Send` (C10).

use std::mem::ManuallyDrop;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{self, Poll};

use super::hosted::HostQueue;
use super::job::Payload;
use super::{Host, Runnable, SchedFlags, WakeReasons, Woken, WorkerId};
use crate::sys::thread_word::kernel_thread_key;

thread_local! {
    /// Each local task holds a clone, which names its owner and keeps that name from being reused.
    static OWNER: Arc<()> = Arc::new(());
}

/// How many local tasks use the caller's thread-locals.
pub(crate) fn local_tasks() -> usize {
    OWNER.with(Arc::strong_count) - 1
}

/// A future that is polled and dropped only with the thread-locals that it was made with.
#[repr(C)]
pub(super) struct LocalFuture<F> {
    /// It comes first, so that the scheduler can find it without knowing `F`.
    destination: Destination,
    /// It is boxed so that, if it must be leaked, its memory is never reused.
    future: ManuallyDrop<Pin<Box<F>>>,
    owner: Arc<()>,
}

/// Where a local task must be sent to be polled.
struct Destination {
    host: Option<Arc<HostQueue>>,
    home: usize,
}

impl<F> LocalFuture<F> {
    pub(super) fn new(host: Option<&Host>, future: F) -> LocalFuture<F> {
        LocalFuture {
            destination: Destination { host: host.map(Host::queue), home: kernel_thread_key() },
            future: ManuallyDrop::new(Box::pin(future)),
            owner: OWNER.with(Arc::clone),
        }
    }

    fn is_with_owner(&self) -> bool {
        OWNER.try_with(|caller| Arc::ptr_eq(caller, &self.owner)).unwrap_or(false)
    }
}

impl<F: Future> Future for LocalFuture<F> {
    type Output = F::Output;

    fn poll(mut self: Pin<&mut Self>, cx: &mut task::Context<'_>) -> Poll<F::Output> {
        assert!(self.is_with_owner(), "a local task has outlived its runner");
        self.future.as_mut().poll(cx)
    }
}

impl<F> Drop for LocalFuture<F> {
    fn drop(&mut self) {
        if self.is_with_owner() {
            // SAFETY: C10; this is the owner, and the field is not used again.
            unsafe { ManuallyDrop::drop(&mut self.future) };
        }
    }
}

/// The key of the runner that spawned a local task.
///
/// # Safety
/// The task was made by `Vacant::local_task`.
pub(super) unsafe fn home(task: &Runnable) -> usize {
    // SAFETY: C3; the payload is a `LocalFuture`, which is inline.
    task.context().with_payload(|at| unsafe { (*Payload::place::<Destination>(at)).home })
}

/// As [`Runnable::park`], for a task that has a [`Host`].
pub(crate) fn park_hosted(task: Runnable, worker: WorkerId) -> Option<Runnable> {
    let flags = task.flags() | SchedFlags::KERNEL;
    (!task.context().state.park(WakeReasons::WAKE, flags, worker)).then_some(task)
}

/// Hands such a task to its host, and returns what a worker must now run.
///
/// # Safety
/// The task was parked by [`park_hosted`].
#[cold]
pub(super) unsafe fn wake_hosted(task: Woken) -> Option<Woken> {
    // SAFETY: C3. Only a host parks a task in that way, so the payload is a `LocalFuture`, which is inline.
    let queue = task
        .runnable
        .context()
        .with_payload(|payload| unsafe { (*Payload::place::<Destination>(payload)).host.clone() });
    queue.expect("it has a host").push(task)
}
