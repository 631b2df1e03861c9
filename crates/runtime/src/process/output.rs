//! Collecting a child's output.
//!
//! Only std can tell which of a command's streams have been set, and so must not be captured. So a pool thread makes std's own call,
//! which does not say what child it has started.

use std::fs;
use std::io;
use std::mem;
use std::process::{Command, Output};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, gettid};
use scopeguard::defer;

use crate::JoinHandle;
use crate::ops::timer_clock::RealTime;
use crate::ops::wait::BlockingScope;
use crate::sys::atomics::lock;
use crate::thread::{Pool, offload_to, run_or_leave};

/// How long an interrupted caller waits for the pipes to close.
const PATIENCE: Duration = Duration::from_millis(500);

struct Call {
    command: Mutex<Command>,
    /// The thread that is making the call. Once that has ended, the thread may start another's child.
    thread: Mutex<Option<Pid>>,
    is_left: OnceLock<()>,
}

/// As [`Command::output`].
///
/// If the caller is cancelled or runs out of time, the child is killed, and so are its descendants, which hold its pipes. If
/// an orphan still keeps those open, the call is left behind and keeps the command, and `command` is then an empty one.
#[track_caller]
pub fn output(command: &mut Command) -> io::Result<Output> {
    let (blocking, _clock) = (BlockingScope::enter("output"), RealTime::begin());
    let (taken, (thread, is_left)) =
        (Mutex::new(mem::replace(command, Command::new(""))), Default::default());
    let call = Arc::new(Call { command: taken, thread, is_left });
    defer! {
        if let Ok(mut lent) = call.command.try_lock() {
            mem::swap(command, &mut lent);
        }
    }
    let shared = Arc::clone(&call);
    run_or_leave(Pool::Unbounded, blocking, move || shared.make(), |job| call.stop(job))
}

/// [`output`] as a future. Dropping the future does not stop the child.
pub async fn output_async(mut command: Command) -> io::Result<Output> {
    let _clock = RealTime::begin();
    offload_to(Pool::Unbounded, move || command.output()).await
}

impl Call {
    fn make(&self) -> io::Result<Output> {
        *lock(&self.thread) = Some(gettid());
        let output = self
            .is_left
            .get()
            .map_or_else(|| lock(&self.command).output(), |()| Err(io::ErrorKind::Other.into()));
        *lock(&self.thread) = None;
        output
    }

    /// It tries again and again, since the child may be yet to start.
    fn stop<T>(&self, job: &JoinHandle<T>) {
        let (began, _) = (Instant::now(), self.is_left.set(()));
        while !job.is_finished() && began.elapsed() < PATIENCE {
            if let Some(thread) = &*lock(&self.thread) {
                kill_descendants(&format!("/proc/self/task/{thread}"));
            }
            crate::sleep(Duration::from_millis(1));
        }
    }
}

/// `thread` is a folder in `/proc`. Each child is stopped first, so that it starts no more.
fn kill_descendants(thread: &str) {
    let children = fs::read_to_string(format!("{thread}/children")).unwrap_or_default();
    for child in children.split_whitespace().flat_map(str::parse).map(Pid::from_raw) {
        let _ = kill(child, Signal::SIGSTOP);
        let threads = fs::read_dir(format!("/proc/{child}/task")).into_iter().flatten().flatten();
        threads.for_each(|thread| kill_descendants(&thread.path().to_string_lossy()));
        let _ = kill(child, Signal::SIGKILL);
    }
}
