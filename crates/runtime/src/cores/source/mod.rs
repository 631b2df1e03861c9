//! Where a runtime's cores come from: the process's own CPUs, or the arbiter.

mod arbiter;
mod embedded;

pub(super) use arbiter::ArbiterCores;
pub(crate) use embedded::Embedded;
