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
use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::sync::Mutex;

use crate::driver::Direction;
use crate::io::{Watched, plain};
use crate::ops::wait::BlockingScope;
use crate::sys::atomics::lock;
use crate::sys::clock::NEVER;
use crate::sys::fork::PerProcess;
use crate::sys::signal::{self, Listener};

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

/// Completes when `SIGINT` arrives.
///
/// If the future is dropped first, as in a `select!` loop, the process goes on listening, and a signal that comes meanwhile completes
/// the next one. Unlike tokio's, it stops listening once it has completed, so that a second Ctrl-C ends a shutdown that hangs. To
/// hear every one, keep a [`Signals`].
///
/// # Errors
/// If the kernel refuses a descriptor.
pub async fn ctrl_c() -> io::Result<()> {
    static BETWEEN_CALLS: PerProcess<Mutex<Option<Listener>>> = PerProcess::new();
    let (signals, kept) =
        (Signals::new([Signal::Interrupt])?, BETWEEN_CALLS.get_or_init(Mutex::default));
    let listener = Listener::new(libc::SIGINT)?;
    if lock(kept).get_or_insert(listener).pending().is_none() {
        signals.recv_async().await?;
    }
    *lock(kept) = None;
    Ok(())
}

/// Receives a set of signals, from when it is made until it is dropped. If several `Signals` listen
/// for the same signal, each receives it. A signal that arrives again before it has been received
/// counts only once.
///
/// It hears a signal even if that is blocked. A handler that the program had already installed still runs. Once no `Signals` is listening for a
/// signal, it gets back the action that it had. So dropping this lets a second Ctrl-C end the process
/// during a slow shutdown.
pub struct Signals {
    listeners: Vec<(Signal, Listener)>,
    announcements: Watched<OwnedFd>,
}

impl Signals {
    /// Listens for these signals.
    pub fn new(signals: impl IntoIterator<Item = Signal>) -> io::Result<Signals> {
        let announcements = Watched::new(signal::announcements()?);
        let signals: HashSet<Signal> = signals.into_iter().collect();
        let listeners = signals
            .into_iter()
            .map(|it| Ok((it, Listener::new(it as i32)?)))
            .collect::<io::Result<_>>()?;
        Ok(Signals { listeners, announcements })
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
        let blocking = BlockingScope::enter("recv");
        self.announcements.block(blocking, Direction::Read, NEVER, plain(|_: &_| self.take()))
    }

    /// [`recv`](Self::recv) as a future.
    pub async fn recv_async(&self) -> io::Result<Signal> {
        self.announcements.future(Direction::Read, plain(|_: &_| self.take())).await
    }

    /// Takes the signal that has been pending longest, or fails with `WouldBlock`.
    fn take(&self) -> io::Result<Signal> {
        if self.listeners.is_empty() {
            return Err(io::Error::new(ErrorKind::InvalidInput, "no signal is listened for"));
        }
        loop {
            let pending = self.listeners.iter().filter_map(|it| Some((it.1.pending()?, it)));
            let oldest = pending.min_by_key(|&(arrival, _)| arrival);
            let (arrival, (signal, listener)) = oldest.ok_or(ErrorKind::WouldBlock)?;
            if listener.take(arrival) {
                return Ok(*signal);
            }
        }
    }
}

impl fmt::Debug for Signals {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Signals")?;
        f.debug_list().entries(self.listeners.iter().map(|(signal, _)| signal)).finish()
    }
}
