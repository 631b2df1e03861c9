//! Waiting for any descriptor that the kernel can poll: a pipe, an eventfd, a terminal, or the
//! socket inside some other library's type.

#[macro_use]
mod macros;
mod foreign;
mod waitable;
mod waiters;
pub(crate) mod watched;

pub use waitable::Waitable;
pub(crate) use watched::{Call, Progress, Watched, plain, retry_interrupted};
