//! What the C library needs of a [`Waitable`], for descriptors that belong to a C program. Like
//! [`internal`](crate::internal), it is no part of the public interface.

use std::future::poll_fn;
use std::io;
use std::os::fd::AsFd;

use scopeguard::guard;

use super::{Waitable, Watched};
use crate::driver::{Direction, WaiterKey};
use crate::ops::wait;

#[doc(hidden)]
impl<T: AsFd> Waitable<T> {
    /// As [`new`](Self::new), but neither checks the descriptor nor changes its flags. The caller's
    /// calls must avoid blocking in some other way, such as `MSG_DONTWAIT`.
    pub fn unchanged(inner: T) -> Waitable<T> {
        let watched = Watched::new(inner);
        watched.source().allow_replacement();
        Waitable { watched, _flag: None }
    }

    /// Wakes every waiter and makes it repeat its call, for example so that the call can notice a
    /// flag that has just been set.
    pub fn wake_waiters(&self) {
        self.watched.source().wake_waiters();
    }

    /// Call it once in each call that waits, after the first `Pending`. The program may have closed
    /// the descriptor, and reused its number for a file that epoll is not watching.
    pub fn renew(&self, is_writing: bool) -> io::Result<()> {
        self.watched
            .source()
            .renew(self.as_fd(), if is_writing { Direction::Write } else { Direction::Read })
    }

    /// Completes at the first event for readers that comes after this call, such as urgent data or a
    /// hang-up. That may be long before the future is polled.
    pub fn next_read_event(&self) -> impl Future<Output = io::Result<()>> {
        let source = self.watched.source();
        let seen = (Direction::Read, source.last_edge(Direction::Read));
        let mut key = guard(WaiterKey::Wanted, |key| source.leave(Direction::Read, key));
        poll_fn(move |cx| {
            source.poll_edge(self.as_fd(), seen, &mut key, cx.waker(), wait::nearer_reactor)
        })
    }
}
