//! What is known of one descriptor's readiness, who waits for it, and which reactors watch it.
//!
//! ```text
//!   ready --- a call would block ---> not ready --- an edge ---> ready
//! ```
//!
//! Edges are counted, and a call clears readiness only if none came while it was being made. So a
//! waiter never sleeps through an edge, and one that finds a side not ready skips the call.
//!
//! Each side is watched by the reactor of whoever last waited for it. A descriptor that never makes
//! anyone wait is never added to an epoll set.

use std::os::fd::BorrowedFd;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::task::{Poll, Waker};
use std::{io, mem, ptr};

use super::reactor::{Refusal, wake_all};
use crate::driver::{Reactor, fallback};
use crate::sys::atomics::lock;
use crate::sys::poller::{Interest, Readiness};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Direction {
    Read,
    Write,
}

impl Direction {
    pub(crate) fn interest(self) -> Interest {
        [Interest::Read, Interest::Write][self as usize]
    }
}

/// The count of edges when a side was found ready.
#[derive(Clone, Copy)]
pub(crate) struct Edge(u32);

/// Tells one waiter from the others on its side.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum WaiterKey {
    /// The one that the `poll_` methods of a side share.
    Shared,
    /// Its own, which it has yet to take.
    Wanted,
    Taken(u64),
}

#[derive(Default)]
pub(crate) struct Source(Mutex<[Side; 2]>);

#[derive(Default)]
struct Side {
    edges: u32,
    is_blocked: bool,
    /// A hang-up, an error or urgent data can cut a read short with more to come and no edge.
    has_had_exception: bool,
    watcher: Option<Watcher>,
    waiters: Vec<(WaiterKey, Waker)>,
    places: u64,
}

struct Watcher {
    reactor: Arc<Reactor>,
    key: usize,
    is_awaited: bool,
}

impl Source {
    /// Ready if a call may succeed. Otherwise `waker` is woken at the next edge, by the reactor
    /// that `nearest` gives.
    pub(crate) fn poll_ready(
        self: &Arc<Self>,
        fd: BorrowedFd<'_>,
        direction: Direction,
        place: &mut WaiterKey,
        waker: &Waker,
        nearest: impl FnOnce(Option<&Arc<Reactor>>) -> io::Result<Option<Arc<Reactor>>>,
    ) -> Poll<io::Result<Edge>> {
        // Declared first, because a waker's destructor is user code and must run without the lock.
        let _replaced;
        let mut sides = lock(&self.0);
        let side = &sides[direction as usize];
        if !side.is_blocked {
            // The edge took every waiter out.
            if let WaiterKey::Taken(_) = place {
                *place = WaiterKey::Wanted;
            }
            return Poll::Ready(Ok(Edge(side.edges)));
        }
        if let Some(reactor) = nearest(side.watcher.as_ref().map(|watcher| &watcher.reactor))? {
            self.watch(&mut sides, fd, direction, reactor)?;
        }
        _replaced = sides[direction as usize].enlist(place, waker);
        Poll::Pending
    }

    /// A call that began after `edge` would have blocked.
    pub(crate) fn set_blocked(&self, direction: Direction, edge: Edge) {
        let side = &mut lock(&self.0)[direction as usize];
        side.is_blocked |= side.edges == edge.0;
    }

    /// A read of a byte stream that began after `edge` returned less than it had room for.
    pub(crate) fn set_drained(&self, edge: Edge) {
        let side = &mut lock(&self.0)[Direction::Read as usize];
        side.is_blocked |= side.edges == edge.0 && !side.has_had_exception;
    }

    /// Gives up a wait.
    pub(crate) fn leave(&self, direction: Direction, place: WaiterKey) {
        let mut sides = lock(&self.0);
        let side = &mut sides[direction as usize];
        let found = side.waiters.iter().position(|&(taken, _)| taken == place);
        let waiter = found.map(|at| side.waiters.swap_remove(at));
        side.note_waiters();
        drop((sides, waiter));
    }

    /// As an edge on both sides.
    pub(crate) fn wake_waiters(&self) {
        let mut wakers = Vec::new();
        lock(&self.0).iter_mut().for_each(|side| side.set_ready(&mut wakers));
        wake_all(&mut wakers);
    }

