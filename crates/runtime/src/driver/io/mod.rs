//! Waiting for descriptors.

mod reactor;
mod source;

pub(crate) use reactor::{EventBuffers, Reactor};
pub(crate) use source::{Direction, Source, WaiterKey};
