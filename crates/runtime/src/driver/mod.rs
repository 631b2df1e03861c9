//! Everything that a worker polls or sleeps in: its timers and its descriptors.
//!
//! A [`Driver`] belongs to one kernel thread, and other threads reach it through a
//! [`DriverHandle`]. Drivers hold only `Waker`s, so they know nothing of the scheduler.

pub(crate) mod fallback;
mod io;
mod timer;

use std::os::fd::OwnedFd;
use std::sync::{Arc, Weak};
use std::task::Waker;
use std::thread::{self, Thread};

use io::IoDriver;
pub(crate) use io::{Direction, Edge, EventBuffers, Reactor, Source, WaiterKey};
pub(crate) use timer::Timer;
use timer::Timers;

use crate::sys::clock::{self, NEVER, Nanos};
use crate::sys::heap::Shrink;
use crate::sys::poller::Poller;

pub(crate) struct Driver {
    timers: Arc<Timers>,
    /// Kept only to save an allocation each time that timers fire.
    expired: Vec<Waker>,
    parker: Parker,
}

/// What a driver's thread sleeps in.
enum Parker {
    Epoll(IoDriver),
    /// `thread::park`, which needs no descriptor and so cannot watch any.
    Thread,
}

/// Lets any thread set a timer on a [`Driver`], end its sleep, or poll it.
#[derive(Clone)]
pub(crate) struct DriverHandle {
    timers: Arc<Timers>,
    unparker: Unparker,
}

#[derive(Clone)]
enum Unparker {
    /// The poller is weak because handles outlive their runtime, whose descriptors must close.
    Epoll(Arc<Reactor>, Weak<Poller>),
    Thread(Thread),
}

impl Driver {
    pub(crate) fn new() -> std::io::Result<(Driver, DriverHandle)> {
        Driver::with_epoll(Timers::new())
    }

    fn with_epoll(timers: Arc<Timers>) -> std::io::Result<(Driver, DriverHandle)> {
        let poller = Arc::new(Poller::new()?);
        let reactor = Reactor::new(Arc::clone(&poller));
        let unparker = Unparker::Epoll(Arc::clone(&reactor), Arc::downgrade(&poller));
        let handle = DriverHandle { timers: Arc::clone(&timers), unparker };
        let parker = Parker::Epoll(IoDriver::new(poller, reactor));
        Ok((Driver { timers, expired: Vec::new(), parker }, handle))
    }

    /// No timer is due before this.
    #[inline(always)]
    pub(crate) fn next_deadline(&self) -> Nanos {
        self.timers.next_deadline()
    }

    #[inline(always)]
    pub(crate) fn fire_timers(&mut self, now: Nanos) {
        self.timers.fire(now, &mut self.expired);
    }

    /// Fires every timer early, for a worker that is stopping. A future that outlives the runtime
    /// then sets its timer again wherever it is polled next.
    pub(crate) fn evict_timers(&mut self) {
        self.fire_timers(NEVER);
    }

    /// Polls the descriptors, if a worker that has other work is due to.
    #[inline(always)]
    pub(crate) fn poll_io_while_busy(&mut self, now: Nanos) {
        if let Parker::Epoll(io) = &mut self.parker {
            io.poll_while_busy(now);
        }
    }

    /// Polls the descriptors, if an idle worker is due to. Returns whether it did. The caller must
    /// then call [`dispatch_io`](Self::dispatch_io).
    #[inline(always)]
    pub(crate) fn poll_io_while_idle(&mut self, now: Nanos) -> bool {
        match &mut self.parker {
            Parker::Epoll(io) => io.poll_while_idle(now),
            Parker::Thread => false,
        }
    }

    /// Sleeps until `deadline`, the next timer, an I/O event or an unpark, and may return early.
    /// It wakes nobody, so that the caller can mark itself awake before it calls
    /// [`dispatch_io`](Self::dispatch_io).
    pub(crate) fn park(&mut self, deadline: Nanos) {
        let deadline = deadline.min(self.next_deadline());
        match &mut self.parker {
            Parker::Epoll(io) => io.wait_until(deadline),
            Parker::Thread => {
                clock::until(deadline).map_or_else(thread::park, thread::park_timeout)
            }
        }
    }

    /// Whether the last sleep or idle poll found I/O events.
    pub(crate) fn has_io_events(&self) -> bool {
        matches!(&self.parker, Parker::Epoll(io) if io.has_events())
    }

    /// Frees what a burst of timers left.
    pub(crate) fn shrink_buffers(&mut self) {
        self.expired.shrink();
    }

    /// Wakes the waiters for the I/O events that the last sleep or idle poll found.
    pub(crate) fn dispatch_io(&mut self, now: Nanos) {
        if let Parker::Epoll(io) = &mut self.parker {
            io.dispatch(now);
        }
    }
}

impl DriverHandle {
    /// Has `waker` woken at `deadline`, or soon after. This does not shorten a sleep that has
    /// begun, so the caller must be the driver's own thread, or [`unpark`](Self::unpark) it.
    #[inline]
    pub(crate) fn set_timer(&self, deadline: Nanos, waker: Waker) -> Timer {
        Arc::clone(&self.timers).set(deadline, waker)
    }

    /// As [`set_timer`](Self::set_timer), for a timer that cannot be cancelled.
    pub(crate) fn wake_at(&self, deadline: Nanos, waker: Waker) {
        self.timers.set_detached(deadline, waker);
    }

    /// `None` if the driver has no epoll set.
    #[inline]
    pub(crate) fn reactor(&self) -> Option<&Arc<Reactor>> {
        match &self.unparker {
            Unparker::Epoll(reactor, _) => Some(reactor),
            Unparker::Thread(_) => None,
        }
    }

    /// Ends the driver's current [`park`](Driver::park), or else its next.
    pub(crate) fn unpark(&self) {
        match &self.unparker {
            Unparker::Epoll(_, poller) => poller.upgrade().into_iter().for_each(|it| it.ring()),
            Unparker::Thread(thread) => thread.unpark(),
        }
    }

    /// Has data on `socket` unpark the driver too, in place of any earlier such socket.
    pub(crate) fn unpark_on_data(&self, socket: OwnedFd) -> std::io::Result<()> {
        let Unparker::Epoll(_, poller) = &self.unparker else {
            return Err(std::io::ErrorKind::Unsupported.into());
        };
        poller.upgrade().map_or(Ok(()), |poller| poller.also_wake_on(socket))
    }

    /// Fires the timers and polls the descriptors of a driver whose own thread is stuck.
    pub(crate) fn poll_for_owner(&self, now: Nanos, buffers: &mut EventBuffers) {
        self.timers.fire(now, &mut buffers.wakers);
        self.reactor().inspect(|reactor| reactor.poll_for_owner(buffers));
    }

    /// Stops watching descriptors. Their waiters are woken, and so register with another driver.
    pub(crate) fn close_io(&self) {
        self.reactor().inspect(|reactor| reactor.close());
    }
}
