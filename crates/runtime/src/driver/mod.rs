//! Everything that a worker polls or sleeps in: its timers and its descriptors.
//!
//! A [`Driver`] belongs to one kernel thread, and other threads reach it through a
//! [`DriverHandle`]. Drivers hold only `Waker`s, so they know nothing of the scheduler.

pub(crate) mod fallback;
mod io;
mod timer;

use std::os::fd::OwnedFd;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::task::Waker;
use std::time::Duration;

use io::IoDriver;
pub(crate) use io::{Direction, Edge, EventBuffers, Reactor, Source, WaiterKey};
use timer::Timers;
pub(crate) use timer::{TIMER_RESOLUTION, Timer};

use crate::sys::atomics::lock;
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
    /// This needs no descriptor, and so cannot watch any.
    Doorbell(Arc<Doorbell>),
}

/// Lets any thread set a timer on a [`Driver`], end its sleep, or poll it. It can outlive the driver
/// and its descriptors, and be given another.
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
        let waited = self.rung.wait_timeout_while(lock(&self.has_rung), timeout, |it| !*it);
        *waited.unwrap_or_else(PoisonError::into_inner).0 = false;
    }
}

impl Driver {
    /// A driver with an epoll set, for a `handle` that has none.
    pub(crate) fn with_epoll(handle: &DriverHandle) -> std::io::Result<Driver> {
        let io = IoDriver::new(handle.open_epoll()?, Arc::clone(&handle.reactor));
        Ok(Driver { parker: Parker::Epoll(io), ..Driver::without_epoll(handle) })
    }

    /// Descriptors that are registered with this one go to the [`fallback`] driver.
    pub(crate) fn without_epoll(handle: &DriverHandle) -> Driver {
        let parker = Parker::Doorbell(Arc::clone(&handle.doorbell));
        Driver { timers: Arc::clone(&handle.timers), expired: Vec::new(), parker }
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
            Parker::Doorbell(_) => false,
        }
    }

    /// Sleeps until `deadline`, the next timer, an I/O event or an unpark, and may return early.
    /// It wakes nobody, so that the caller can mark itself awake before it calls
    /// [`dispatch_io`](Self::dispatch_io).
    pub(crate) fn park(&mut self, deadline: Nanos) {
        let deadline = deadline.min(self.next_deadline());
        match &mut self.parker {
            Parker::Epoll(io) => io.wait_until(deadline),
            Parker::Doorbell(doorbell) => doorbell.wait_until(deadline),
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
    pub(crate) fn new() -> DriverHandle {
        DriverHandle { timers: Timers::new(), reactor: Reactor::new(), doorbell: Arc::default() }
    }

    /// Makes an epoll set, which lasts until [`close_io`](Self::close_io).
    pub(crate) fn open_epoll(&self) -> std::io::Result<Arc<Poller>> {
        Poller::new().map(Arc::new).inspect(|poller| self.reactor.open(Arc::clone(poller)))
    }

    pub(crate) fn poller(&self) -> Option<Arc<Poller>> {
        self.reactor.poller()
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

    #[inline]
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

    /// Fires the timers and polls the descriptors of a driver whose own thread is stuck. If it returns
    /// true, and that thread may be asleep by now, the caller must [`unpark`](Self::unpark) it.
    #[must_use]
    pub(crate) fn poll_for_owner(&self, now: Nanos, buffers: &mut EventBuffers) -> bool {
        self.timers.fire(now, &mut buffers.wakers);
        self.reactor.poll_for_owner(buffers)
    }

    /// Stops watching descriptors. Their waiters are woken, and so register with another driver.
    pub(crate) fn close_io(&self) {
        self.reactor.close();
    }
}
