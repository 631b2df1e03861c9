//! The client library of `arachne-arbiter`, a daemon that moves whole cores between programs.
//!
//! The Arachne runtime uses the daemon by itself. This library is for programs that manage their
//! own OS threads: they request cores, block until one is granted, and check now and then whether
//! they must release it.
//!
//! ```no_run
//! use arachne_arbiter::{Client, Priority};
//!
//! let client = Client::connect()?;
//! let mut thread = client.enroll_current_thread()?;
//! client.request(1, Priority::DEFAULT);
//! loop {
//!     let core = thread.wait_for_core()?;
//!     while !core.must_release() {
//!         // Well under a millisecond of work, pinned to `core.cpu()`.
//!     }
//! }
//! # Ok::<(), arachne_arbiter::Error>(())
//! ```

#![deny(unsafe_code)]

// From the bottom up. Each module imports only from those before it.
mod cpus;
mod error;
mod priority;
mod prometheus;
mod quota;
mod settings;

mod paths;
mod sys;
mod topology;

mod allocate;
mod protocol;

mod client;

#[cfg(feature = "daemon")]
#[doc(hidden)]
pub mod daemon;

pub use client::{Client, Core, CoreThread, Options};
pub use cpus::{CpuList, ParseCpuListError};
pub use error::Error;
pub use priority::Priority;

/// What the runtime builds on. It may change in any release, so the runtime depends on an exact
/// version.
#[doc(hidden)]
pub mod internal {
    pub use crate::client::{Grant, Rendezvous, Session, Watch};
    pub use crate::prometheus::Family;
    pub use crate::protocol::Slot;
    pub use crate::quota::Quota;
    pub use crate::sys::scheduling::unboost;
    pub use crate::sys::seccomp::may_schedule;
    pub use crate::topology::{Place, Topology};

    /// Parsers for what people type.
    pub mod settings {
        pub use crate::settings::{cores, path, priority, trim, variable};
    }

    /// The daemon's allocator, a pure function, for tests and simulations.
    pub mod allocate {
        pub use crate::allocate::{Allocator, Demand};
    }
}
