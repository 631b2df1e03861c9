//! Sources of wake-ups that workers drive between jobs. They hold only `Waker`s.

pub(crate) mod fallback;
mod reactor;
mod source;
mod timers;
mod wheel;

pub(crate) use reactor::{Harvest, Reactor};
pub(crate) use source::{Direction, Place, Source};
pub(crate) use timers::{Timer, Timers};
