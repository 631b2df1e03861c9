//! Which worker holds which core.
//!
//! A `source` grants cores. The `controller` takes and returns them as the policy's plan asks. Its `state`
//! gives each to a worker of the `pool`, and has `publish` turn the result into a layout. The `monitor`
//! measures load for the policy, and calls on `rescue`, `reclaim` and `inherited_pins`.

mod controller;
mod inherited_pins;
mod monitor;
mod pool;
mod publish;
mod reclaim;
mod reconnector;
mod rescue;
mod source;
mod state;

pub(crate) use controller::Controller;
pub(crate) use monitor::{Monitor, MonitorHandle};
pub(crate) use reconnector::Reconnector;
pub(crate) use source::Embedded;
