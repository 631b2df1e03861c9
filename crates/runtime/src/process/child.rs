//! Waiting for a child process, and reaping one that nobody waits for.

use std::fs::File;
use std::future::poll_fn;
use std::io::{self, ErrorKind, Read};
use std::ops::{Deref, DerefMut};
use std::os::fd::{AsFd, OwnedFd};
use std::process::{self, Command, ExitStatus, Output};
use std::task::Poll;
use std::time::Duration;

use crate::driver::Direction;
use crate::io::{Waitable, Watched, plain};
use crate::ops::budget;
use crate::ops::timer_clock::RealTime;
use crate::ops::wait::BlockingScope;
use crate::sys::pidfd;
use crate::thread::{offload, run_blocking_as, run_detached, wait_for_io};
use crate::time;

/// Without a pidfd, a child is checked on at intervals that double up to this.
const LONGEST_PAUSE: Duration = Duration::from_millis(50);

/// A child process that leaves no zombie. If this is dropped first, the child runs on, and is reaped
/// in the background when it ends.
///
/// It dereferences to std's `Child`, for the process's id, its pipes and `kill`.
///
/// ```
/// use std::process::Command;
/// use std::time::Duration;
/// use arachne::{process::Child, time::timeout};
///
/// arachne::Runtime::new()?.block_on(async {
///     let mut command = Command::new("sleep");
///     command.arg("60");
///     let mut child = Child::spawn_async(command).await?;
///     if timeout(Duration::from_millis(10), child.wait_async()).await.is_err() {
///         child.kill()?;
///     }
///     assert!(!child.wait_async().await?.success());
///     Ok::<(), std::io::Error>(())
/// })?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct Child(Option<process::Child>);

impl Child {
    /// As [`Command::spawn`].
    #[track_caller]
    pub fn spawn(command: &mut Command) -> io::Result<Child> {
        let blocking = BlockingScope::enter("spawn");
        run_blocking_as(blocking, || command.spawn().map(Child::from))
    }

    /// [`spawn`](Self::spawn) as a future. Dropping the future does not stop the child.
    pub async fn spawn_async(mut command: Command) -> io::Result<Child> {
        offload(move || command.spawn().map(Child::from)).await
    }

    /// Closes the child's standard input, if that is a pipe, and blocks until the child has ended.
    #[track_caller]
    pub fn wait(&mut self) -> io::Result<ExitStatus> {
        wait_for_io(BlockingScope::enter("wait"), self.wait_async())
    }

    /// [`wait`](Self::wait) as a future. It may be dropped, and the wait begun again.
    pub async fn wait_async(&mut self) -> io::Result<ExitStatus> {
        wait_for(self).await
    }

    /// As std's [`wait_with_output`](process::Child::wait_with_output).
    #[track_caller]
    pub fn wait_with_output(mut self) -> io::Result<Output> {
        let blocking =
            BlockingScope::enter_or("wait_with_output", "the pipes, and `wait_async().await`,");
        let pipes = [self.stdout.take().map(OwnedFd::from), self.stderr.take().map(OwnedFd::from)];
        let [stdout, stderr] =
            pipes.map(|pipe| pipe.map(|it| Waitable::new(File::from(it))).transpose());
        let mut pipes = [stdout?, stderr?].map(|pipe| (pipe, Vec::new()));
        let _clock = RealTime::begin();
        self.stdin = None;
        let read_both = poll_fn(|cx| {
            for (pipe, bytes) in &mut pipes {
                if let Some(open) = pipe
                    && open.poll_read_with(cx, |mut it| it.read_to_end(bytes))?.is_ready()
                {
                    *pipe = None;
                }
            }
            if pipes.iter().any(|(pipe, _)| pipe.is_some()) {
                return Poll::Pending;
            }
            Poll::Ready(Ok(()))
        });
        wait_for_io(blocking, read_both)?;
        let [stdout, stderr] = pipes.map(|(_, bytes)| bytes);
        Ok(Output { status: self.wait()?, stdout, stderr })
    }

    /// Takes the pipe to its standard input, as one that has the async traits and blocks only its caller.
    ///
    /// # Errors
    /// If the command did not ask for a pipe there, or it has been taken.
    pub fn take_stdin(&mut self) -> io::Result<Waitable<process::ChildStdin>> {
        waitable(self.stdin.take(), "stdin")
    }

    /// As [`take_stdin`](Self::take_stdin), for its standard output.
    pub fn take_stdout(&mut self) -> io::Result<Waitable<process::ChildStdout>> {
        waitable(self.stdout.take(), "stdout")
    }

    /// As [`take_stdin`](Self::take_stdin), for its standard error.
    pub fn take_stderr(&mut self) -> io::Result<Waitable<process::ChildStderr>> {
        waitable(self.stderr.take(), "stderr")
    }

    /// Converts this to std's type, which the caller must then wait for.
    pub fn into_std(mut self) -> process::Child {
        self.0.take().expect("it is there until the drop")
    }
}

fn waitable<T: AsFd>(pipe: Option<T>, name: &str) -> io::Result<Waitable<T>> {
    let missing =
        || format!("the child's {name} has been taken, or was not set to `Stdio::piped()`");
    Waitable::new(pipe.ok_or_else(|| io::Error::new(ErrorKind::InvalidInput, missing()))?)
}

impl From<process::Child> for Child {
    fn from(child: process::Child) -> Child {
        Child(Some(child))
    }
}

impl Deref for Child {
    type Target = process::Child;

    fn deref(&self) -> &process::Child {
        self.0.as_ref().expect("it is there until the drop")
    }
}

impl DerefMut for Child {
    fn deref_mut(&mut self) -> &mut process::Child {
        self.0.as_mut().expect("it is there until the drop")
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        let Some(mut child) = self.0.take() else { return };
        if let Ok(None) = child.try_wait() {
            (child.stdin, child.stdout, child.stderr) = (None, None, None);
            run_detached(move || drop(child.wait()));
        }
    }
}

/// As std's `Child::wait`.
pub(super) async fn wait_for(child: &mut process::Child) -> io::Result<ExitStatus> {
    budget::consume().await;
    child.stdin = None;
    let _clock = RealTime::begin();
    let mut pause = Duration::from_millis(1);
    loop {
        // Until this reaps the child, its id cannot pass to another process.
        if let Some(status) = child.try_wait()? {
            return Ok(status);
        }
        if let Ok(pidfd) = pidfd::open(child.id()) {
            let reap = plain(|_: &_| child.try_wait()?.ok_or(ErrorKind::WouldBlock.into()));
            return Watched::new(pidfd).future(Direction::Read, reap).await;
        }
        time::sleep(pause).await;
        pause = (pause * 2).min(LONGEST_PAUSE);
    }
}
