//! The calls with which a thread blocks or yields. All of them work on plain OS threads too.

use std::pin::pin;
use std::task::{Context, Poll};
use std::time::Duration;

use crate::context::{ContextId, WakeReasons, current};
use crate::ops::interrupt::MayUnwind;
use crate::ops::wait::BlockingScope;
use crate::ops::{budget, timer_clock, wake};

/// Blocks until this thread is [signalled](crate::Thread::signal), or returns at once if a signal
/// is already pending. Like `std::thread::park`, it may return spuriously, so call it in a loop
/// that checks a condition.
///
/// ```
/// use std::sync::atomic::{AtomicBool, Ordering};
///
/// static READY: AtomicBool = AtomicBool::new(false);
///
/// arachne::run(|| {
///     let waiter = arachne::spawn(|| {
///         while !READY.load(Ordering::Acquire) {
///             arachne::block();
///         }
///     });
///     READY.store(true, Ordering::Release);
///     waiter.thread().signal();
///     waiter.join().unwrap();
/// });
/// ```
///
/// # Panics
/// Inside a task.
#[inline(always)]
#[track_caller]
pub fn block() {
    let instead = "an `_async` wait from `sync`, or the task's `Waker`,";
    let blocking = BlockingScope::enter_without_budget("block", Some(instead));
    let mut may_unwind = MayUnwind::default();
    if !blocking.wait_for(WakeReasons::SIGNAL, &mut may_unwind) {
        blocking.consume_budget();
    }
    may_unwind.check(blocking.current());
}

/// As [`block`], for at most `timeout`.
///
/// # Panics
/// Inside a task.
#[track_caller]
pub fn block_timeout(timeout: Duration) {
    let deadline = timer_clock::deadline_after(timeout);
    let blocking = BlockingScope::enter_or(
        "block_timeout",
        "an `_async` wait from `sync`, or the task's `Waker`,",
    );
    blocking.wait_until(WakeReasons::SIGNAL, deadline);
}

/// Blocks this thread for at least `duration`. A signal does not end the sleep, and stays pending
/// for the next [`block`].
///
/// # Panics
/// Inside a task.
#[track_caller]
pub fn sleep(duration: Duration) {
    let deadline = timer_clock::deadline_after(duration);
    let blocking = BlockingScope::enter_or("sleep", "the `_async` form, `time::sleep(..).await`,");
    blocking.wait_until(WakeReasons::NONE, deadline);
}

/// Yields, so that the other runnable work on this worker runs first.
///
/// # Panics
/// Inside a task.
#[inline(always)]
#[track_caller]
pub fn yield_now() {
    #[cold]
    #[track_caller]
    fn yield_kernel_thread() {
        BlockingScope::enter_without_budget(
            "yield_now",
            Some("the `_async` form, `task::yield_now().await`,"),
        );
        std::thread::yield_now();
    }
    let may_unwind = MayUnwind::now();
    if !current::yield_fiber() {
        yield_kernel_thread();
    }
    may_unwind.check(current::get());
}

/// Lets waiting work run, if this turn has lasted over 20 µs. It usually takes about a nanosecond, so
/// a long loop can call it in each pass. That serves the loop's neighbours sooner and more cheaply
/// than a takeover does, including those that have started on the same worker.
///
/// It also unwinds a thread that has been [cancelled](crate::JoinHandle::cancel), or whose
/// [deadline](crate::with_deadline) has passed. On a plain OS thread it does only that.
///
/// # Panics
/// Inside a task, which should await [`task::checkpoint`](crate::task::checkpoint).
#[inline(always)]
#[track_caller]
pub fn checkpoint() {
    let blocking = BlockingScope::enter_without_budget(
        "checkpoint",
        Some("the `_async` form, `task::checkpoint().await`,"),
    );
    let mut may_unwind = MayUnwind::default();
    if budget::has_turn_run_long() && budget::may_force_yield() {
        may_unwind.update();
        current::yield_fiber();
    }
    may_unwind.check(blocking.current());
}

/// Runs a future to completion, blocking only this thread while it is pending.
///
/// The future need not be `Send` or `'static`, and may itself make blocking calls.
///
/// ```
/// let answer = arachne::run(|| arachne::wait(arachne::task::spawn(async { 42 })));
/// assert_eq!(answer.unwrap(), 42);
/// ```
///
/// # Panics
/// Inside a task.
#[track_caller]
pub fn wait<F: IntoFuture>(future: F) -> F::Output {
    wait_as(BlockingScope::enter_or("wait", "the `_async` form, `.await`,"), future)
}

/// As [`wait_as`], for an [I/O call](BlockingScope::io_call).
pub(crate) fn wait_for_io<T>(
    blocking: BlockingScope,
    call: impl Future<Output = std::io::Result<T>>,
) -> std::io::Result<T> {
    blocking.io_call(|| wait_as(blocking, call))
}

pub(crate) fn wait_as<F: IntoFuture>(blocking: BlockingScope, future: F) -> F::Output {
    let current = blocking.current();
    let waker = wake::future_waker(current.id());
    let mut future = pin!(future.into_future());
    // This future has not been polled yet, so a `WAKE` that is already set is either stale or meant
    // for an outer `wait`.
    let mut restore = RestoreWake {
        id: current.id(),
        is_needed: current.take(WakeReasons::WAKE) != WakeReasons::NONE,
    };
    let mut may_unwind = MayUnwind::default();
    loop {
        current.forget_wait();
        let mut poll = || {
            budget::wait_with_tokios_budget(&waker, || {
                future.as_mut().poll(&mut Context::from_waker(&waker))
            })
        };
        let polled =
            if current.is_kernel_thread() { budget::with_poll_budget(poll) } else { poll() };
        if let Poll::Ready(output) = polled {
            return output;
        }
        restore.is_needed = true;
        // If `WAKE` is already set, the future probably woke itself to yield, or because the budget
        // is spent. So yield before polling it again.
        if current.take(WakeReasons::WAKE) == WakeReasons::NONE {
            blocking.wait_for(WakeReasons::WAKE, &mut may_unwind);
        } else {
            may_unwind.update();
            may_unwind.check(current);
            current::yield_fiber();
        }
    }
}

/// Sets the `WAKE` reason again when a `wait` ends. Nested `wait`s on a thread share that one
/// reason, so an inner one may have consumed a wake-up that was meant for the outer future.
struct RestoreWake {
    id: ContextId,
    is_needed: bool,
}

impl Drop for RestoreWake {
    fn drop(&mut self) {
        if self.is_needed {
            wake::schedule(self.id.wake(WakeReasons::WAKE));
        }
    }
}