    /// Takes the descriptor out of every reactor, and wakes whoever still waits for it.
    pub(crate) fn retire(&self, fd: BorrowedFd<'_>) {
        let mut wakers = Vec::new();
        let mut sides = lock(&self.0);
        let [reader, writer] = sides.each_mut().map(|side| {
            side.set_ready(&mut wakers);
            side.watcher.take()
        });
        let writer =
            writer.filter(|it| !reader.as_ref().is_some_and(|other| other.is(&it.reactor)));
        for watcher in reader.iter().chain(&writer) {
            let _ = watcher.reactor.remove(fd, watcher.key);
        }
        drop(sides);
        wake_all(&mut wakers);
    }

    pub(super) fn set_ready(&self, readiness: Readiness, wakers: &mut Vec<Waker>) {
        let [reader, writer] = &mut *lock(&self.0);
        reader.has_had_exception |= readiness.is_exceptional();
        if readiness.may_read() {
            reader.set_ready(wakers);
        }
        if readiness.may_write() {
            writer.set_ready(wakers);
        }
    }

    /// `reactor` has closed.
    pub(super) fn forget(&self, reactor: &Reactor, wakers: &mut Vec<Waker>) {
        for side in &mut *lock(&self.0) {
            if side.watcher.as_ref().is_some_and(|watcher| watcher.is(reactor)) {
                side.set_ready(wakers);
                side.watcher = None;
            }
        }
    }

    #[cold]
    fn watch(
        self: &Arc<Self>,
        sides: &mut [Side; 2],
        fd: BorrowedFd<'_>,
        direction: Direction,
        reactor: Arc<Reactor>,
    ) -> io::Result<()> {
        let (side, other, others_interest) = match (direction, &mut *sides) {
            (Direction::Read, [reader, writer]) => (reader, writer, Interest::Write),
            (Direction::Write, [reader, writer]) => (writer, reader, Interest::Read),
        };
        if side.watcher.as_ref().is_some_and(|watcher| watcher.is(&reactor)) {
            return Ok(());
        }
        let others_key =
            |at: &Reactor| other.watcher.as_ref().filter(|it| it.is(at)).map(|it| it.key);
        // Either call makes the kernel report whatever is ready already.
        let watched = match others_key(&reactor) {
            Some(key) => reactor.modify(fd, key, Interest::Both).map(|()| key),
            None => reactor.add(fd, direction.interest(), self),
        };
        let key = match watched {
            Ok(key) => key,
            Err(Refusal::Os(error)) => return Err(error),
            Err(Refusal::Closed) => return self.watch(sides, fd, direction, fallback::reactor()?),
        };
        if let Some(old) = side.watcher.replace(Watcher { reactor, key, is_awaited: false }) {
            let _ = match others_key(&old.reactor) {
                Some(key) => old.reactor.modify(fd, key, others_interest),
                None => old.reactor.remove(fd, old.key),
            };
        }
        Ok(())
    }
}

impl Side {
    /// Returns the waker that had the place before.
    fn enlist(&mut self, place: &mut WaiterKey, waker: &Waker) -> Option<Waker> {
        if *place == WaiterKey::Wanted {
            self.places += 1;
            *place = WaiterKey::Taken(self.places);
        }
        let replaced = match self.waiters.iter_mut().find(|(taken, _)| taken == place) {
            Some((_, old)) => (!old.will_wake(waker)).then(|| mem::replace(old, waker.clone())),
            None => {
                self.waiters.reserve_exact(usize::from(self.waiters.is_empty()));
                self.waiters.push((*place, waker.clone()));
                None
            }
        };
        self.note_waiters();
        replaced
    }

    fn set_ready(&mut self, wakers: &mut Vec<Waker>) {
        (self.edges, self.is_blocked) = (self.edges.wrapping_add(1), false);
        wakers.extend(self.waiters.drain(..).map(|(_, waker)| waker));
        self.note_waiters();
    }

    fn note_waiters(&mut self) {
        if let Some(watcher) = &mut self.watcher {
            watcher.set_awaited(!self.waiters.is_empty());
        }
    }
}

impl Watcher {
    fn is(&self, reactor: &Reactor) -> bool {
        ptr::eq(&*self.reactor, reactor)
    }

    fn set_awaited(&mut self, is_awaited: bool) {
        match (mem::replace(&mut self.is_awaited, is_awaited), is_awaited) {
            (false, true) => _ = self.reactor.awaited.fetch_add(1, Relaxed),
            (true, false) => _ = self.reactor.awaited.fetch_sub(1, Relaxed),
            _ => {}
        }
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        self.set_awaited(false);
    }
}
