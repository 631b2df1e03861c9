//! Sources of wake-ups that workers drive between jobs. They hold only `Waker`s.

mod fallback;
mod timers;
mod wheel;

pub(crate) use fallback::set_outside_workers;
pub(crate) use timers::{Timer, Timers};
