//! Safe wrappers over what the kernel and the CPU offer. Nothing here knows of the runtime.
//!
//! # Rules
//! **K1.** A system call receives only pointers to live values of the type and size that its manual
//! page asks for, and the kernel keeps none of them after it returns, unless that page says so.
//!
//! **K2.** A receive that returns `n` has initialised the first `n` bytes of its buffer, and makes
//! no byte uninitialised.
//!
//! **K3.** A signal handler does only what is async-signal-safe, and cannot panic. If it chains to
//! the handler that it replaced, it uses the signature that the old handler's flags declare.
//!
//! **K4.** The system's unwinder may be called from any thread. Since glibc 2.35 and libgcc 12 it
//! takes no lock, so a signal handler may call it. With older versions, a handler that interrupts
//! the unwinder and then calls it can deadlock.
//!
//! **K5.** Assembly has only the effects that its options declare. Each kernel thread has its own
//! copy of the thread-local words behind [`thread_word`], and only its own assembly uses them,
//! unless it has lent them as a [`donor`].
//!
//! **K6.** A [`carrier`] runs a thread's closure only while that thread waits for it. So the two are as one
//! thread to all that the closure uses, but for thread-locals.
//!
//! **K7.** Only one thread, its owner, borrows from a [`biased`] cell. Another takes the value only once it knows
//! that no borrow is in progress, and that any later one will find the cell empty.
//!
//! **K8.** A handler that the kernel has called may leave the alternate stack for good, with a [copy](signal_frame) of its frame.
//! If it then returns on another kernel thread, it first writes that thread's mask and alternate stack to the copy.

#![allow(unsafe_code)]

pub(crate) mod affinity;
pub(crate) mod arch;
pub(crate) mod atomics;
pub(crate) mod biased;
pub(crate) mod carrier;
pub(crate) mod clock;
pub(crate) mod donor;
pub(crate) mod fork;
#[cfg_attr(all(test, loom), path = "modelled_futex.rs")]
pub(crate) mod futex;
pub(crate) mod heap;
pub(crate) mod hooks;
#[cfg(feature = "backtrace")]
pub(crate) mod interrupt;
pub(crate) mod memory;
pub(crate) mod nap;
pub(crate) mod nonblocking;
pub(crate) mod page_cache;
pub(crate) mod pidfd;
pub(crate) mod pin_mark;
pub(crate) mod poller;
pub(crate) mod preemptible;
pub(crate) mod signal;
pub(crate) mod signal_frame;
pub(crate) mod socket;
pub(crate) mod thread_state;
pub(crate) mod thread_word;
pub(crate) mod threads;
