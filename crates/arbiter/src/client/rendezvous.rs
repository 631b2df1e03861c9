//! Waiting for the daemon to disconnect, and for one to start.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::eventfd::{EfdFlags, EventFd};
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};

use super::{Options, Session};
use crate::{CpuList, Error};

/// The delay before connecting again, which doubles after each failure. It is used when inotify
/// cannot tell when to retry: the daemon refused or timed out, or the watch could not be set.
const FIRST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_secs(4);
const LONGEST_PAUSE_WITH_NO_DAEMON: Duration = Duration::from_millis(800);
/// A socket's file appears before anything listens there, and a service manager gives no later sign.
const TIME_TO_LISTEN: Duration = Duration::from_millis(300);

/// Waits for a daemon to go or to come, in a way that another thread can cancel.
pub struct Rendezvous {
    cancelled: OwnedFd,
}

impl Rendezvous {
    /// Creates a `Rendezvous` that has not been cancelled.
    pub fn new() -> io::Result<Rendezvous> {
        Ok(Rendezvous { cancelled: EventFd::from_flags(EfdFlags::EFD_CLOEXEC)?.into() })
    }

    /// One that is cancelled by the end of the process that `pidfd` names.
    #[cfg(feature = "daemon")]
    pub(crate) fn until_exit_of(pidfd: OwnedFd) -> Rendezvous {
        Rendezvous { cancelled: pidfd }
    }

    /// Ends the current wait, and every later one.
    pub fn cancel(&self) {
        let _ = nix::unistd::write(&self.cancelled, &1u64.to_ne_bytes());
    }

    /// Sleeps until the connection ends. Returns false if cancelled.
    pub fn await_loss(&self, session: &Session) -> bool {
        // Poll for no events. A hang-up is still reported, and an answer that is waiting on the
        // socket must not be mistaken for one.
        self.wait(Some((session.socket(), PollFlags::empty())), None)
    }

    /// Sleeps until a daemon accepts a connection from a process that may then use the `allowed` CPUs.
    /// `on_failure` is told of each attempt that fails. Returns `None` if cancelled.
    pub fn await_daemon(
        &self,
        options: &Options,
        allowed: impl Fn() -> CpuList,
        mut on_failure: impl FnMut(&Error),
    ) -> Option<Session> {
        let (sockets, mut changes, mut pause) = (options.sockets(), None, FIRST_PAUSE);
        let mut may_start_until = Instant::now();
        loop {
            changes = changes
                .or_else(|| Inotify::init(InitFlags::IN_CLOEXEC | InitFlags::IN_NONBLOCK).ok());
            // Set the watch before connecting, or a daemon that started between the two would be
            // missed.
            let watching = changes
                .as_ref()
                .filter(|changes| sockets.iter().all(|socket| watch_for(socket, changes)));
            let error = match Session::connect(options, allowed()) {
                Ok(session) => return Some(session),
                Err(error) => error,
            };
            on_failure(&error);
            let is_settled =
                error.lasts() && watching.is_some() && Instant::now() >= may_start_until;
            let retry_at = (!is_settled).then(|| Instant::now() + pause);
            let longest =
                if error.is_no_daemon() { LONGEST_PAUSE_WITH_NO_DAEMON } else { LONGEST_PAUSE };
            pause = retry_at.map_or(FIRST_PAUSE, |_| longest.min(2 * pause));
            while retry_at.is_none_or(|time| Instant::now() < time) {
                let events = watching.map(|changes| (changes.as_fd(), PollFlags::POLLIN));
                if !self.wait(events, retry_at) {
                    return None;
                }
                if watching.is_some_and(|changes| is_path_affected(&sockets, changes)) {
                    may_start_until = Instant::now() + TIME_TO_LISTEN;
                    break;
                }
            }
        }
    }

    /// Sleeps until `other` is ready or `deadline` passes. Returns false if cancelled.
    pub(crate) fn wait(
        &self,
        other: Option<(BorrowedFd<'_>, PollFlags)>,
        deadline: Option<Instant>,
    ) -> bool {
        let files = [(self.cancelled.as_fd(), PollFlags::POLLIN)].into_iter().chain(other);
        let mut files: Vec<_> = files.map(|(file, events)| PollFd::new(file, events)).collect();
        let left = || deadline.map(|time| time.saturating_duration_since(Instant::now()).into());
        while ppoll(&mut files, left(), None).is_err() {}
        files[0].any() == Some(false)
    }
}

/// Watches the nearest existing directory above `socket`, and returns false if it cannot.
///
/// `IN_ATTRIB` is needed because the file is created before the daemon listens. The daemon sets its
/// mode afterwards, so that event means a connection can succeed.
fn watch_for(socket: &Path, changes: &Inotify) -> bool {
    let events = AddWatchFlags::IN_CREATE
        | AddWatchFlags::IN_ATTRIB
        | AddWatchFlags::IN_MOVED_TO
        | AddWatchFlags::IN_DELETE_SELF
        | AddWatchFlags::IN_MOVE_SELF;
    let Ok(socket) = std::path::absolute(socket) else { return false };
    let directories: Vec<_> = socket.ancestors().skip(1).collect();
    let Some(nearest) =
        directories.iter().position(|&directory| changes.add_watch(directory, events).is_ok())
    else {
        return false;
    };
    // A deeper directory may have been created just before that watch began, with no event.
    directories[..nearest]
        .iter()
        .rev()
        .for_each(|&directory| _ = changes.add_watch(directory, events));
    true
}

/// Consumes the pending events, and returns whether any may concern a socket's path: it names a
/// component of one, or has no name.
fn is_path_affected(sockets: &[std::path::PathBuf], changes: &Inotify) -> bool {
    let is_part = |name: &std::ffi::OsStr| {
        sockets.iter().any(|socket| socket.iter().any(|part| part == name))
    };
    let events = changes.read_events().unwrap_or_default();
    events.iter().any(|event| event.name.as_deref().is_none_or(is_part))
}
