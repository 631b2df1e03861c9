//! When a worker asks the kernel about its descriptors.
//!
//! An empty poll costs as much as several spawns, and a hand-off that arrives during one waits for
//! its end. So a worker polls only while a descriptor is awaited, and rarely unless events have
//! been coming.

use super::Worker;
use crate::driver::EventBuffers;
use crate::sys::clock::{MICROSECOND, Nanos};

/// New events join the back of the run queue, so a busy worker gains little by hearing of them
/// sooner.
const WHILE_BUSY: Nanos = 50 * MICROSECOND;
const WHILE_SPINNING: Nanos = 10 * MICROSECOND;
/// For this long after an event, a spinning worker does nothing but poll.
const LIVELY_FOR: Nanos = 200 * MICROSECOND;

#[derive(Default)]
pub(super) struct Sockets {
    pub(super) buffers: EventBuffers,
    polled_at: Nanos,
    lively_until: Nanos,
}

impl Worker<'_> {
    #[inline(always)]
    pub(super) fn poll_sockets_while_busy(&mut self, now: Nanos) {
        if self.worker.reactor.is_awaited() && now >= self.sockets.polled_at + WHILE_BUSY {
            self.poll_sockets(now);
        }
    }

    /// Returns whether the worker should go round its loop again instead of spinning on its lanes.
    #[inline(always)]
    pub(super) fn poll_sockets_while_spinning(&mut self, now: Nanos) -> bool {
        let Sockets { polled_at, lively_until, .. } = self.sockets;
        let is_due = self.worker.reactor.is_awaited()
            && (now < lively_until || now >= polled_at + WHILE_SPINNING);
        if is_due {
            self.poll_sockets(now);
        }
        is_due
    }

    #[inline(never)]
    fn poll_sockets(&mut self, now: Nanos) {
        self.poller.poll(&mut self.sockets.buffers.events);
        self.wake_for_events(now);
    }

    pub(super) fn wake_for_events(&mut self, now: Nanos) {
        self.sockets.polled_at = now;
        if self.worker.reactor.dispatch(&mut self.sockets.buffers) {
            self.sockets.lively_until = now + LIVELY_FOR;
        }
    }
}
