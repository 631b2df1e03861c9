//! Sources of wake-ups that workers drive between jobs. They hold only `Waker`s.

mod timers;
mod wheel;

pub(crate) use timers::{Timer, Timers};
