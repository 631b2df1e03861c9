//! Safe wrappers over what the kernel and the CPU offer. Nothing here knows of the runtime.
//!
//! # Rule
//! **K1.** A system call receives only pointers to live values of the type and size that its
//! manual page asks for, and the kernel keeps none of them after it returns.

#![allow(unsafe_code)]

pub(crate) mod affinity;
pub(crate) mod arch;
pub(crate) mod clock;
pub(crate) mod futex;
pub(crate) mod memory;
pub(crate) mod poller;
pub(crate) mod quota;
pub(crate) mod thread_word;
