//! Threads.

mod attr;
mod create;
mod id;
mod join;
mod keys;
mod waits;

pub(crate) use create::{hooks, main_of};
