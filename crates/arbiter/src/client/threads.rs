//! Cores for plain OS threads.

use std::fmt;
use std::marker::PhantomData;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::socket::{MsgFlags, recv};

use super::connect::DAEMON_TIMEOUT;
use super::{Grant, Options, Session};
use crate::protocol::Slot;
use crate::{CpuList, Error, Priority, sys};

/// The delay between checks that the daemon has handled a ring. It doubles each time.
const FIRST_PAUSE: Duration = Duration::from_micros(20);
const LONGEST_PAUSE: Duration = Duration::from_millis(5);

/// A connection to the daemon. Clones share it, and it closes when every clone and every
/// [`CoreThread`] has been dropped.
#[derive(Clone)]
pub struct Client(Arc<Session>);

impl Client {
    /// Connects to the default socket, with no constraints.
    ///
    /// # Errors
    /// As [`connect_with`](Self::connect_with).
    pub fn connect() -> Result<Client, Error> {
        Client::connect_with(&Options::new())
    }

    /// Connects. The client is granted only CPUs that the calling thread may use now.
    ///
    /// # Errors
    /// If no daemon answers, the daemon is run by a user who is neither root nor the caller, or it
    /// refuses the connection.
    pub fn connect_with(options: &Options) -> Result<Client, Error> {
        Ok(Client(Arc::new(Session::connect(options, sys::affinity(0)?)?)))
    }

    /// The CPUs that this client could be granted.
    pub fn grantable_cpus(&self) -> CpuList {
        self.0.grantable()
    }

    /// Asks for this many cores in all, in place of any earlier request. Cores go only to threads
    /// that are waiting for one. If the number falls below the number held, the daemon asks for the
    /// surplus back: see [`Core::must_release`].
    pub fn request(&self, cores: usize, priority: Priority) {
        self.request_by_priority(std::array::from_fn(|level| {
            if level == priority.index() { cores } else { 0 }
        }));
    }

    /// As [`request`](Self::request), with a number for each priority, highest first.
    ///
    /// The request is packed into one word, which limits each number when many priorities are used:
    /// to 511 if six are above zero, 255 if seven are, and 127 if all eight are.
    pub fn request_by_priority(&self, cores: [usize; Priority::COUNT]) {
        if self.0.set_requests(cores) {
            self.0.ring();
        }
    }

    /// Lets the daemon set the calling thread's affinity until the result is dropped.
    ///
    /// # Errors
    /// If the daemon has gone, or the user has too many threads enrolled.
    pub fn enroll_current_thread(&self) -> Result<CoreThread, Error> {
        let (slot, wake_ups) = self.0.enroll(nix::unistd::gettid().as_raw())?;
        Ok(CoreThread { session: Arc::clone(&self.0), slot, wake_ups, not_send: PhantomData })
    }
}

/// An OS thread that can be granted a core.
///
/// Dropping it waits, for at most two seconds, until the daemon has stopped setting the thread's
/// affinity.
pub struct CoreThread {
    session: Arc<Session>,
    slot: Slot,
    wake_ups: OwnedFd,
    not_send: PhantomData<*const ()>,
}

