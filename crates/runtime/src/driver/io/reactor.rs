//! The descriptors in one epoll set. Any thread may add or remove one, or poll for a worker that is
//! stuck.

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::task::Waker;

use crate::driver::Source;
use crate::paged_slab::PagedSlab;
use crate::sys::atomics::lock;
use crate::sys::fork::Process;
use crate::sys::poller::{Events, Interest, Poller, Readiness};
use crate::unwind::contain;

pub(crate) struct Reactor {
    /// `None` while it is closed.
    open: Mutex<Option<Open>>,
    /// How many registered directions have a waiter. While it is zero, the owner skips its polls.
    pub(super) awaited: AtomicUsize,
    /// A forked child shares the epoll set with this process, and must treat it as closed.
    process: Process,
}

struct Open {
    poller: Arc<Poller>,
    /// Indexed by epoll key. A late event for a key that has been reused reaches the wrong source,
    /// whose waiter then makes one system call in vain.
    sources: PagedSlab<Arc<Source>>,
}

/// Why the epoll set could not be changed.
pub(super) enum Refusal {
    Closed,
    Os(io::Error),
}

/// The events of one poll, and buffers that are kept to save allocations.
#[derive(Default)]
pub(crate) struct EventBuffers {
    pub(crate) events: Events,
    sources: Vec<(Arc<Source>, Readiness)>,
}

impl Reactor {
    /// It starts closed.
    pub(crate) fn new() -> Arc<Reactor> {
        let (open, awaited) = (Mutex::new(None), AtomicUsize::new(0));
        Arc::new(Reactor { open, awaited, process: Process::current() })
    }

    /// Gives a closed reactor an empty epoll set.
    pub(in crate::driver) fn open(&self, poller: Arc<Poller>) {
        *lock(&self.open) = Some(Open { poller, sources: PagedSlab::new() });
    }

    pub(in crate::driver) fn poller(&self) -> Option<Arc<Poller>> {
        self.with(|open| Ok(Arc::clone(&open.poller))).ok()
    }

    #[inline]
    pub(crate) fn is_awaited(&self) -> bool {
        self.awaited.load(Relaxed) > 0
    }

    /// Appends the wakers for the events in the buffers to `wakers`.
    pub(super) fn gather(&self, buffers: &mut EventBuffers, wakers: &mut Vec<Waker>) {
        let EventBuffers { events, sources } = buffers;
        if events.is_empty() {
            return;
        }
        if let Some(open) = &*lock(&self.open) {
            let find = |(key, readiness)| Some((Arc::clone(open.sources.get(key)?), readiness));
            sources.extend(events.drain().filter_map(find));
        }
        sources.drain(..).for_each(|(source, readiness)| source.set_ready(readiness, wakers));
    }

    /// Polls from another thread. Returns whether it consumed a wake-up that was meant for the owner.
    pub(crate) fn poll_for_owner(
        &self,
        buffers: &mut EventBuffers,
        wakers: &mut Vec<Waker>,
    ) -> bool {
        let Some(poller) = self.is_awaited().then(|| self.poller()).flatten() else { return false };
        poller.poll(&mut buffers.events);
        let has_wake_up = buffers.events.has_wake_up();
        self.gather(buffers, wakers);
        has_wake_up
    }

    /// Wakes every waiter. One that outlives the runtime then registers with another reactor.
    pub(crate) fn close(&self) {
        let Some(Open { mut sources, .. }) = lock(&self.open).take() else { return };
        let mut wakers = Vec::new();
        sources.values_mut().for_each(|source| source.forget(self, &mut wakers));
        wake_all(&mut wakers);
    }

    /// Adds `fd` to the epoll set, and returns the key that its events will carry.
    pub(super) fn add(
        &self,
        fd: BorrowedFd<'_>,
        interest: Interest,
        source: &Arc<Source>,
    ) -> Result<usize, Refusal> {
        self.with(|open| {
            let key = open.sources.insert(Arc::clone(source));
            let added = match open.poller.add(fd, key, interest) {
                // The entry is left from a time when this number named this file before.
                Err(error)
                    if error.kind() == io::ErrorKind::AlreadyExists && source.may_be_replaced() =>
                {
                    open.poller.modify(fd, key, interest)
                }
                added => added,
            };
            added.map(|()| key).inspect_err(|_| drop(open.sources.remove(key)))
        })
    }

    pub(super) fn modify(
        &self,
        fd: BorrowedFd<'_>,
        key: usize,
        interest: Interest,
    ) -> Result<(), Refusal> {
        self.with(|open| open.poller.modify(fd, key, interest))
    }

    /// Call it before closing `fd`. The kernel keeps a closed descriptor in the epoll set for as
    /// long as a duplicate of it is open.
    pub(super) fn remove(&self, fd: BorrowedFd<'_>, key: usize) -> Result<(), Refusal> {
        self.with(|open| {
            open.sources.remove(key);
            open.poller.remove(fd)
        })
    }

    fn with<R>(&self, access: impl FnOnce(&mut Open) -> io::Result<R>) -> Result<R, Refusal> {
        if self.process.is_ancestor() {
            return Err(Refusal::Closed);
        }
        access(lock(&self.open).as_mut().ok_or(Refusal::Closed)?).map_err(Refusal::Os)
    }
}

/// Wakes and removes each of `wakers`.
pub(crate) fn wake_all(wakers: &mut Vec<Waker>) {
    wakers.drain(..).for_each(|waker| contain(|| waker.wake()));
}
