//! Child processes that may use all of this process's CPUs.
//!
//! A wait for a child holds no OS thread, except in [`output()`], which has a pool of its own.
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
mod output;

use std::io;
use std::process::{self, Command, ExitStatus};

use scopeguard::guard;

pub use child::Child;
pub use output::{output, output_async};

use crate::ops::wait::BlockingScope;
use crate::thread::wait_for_io;

/// As [`Command::spawn`].
#[track_caller]
pub fn spawn(command: &mut Command) -> io::Result<Child> {
    Child::spawn(command)
}

/// [`spawn`] as a future. Dropping the future does not stop the child.
pub async fn spawn_async(command: Command) -> io::Result<Child> {
    Child::spawn_async(command).await
}

/// As [`Command::status`]. If the caller is cancelled or runs out of time, the child is killed.
#[track_caller]
pub fn status(command: &mut Command) -> io::Result<ExitStatus> {
    let blocking = BlockingScope::enter("status");
    let kill = |mut child: Child| _ = child.kill().and_then(|()| crate::shield(|| child.wait()));
    blocking.io_call(|| guard(spawn(command)?, kill).wait())
}

/// [`status`] as a future. Dropping the future does not stop the child.
pub async fn status_async(command: Command) -> io::Result<ExitStatus> {
    Child::spawn_async(command).await?.wait_async().await
}

/// As [`std::process::Child::wait`].
#[track_caller]
pub fn wait(child: &mut process::Child) -> io::Result<ExitStatus> {
    let blocking = BlockingScope::enter("wait");
    wait_for_io(blocking, child::wait_for(child))
}

/// [`wait`] as a future. Dropping the future does not stop the child, which is reaped when it ends.
/// To be able to kill it after a timeout, use [`Child::wait_async`].
pub async fn wait_async(child: impl Into<Child>) -> io::Result<ExitStatus> {
    child.into().wait_async().await
}
