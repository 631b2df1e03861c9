//! Where a runtime's cores come from: its own CPUs, or the arbiter.

pub(super) mod arbiter;
mod embedded;
mod reconnector;

pub(crate) use embedded::Embedded;
pub(crate) use reconnector::Reconnector;
