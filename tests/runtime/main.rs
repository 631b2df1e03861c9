//! The runtime, through its public interface. No test here depends on how fast anything is.

mod bad_input;
mod blocking;
mod cancel;
mod cores;
mod deadlines;
mod fairness;
mod fork;
mod fork_join;
mod independent;
mod inherited;
mod memory;
mod overload;
mod panics;
mod policies;
mod priorities;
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
