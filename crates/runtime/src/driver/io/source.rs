//! What is known of one descriptor's readiness, who waits for it, and which reactors watch it.
//!
//! Each direction, or *side*, is either ready or not:
//!
//! ```text
//!   ready --- a call fails with WouldBlock ---> not ready --- an epoll event (edge) ---> ready
//! ```
//!
//! An edge may come between a call's failure and its caller's report of that. So edges are counted,
//! and a report clears readiness only if the count is what it was before the call. A waiter thus
//! never sleeps through an edge, and one that finds its side not ready can skip the call.
//!
//! An edge wakes every waker that its side has. So that there are few, only one waiter registers its
//! own. Any others queue in `io::waiters`, which registers one waker for them all.
//!
//! Each side is registered with the reactor of whoever last waited for it, so that the wake-up is
//! usually local. A descriptor that never makes anyone wait is never added to an epoll set.

use std::os::fd::BorrowedFd;
use std::sync::atomic::AtomicBool;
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

/// How many edges a side had had when it was found ready.
#[derive(Clone, Copy)]
pub(crate) struct Edge(u32);

/// Tells one waiter from the others on its side.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum WaiterKey {
    /// All callers of the `poll_` methods use this one key, so only the latest is woken.
    Shared,
    /// The waiter gets a key of its own when it first has to wait.
    Wanted,
    Taken(u64),
    /// The key of the one waker that stands for a whole queue of waiters.
    Crowd,
}

#[derive(Default)]
pub(crate) struct Source {
    sides: Mutex<[Side; 2]>,
    /// The descriptor is a C program's, which may close it unseen and reuse its number.
    may_be_replaced: AtomicBool,
}

#[derive(Default)]
struct Side {
    edges: u32,
    is_blocked: bool,
    /// It is blocked because a stream is empty, so that any read would block. Otherwise it is known
    /// only that some call did.
    is_drained: bool,
    /// After a hang-up, an error or urgent data, a short read no longer proves that the socket is
    /// empty: more may be waiting, and no edge would announce it.
    has_had_exception: bool,
    registration: Option<Registration>,
    waiters: Vec<(WaiterKey, Waker)>,
    last_key: u64,
}

struct Registration {
    reactor: Arc<Reactor>,
    key: usize,
    is_awaited: bool,
}

impl Source {
    /// Ready if a call in `direction` may succeed. Otherwise `waker` is woken at the next edge.
    /// `nearest` is given the reactor that watches this side, and returns another if the side
    /// should move there.
    ///
    /// A `key` that is still `Wanted` after `Pending` was not registered, because another waiter is.
    pub(crate) fn poll_ready(
        self: &Arc<Self>,
        fd: BorrowedFd<'_>,
        direction: Direction,
        key: &mut WaiterKey,
        waker: &Waker,
        nearest: impl FnOnce(Option<&Arc<Reactor>>) -> io::Result<Option<Arc<Reactor>>>,
    ) -> Poll<io::Result<Edge>> {
        // Declared first, because a waker's destructor is user code and must run without the lock.
        let _replaced;
        let mut sides = lock(&self.sides);
        let side = &sides[direction as usize];
        if !side.is_blocked {
            // An edge removes every waiter, so there is usually nothing left to `leave`.
            if matches!(key, WaiterKey::Taken(_)) && side.waiters.is_empty() {
                *key = WaiterKey::Wanted;
            }
            return Poll::Ready(Ok(Edge(side.edges)));
        }
        if *key == WaiterKey::Wanted && side.waiters.iter().any(|it| it.0 != WaiterKey::Shared) {
            return Poll::Pending;
        }
        if let Some(reactor) =
            nearest(side.registration.as_ref().map(|registration| &registration.reactor))?
        {
            self.register(&mut sides, fd, direction, reactor)?;
        }
        _replaced = sides[direction as usize].add_waiter(key, waker);
        Poll::Pending
    }

