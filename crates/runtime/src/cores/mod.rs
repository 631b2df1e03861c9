//! Gaining and losing cores: the two sources that grant them, the controller that carries out the
//! policy's plan, and the monitor that measures load and notices stuck workers.

mod controller;
mod crew;
mod embedded;
mod liaison;
mod link;
mod monitor;
mod publish;
mod sampler;
mod state;

pub(crate) use controller::Controller;
pub(crate) use embedded::Embedded;
pub(crate) use liaison::Reconnector;
pub(crate) use monitor::Monitor;
