//! Threads.

mod attr;
mod cancel;
mod create;
pub(crate) mod exit;
mod id;
mod join;
pub(crate) mod keys;
mod waits;

pub(crate) use create::{spawn_hooks, thread_body};