    /// As a [`poll_ready`](Self::poll_ready) that is ready, for a call that is about to be made for
    /// the first time. That another call has blocked says nothing certain about this one, which may
    /// ask for less. `None` if the side is a stream that is known to be empty.
    pub(crate) fn edge_for_new_call(&self, direction: Direction) -> Option<Edge> {
        let side = &lock(&self.sides)[direction as usize];
        (!side.is_drained).then_some(Edge(side.edges))
    }

    /// Reports that a call failed with `WouldBlock`. `edge` is from before the call.
    pub(crate) fn set_blocked(&self, direction: Direction, edge: Edge) {
        let side = &mut lock(&self.sides)[direction as usize];
        side.is_blocked |= side.edges == edge.0;
    }

    /// Reports that a read of a byte stream did not fill its buffer, so the next would block.
    /// `edge` is from before the read.
    pub(crate) fn set_drained(&self, edge: Edge) {
        let side = &mut lock(&self.sides)[Direction::Read as usize];
        side.is_drained |= side.edges == edge.0 && !side.has_had_exception;
        side.is_blocked |= side.is_drained;
    }

    /// Lets the next call be made without an edge, which a side that no reactor watches never gets.
    pub(crate) fn assume_ready(&self, direction: Direction) {
        let side = &mut lock(&self.sides)[direction as usize];
        (side.is_blocked, side.is_drained) = (false, false);
    }

    pub(crate) fn allow_replacement(&self) {
        self.may_be_replaced.store(true, Relaxed);
    }

    pub(super) fn may_be_replaced(&self) -> bool {
        self.may_be_replaced.load(Relaxed)
    }

    /// Makes sure that a side's reactor watches the file which `fd` names now. If that is ready, there is
    /// an edge.
    pub(crate) fn renew(&self, fd: BorrowedFd<'_>, direction: Direction) -> io::Result<()> {
        let sides = lock(&self.sides);
        let Some(own) = &sides[direction as usize].registration else { return Ok(()) };
        let is_there =
            |side: &Side| side.registration.as_ref().is_some_and(|it| it.is(&own.reactor));
        let interest =
            if sides.iter().all(is_there) { Interest::Both } else { direction.interest() };
        match own.reactor.modify(fd, own.key, interest) {
            // A file that epoll refuses, such as a regular one, never blocks.
            Err(Refusal::Os(error)) if error.raw_os_error() != Some(libc::EPERM) => Err(error),
            _ => Ok(()),
        }
    }

    /// The count of a side's edges so far.
    pub(crate) fn last_edge(&self, direction: Direction) -> Edge {
        Edge(lock(&self.sides)[direction as usize].edges)
    }

    /// As [`poll_ready`](Self::poll_ready), but ready only once there has been an edge since `seen`. So
    /// the caller need not report that a call would block, which others would believe.
    pub(crate) fn poll_edge(
        self: &Arc<Self>,
        fd: BorrowedFd<'_>,
        (direction, seen): (Direction, Edge),
        key: &mut WaiterKey,
        waker: &Waker,
        nearest: impl FnOnce(Option<&Arc<Reactor>>) -> io::Result<Option<Arc<Reactor>>>,
    ) -> Poll<io::Result<()>> {
        let _replaced;
        let mut sides = lock(&self.sides);
        let side = &sides[direction as usize];
        if side.edges != seen.0 {
            return Poll::Ready(Ok(()));
        }
        if let Some(reactor) = nearest(side.registration.as_ref().map(|it| &it.reactor))? {
            self.register(&mut sides, fd, direction, reactor)?;
        }
        _replaced = sides[direction as usize].add_waiter(key, waker);
        Poll::Pending
    }

    /// Removes a waiter that has given up.
    pub(crate) fn leave(&self, direction: Direction, key: WaiterKey) {
        let mut sides = lock(&self.sides);
        let side = &mut sides[direction as usize];
        let found = side.waiters.iter().position(|&(taken, _)| taken == key);
        let waiter = found.map(|at| side.waiters.swap_remove(at));
        side.update_awaited();
        drop((sides, waiter));
    }

    /// Makes both sides ready, so that every waiter tries its call again.
    pub(crate) fn wake_waiters(&self) {
        let mut wakers = Vec::new();
        lock(&self.sides).iter_mut().for_each(|side| side.set_ready(&mut wakers));
        wake_all(&mut wakers);
    }

