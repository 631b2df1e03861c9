//! Limits how much of the event loop's time one connection can take.

use std::time::{Duration, Instant};

/// A client that causes more events than this in one window is ignored for a window, or longer if
/// it went far over.
const EVENTS_PER_WINDOW: usize = 2000;
pub(super) const WINDOW: Duration = Duration::from_millis(10);

/// Counts the events that a connection has caused in the current window.
pub(super) struct RateLimiter {
    window_ends: Instant,
    events: usize,
}

impl RateLimiter {
    pub(super) fn new(now: Instant) -> RateLimiter {
        RateLimiter { window_ends: now + WINDOW, events: 0 }
    }

    /// Adds `events`. If the connection is now over budget, returns when to serve it again.
    pub(super) fn charge(&mut self, events: usize, now: Instant) -> Option<Instant> {
        if now >= self.window_ends {
            *self = RateLimiter::new(now);
        }
        self.events += events;
        (self.events > EVENTS_PER_WINDOW)
            .then(|| now + WINDOW * (self.events / EVENTS_PER_WINDOW) as u32)
    }
}
