//! Waiting for a thread's result.

use std::pin::Pin;
use std::task::{Context, Poll, Waker};
use std::thread;

use super::Thread;
use crate::Error;
use crate::context::{Failure, Joiner, Outcome};
use crate::ops::interrupt::MayUnwind;
use crate::ops::wait::BlockingScope;
use crate::ops::{budget, interrupt, nesting, wake};

/// The core of every join handle, for threads, scoped threads and tasks. Dropping it detaches the
/// work.
pub(crate) struct RawJoinHandle<T> {
    joiner: Option<Joiner<T>>,
    /// Whether the handle has been polled. If so, the context may hold its waker, so a drop
    /// releases the context at once instead of in a later batch.
    polled: bool,
}

impl<T> RawJoinHandle<T> {
    #[inline(always)]
    pub(crate) fn new(joiner: Joiner<T>) -> RawJoinHandle<T> {
        RawJoinHandle { joiner: Some(joiner), polled: false }
    }

    /// `None` once the outcome has been taken.
    pub(crate) fn joiner(&self) -> Option<&Joiner<T>> {
        self.joiner.as_ref()
    }

    pub(crate) fn is_finished(&self) -> bool {
        self.joiner.as_ref().is_none_or(Joiner::is_finished)
    }

    #[inline]
    #[track_caller]
    pub(crate) fn poll(&mut self, waker: &Waker) -> Poll<Outcome<T>> {
        self.polled = true;
        let joiner = self.joiner.as_mut().expect("a join handle was polled after it was ready");
        if joiner.poll_finished(waker).is_pending() {
            let never_ends = self.joiner.take_if(|joiner| joiner.is_inherited());
            return never_ends.map_or(Poll::Pending, |_| Poll::Ready(Err(forked())));
        }
        Poll::Ready(self.joiner.take().and_then(wake::release).expect("the work has ended"))
    }

    /// Ready once [`poll`](Self::poll) would be. It leaves the outcome in place.
    #[track_caller]
    pub(crate) fn poll_finished(&mut self, waker: &Waker) -> Poll<()> {
        self.polled = true;
        let joiner = self.joiner.as_mut().expect("a join handle was polled after it was ready");
        if joiner.is_inherited() { Poll::Ready(()) } else { joiner.poll_finished(waker) }
    }

    /// As [`poll`](Self::poll), for a future. Work that has ended before the first poll makes
    /// nobody wait, so its join consumes budget.
    #[inline]
    #[track_caller]
    pub(crate) fn poll_as_future(&mut self, waker: &Waker) -> Poll<Outcome<T>> {
        if !std::mem::replace(&mut self.polled, true) && self.is_finished() {
            std::task::ready!(budget::poll_proceed(waker));
        }
        self.poll(waker)
    }

    #[inline(always)]
    pub(crate) fn wait(&mut self, blocking: BlockingScope) -> Outcome<T> {
        if let Some(joiner) = self.joiner().filter(|joiner| !joiner.is_finished()) {
            blocking.give_way_to(joiner.id());
        }
        match self.joiner.take_if(|joiner| joiner.is_finished()) {
            Some(finished) => wake::release(finished).expect("the work has ended"),
            None => {
                let _joining = nesting::begin_join();
                blocking.until_ready(|waker| self.poll(waker))
            }
        }
    }

    /// As [`wait`](Self::wait), but if the caller is interrupted, it cancels the thread and still waits.
    pub(super) fn wait_or_cancel(&mut self, blocking: BlockingScope) -> Outcome<T> {
        let (thread, waker) =
            (self.joiner().expect("it has not been joined").id(), blocking.waker());
        blocking.give_way_to(thread);
        let _joining = nesting::begin_join();
        blocking.until_borrowers_end(
            &mut MayUnwind::default(),
            || interrupt::cancel(thread),
            || self.poll(&waker),
        )
    }

    pub(super) fn cancel(&self) {
        if let Some(thread) = self.joiner().map(Joiner::id) {
            interrupt::cancel(thread);
        }
    }

