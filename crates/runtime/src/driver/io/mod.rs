//! Waiting for descriptors, and how often a worker asks the kernel about them.
//!
//! An empty `epoll_wait` costs as much as several spawns, and a hand-off that arrives during one
//! waits for its end. So a worker polls only while some descriptor is awaited, and then rarely,
//! unless events have been coming.

mod reactor;
mod source;

use std::sync::Arc;
use std::time::Duration;

pub(super) use reactor::wake_all;
pub(crate) use reactor::{EventBuffers, Reactor};
pub(crate) use source::{Direction, Edge, Source, WaiterKey};

use crate::sys::clock::{self, MICROSECOND, NEVER, Nanos};
use crate::sys::poller::Poller;

/// Work that an event wakes joins the back of the run queue, so a busy worker would gain little by
/// polling more often than this.
const POLL_PERIOD_WHILE_BUSY: Nanos = 50 * MICROSECOND;
const POLL_PERIOD_WHILE_IDLE: Nanos = 10 * MICROSECOND;
/// One event makes another likely, so for this long after it an idle worker polls without a pause.
const BUSY_POLL_AFTER_EVENT: Nanos = 200 * MICROSECOND;

/// The part of an epoll set that only its own thread uses.
pub(super) struct IoDriver {
    poller: Arc<Poller>,
    reactor: Arc<Reactor>,
    buffers: EventBuffers,
    polled_at: Nanos,
    busy_poll_until: Nanos,
    /// When the poller's alarm is set for. It is often the same from one sleep to the next.
    alarm_at: Nanos,
}

impl IoDriver {
    pub(super) fn new(poller: Arc<Poller>, reactor: Arc<Reactor>) -> IoDriver {
        let buffers = EventBuffers::default();
        IoDriver { poller, reactor, buffers, polled_at: 0, busy_poll_until: 0, alarm_at: NEVER }
    }

    #[inline(always)]
    pub(super) fn poll_while_busy(&mut self, now: Nanos) {
        if self.reactor.is_awaited() && now >= self.polled_at + POLL_PERIOD_WHILE_BUSY {
            self.poll(now);
        }
    }

    /// Returns whether a poll was due. Its events are left for [`dispatch`](Self::dispatch).
    #[inline(always)]
    pub(super) fn poll_while_idle(&mut self, now: Nanos) -> bool {
        let is_due = self.reactor.is_awaited()
            && (now < self.busy_poll_until || now >= self.polled_at + POLL_PERIOD_WHILE_IDLE);
        if is_due {
            self.polled_at = now;
            self.poller.poll(&mut self.buffers.events);
        }
        is_due
    }

    #[inline(never)]
    fn poll(&mut self, now: Nanos) {
        self.poller.poll(&mut self.buffers.events);
        self.dispatch(now);
    }

    pub(super) fn wait_until(&mut self, deadline: Nanos) {
        let timeout = clock::until(deadline);
        if timeout == Some(Duration::ZERO) {
            return self.poller.poll(&mut self.buffers.events);
        }
        if std::mem::replace(&mut self.alarm_at, deadline) != deadline {
            self.poller.set_alarm(timeout);
        }
        self.poller.wait(&mut self.buffers.events);
    }

    pub(super) fn has_events(&self) -> bool {
        self.buffers.events.has_descriptors()
    }

    /// Wakes the waiters for the events of the last poll or wait.
    pub(super) fn dispatch(&mut self, now: Nanos) {
        self.polled_at = now;
        if self.reactor.dispatch(&mut self.buffers) {
            self.busy_poll_until = now + BUSY_POLL_AFTER_EVENT;
        }
    }
}
