//! Gaining and losing cores: the two sources that grant them, the controller that carries out the
//! policy's plan, and the monitor that measures load and notices stuck workers.

mod controller;
mod monitor;
mod pool;
mod publish;
mod sampler;
mod source;
mod state;

pub(crate) use controller::Controller;
pub(crate) use monitor::Monitor;
pub(crate) use source::{Embedded, Reconnector};
