//! A worker's run queue, and the lock-free structures by which work passes between kernel threads.
//! Each of our own lock-free ones has a loom model.
//!
//! # Rules
//! - **H1.** A queue holds a [`Runnable`](crate::context::Runnable) as a raw word. Several threads
//!   may read that word, but only the one whose atomic operation removed it from the queue may use
//!   it.
//! - **H2.** The job in a lane's slot is written by the sender while the slot is released, and read
//!   by the lane's one reader between claiming the slot and releasing it. Nobody else touches it.
//! - **H3.** The second half of a `join` has one owner: whoever takes its pointer out of [`Forks`].
//!   Its parent neither returns nor unwinds until it has taken the half back, or the owner has
//!   released it.

#![allow(unsafe_code)]

mod forks;
mod inbox;
mod lane;
#[cfg(all(test, loom))]
mod models;
mod nested;
mod preempted;
mod ready;
mod run_queue;
mod shared;
mod sleep;
mod steal_queue;

pub(crate) use forks::{Fork, ForkSlot, Forks};
pub(crate) use inbox::Inbox;
pub(crate) use lane::{AdvanceClaim, Arrival, Lane, LaneReader, LaneSender, Message};
pub(crate) use preempted::{Preempted, PreemptedQueue};
pub(crate) use ready::{ReadyQueue, Stealable};
pub(crate) use run_queue::RunQueue;
pub(crate) use shared::SharedQueue;
pub(crate) use sleep::{AfterNotify, SleepState};
pub(crate) use steal_queue::{QueueOwner, StealQueue};
