//! Finding out what a running program is doing, or why it is stuck.
//!
//! | Question | Tool |
//! |---|---|
//! | What is every thread and task waiting for? | [`dump`] |
//! | What is holding a core? | [`Stall`] |
//! | What ran when, and on which core? | [`Trace`] |
//! | How busy is it? | [`Metrics`](crate::Metrics) |

#[cfg(feature = "backtrace")]
mod backtrace;
mod dump;
mod stall;
mod trace;

pub(crate) use dump::dump_of;
pub use dump::{Dump, Entry, dump};
pub use stall::Stall;
pub(crate) use stall::{StallSettings, StallWatch};
pub use trace::Trace;

pub use crate::context::{Kind, State, Wait};
