//! The runtime, through its public interface. No test here depends on how fast anything is.

mod bad_input;
mod blocking;
mod cores;
mod fairness;
mod fork;
mod independent;
mod inherited;
mod memory;
mod panics;
mod policies;
mod resources;
mod scopes;
mod shortages;
mod shutdown;
mod stacks;
mod stress;
mod takeover;
mod tasks;
mod threads;
mod waiters;
