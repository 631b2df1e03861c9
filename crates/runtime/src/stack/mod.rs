//! Stacks with guard pages, and switching between them.
//!
//! # Rules
//! - **S1.** A [`Stack`](slab::Stack) is the only owner of its addresses, and they stay mapped
//!   until it is dropped. One that is leaked stays mapped for ever.
//! - **S2.** A stack is dropped or reused only when no job is suspended on it. A [`Suspended`]
//!   job that is dropped leaks its stack.
//! - **S3.** A suspended job resumes on the kernel thread that it left, unless it has a donor's
//!   thread-locals, or its author promised, through `movable`, that it may move.
//! - **S4.** The thread-local pointer to the running fiber, `ThreadWord::Fiber`, is set only while
//!   that fiber runs.
//! - **S5.** A fiber that has a donor runs only with that donor's thread pointer, and only on its carrier if it
//!   has one. Its stack is the donor's too, and is freed only after the donor has been joined.

#![allow(unsafe_code)]

mod cache;
mod donor_cache;
mod donors;
mod fiber;
mod overflow;
mod size;
mod slab;

pub(crate) use cache::FiberCache;
pub(crate) use donor_cache::DonorCache;
pub(crate) use donors::{DonorPool, Shortage};
pub(crate) use fiber::{
    Call, Fiber, Step, Suspended, attach_carrier, current_stack, forbid_suspending,
    independent_owner, set_local_tasks, suspend, suspend_from_slow_path, uses_slow_path,
    without_suspending,
};
pub(crate) use overflow::OverflowWatch;
pub(crate) use size::StackSize;
pub(crate) use slab::{GuardSize, StackPool};
