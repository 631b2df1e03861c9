//! Threads.

mod attr;
mod create;
mod id;
mod join;
mod keys;
mod waits;
