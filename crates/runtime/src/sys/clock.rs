//! The runtime's only source of time. Monotonic time is a plain number here, so that it fits in an
//! atomic.

use std::sync::LazyLock;
use std::time::{Duration, Instant};

/// A moment, counted from the first use of this module, or a span of time.
pub(crate) type Nanos = u64;

/// A deadline that does not arrive.
pub(crate) const NEVER: Nanos = Nanos::MAX;
pub(crate) const MICROSECOND: Nanos = 1_000;
pub(crate) const MILLISECOND: Nanos = 1_000_000;
/// How often to look again for something that no event announces, such as the end of a shortage.
pub(crate) const RETRY_PERIOD: Nanos = 2 * MILLISECOND;

static ORIGIN: LazyLock<Instant> = LazyLock::new(Instant::now);

pub(crate) fn now() -> Nanos {
    span(ORIGIN.elapsed())
}

pub(crate) fn instant_at(moment: Nanos) -> Instant {
    *ORIGIN + Duration::from_nanos(moment)
}

/// Converts an `Instant`. One from before the origin becomes zero.
#[inline]
pub(crate) fn at(moment: Instant) -> Nanos {
    span(moment.saturating_duration_since(*ORIGIN))
}

/// Spans beyond 584 years become [`NEVER`].
pub(crate) fn span(duration: Duration) -> Nanos {
    duration.as_secs().saturating_mul(1_000_000_000).saturating_add(duration.subsec_nanos().into())
}

pub(crate) fn deadline_after(duration: Duration) -> Nanos {
    now().saturating_add(span(duration))
}

/// The time left until `deadline`, or `None` if it is [`NEVER`].
pub(crate) fn until(deadline: Nanos) -> Option<Duration> {
    (deadline != NEVER).then(|| Duration::from_nanos(deadline.saturating_sub(now())))
}