impl CoreThread {
    /// Sleeps until this thread has been pinned to a core.
    ///
    /// # Errors
    /// If the daemon has gone. The thread is then unpinned.
    pub fn wait_for_core(&mut self) -> Result<Core<'_>, Error> {
        self.wait_until(None).map(|core| core.expect("there was no deadline"))
    }

    /// As [`wait_for_core`](Self::wait_for_core), but gives up after `timeout`.
    ///
    /// After the timeout it waits for the daemon to acknowledge that the thread is no longer
    /// waiting, and returns any core granted meanwhile. If the daemon is stopped, that takes two
    /// seconds.
    ///
    /// # Errors
    /// If the daemon has gone.
    pub fn wait_for_core_timeout(&mut self, timeout: Duration) -> Result<Option<Core<'_>>, Error> {
        self.wait_until(Instant::now().checked_add(timeout))
    }

    fn wait_until(&mut self, deadline: Option<Instant>) -> Result<Option<Core<'_>>, Error> {
        self.session.set_rank(self.slot, 1);
        self.session.ring();
        let mut grant = self.grant();
        while grant.is_none() && self.sleep(deadline)? {
            grant = self.grant();
        }
        // The daemon would keep using the old rank until the next ring, so ring now.
        self.session.set_rank(self.slot, 0);
        self.session.ring();
        if grant.is_none() {
            grant = self.late_grant()?;
        }
        Ok(grant.map(|grant| Core { thread: self, grant }))
    }

    fn grant(&self) -> Option<Grant> {
        self.session.grants().find(|grant| grant.holder == Some(self.slot))
    }

    /// Waits until the daemon knows that this thread has stopped waiting, and returns any core that
    /// it granted before then.
    fn late_grant(&self) -> Result<Option<Grant>, Error> {
        let (rings, limit) = (self.session.rings(), Instant::now() + DAEMON_TIMEOUT);
        let mut pause = FIRST_PAUSE;
        // The daemon sends no wake-up for an acknowledgement without a grant, so poll for it.
        while !self.session.has_acknowledged(rings) && Instant::now() < limit {
            self.sleep(Some(limit.min(Instant::now() + pause)))?;
            pause = LONGEST_PAUSE.min(2 * pause);
        }
        Ok(self.grant())
    }

    /// Sleeps until the daemon wakes this thread. Returns false at the deadline. If the daemon has
    /// gone, it unpins the thread and fails.
    fn sleep(&self, deadline: Option<Instant>) -> Result<bool, Error> {
        match self.next_wake_up(deadline) {
            WakeUp::Woken => Ok(true),
            WakeUp::TimedOut => Ok(false),
            WakeUp::Closed => {
                self.unboost();
                if sys::seccomp::may_schedule() {
                    sys::set_affinity(0, &self.session.allowed())?;
                }
                Err(Error::Disconnected)
            }
        }
    }

    /// A daemon that has died cannot do this.
    fn unboost(&self) {
        if self.session.may_boost() && sys::seccomp::may_schedule() {
            sys::scheduling::unboost(0);
        }
    }

    fn next_wake_up(&self, deadline: Option<Instant>) -> WakeUp {
        if let Some(deadline) = deadline {
            let left = deadline.saturating_duration_since(Instant::now());
            match ppoll(
                &mut [PollFd::new(self.wake_ups.as_fd(), PollFlags::POLLIN)],
                Some(left.into()),
                None,
            ) {
                Ok(0) => return WakeUp::TimedOut,
                Ok(_) => {}
                Err(_) => return WakeUp::Woken,
            }
        }
        match recv(self.wake_ups.as_raw_fd(), &mut [0; 512], MsgFlags::empty()) {
            Ok(1..) | Err(Errno::EINTR) => WakeUp::Woken,
            _ => WakeUp::Closed,
        }
    }
}

enum WakeUp {
    Woken,
    TimedOut,
    Closed,
}

impl Drop for CoreThread {
    fn drop(&mut self) {
        self.unboost();
        if self.session.leave(self.slot) {
            // The daemon resets the thread's affinity before it closes the socket. Wait for that,
            // or it could overwrite an affinity that the program sets next.
            let limit = Instant::now() + DAEMON_TIMEOUT;
            while matches!(self.next_wake_up(Some(limit)), WakeUp::Woken) && Instant::now() < limit
            {
            }
        }
    }
}

/// A core that the calling thread is pinned to. Dropping it releases the core.
#[must_use = "dropping it releases the core"]
pub struct Core<'a> {
    thread: &'a CoreThread,
    grant: Grant,
}

impl Core<'_> {
    /// The CPU's number.
    pub fn cpu(&self) -> usize {
        self.grant.cpu
    }

    /// Whether the daemon wants the core back, or has taken it. This costs one load. A thread that
    /// does not release in time, which is 10 ms by default, is moved to the shared CPUs.
    #[inline]
    pub fn must_release(&self) -> bool {
        self.thread.session.must_release(&self.grant)
    }
}

impl Drop for Core<'_> {
    fn drop(&mut self) {
        let release = |grant| {
            self.thread.session.release(&grant);
            self.thread.session.ring();
        };
        release(self.grant);
        // The daemon may have taken this core and granted the thread another before it learnt that
        // the wait was over. No `Core` exists for that grant, so release it here.
        if let Some(grant) = self.thread.grant() {
            release(grant);
        }
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client").field("grantable_cpus", &self.grantable_cpus()).finish()
    }
}

impl fmt::Debug for CoreThread {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CoreThread").finish_non_exhaustive()
    }
}

impl fmt::Debug for Core<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Core").field("cpu", &self.cpu()).finish()
    }
}
