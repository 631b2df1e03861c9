//! Who is waiting for one descriptor, and whose turn it is to try.
//!
//! A lone waiter registers its waker with the descriptor's [`Source`]. Further waiters queue in a
//! [`Crowd`], of which an event wakes only the first. If that one's call succeeds it wakes the next,
//! and so on until a call would block. So an event costs the same however many wait.

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::task::{Poll, Wake, Waker};

use once_cell::race::OnceBox;

use crate::Error;
use crate::driver::{Direction, Edge, Source, WaiterKey};
use crate::ops::wait;
use crate::sync::wait_queue::{self, Status, WatchedQueue};
use crate::sys::clock::{self, MILLISECOND, NEVER, Nanos};

const LONGEST_SHORTAGE: Nanos = 1000 * MILLISECOND;

#[derive(Default)]
pub(super) struct Waiters {
    pub(super) source: Arc<Source>,
    /// One for each direction, made when two waiters first meet. All later waiters queue there.
    crowds: [OnceBox<Arc<Crowd>>; 2],
}

/// While it has queued waiters, either it is registered with the source as a waker, or a waiter that
/// it has chosen is on its way, and will choose another or register it again.
struct Crowd(WatchedQueue<()>);

impl Wake for Crowd {
    fn wake(self: Arc<Self>) {
        self.0.lock().choose_front();
    }
}

impl Waiters {
    /// A waiter for one call.
    pub(super) fn join(&self, direction: Direction) -> Waiter<'_> {
        self.waiter(direction, WaiterKey::Wanted)
    }

    /// The waiter that stands for the latest caller of a `poll_` method.
    pub(super) fn shared(&self, direction: Direction) -> Waiter<'_> {
        self.waiter(direction, WaiterKey::Shared)
    }

    #[inline]
    fn waiter(&self, direction: Direction, key: WaiterKey) -> Waiter<'_> {
        let is_new = key == WaiterKey::Wanted;
        Waiter {
            all: self,
            direction,
            key,
            place: None,
            is_new,
            has_turn: false,
            gives_up_at: NEVER,
        }
    }
}

/// One caller's wait. Dropping it removes its waker, and passes on its turn.
pub(super) struct Waiter<'a> {
    all: &'a Waiters,
    direction: Direction,
    key: WaiterKey,
    /// Its node in the crowd's queue, once it has joined that.
    place: Option<wait_queue::WaiterKey>,
    /// Its call has not been made yet.
    is_new: bool,
    /// The crowd has woken it, and it has not yet found the descriptor blocked.
    has_turn: bool,
    /// Set when it first lacks the resources to wait.
    gives_up_at: Nanos,
}

impl<'a> Waiter<'a> {
    pub(super) fn source(&self) -> &'a Source {
        &self.all.source
    }

    pub(super) fn direction(&self) -> Direction {
        self.direction
    }

    /// Ready when the waiter should make its call.
    #[inline]
    pub(super) fn poll_ready(
        &mut self,
        fd: BorrowedFd<'_>,
        waker: &Waker,
    ) -> Poll<io::Result<Edge>> {
        if std::mem::take(&mut self.is_new)
            && let Some(edge) = self.source().edge_for_new_call(self.direction)
        {
            return Poll::Ready(Ok(edge));
        }
        let crowd = &self.all.crowds[self.direction as usize];
        if self.key != WaiterKey::Wanted || crowd.get().is_none() {
            let mut key = self.key;
            let polled = self.poll_source(fd, &mut key, waker);
            self.key = key;
            if polled.is_ready() || key != WaiterKey::Wanted {
                return self.unless_short_of_resources(polled, waker);
            }
        }
        let crowd = crowd.get_or_init(|| Box::new(Arc::new(Crowd(WatchedQueue::new()))));
        let polled = self.poll_in_crowd(fd, crowd, waker);
        self.unless_short_of_resources(polled, waker)
    }

    #[inline]
    fn poll_source(
        &self,
        fd: BorrowedFd<'_>,
        key: &mut WaiterKey,
        waker: &Waker,
    ) -> Poll<io::Result<Edge>> {
        self.all.source.poll_ready(fd, self.direction, key, waker, wait::nearer_reactor)
    }

    #[inline(never)]
    fn poll_in_crowd(
        &mut self,
        fd: BorrowedFd<'_>,
        crowd: &Arc<Crowd>,
        waker: &Waker,
    ) -> Poll<io::Result<Edge>> {
        // The waiter is queued before the crowd is registered, so the next edge will find it.
        let mut queue = crowd.0.lock();
        match &self.place {
            None => self.place = Some(queue.push_back(waker, ())),
            Some(place) if !self.has_turn && queue.check(place, waker) == Status::Waiting => {
                return Poll::Pending;
            }
            Some(place) => {
                queue.requeue(place);
                queue.check(place, waker);
            }
        }
        drop(queue);
        let polled = self.poll_source(fd, &mut WaiterKey::Crowd, &Arc::clone(crowd).into());
        self.has_turn = polled.is_ready();
        polled
    }

    /// Having no thread, descriptor or memory with which to watch the descriptor may be a passing
    /// shortage. So the call is tried again after each pause, and fails only if the shortage lasts.
    #[inline]
    fn unless_short_of_resources(
        &mut self,
        polled: Poll<io::Result<Edge>>,
        waker: &Waker,
    ) -> Poll<io::Result<Edge>> {
        use libc::{EAGAIN, EMFILE, ENFILE, ENOMEM, ENOSPC};
        let Poll::Ready(Err(error)) = &polled else { return polled };
        let Some(EAGAIN | EMFILE | ENFILE | ENOMEM | ENOSPC) = error.raw_os_error() else {
            return polled;
        };
        self.source().assume_ready(self.direction);
        // A busy server may have no descriptor free for any time, and must still serve those that it has.
        if !matches!(error.raw_os_error(), Some(EMFILE | ENFILE)) {
            self.gives_up_at = self.gives_up_at.min(clock::now() + LONGEST_SHORTAGE);
        }
        if clock::now() >= self.gives_up_at {
            // As it is, `EAGAIN` would be taken for a timeout.
            return polled
                .map_err(|cause| io::Error::other(Error::os("wait for a descriptor")(cause)));
        }
        wait::retry_soon(waker);
        Poll::Pending
    }

    #[inline(never)]
    fn leave_crowd(&self, place: wait_queue::WaiterKey) {
        let crowd = self.all.crowds[self.direction as usize].get().expect("it has a place there");
        let mut queue = crowd.0.lock();
        let ((), was_chosen) = queue.leave(place);
        if queue.is_empty() {
            // Under the queue's lock, so that it cannot undo the registration of a newcomer.
            self.source().leave(self.direction, WaiterKey::Crowd);
        } else if was_chosen || self.has_turn {
            queue.choose_front();
        }
    }
}

impl Drop for Waiter<'_> {
    #[inline]
    fn drop(&mut self) {
        if let Some(place) = self.place.take() {
            self.leave_crowd(place);
        } else if let WaiterKey::Taken(_) = self.key {
            self.source().leave(self.direction, self.key);
        }
    }
}
