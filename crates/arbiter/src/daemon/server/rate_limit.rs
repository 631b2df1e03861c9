//! Limits how much of the event loop's time one connection can take.

use std::time::{Duration, Instant};

/// A client that causes more events than this in a window is not heard for the next.
const EVENTS_PER_WINDOW: usize = 2000;
pub(super) const WINDOW: Duration = Duration::from_millis(10);

/// How noisy a connection has been.
pub(super) struct RateLimiter {
    window_ends: Instant,
    events: usize,
}

impl RateLimiter {
    pub(super) fn new(now: Instant) -> RateLimiter {
        RateLimiter { window_ends: now + WINDOW, events: 0 }
    }

    /// Returns when the connection may be heard again, if this has put it over its budget.
    pub(super) fn charge(&mut self, events: usize, now: Instant) -> Option<Instant> {
        if now >= self.window_ends {
            *self = RateLimiter::new(now);
        }
        self.events += events;
        (self.events > EVENTS_PER_WINDOW)
            .then(|| now + WINDOW * (self.events / EVENTS_PER_WINDOW) as u32)
    }
}
