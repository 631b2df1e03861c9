//! What running threads and tasks call: spawning, waking and waiting.

pub(crate) mod admission;
pub(crate) mod ambient;
pub(crate) mod budget;
pub(crate) mod fork;
pub(crate) mod hosting;
pub(crate) mod interrupt;
pub(crate) mod nesting;
pub(crate) mod request;
pub(crate) mod scoped;
pub(crate) mod spawn;
pub(crate) mod timer_clock;
#[cfg(feature = "tokio")]
mod tokio_budget;
pub(crate) mod wait;
pub(crate) mod wake;
