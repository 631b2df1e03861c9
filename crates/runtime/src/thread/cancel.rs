//! Deadlines, and what a thread can do about being cancelled.

use std::any::Any;
use std::time::{Duration, Instant};

use crate::context::current;
use crate::error::Elapsed;
use crate::ops::interrupt::{self, Interrupt};
use crate::ops::timer_clock;
use crate::sys::clock;

/// Runs `f`, and unwinds it if it is still waiting in any of Arachne's calls at `deadline`, or waits
/// after that. It is unwound just as a [cancelled](crate::JoinHandle::cancel) thread is.
///
/// A call that need not wait still yields in a turn that has run long. That counts as a wait, and comes before the call
/// takes anything.
///
/// Deadlines nest, and the earliest holds. The [parts of a request](crate#parts-of-a-request) inherit it.
///
/// ```
/// use std::time::{Duration, Instant};
///
/// let (_sender, receiver) = arachne::sync::channel::unbounded::<u32>();
/// let deadline = Instant::now() + Duration::from_millis(5);
/// assert!(arachne::run(|| arachne::with_deadline(deadline, || receiver.recv())).is_err());
/// ```
///
/// # Errors
/// If this deadline unwound `f`, made one of its calls fail, or ran a [hook](crate::on_cancel). Under `panic = "abort"` nothing is unwound, and `f` must consult
/// [`time_left`] itself.
pub fn with_deadline<T>(deadline: Instant, f: impl FnOnce() -> T) -> Result<T, Elapsed> {
    interrupt::with_deadline(clock::at(deadline), f)
}

/// The time until the caller's earliest [deadline](with_deadline), if it has one. It is zero once that
/// has passed.
pub fn time_left() -> Option<Duration> {
    timer_clock::until(current::get().controls().deadline)
}

/// Whether the calling thread has been [cancelled](crate::JoinHandle::cancel), even if it is shielded.
#[inline]
pub fn is_cancelled() -> bool {
    current::get().is_cancelled()
}

/// Runs `f` with cancellation and any outer deadline held back, until the first wait after it. A
/// deadline that `f` sets for itself still holds.
///
/// Use it for a section that must finish, and in any Rust callback that a C library calls, since
/// unwinding into C aborts the process.
///
/// ```
/// arachne::run(|| {
///     let (sender, receiver) = arachne::sync::channel::bounded(0);
///     let thread = arachne::spawn(move || arachne::shield(|| sender.send("committed")));
///     thread.cancel();
///     assert_eq!(receiver.recv(), Ok("committed"));
/// });
/// ```
pub fn shield<T>(f: impl FnOnce() -> T) -> T {
    interrupt::shield(f)
}

/// Says why a join has failed.
pub trait JoinErrorExt {
    /// Whether the thread was [cancelled](crate::JoinHandle::cancel).
    fn is_cancelled(&self) -> bool;

    /// Whether it ran past a [deadline](with_deadline) that it had inherited.
    fn is_elapsed(&self) -> bool;
}

impl JoinErrorExt for Box<dyn Any + Send> {
    fn is_cancelled(&self) -> bool {
        Interrupt::of(&**self) == Some(Interrupt::Cancelled)
    }

    fn is_elapsed(&self) -> bool {
        Interrupt::of(&**self) == Some(Interrupt::Elapsed)
    }
}
