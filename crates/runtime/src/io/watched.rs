//! The one loop behind all I/O: make a call that cannot block, and wait for an edge if it would
//! have.

use std::future::poll_fn;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};

use crate::context::{Awaited, current};
use crate::driver::{Direction, Source, WaiterKey};
use crate::ops::budget;
use crate::ops::wait::{BlockingScope, nearer_reactor};
use crate::sys::clock::Nanos;
use crate::sys::poller;

/// The result of a call that succeeded.
pub(crate) struct Progress<R> {
    pub(crate) value: R,
    /// It showed that the next read would block, which saves making that.
    pub(crate) has_drained: bool,
}

impl<R> From<R> for Progress<R> {
    fn from(value: R) -> Progress<R> {
        Progress { value, has_drained: false }
    }
}

/// A call on a descriptor that fails with `WouldBlock` instead of blocking.
pub(crate) trait Call<T, R>: FnMut(&T) -> io::Result<Progress<R>> {}

impl<T, R, F: FnMut(&T) -> io::Result<Progress<R>>> Call<T, R> for F {}

/// Makes a [`Call`] from a closure whose result says nothing about whether the next read would
/// block.
pub(crate) fn plain<T, R>(mut call: impl FnMut(&T) -> io::Result<R>) -> impl Call<T, R> {
    move |inner: &T| call(inner).map(Progress::from)
}

/// A descriptor and its readiness.
pub(crate) struct Watched<T: AsFd> {
    /// There until [`into_inner`](Self::into_inner).
    inner: Option<T>,
    source: Arc<Source>,
}

impl<T: AsFd> Watched<T> {
    pub(crate) fn new(inner: T) -> Watched<T> {
        Watched { inner: Some(inner), source: Arc::default() }
    }

    pub(crate) fn get(&self) -> &T {
        self.inner.as_ref().expect("it has not been taken apart")
    }

    pub(crate) fn into_inner(mut self) -> T {
        self.retire().expect("it is taken apart once")
    }

    pub(crate) fn wake_waiters(&self) {
        self.source.wake_waiters();
    }

    fn retire(&mut self) -> Option<T> {
        self.inner.take().inspect(|inner| self.source.retire(inner.as_fd()))
    }

    /// Blocks until `call` does not. After `deadline` it is made once more, and its error stands.
    #[inline]
    pub(crate) fn block<R>(
        &self,
        blocking: BlockingScope,
        direction: Direction,
        deadline: Nanos,
        mut call: impl Call<T, R>,
    ) -> io::Result<R> {
        let mut wait = Wait { source: &self.source, direction, place: WaiterKey::Wanted };
        blocking
            .until_ready_by(deadline, |waker| {
                self.attempt(direction, &mut wait.place, waker, &mut call)
            })
            .unwrap_or_else(|| {
                retry_interrupted(|| call(self.get())).map(|progress| progress.value)
            })
    }

    /// It takes effect only in the poll that returns it, so to drop it loses nothing.
    pub(crate) async fn future<R>(
        &self,
        direction: Direction,
        mut call: impl Call<T, R>,
    ) -> io::Result<R> {
        budget::consume().await;
        let mut wait = Wait { source: &self.source, direction, place: WaiterKey::Wanted };
        poll_fn(|cx| self.attempt(direction, &mut wait.place, cx.waker(), &mut call)).await
    }

    /// For the `poll_` methods. Of those in one direction, only the latest caller is woken.
    #[inline]
    pub(crate) fn poll<R>(
        &self,
        cx: &mut Context<'_>,
        direction: Direction,
        mut call: impl Call<T, R>,
    ) -> Poll<io::Result<R>> {
        ready!(std::pin::pin!(budget::consume()).poll(cx));
        let polled = self.attempt(direction, &mut WaiterKey::Shared, cx.waker(), &mut call);
        if polled.is_pending() {
            // Or a task that polls many idle streams would spend its budget, and so wake, in every
            // turn.
            current::uncount_call();
        }
        polled
    }

    #[inline]
    fn attempt<R>(
        &self,
        direction: Direction,
        place: &mut WaiterKey,
        waker: &Waker,
        call: &mut impl Call<T, R>,
    ) -> Poll<io::Result<R>> {
        let (inner, source) = (self.get(), &self.source);
        loop {
            let polled = source.poll_ready(inner.as_fd(), direction, place, waker, nearer_reactor);
            let Poll::Ready(edge) = polled? else {
                let awaited = if direction == Direction::Read {
                    Awaited::Readable
                } else {
                    Awaited::Writable
                };
                awaited.note(inner.as_fd().as_raw_fd() as usize);
                return Poll::Pending;
            };
            match retry_interrupted(|| call(inner)) {
                Ok(Progress { value, has_drained }) => {
                    if has_drained {
                        source.set_drained(edge);
                    }
                    return Poll::Ready(Ok(value));
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    source.set_blocked(direction, edge)
                }
                Err(error) => return Poll::Ready(Err(error)),
            }
        }
    }

    /// The call that succeeds, and does nothing, when one in `direction` would not block.
    pub(crate) fn probe(direction: Direction) -> impl Call<T, ()> {
        move |inner: &T| match poller::is_ready_now(inner.as_fd(), direction.interest())? {
            true => Ok(().into()),
            false => Err(ErrorKind::WouldBlock.into()),
        }
    }
}

impl<T: AsFd> Drop for Watched<T> {
    fn drop(&mut self) {
        self.retire();
    }
}

struct Wait<'a> {
    source: &'a Source,
    direction: Direction,
    place: WaiterKey,
}

impl Drop for Wait<'_> {
    #[inline]
    fn drop(&mut self) {
        if let WaiterKey::Taken(_) = self.place {
            self.source.leave(self.direction, self.place);
        }
    }
}

#[inline]
pub(crate) fn retry_interrupted<R>(mut call: impl FnMut() -> io::Result<R>) -> io::Result<R> {
    loop {
        match call() {
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            result => return result,
        }
    }
}
