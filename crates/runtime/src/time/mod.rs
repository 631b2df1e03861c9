//! Timers for futures. A thread uses [`sleep`](crate::sleep) and the `_timeout` calls, or passes
//! one of these futures to [`wait`](crate::wait).
//!
//! Timers have a resolution of a microsecond and never fire early. Setting or cancelling one takes
//! constant time. They work outside a runtime too.
//!
//! ```
//! use std::time::Duration;
//! use arachne::time::{sleep, timeout};
//!
//! let late = timeout(Duration::from_micros(100), sleep(Duration::MAX));
//! assert!(arachne::run(|| arachne::wait(late)).is_err());
//! ```

mod interval;
mod sleep;
mod timeout;

pub use interval::{Interval, MissedTickBehavior, interval, interval_at};
#[cfg(feature = "hyper")]
pub(crate) use sleep::CENTURY;
pub use sleep::{Sleep, sleep, sleep_until};
pub use timeout::{Timeout, timeout, timeout_at};

pub use crate::error::Elapsed;

/// The present, as timers and deadlines see it. It is `Instant::now`, except in a test whose clock is
/// paused.
pub fn now() -> std::time::Instant {
    crate::ops::timer_clock::instant()
}
