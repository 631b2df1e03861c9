//! Which worker holds which core.
//!
//! A `source` grants cores. The `controller` takes and returns them as the policy's plan asks, gives
//! each to a worker of the `pool`, and has `publish` turn the result into a layout. The `monitor`
//! measures load for the policy, and rescues work from stuck workers.

mod controller;
mod monitor;
mod pool;
mod publish;
mod reconnector;
mod source;

pub(crate) use controller::Controller;
pub(crate) use monitor::Monitor;
pub(crate) use reconnector::Reconnector;
pub(crate) use source::Embedded;
