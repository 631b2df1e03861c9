//! Child processes that may use all of this process's CPUs.
//!
//! A child inherits the CPU affinity of the thread that starts it, so one started on a pinned
//! worker would be confined to one CPU. These functions start it from the blocking pool instead,
//! which also keeps the fork from holding up a worker. Under an arbiter that isolates cores, the
//! child gets the shared CPUs.
//!
//! Wrap a child's pipes in [`Waitable`](crate::io::Waitable) to make them block only the calling
//! thread.
//!
//! ```
//! use std::process::Command;
//!
//! let output = arachne::run(|| arachne::process::output(Command::new("echo").arg("silk")))?;
//! assert_eq!(output.stdout, b"silk\n");
//! # Ok::<(), std::io::Error>(())
//! ```

use std::io;
use std::process::{Child, Command, ExitStatus, Output};

use crate::ops::wait::BlockingScope;
use crate::thread::{offload, run_blocking_as};

/// As [`Command::spawn`].
#[track_caller]
pub fn spawn(command: &mut Command) -> io::Result<Child> {
    let blocking = BlockingScope::enter("spawn", "`spawn_async(..).await`");
    run_blocking_as(blocking, || command.spawn())
}

/// [`spawn`] as a future. Dropping the future does not stop the child.
pub async fn spawn_async(mut command: Command) -> io::Result<Child> {
    offload(move || command.spawn()).await
}

/// As [`Command::status`].
#[track_caller]
pub fn status(command: &mut Command) -> io::Result<ExitStatus> {
    let blocking = BlockingScope::enter("status", "`status_async(..).await`");
    run_blocking_as(blocking, || command.status())
}

/// [`status`] as a future. Dropping the future does not stop the child.
pub async fn status_async(mut command: Command) -> io::Result<ExitStatus> {
    offload(move || command.status()).await
}

/// As [`Command::output`].
#[track_caller]
pub fn output(command: &mut Command) -> io::Result<Output> {
    let blocking = BlockingScope::enter("output", "`output_async(..).await`");
    run_blocking_as(blocking, || command.output())
}

/// [`output`] as a future. Dropping the future does not stop the child.
pub async fn output_async(mut command: Command) -> io::Result<Output> {
    offload(move || command.output()).await
}

/// As [`Child::wait`].
#[track_caller]
pub fn wait(child: &mut Child) -> io::Result<ExitStatus> {
    let blocking = BlockingScope::enter("wait", "`wait_async(..).await`");
    run_blocking_as(blocking, || child.wait())
}

/// [`wait`] as a future. Dropping the future does not stop the child.
pub async fn wait_async(mut child: Child) -> io::Result<ExitStatus> {
    offload(move || child.wait()).await
}
