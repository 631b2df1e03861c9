//! Waiting for descriptors, and how often a worker asks the kernel about them.
//!
//! An empty `epoll_wait` costs as much as several spawns, and a hand-off that arrives during one
//! waits for its end. So a worker polls only while some descriptor is awaited, and then rarely,
//! unless events have been coming.

mod reactor;
mod source;

use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

pub(crate) use reactor::{EventBuffers, Reactor, wake_all};
pub(crate) use source::{Direction, Edge, Source, WaiterKey};

use crate::sys::clock::{self, MICROSECOND, NEVER, Nanos};
use crate::sys::poller::Poller;

/// Work that an event wakes joins the back of the run queue, so a busy worker would gain little by
/// polling more often than this.
const POLL_PERIOD_WHILE_BUSY: Nanos = 50 * MICROSECOND;
const POLL_PERIOD_WHILE_IDLE: Nanos = 10 * MICROSECOND;
/// One event makes another likely, so for this long after it an idle worker polls without a pause.
const BUSY_POLL_AFTER_EVENT: Nanos = 200 * MICROSECOND;

/// The part of an epoll set that only its owner uses.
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

    #[inline]
    pub(super) fn poll_if_due(
        &mut self,
        now: Nanos,
        is_idle: bool,
        wakers: &mut Vec<Waker>,
    ) -> bool {
        let period = match is_idle {
            true if now < self.busy_poll_until => 0,
            true => POLL_PERIOD_WHILE_IDLE,
            false => POLL_PERIOD_WHILE_BUSY,
        };
        let is_due = self.reactor.is_awaited() && now >= self.polled_at + period;
        if is_due {
            self.poller.poll(&mut self.buffers.events);
            self.gather(now, wakers);
        }
        is_due
    }

    /// Returns the time.
    pub(super) fn wait_until(&mut self, deadline: Nanos, wakers: &mut Vec<Waker>) -> Nanos {
        let timeout = clock::until(deadline);
        if timeout == Some(Duration::ZERO) {
            self.poller.poll(&mut self.buffers.events);
        } else {
            if std::mem::replace(&mut self.alarm_at, deadline) != deadline {
                self.poller.set_alarm(timeout);
            }
            self.poller.wait(&mut self.buffers.events);
        }
        let now = clock::now();
        self.gather(now, wakers);
        now
    }

    fn gather(&mut self, now: Nanos, wakers: &mut Vec<Waker>) {
        let before = wakers.len();
        self.polled_at = now;
        self.reactor.gather(&mut self.buffers, wakers);
        if wakers.len() > before {
            self.busy_poll_until = now + BUSY_POLL_AFTER_EVENT;
        }
    }
}
