//! Child processes that may use all of this process's CPUs.
//!
//! A child inherits the affinity of the thread that starts it, which on a pinned worker is one CPU.
//! So these start it from the blocking pool, where the fork also holds up no worker. Under an
//! isolating arbiter, the child gets the shared CPUs.
//!
//! [`Waitable`](crate::io::Waitable) makes a child's pipes block only the calling thread.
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

macro_rules! on_the_pool {
    ($(fn $name:ident, $future:ident($argument:ident: $type:ident) -> $result:ty;)*) => {$(
        #[doc = concat!("As [`", stringify!($type), "::", stringify!($name), "`].")]
        #[track_caller]
        pub fn $name($argument: &mut $type) -> io::Result<$result> {
            run_blocking_as(enter!($name, $future), || $argument.$name())
        }

        #[doc = concat!("[`", stringify!($name), "`] as a future. To drop it does not stop the child.")]
        pub async fn $future(mut $argument: $type) -> io::Result<$result> {
            offload(move || $argument.$name()).await
        }
    )*};
}

on_the_pool! {
    fn spawn, spawn_async(command: Command) -> Child;
    fn status, status_async(command: Command) -> ExitStatus;
    fn output, output_async(command: Command) -> Output;
    fn wait, wait_async(child: Child) -> ExitStatus;
}
