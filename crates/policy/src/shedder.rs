//! Deciding which requests to refuse under overload.

use std::time::Duration;

use crate::Priority;

/// A delay must stand above the target for ten times the target, and for at least this.
const LEAST_PATIENCE: Duration = Duration::from_millis(50);
/// While another core might come, the delay must stand for this many times as long.
const PATIENCE_WITH_ROOM: u32 = 4;

/// What is known of a request as it starts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Arrival {
    /// The time, counted from an arbitrary fixed moment.
    pub now: Duration,
    /// How long the request has waited.
    pub delay: Duration,
    /// The request's priority.
    pub priority: Priority,
    /// Whether the program may yet be given another core.
    pub has_room: bool,
}

impl Arrival {
    /// A request of normal priority, in a program that has all the cores that it can have.
    pub fn new(now: Duration, delay: Duration) -> Arrival {
        Arrival { now, delay, priority: Priority::Normal, has_room: false }
    }
}

/// Admits or refuses the requests of one queue, by how long they have waited.
///
/// A burst makes a delay that goes away, and overload makes one that stands. So nothing is refused
/// until the delay has stayed above the target for ten times the target, and at least 50 ms. From
/// then on, each request that has waited longer than the target is refused, which holds the delay
/// there, and so is every request of a lower priority. That ends once none has been late for as long.
///
/// ```
/// use std::time::Duration;
/// use arachne_policy::{Arrival, Shedder};
///
/// let ms = Duration::from_millis;
/// let mut shedder = Shedder::new(ms(5));
/// assert!(shedder.admit(Arrival::new(ms(100), ms(20))));
/// assert!(!shedder.admit(Arrival::new(ms(150), ms(60))));
/// assert!(shedder.admit(Arrival::new(ms(151), ms(4))));
/// ```
#[derive(Clone, Debug)]
pub struct Shedder {
    target: Duration,
    /// From the highest priority to the lowest.
    levels: [Level; 3],
}

#[derive(Clone, Copy, Debug, Default)]
struct Level {
    last_arrival: Duration,
    above_since: Option<Duration>,
    sheds_until: Duration,
}

impl Shedder {
    /// A shedder that holds the delay near `target`.
    pub fn new(target: Duration) -> Shedder {
        Shedder { target, levels: Default::default() }
    }

    /// Whether the request should be served.
    pub fn admit(&mut self, Arrival { now, delay, priority, has_room }: Arrival) -> bool {
        let (higher, rest) = self.levels.split_at_mut(match priority {
            Priority::High => 0,
            Priority::Normal => 1,
            Priority::Low => 2,
        });
        let (level, excess) = (&mut rest[0], delay.saturating_sub(self.target));
        // Unless this request was already waiting at the last arrival, the queue may have emptied.
        let gap = now.saturating_sub(std::mem::replace(&mut level.last_arrival, now));
        let earlier = level.above_since.filter(|_| gap <= delay).unwrap_or(now);
        level.above_since = (!excess.is_zero()).then(|| earlier.min(now.saturating_sub(excess)));

        let patience = self.target.saturating_mul(10).max(LEAST_PATIENCE);
        let needed = if has_room { patience.saturating_mul(PATIENCE_WITH_ROOM) } else { patience };
        let is_late =
            level.above_since.is_some_and(|since| now < level.sheds_until || now - since >= needed);
        if is_late {
            level.sheds_until = now.saturating_add(patience);
        }
        !is_late && higher.iter().all(|level| now >= level.sheds_until)
    }
}
