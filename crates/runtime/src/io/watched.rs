//! The retry loop behind all I/O on pollable descriptors: make a nonblocking call and, if it fails
//! with `WouldBlock`, wait for epoll to report the descriptor ready and try again.

use std::future::poll_fn;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};

use super::waiters::{Waiter, Waiters};
use crate::context::Awaited;
use crate::driver::{Direction, Source};
use crate::ops::admission::InputAge;
use crate::ops::wait::BlockingScope;
use crate::ops::{ambient, budget};
use crate::sys::clock::Nanos;
use crate::sys::fork::PerProcess;
use crate::sys::{poller, socket};
use crate::thread::run_detached;

/// The result of a call that succeeded.
pub(crate) struct Progress<R> {
    pub(crate) value: R,
    /// Whether this read emptied the socket. If so, the next read waits for an event straight away,
    /// which saves a system call that would only fail with `WouldBlock`.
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

/// A descriptor, with what is known of its readiness, and its waiters.
pub(crate) struct Watched<T: AsFd> {
    /// `None` only once [`into_inner`](Self::into_inner) or the destructor has taken it.
    inner: Option<T>,
    /// A forked child starts afresh, and so can use a descriptor that it has inherited.
    waiters: PerProcess<Waiters>,
    /// Whether dropping `inner` may close a socket that lingers.
    may_linger: bool,
    pub(crate) input_age: InputAge,
}

impl<T: AsFd> Watched<T> {
    pub(crate) fn new(inner: T) -> Watched<T> {
        Watched {
            inner: Some(inner),
            waiters: PerProcess::new(),
            may_linger: false,
            input_age: InputAge::new(),
        }
    }

    /// As [`new`](Self::new), for what may be a socket. Dropping it on a worker does not linger.
    pub(crate) fn of_socket(inner: T) -> Watched<T> {
        let mut watched = Watched::new(inner);
        watched.may_linger = std::mem::needs_drop::<T>();
        watched
    }

    pub(crate) fn get(&self) -> &T {
        self.inner.as_ref().expect("it has not been taken apart")
    }

    pub(crate) fn into_inner(mut self) -> T {
        self.deregister().expect("it is taken apart once")
    }

    pub(crate) fn source(&self) -> &Arc<Source> {
        &self.waiters().source
    }

    #[inline]
    fn waiters(&self) -> &Waiters {
        self.waiters.get_or_init(Waiters::default)
    }

    /// Takes the descriptor out of `self`, and out of every epoll set while it is still open.
    fn deregister(&mut self) -> Option<T> {
        let inner = self.inner.take()?;
        if let Some(waiters) = self.waiters.get() {
            waiters.source.retire(inner.as_fd());
        }
        Some(inner)
    }

    /// Repeats `call`, blocking between attempts, until it gives anything but `WouldBlock`. Once
    /// `deadline` has passed, it makes one last attempt and returns that result, even `WouldBlock`.
    #[inline]
    pub(crate) fn block<R>(
        &self,
        blocking: BlockingScope,
        direction: Direction,
        deadline: Nanos,
        mut call: impl Call<T, R>,
    ) -> io::Result<R> {
        let mut waiter = self.waiters().join(direction);
        blocking.io_call(|| {
            let done = blocking
                .until_ready_by(deadline, |waker| self.attempt(&mut waiter, waker, &mut call));
            done.unwrap_or_else(|| {
                retry_interrupted(|| call(self.get())).map(|progress| progress.value)
            })
        })
    }

    /// [`block`](Self::block) as a future, with no deadline. It is cancel-safe: `call` succeeds
    /// only in the poll that returns its result, so dropping the future loses no data.
    pub(crate) async fn future<R>(
        &self,
        direction: Direction,
        mut call: impl Call<T, R>,
    ) -> io::Result<R> {
        budget::consume().await;
        let mut waiter = self.waiters().join(direction);
        poll_fn(|cx| self.attempt(&mut waiter, cx.waker(), &mut call)).await
    }

    /// One poll of `call`, for the `poll_` methods. Those have nowhere to keep a waiter key, so all
    /// callers in one direction share a key, and only the latest is woken.
    #[inline]
    pub(crate) fn poll<R>(
        &self,
        cx: &mut Context<'_>,
        direction: Direction,
        mut call: impl Call<T, R>,
    ) -> Poll<io::Result<R>> {
        ready!(budget::poll_proceed(cx.waker()));
        let polled = self.attempt(&mut self.waiters().shared(direction), cx.waker(), &mut call);
        if polled.is_pending() {
            // Refund the budget. Otherwise a task that polls many idle streams would exhaust it in
            // every turn, wake itself to yield, and never go idle.
            budget::refund();
        }
        polled
    }

    /// Makes `call` if the descriptor may be ready and it is `waiter`'s turn. Otherwise has `waker`
    /// woken when that changes, and records the descriptor as what the caller awaits, for dumps.
    #[inline]
    fn attempt<R>(
        &self,
        waiter: &mut Waiter<'_>,
        waker: &Waker,
        call: &mut impl Call<T, R>,
    ) -> Poll<io::Result<R>> {
        let (inner, source, direction) = (self.get(), waiter.source(), waiter.direction());
        loop {
            let Poll::Ready(edge) = waiter.poll_ready(inner.as_fd(), waker)? else {
                let awaited = if direction == Direction::Read {
                    self.input_age.note_wait();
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
                    if direction == Direction::Read {
                        self.input_age.note_read(has_drained);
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

    /// A call that only tests readiness. It succeeds if the descriptor is ready in `direction`, and
    /// otherwise fails with `WouldBlock`.
    pub(crate) fn probe(direction: Direction) -> impl Call<T, ()> {
        move |inner: &T| match poller::is_ready_now(inner.as_fd(), direction.interest())? {
            true => Ok(().into()),
            false => Err(ErrorKind::WouldBlock.into()),
        }
    }
}

impl<T: AsFd> Drop for Watched<T> {
    fn drop(&mut self) {
        // The last close waits under `SO_LINGER`, so on a worker it is left to another thread.
        if let Some(inner) = self.deregister()
            && self.may_linger
            && ambient::runner_number().is_some()
            && socket::lingers(inner.as_fd())
            && let Ok(last) = inner.as_fd().try_clone_to_owned()
        {
            drop(inner);
            run_detached(|| drop(last));
        }
    }
}

/// Repeats `call` for as long as a signal interrupts it.
#[inline]
pub(crate) fn retry_interrupted<R>(mut call: impl FnMut() -> io::Result<R>) -> io::Result<R> {
    loop {
        match call() {
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            result => return result,
        }
    }
}
