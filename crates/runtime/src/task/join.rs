//! Waiting for a task's result, or aborting it.

use std::any::Any;
use std::fmt;
use std::pin::Pin;
use std::sync::Mutex;
use std::task::{Context, Poll};

use crate::Error;
use crate::context::{ContextId, Failure};
use crate::ops::wake;
use crate::sys::atomics::lock;
use crate::thread::RawJoinHandle;

/// A future of a task's result. Dropping it detaches the task.
///
/// A thread waits for it with [`wait`](crate::wait).
pub struct JoinHandle<T>(pub(super) RawJoinHandle<T>);

impl<T> JoinHandle<T> {
    /// Cancels the task: its future is dropped instead of being polled again. A task that finishes
    /// first keeps its result.
    pub fn abort(&self) {
        self.abort_handle().abort();
    }

    /// A handle that can abort the task but not await it.
    pub fn abort_handle(&self) -> AbortHandle {
        AbortHandle(self.0.joiner().map(|joiner| joiner.id()))
    }

    /// Whether the task has ended and its future has been dropped.
    pub fn is_finished(&self) -> bool {
        self.0.is_finished()
    }
}

impl<T> Future for JoinHandle<T> {
    type Output = Result<T, JoinError>;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        self.0.poll_as_future(cx.waker()).map_err(JoinError::of)
    }
}

debug_as!([T] JoinHandle<T>, |it| finished = it.is_finished());

/// A handle that aborts a task. Using it after the task has ended does nothing.
#[derive(Clone, Debug)]
pub struct AbortHandle(Option<ContextId>);

impl AbortHandle {
    /// As [`JoinHandle::abort`].
    pub fn abort(&self) {
        wake::schedule(self.0.and_then(ContextId::abort));
    }

    /// As [`JoinHandle::is_finished`].
    pub fn is_finished(&self) -> bool {
        self.0.is_none_or(ContextId::is_finished)
    }
}

/// Why a task has no result: it panicked, or was cancelled by an abort or by shutdown.
// The mutex only makes the error `Sync`, as error-handling libraries require.
pub struct JoinError(Option<Mutex<Box<dyn Any + Send>>>);

impl JoinError {
    pub(super) fn of(failure: Failure) -> JoinError {
        match failure {
            Failure::Panicked(payload) => JoinError(Some(Mutex::new(payload))),
            Failure::Cancelled => JoinError(None),
        }
    }

    /// Whether the task was aborted, or its runtime shut down.
    pub fn is_cancelled(&self) -> bool {
        self.0.is_none()
    }

    /// Whether the task panicked.
    pub fn is_panic(&self) -> bool {
        self.0.is_some()
    }

    /// The panic's payload, for `std::panic::resume_unwind`.
    ///
    /// # Errors
    /// Returns `self` if the task was cancelled.
    pub fn try_into_panic(self) -> Result<Box<dyn Any + Send>, JoinError> {
        let payload = self.0.ok_or(JoinError(None))?;
        Ok(payload.into_inner().unwrap_or_else(std::sync::PoisonError::into_inner))
    }

    /// The panic's payload.
    ///
    /// # Panics
    /// If the task was cancelled.
    #[track_caller]
    pub fn into_panic(self) -> Box<dyn Any + Send> {
        self.try_into_panic().expect("the task did not panic")
    }
}

impl fmt::Display for JoinError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(payload) = self.0.as_ref().map(lock) else {
            return f.write_str("the task was cancelled");
        };
        if let Some(error) = payload.downcast_ref::<Error>() {
            return error.fmt(f);
        }
        let text = payload.downcast_ref::<String>().map(String::as_str);
        match text.or_else(|| payload.downcast_ref::<&str>().copied()) {
            Some(message) => write!(f, "the task panicked: {message}"),
            None => f.write_str("the task panicked"),
        }
    }
}

impl fmt::Debug for JoinError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "JoinError({self})")
    }
}

impl std::error::Error for JoinError {}
