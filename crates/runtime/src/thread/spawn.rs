//! The spawn functions that take no options.

use std::sync::Arc;
use std::{fmt, io};

use super::{JoinHandle, RawJoinHandle};
use crate::Error;
use crate::context::{Joiner, Origin, Runnable, ThreadOptions};
use crate::ops::spawn::{FailOn, Refusal, SpawnOptions, SpawnSlot, is_bulky};
use crate::ops::{ambient, spawn};
use crate::sched::Scheduler;

/// Starts a thread on the current runtime, on whichever core the policy finds less loaded.
///
/// The thread is [independent](crate::Builder::independent): it has thread-locals of its own, so code that is
/// right on a pool of OS threads is right here. The call never blocks and never fails. A closure of up to 40 bytes needs no allocation.
///
/// ```
/// let sum = arachne::run(|| {
///     let left = arachne::spawn(|| 20);
///     22 + left.join().unwrap()
/// });
/// assert_eq!(sum, 42);
/// ```
///
/// # Panics
/// Outside a runtime.
#[inline]
#[track_caller]
pub fn spawn<F, T>(f: F) -> JoinHandle<T>
where
    F: FnOnce() -> T + Send + 'static,
    T: Send + 'static,
{
    spawn_on(None, Origin::caller(), f)
}

#[inline(always)]
#[track_caller]
pub(crate) fn spawn_on<F, T>(
    runtime: Option<&Arc<Scheduler>>,
    origin: Origin,
    f: F,
) -> JoinHandle<T>
where
    F: FnOnce() -> T + Send + 'static,
    T: Send + 'static,
{
    JoinHandle(RawJoinHandle::new(if const { is_bulky::<F>() } {
        spawn::spawn_plain(runtime, SpawnOptions::default(), origin, Box::new(f), fill_plain)
    } else {
        spawn::spawn_plain(runtime, SpawnOptions::default(), origin, f, fill_plain)
    }))
}

/// As [`spawn`], for a thread that is to finish what the caller has begun while that is still in the cache.
pub(crate) fn spawn_continuation<T: Send + 'static>(
    origin: Origin,
    f: impl FnOnce() -> T + Send + 'static,
) -> JoinHandle<T> {
    let options = SpawnOptions { is_continuation: true, ..SpawnOptions::default() };
    JoinHandle(RawJoinHandle::new(spawn::spawn_plain(None, options, origin, f, fill_plain)))
}

#[inline(always)]
fn fill_plain<T: Send + 'static>(
    f: impl FnOnce() -> T + Send + 'static,
    slot: SpawnSlot,
) -> (Runnable, Joiner<T>) {
    slot.vacant.thread(slot.flags, ThreadOptions::default(), f)
}

/// As [`spawn`], with back-pressure.
///
/// # Errors
/// Returns the closure if the chosen core is full, which means that about 256 runnable threads and
/// tasks are waiting there. Blocked ones do not count. The closure is also returned while the kernel
/// refuses stacks or thread-locals, and after shutdown.
///
/// # Panics
/// Outside a runtime.
#[inline]
#[track_caller]
pub fn try_spawn<F, T>(f: F) -> Result<JoinHandle<T>, Full<F>>
where
    F: FnOnce() -> T + Send + 'static,
    T: Send + 'static,
{
    try_spawn_on(None, f)
}

#[inline(always)]
#[track_caller]
pub(crate) fn try_spawn_on<F, T>(
    runtime: Option<&Arc<Scheduler>>,
    f: F,
) -> Result<JoinHandle<T>, Full<F>>
where
    F: FnOnce() -> T + Send + 'static,
    T: Send + 'static,
{
    let options = SpawnOptions { fail_on: FailOn::Backlog, ..SpawnOptions::default() };
    let spawned = if const { is_bulky::<F>() } {
        spawn::spawn(runtime, options, Origin::caller(), Box::new(f), fill_plain)
            .map_err(|(refusal, f)| (refusal, *f))
    } else {
        spawn::spawn(runtime, options, Origin::caller(), f, fill_plain)
    };
    match spawned {
        Ok(joiner) => Ok(JoinHandle(RawJoinHandle::new(joiner))),
        Err((Refusal::Error(error @ (Error::NoRuntime | Error::Forked)), _)) => {
            spawn::panic_with(error)
        }
        Err((_, f)) => Err(Full(f)),
    }
}

/// The closure that [`try_spawn`] had no room for.
pub struct Full<F>(pub F);

impl<F> Full<F> {
    /// The closure, to run in place or to try again.
    pub fn into_inner(self) -> F {
        self.0
    }
}

impl<F> fmt::Debug for Full<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Full(..)")
    }
}

impl<F> fmt::Display for Full<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the runtime has no room for another thread")
    }
}

impl<F> std::error::Error for Full<F> {}

/// Starts a plain OS thread that may run on all of the process's CPUs, or under an isolating
/// arbiter, on all the shared ones.
///
/// A thread started with `std::thread::spawn` inherits its parent's affinity instead, which on a
/// pinned worker is a single CPU.
///
/// # Errors
/// If the kernel refuses the thread.
pub fn spawn_os_thread<F, T>(
    builder: std::thread::Builder,
    f: F,
) -> io::Result<std::thread::JoinHandle<T>>
where
    F: FnOnce() -> T + Send + 'static,
    T: Send + 'static,
{
    ambient::thread_factory()?.spawn_from_caller(builder, f)
}
