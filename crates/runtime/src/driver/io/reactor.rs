//! The descriptors in one epoll set. Any thread may add or remove one, or poll for a worker that is
//! stuck.

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::task::Waker;

use slab::Slab;

use crate::driver::Source;
use crate::sys::atomics::lock;
use crate::sys::poller::{Events, Interest, Poller, Readiness};
use crate::unwind::contain;

pub(crate) struct Reactor {
    /// `None` once it is closed.
    open: Mutex<Option<Open>>,
    /// The sides of sources that have waiters. It is only a hint of whether to poll.
    pub(super) awaited: AtomicUsize,
}

struct Open {
    poller: Arc<Poller>,
    /// An event can outlive its key and reach the next source, which then makes one needless call.
    sources: Slab<Arc<Source>>,
}

pub(super) enum Refusal {
    Closed,
    Os(io::Error),
}

/// The events of one poll, and buffers that are kept to save allocations.
#[derive(Default)]
pub(crate) struct EventBuffers {
    pub(crate) events: Events,
    sources: Vec<(Arc<Source>, Readiness)>,
    pub(crate) wakers: Vec<Waker>,
}

impl Reactor {
    pub(crate) fn new(poller: Arc<Poller>) -> Arc<Reactor> {
        let open = Mutex::new(Some(Open { poller, sources: Slab::new() }));
        Arc::new(Reactor { open, awaited: AtomicUsize::new(0) })
    }

    #[inline(always)]
    pub(crate) fn is_awaited(&self) -> bool {
        self.awaited.load(Relaxed) > 0
    }

    /// Wakes those who wait for the harvest's events. Returns whether there were any.
    pub(crate) fn dispatch(
        &self,
        EventBuffers { events, sources, wakers }: &mut EventBuffers,
    ) -> bool {
        if events.is_empty() {
            return false;
        }
        if let Some(open) = &*lock(&self.open) {
            let find = |(key, readiness)| Some((Arc::clone(open.sources.get(key)?), readiness));
            sources.extend(events.drain().filter_map(find));
        }
        sources.drain(..).for_each(|(source, readiness)| source.set_ready(readiness, wakers));
        wake_all(wakers)
    }

    /// Polls and dispatches on behalf of the owner.
    pub(crate) fn poll_for_owner(&self, buffers: &mut EventBuffers) {
        let poller = self.is_awaited().then(|| self.with(|open| Ok(Arc::clone(&open.poller))));
        if let Some(Ok(poller)) = poller {
            poller.poll_for_owner(&mut buffers.events);
            self.dispatch(buffers);
        }
    }

    /// Wakes every waiter, so that those which outlive the runtime are watched elsewhere.
    pub(crate) fn close(&self) {
        let Some(Open { sources, .. }) = lock(&self.open).take() else { return };
        let mut wakers = Vec::new();
        sources.into_iter().for_each(|(_, source)| source.forget(self, &mut wakers));
        wake_all(&mut wakers);
    }

    /// Returns the source's key.
    pub(super) fn add(
        &self,
        fd: BorrowedFd<'_>,
        interest: Interest,
        source: &Arc<Source>,
    ) -> Result<usize, Refusal> {
        self.with(|open| {
            open.poller.add(fd, open.sources.vacant_key(), interest)?;
            Ok(open.sources.insert(Arc::clone(source)))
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

    /// Closing a descriptor would not do: a duplicate keeps it in the set.
    pub(super) fn remove(&self, fd: BorrowedFd<'_>, key: usize) -> Result<(), Refusal> {
        self.with(|open| {
            open.sources.remove(key);
            open.poller.remove(fd)
        })
    }

    fn with<R>(&self, access: impl FnOnce(&mut Open) -> io::Result<R>) -> Result<R, Refusal> {
        access(lock(&self.open).as_mut().ok_or(Refusal::Closed)?).map_err(Refusal::Os)
    }
}

/// Returns whether there were any.
pub(super) fn wake_all(wakers: &mut Vec<Waker>) -> bool {
    wakers.drain(..).map(|waker| contain(|| waker.wake())).count() > 0
}
