//! Which worker holds which core.
//!
//! A `source` grants cores. The `controller` takes and returns them as the policy's plan asks. Its `state`
//! gives each to a worker of the `pool`, and has `publish` turn the result into a layout. The `monitor`
//! measures load for the policy, and calls on `reclaim`, `inherited_pins`, `tokio` and `stuck`.
//!
//! `stuck` keeps a `long_turn` for each worker that is stuck. It has `rescue` move that worker's work,
//! `spares` find it a stand-in, and `long_jobs` share out the CPUs, subject to `backoff`.

mod backoff;
mod controller;
mod inherited_pins;
mod long_jobs;
mod long_turn;
mod monitor;
mod pool;
mod publish;
mod reclaim;
mod reconnector;
mod rescue;
mod source;
mod spares;
mod state;
mod stuck;
mod tenants;
mod tokio;

pub(crate) use controller::Controller;
pub(crate) use monitor::{Monitor, MonitorHandle};
pub(crate) use reconnector::{Reconnector, StartWatching};
pub(crate) use source::Embedded;
