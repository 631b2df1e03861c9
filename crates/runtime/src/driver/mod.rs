//! Sources of wake-ups that workers drive between jobs. They hold only `Waker`s.

pub(crate) mod fallback;
mod reactor;
mod source;
mod timers;
mod wheel;

pub(crate) use reactor::{EventBuffers, Reactor};
pub(crate) use source::{Direction, Source, WaiterKey};
pub(crate) use timers::{Timer, Timers};
