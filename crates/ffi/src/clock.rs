//! Converts C's deadlines and timeouts to durations.

use std::ffi::c_int;
use std::time::{Duration, SystemTime};

use libc::timespec;

use crate::boundary::{Required, Result, invalid};

/// The time from now until `deadline` on `CLOCK_REALTIME`, or zero if it has passed.
pub(crate) fn until(deadline: Option<&timespec>) -> Result<Duration> {
    let deadline = deadline.required("the deadline")?;
    if !(0..1_000_000_000).contains(&deadline.tv_nsec) {
        return Err(invalid("the deadline's tv_nsec is not from 0 to 999999999"));
    }
    let since_epoch = Duration::new(deadline.tv_sec.max(0) as u64, deadline.tv_nsec as u32);
    Ok(since_epoch.saturating_sub(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()))
}

/// Converts a timeout in which, as for `poll`, a negative number means no limit.
pub(crate) fn milliseconds(count: c_int) -> Duration {
    u64::try_from(count).map_or(Duration::MAX, Duration::from_millis)
}
