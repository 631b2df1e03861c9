//! The daemon. It trusts no client, and nothing that a client does can block it.
//!
//! The ledger decides who gets each core, with no I/O. The server feeds it events from one epoll
//! loop and carries out its actions. Logging, isolation, metrics and wrapped programs can take
//! milliseconds, so each has a thread of its own.

mod arguments;
mod boost;
mod caps;
mod cli;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod isolation;
mod ledger;
mod listener;
mod log;
mod metrics;
mod process;
mod run;
mod serve;
mod server;
mod state_file;
mod status;
mod top;

pub use cli::{command, main};

/// An error message of one line, for the operator.
type Failure = String;

/// Turns an error into a [`Failure`] that says what was being done, and to which path.
fn failed<E: Into<std::io::Error>>(
    action: &str,
    path: &std::path::Path,
) -> impl FnOnce(E) -> Failure {
    move |error| format!("cannot {action} {}: {}", path.display(), error.into())
}
