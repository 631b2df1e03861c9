//! Waiting for Unix signals.
//!
//! ```no_run
//! arachne::run(|| {
//!     let stop = arachne::signal::Signals::termination()?;
//!     println!("stopping on {}", stop.recv()?);
//!     Ok::<(), std::io::Error>(())
//! })?;
//! # Ok::<(), std::io::Error>(())
//! ```

use std::collections::HashSet;
use std::fmt;
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::sync::Arc;

use crate::net::UnixStream;
use crate::ops::wait::BlockingScope;
use crate::sys::signal::Hook;

/// A signal that a program can wait for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Signal {
    /// `SIGHUP`.
    Hangup = libc::SIGHUP as isize,
    /// `SIGINT`, which Ctrl-C sends.
    Interrupt = libc::SIGINT as isize,
    /// `SIGQUIT`.
    Quit = libc::SIGQUIT as isize,
    /// `SIGTERM`.
    Terminate = libc::SIGTERM as isize,
    /// `SIGUSR1`.
    User1 = libc::SIGUSR1 as isize,
    /// `SIGUSR2`.
    User2 = libc::SIGUSR2 as isize,
}

impl fmt::Display for Signal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(
            nix::sys::signal::Signal::try_from(*self as i32).map_err(|_| fmt::Error)?.as_str(),
        )
    }
}

/// Receives a set of signals, from when it is made until it is dropped. If several `Signals` listen
/// for the same signal, each receives it. A signal that arrives again before it has been received
/// counts only once.
///
/// A handler that the program had already installed still runs. If the signal had its default
/// action, that applies again whenever no `Signals` is listening for it. So dropping this lets a
/// second Ctrl-C end the process during a slow shutdown.
pub struct Signals {
    hooks: Vec<(Signal, Hook)>,
    /// The signal handlers write each signal's number, as one byte, to the other end of this.
    arrivals: UnixStream,
}

impl Signals {
    /// Listens for these signals.
    pub fn new(signals: impl IntoIterator<Item = Signal>) -> io::Result<Signals> {
        let signals: HashSet<Signal> = signals.into_iter().collect();
        let (arrivals, reports) = UnixStream::pair()?;
        let reports = Arc::new(reports.as_fd().try_clone_to_owned()?);
        let hook = |signal| Ok((signal, Hook::new(signal as i32, Arc::clone(&reports))?));
        Ok(Signals { hooks: signals.into_iter().map(hook).collect::<io::Result<_>>()?, arrivals })
    }

    /// Listens for `SIGINT` and `SIGTERM`.
    pub fn termination() -> io::Result<Signals> {
        Signals::new([Signal::Interrupt, Signal::Terminate])
    }

    /// Blocks until a signal has arrived.
    ///
    /// # Errors
    /// If this listens for no signals, or the kernel refuses to watch its descriptor.
    #[track_caller]
    pub fn recv(&self) -> io::Result<Signal> {
        // Without this, the panic in a task would name `read`, which the caller did not call.
        BlockingScope::enter("recv", "`recv_async(..).await`");
        let mut number = [0];
        (&self.arrivals).read(&mut number).and_then(|_| self.identify(number))
    }

    /// [`recv`](Self::recv) as a future.
    pub async fn recv_async(&self) -> io::Result<Signal> {
        let mut number = [0];
        self.arrivals.read_async(&mut number).await.and_then(|_| self.identify(number))
    }

    /// Turns a byte from `arrivals` into its signal, and lets that signal be reported again.
    fn identify(&self, [number]: [u8; 1]) -> io::Result<Signal> {
        let hook = self.hooks.iter().find(|&&(signal, _)| signal as u8 == number);
        let signal = hook.inspect(|(_, hook)| hook.acknowledge()).map(|&(signal, _)| signal);
        signal
            .ok_or_else(|| io::Error::new(io::ErrorKind::InvalidInput, "no signal is listened for"))
    }
}

impl fmt::Debug for Signals {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Signals")?;
        f.debug_list().entries(self.hooks.iter().map(|(signal, _)| signal)).finish()
    }
}
