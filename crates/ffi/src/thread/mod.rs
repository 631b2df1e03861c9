//! Threads.

mod attr;
mod cancel;
mod create;
pub(crate) mod exit;
mod id;
mod join;
pub(crate) mod keys;
pub(crate) mod own_state;
mod waits;

pub(crate) use create::{spawn, spawn_hooks, thread_body};
