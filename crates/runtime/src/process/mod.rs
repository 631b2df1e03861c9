//! Child processes that may use all of this process's CPUs.
//!
//! A wait for a child holds no OS thread, except in [`output`], which has a pool of its own.
//!
//! A child inherits the CPU affinity of the thread that starts it, so one started on a pinned
//! worker would be confined to one CPU. These functions start it from the blocking pool instead,
//! which also keeps the fork from holding up a worker. Under an arbiter that isolates cores, the
//! child gets the shared CPUs.
//!
//! [`Child::take_stdout`] and the like give pipes that block only the calling thread, or can be awaited.
//!
//! ```
//! use std::process::Command;
//!
//! let output = arachne::run(|| arachne::process::output(Command::new("echo").arg("silk")))?;
//! assert_eq!(output.stdout, b"silk\n");
//! # Ok::<(), std::io::Error>(())
//! ```

mod child;

use std::io;
use std::process::{self, Command, ExitStatus, Output};

pub use child::Child;

use crate::ops::wait::BlockingScope;
use crate::thread::{Pool, offload_to, run_blocking_as, run_blocking_on, wait_as};

/// As [`Command::spawn`].
#[track_caller]
pub fn spawn(command: &mut Command) -> io::Result<process::Child> {
    let blocking = BlockingScope::enter("spawn", "`spawn_async(..).await`");
    run_blocking_as(blocking, || command.spawn())
}

/// [`spawn`] as a future. Dropping the future does not stop the child.
///
/// The result is std's type, so if it is dropped without a wait, the child becomes a zombie. A task
/// that may be aborted should use [`Child::spawn_async`].
pub async fn spawn_async(command: Command) -> io::Result<process::Child> {
    Child::spawn_async(command).await.map(Child::into_std)
}

/// As [`Command::status`].
#[track_caller]
pub fn status(command: &mut Command) -> io::Result<ExitStatus> {
    let blocking = BlockingScope::enter("status", "`status_async(..).await`");
    let mut child = Child::from(run_blocking_as(blocking, || command.spawn())?);
    wait_as(blocking, child.wait_async())
}

/// [`status`] as a future. Dropping the future does not stop the child.
pub async fn status_async(command: Command) -> io::Result<ExitStatus> {
    Child::spawn_async(command).await?.wait_async().await
}

/// As [`Command::output`].
#[track_caller]
pub fn output(command: &mut Command) -> io::Result<Output> {
    let blocking = BlockingScope::enter("output", "`output_async(..).await`");
    // Only std can tell which of the command's streams have been set, and so must not be captured.
    run_blocking_on(Pool::Unbounded, blocking, || command.output())
}

/// [`output`] as a future. Dropping the future does not stop the child.
pub async fn output_async(mut command: Command) -> io::Result<Output> {
    offload_to(Pool::Unbounded, move || command.output()).await
}

/// As [`std::process::Child::wait`].
#[track_caller]
pub fn wait(child: &mut process::Child) -> io::Result<ExitStatus> {
    let blocking = BlockingScope::enter("wait", "`wait_async(..).await`");
    wait_as(blocking, child::wait_for(child))
}

/// [`wait`] as a future. Dropping the future does not stop the child, which is reaped when it ends.
/// To be able to kill it after a timeout, use [`Child::wait_async`].
pub async fn wait_async(child: process::Child) -> io::Result<ExitStatus> {
    Child::from(child).wait_async().await
}
