//! Threads and futures cheap enough to start one for each microsecond of work, on a set of cores
//! that grows and shrinks with load.
//!
//! ```
//! let lengths = arachne::run(|| {
//!     let threads = ["spider", "web"].map(|word| arachne::spawn(move || word.len()));
//!     threads.map(|thread| thread.join().unwrap())
//! });
//! assert_eq!(lengths, [6, 3]);
//! ```
//!
//! | To | Use |
//! |---|---|
//! | start and configure a runtime | `#[arachne::main]`, [`run`], [`Runtime`], [`RuntimeBuilder`] |
//! | start a thread | [`spawn`], [`try_spawn`], [`scope`], [`Builder`] |
//! | wait | [`JoinHandle::join`], [`block`] and [`Thread::signal`], [`sleep`], [`yield_now`], [`checkpoint`] |
//! | compute in parallel | [`join`] |
//! | keep requests under control | [`JoinHandle::cancel`], [`with_deadline`], [`on_cancel`], [`shield`], [`Priority`], [`admit`] |
//! | mix in futures | [`task::spawn`], [`wait`], [`Runtime::block_on`] |
//! | share data, pass messages, set timers | [`sync`], [`sync::channel`], [`time`] |
//! | use sockets, files, signals and child processes | [`net`], [`io`], [`fs`], [`signal`], [`process`] |
//! | call something that blocks in the kernel | [`spawn_blocking`], [`run_blocking`] |
//! | use hyper, axum and tokio's libraries | [`RuntimeBuilder::tokio`], [`compat`] |
//! | decide what runs where | [`Class`], [`policy`], [`stage`], [`delegate`] |
//! | see what it is doing | [`inspect`], [`Metrics`] |
//!
//! A thread keeps its worker until it blocks, yields or ends. If that takes long, a spare kernel thread
//! [takes over](RuntimeBuilder::takeover_after) the worker. Each thread has
//! [thread-locals of its own](Builder::independent), so code that is right on a pool of OS threads is right here.
//!
//! # Parts of a request
//!
//! Work that its caller waits for is a part of the caller's request: the threads of a [`scope`], the halves of a [`join`], and the closures of
//! [`run_blocking`], [`Stage::run`](stage::Stage::run) and a [delegated call](delegate::Shard::call). A part has its caller's `tracing`
//! span, [`task_local!`] values, [`Priority`] and [deadline](with_deadline). Work that may outlive its caller has no deadline:
//! [`spawn_blocking`] gets the other three, a spawn only the priority, and a delegate's `send` nothing.

#![deny(unsafe_code)]

#[cfg(not(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64"))))]
compile_error!("Arachne runs only on Linux, on x86-64 and aarch64");

// The layers, from the bottom up. Each imports only from those before it, and `tests/imports.rs`
// checks that.
#[macro_use]
mod macros;
mod error;
mod sys;
mod unwind;

mod paged_slab;

mod stack;

mod context;

mod queue;

mod driver;

mod sched;

mod worker;

mod ops;

mod runner;

mod thread;

pub mod inspect;

mod cores;

mod preempt;

mod takeover;

mod monitor;

pub mod sync;
pub mod task;
pub mod time;

pub mod delegate;
pub mod stage;

#[macro_use]
pub mod io;

pub mod fs;
pub mod net;
pub mod process;
pub mod signal;

mod runtime;

pub mod compat;
#[doc(hidden)]
pub mod entry;
#[doc(hidden)]
pub mod internal;

#[cfg(doctest)]
mod compile_fail;

#[cfg(feature = "macros")]
#[doc = include_str!("entry/main.md")]
pub use arachne_macros::main;
#[cfg(feature = "macros")]
#[doc = include_str!("entry/test.md")]
pub use arachne_macros::test;
#[doc(inline)]
pub use arachne_policy as policy;
pub use arachne_policy::{Class, Priority};
pub use error::Error;
pub use runtime::{
    Handle, Histogram, Metrics, Runtime, RuntimeBuilder, UseArbiter, WorkerMetrics, run,
};
pub use sched::TokioMetrics;
pub use thread::{
    Builder, Full, JoinErrorExt, JoinHandle, LocalKey, Overloaded, Scope, ScopedJoinHandle, Thread,
    ThreadId, admit, block, block_timeout, checkpoint, current, current_core, current_priority,
    is_cancelled, join, on_cancel, run_blocking, scope, shield, sleep, spawn, spawn_blocking,
    spawn_os_thread, time_left, try_spawn, wait, with_deadline, yield_now,
};
