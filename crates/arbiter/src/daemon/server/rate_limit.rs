//! Limits how much of the event loop's time one connection can take, and how much of its CPU the loop can.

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

/// In a real-time class, the event loop would let a flood of connections starve its CPU. This keeps it to
/// about half of each window.
pub(super) struct DutyCycle {
    window_ends: Instant,
    busy: Duration,
}

impl DutyCycle {
    pub(super) fn new(now: Instant) -> DutyCycle {
        DutyCycle { window_ends: now + WINDOW, busy: Duration::ZERO }
    }

    /// Records work from `began` to `ended`, and returns how long to pause after it, if at all.
    pub(super) fn record(&mut self, began: Instant, ended: Instant) -> Option<Duration> {
        if began >= self.window_ends {
            *self = DutyCycle::new(began);
        }
        self.busy += ended - began;
        (self.busy > WINDOW / 2).then(|| self.busy.min(WINDOW))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_gets_half_of_the_time_and_a_trickle_is_never_held_up() {
        let (start, work) = (Instant::now(), Duration::from_micros(100));
        let paused_for = |gap| {
            let (mut cycle, mut now, mut paused) = (DutyCycle::new(start), start, Duration::ZERO);
            for _ in 0..10_000 {
                let pause = cycle.record(now, now + work).unwrap_or_default();
                (now, paused) = (now + work + pause + gap, paused + pause);
            }
            paused.as_millis()
        };
        assert!((990..=1000).contains(&paused_for(Duration::ZERO)));
        assert_eq!(paused_for(2 * work), 0);
    }
}