    /// Takes the descriptor out of every reactor, and wakes whoever still waits for it.
    pub(crate) fn retire(&self, fd: BorrowedFd<'_>) {
        let mut wakers = Vec::new();
        let mut sides = lock(&self.sides);
        let [reader, writer] = sides.each_mut().map(|side| {
            side.set_ready(&mut wakers);
            side.registration.take()
        });
        let writer =
            writer.filter(|it| !reader.as_ref().is_some_and(|other| other.is(&it.reactor)));
        for registration in reader.iter().chain(&writer) {
            let _ = registration.reactor.remove(fd, registration.key);
        }
        drop(sides);
        wake_all(&mut wakers);
    }

    pub(super) fn set_ready(&self, readiness: Readiness, wakers: &mut Vec<Waker>) {
        let [reader, writer] = &mut *lock(&self.sides);
        reader.has_had_exception |= readiness.is_exceptional();
        if readiness.may_read() {
            reader.set_ready(wakers);
        }
        if readiness.may_write() {
            writer.set_ready(wakers);
        }
    }

    /// Drops the registrations with `reactor`, which has closed, and collects their waiters.
    pub(super) fn forget(&self, reactor: &Reactor, wakers: &mut Vec<Waker>) {
        for side in &mut *lock(&self.sides) {
            if side.registration.as_ref().is_some_and(|registration| registration.is(reactor)) {
                side.set_ready(wakers);
                side.registration = None;
            }
        }
    }

    /// Moves one side to `reactor`. A descriptor can be in an epoll set only once, so two sides
    /// that are on one reactor share an entry.
    #[cold]
    fn register(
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
        if side.registration.as_ref().is_some_and(|registration| registration.is(&reactor)) {
            return Ok(());
        }
        let others_key =
            |at: &Reactor| other.registration.as_ref().filter(|it| it.is(at)).map(|it| it.key);
        // After either call the kernel reports what is ready already, so no edge is lost in the move.
        let registered = match others_key(&reactor) {
            Some(key) => reactor.modify(fd, key, Interest::Both).map(|()| key),
            None => reactor.add(fd, direction.interest(), self),
        };
        let key = match registered {
            Ok(key) => key,
            Err(Refusal::Os(error)) => return Err(error),
            Err(Refusal::Closed) => {
                return self.register(sides, fd, direction, fallback::reactor()?);
            }
        };
        if let Some(old) =
            side.registration.replace(Registration { reactor, key, is_awaited: false })
        {
            let _ = match others_key(&old.reactor) {
                Some(key) => old.reactor.modify(fd, key, others_interest),
                None => old.reactor.remove(fd, old.key),
            };
        }
        Ok(())
    }
}

impl Side {
    /// Returns the waker that this one replaces, for the caller to drop once it has unlocked.
    fn add_waiter(&mut self, key: &mut WaiterKey, waker: &Waker) -> Option<Waker> {
        if *key == WaiterKey::Wanted {
            self.last_key += 1;
            *key = WaiterKey::Taken(self.last_key);
        }
        let replaced = match self.waiters.iter_mut().find(|(taken, _)| taken == key) {
            Some((_, old)) => (!old.will_wake(waker)).then(|| mem::replace(old, waker.clone())),
            None => {
                self.waiters.reserve_exact(usize::from(self.waiters.is_empty()));
                self.waiters.push((*key, waker.clone()));
                None
            }
        };
        self.update_awaited();
        replaced
    }

    fn set_ready(&mut self, wakers: &mut Vec<Waker>) {
        self.edges = self.edges.wrapping_add(1);
        (self.is_blocked, self.is_drained) = (false, false);
        wakers.extend(self.waiters.drain(..).map(|(_, waker)| waker));
        self.update_awaited();
    }

    fn update_awaited(&mut self) {
        if let Some(registration) = &mut self.registration {
            registration.set_awaited(!self.waiters.is_empty());
        }
    }
}

impl Registration {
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

impl Drop for Registration {
    fn drop(&mut self) {
        self.set_awaited(false);
    }
}
