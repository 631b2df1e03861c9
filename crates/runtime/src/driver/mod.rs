//! Sources of wake-ups that workers drive between jobs. They hold only `Waker`s.

pub(crate) mod fallback;
mod io;
mod timer;

pub(crate) use io::{Direction, EventBuffers, Reactor, Source, WaiterKey};
pub(crate) use timer::{Timer, Timers};
