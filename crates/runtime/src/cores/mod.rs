//! Gaining and losing cores: the source that grants them, the controller that carries out the
//! policy's plan, and the monitor that measures load and notices stuck workers.

mod controller;
mod crew;
mod embedded;
mod monitor;
mod publish;
mod sampler;

pub(crate) use controller::Controller;
pub(crate) use embedded::Embedded;
pub(crate) use monitor::Monitor;
