//! Everything that a worker polls or sleeps in: its timers and its descriptors.
//!
//! A [`Driver`] has one owner, and other threads reach it through a [`DriverHandle`]. Drivers hold only
//! `Waker`s, so they know nothing of the scheduler. A waker may take any time, so they only gather those that
//! are due, for the caller to wake.

pub(crate) mod fallback;
mod io;
mod timer;

use std::os::fd::OwnedFd;
use std::sync::{Arc, Condvar, Mutex};
use std::task::Waker;
use std::time::Duration;

use io::IoDriver;
pub(crate) use io::{Direction, Edge, EventBuffers, Reactor, Source, WaiterKey, wake_all};
use timer::Timers;
pub(crate) use timer::{TIMER_RESOLUTION, Timer};

use crate::sys::atomics::lock;
use crate::sys::clock::{self, Nanos};
use crate::sys::poller::Poller;

pub(crate) struct Driver {
    timers: Arc<Timers>,
    parker: Parker,
}

/// What a driver's thread sleeps in.
enum Parker {
    Epoll(IoDriver),
    /// This needs no descriptor, and so cannot watch any.
    Doorbell(Arc<Doorbell>),
}

/// Lets any thread set a timer on a [`Driver`], end its sleep, or poll it. It can outlive the driver
/// and its descriptors.
#[derive(Clone)]
pub(crate) struct DriverHandle {
    timers: Arc<Timers>,
    reactor: Arc<Reactor>,
    /// Ends the sleep of a driver that has no epoll set.
    doorbell: Arc<Doorbell>,
}

#[derive(Default)]
struct Doorbell {
    has_rung: Mutex<bool>,
    rung: Condvar,
}

impl Doorbell {
    fn ring(&self) {
        *lock(&self.has_rung) = true;
        self.rung.notify_one();
    }

    fn wait_until(&self, deadline: Nanos) {
        let timeout = clock::until(deadline).unwrap_or(Duration::MAX);
        *lock(&self.has_rung).wait_while(&self.rung, timeout, |it| !*it) = false;
    }
}

impl Driver {
    /// A driver with an epoll set, for a `handle` that has none.
    pub(crate) fn with_epoll(handle: &DriverHandle) -> std::io::Result<Driver> {
        let poller = Arc::new(Poller::new()?);
        handle.reactor.open(Arc::clone(&poller));
        let io = IoDriver::new(poller, Arc::clone(&handle.reactor));
        Ok(Driver { parker: Parker::Epoll(io), ..Driver::without_epoll(handle) })
    }

    /// Descriptors that are registered with this one go to the [`fallback`] driver.
    pub(crate) fn without_epoll(handle: &DriverHandle) -> Driver {
        let parker = Parker::Doorbell(Arc::clone(&handle.doorbell));
        Driver { timers: Arc::clone(&handle.timers), parker }
    }

    /// No timer is due before this.
    #[inline]
    pub(crate) fn next_deadline(&self) -> Nanos {
        self.timers.next_deadline()
    }

    /// With `NEVER` it takes every timer, for a worker that is stopping. A future that outlives the runtime
    /// then sets its timer again wherever it is polled next.
    #[inline]
    pub(crate) fn expire_timers(&self, now: Nanos, wakers: &mut Vec<Waker>) {
        self.timers.expire(now, wakers);
    }

    /// Polls the descriptors, if that is due, and returns whether it was.
    #[inline]
    pub(crate) fn poll_io(&mut self, now: Nanos, is_idle: bool, wakers: &mut Vec<Waker>) -> bool {
        match &mut self.parker {
            Parker::Epoll(io) => io.poll_if_due(now, is_idle, wakers),
            Parker::Doorbell(_) => false,
        }
    }

    /// Sleeps until `deadline`, the next timer, an I/O event or an unpark, and may return early. Returns the time.
    pub(crate) fn park(&mut self, deadline: Nanos, wakers: &mut Vec<Waker>) -> Nanos {
        let deadline = deadline.min(self.next_deadline());
        match &mut self.parker {
            Parker::Epoll(io) => io.wait_until(deadline, wakers),
            Parker::Doorbell(doorbell) => {
                doorbell.wait_until(deadline);
                clock::now()
            }
        }
    }
}

impl DriverHandle {
    pub(crate) fn new() -> DriverHandle {
        DriverHandle { timers: Timers::new(), reactor: Reactor::new(), doorbell: Arc::default() }
    }

    fn poller(&self) -> Option<Arc<Poller>> {
        self.reactor.poller()
    }

    /// Whether a timer or a descriptor has a waiter that is due to be woken.
    pub(crate) fn has_events(&self, now: Nanos) -> bool {
        self.next_deadline() <= now
            || (self.reactor.is_awaited() && self.poller().is_some_and(|it| it.has_events()))
    }

    /// No timer is due before this.
    pub(crate) fn next_deadline(&self) -> Nanos {
        self.timers.next_deadline()
    }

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

    pub(crate) fn reactor(&self) -> &Arc<Reactor> {
        &self.reactor
    }

    /// Ends the driver's current [`park`](Driver::park), or else its next.
    pub(crate) fn unpark(&self) {
        self.poller().map_or_else(|| self.doorbell.ring(), |poller| poller.ring());
    }

    /// Has data on `socket` unpark the driver too, in place of any earlier such socket.
    pub(crate) fn unpark_on_data(&self, socket: OwnedFd) -> std::io::Result<()> {
        self.poller().map_or(Ok(()), |poller| poller.also_wake_on(socket))
    }

    /// Gathers the wakers that are due, for an owner that is stuck. If it returns true, it has consumed an
    /// [`unpark`](Self::unpark), which the caller must repeat if the owner may be asleep by now.
    #[must_use]
    pub(crate) fn poll(
        &self,
        now: Nanos,
        events: &mut EventBuffers,
        wakers: &mut Vec<Waker>,
    ) -> bool {
        self.timers.expire(now, wakers);
        self.reactor.poll_for_owner(events, wakers)
    }

    /// Fires every timer early, for a driver that has stopped.
    pub(crate) fn evict_timers(&self) {
        let mut wakers = Vec::new();
        self.timers.expire(clock::NEVER, &mut wakers);
        wake_all(&mut wakers);
    }

    /// Stops watching descriptors. Their waiters are woken, and so register with another driver.
    pub(crate) fn close_io(&self) {
        self.reactor.close();
    }
}
