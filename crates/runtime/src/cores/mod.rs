//! Which worker holds which core.
//!
//! A `source` grants cores. The `controller` takes and returns them as the policy's plan asks. Its `state`
//! gives each to a worker of the `pool`, and has `publish` turn the result into a layout. The `sampler` thread
//! measures load for the policy, and calls on `reclaim`, `inherited_pins` and `tokio`.

mod controller;
mod inherited_pins;
mod pool;
mod publish;
mod reclaim;
mod reconnector;
mod sampler;
mod source;
mod state;
mod tenants;
mod tokio;

pub(crate) use controller::Controller;
pub(crate) use reconnector::{Reconnector, StartWatching};
pub(crate) use sampler::{Sampler, SamplerHandle};
pub(crate) use source::Embedded;
pub(crate) use tokio::TokioWatch;