    pub(super) fn thread(&self) -> Thread {
        let joiner = self.joiner().expect("the thread has been awaited to its end");
        Thread { id: joiner.id(), name: joiner.name() }
    }
}

impl<T> Drop for RawJoinHandle<T> {
    #[inline(always)]
    fn drop(&mut self) {
        match self.joiner.take() {
            Some(joiner) if self.polled => drop(wake::release(joiner)),
            Some(joiner) => wake::detach(joiner),
            None => {}
        }
    }
}

#[cold]
fn forked() -> Failure {
    Failure::Panicked(Box::new(Error::Forked))
}

#[inline(always)]
pub(super) fn into_result<T>(outcome: Outcome<T>) -> thread::Result<T> {
    outcome.map_err(|failure| match failure {
        Failure::Panicked(payload) => payload,
        Failure::Cancelled => Box::new(Error::ShutDown),
    })
}

/// A handle with which to wait for a thread's result. Dropping it detaches the thread.
///
/// It is also a future, which is how a task waits for a thread.
pub struct JoinHandle<T>(pub(crate) RawJoinHandle<T>);

impl<T> JoinHandle<T> {
    /// Blocks until the thread has ended, and returns its result.
    ///
    /// # Errors
    /// The panic's payload, if the thread panicked. If it did not run to its end for another reason, the
    /// box holds the [`Error`] that says why, such as [`Error::Cancelled`] or [`Error::ShutDown`].
    ///
    /// # Panics
    /// Inside a task.
    #[inline(always)]
    #[track_caller]
    pub fn join(mut self) -> thread::Result<T> {
        self.join_in_place()
    }

    /// If the caller is unwound, this leaves the handle usable.
    #[inline(always)]
    #[track_caller]
    pub(crate) fn join_in_place(&mut self) -> thread::Result<T> {
        let blocking =
            BlockingScope::enter_or("join", "`join_async().await`, or await the handle,");
        into_result(self.0.wait(blocking))
    }

    /// [`join`](Self::join) as a future. Awaiting the handle does the same.
    pub async fn join_async(self) -> thread::Result<T> {
        self.await
    }

    /// Cancels the thread, and returns at once. The thread unwinds from the wait that it is in, or from
    /// its next, with no panic message. Its joiner gets [`Error::Cancelled`]. If it catches that, it
    /// unwinds again at its next wait. If it never waits again, it ends as usual.
    ///
    /// A wait is any of Arachne's calls that blocks or yields, and [`checkpoint`](crate::checkpoint). A
    /// call that has its result returns it, so nothing is lost. [`scope`](crate::scope) and
    /// [`join`](crate::join) cancel their threads and wait for them. [`shield`](crate::shield) holds
    /// cancellation back.
    ///
    /// So does a borrowed guard of a [`Mutex`](crate::sync::Mutex), or a write guard, for its taker and the scoped threads that it starts. Until
    /// the last is dropped, the thread's waits finish, except that those for a descriptor, a name or a child fail with `ECANCELED`.
    ///
    /// Under `panic = "abort"` nothing unwinds, and the thread must ask
    /// [`is_cancelled`](crate::is_cancelled).
    ///
    /// ```
    /// use arachne::JoinErrorExt;
    ///
    /// arachne::run(|| {
    ///     let thread = arachne::spawn(|| arachne::sleep(std::time::Duration::MAX));
    ///     thread.cancel();
    ///     assert!(thread.join().unwrap_err().is_cancelled());
    /// });
    /// ```
    pub fn cancel(&self) {
        self.0.cancel();
    }

    /// A handle by which to signal the thread.
    ///
    /// # Panics
    /// If the result has already been taken, by awaiting a `&mut` reference to this handle.
    pub fn thread(&self) -> Thread {
        self.0.thread()
    }

    /// Whether [`join`](Self::join) would return at once.
    pub fn is_finished(&self) -> bool {
        self.0.is_finished()
    }
}

impl<T> Future for JoinHandle<T> {
    type Output = thread::Result<T>;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        self.0.poll_as_future(cx.waker()).map(into_result)
    }
}

debug_as!([T] JoinHandle<T>, |it| finished = it.is_finished());
