//! Threads.

mod attr;
mod create;
pub(crate) mod exit;
mod id;
mod join;
mod keys;
mod waits;

pub(crate) use create::{hooks, main_of};
