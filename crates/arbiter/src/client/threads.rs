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

/// Between looks for the daemon's answer to a ring.
const FIRST_PAUSE: Duration = Duration::from_micros(20);
const LONGEST_PAUSE: Duration = Duration::from_millis(5);

/// A connection to the daemon. Clones share it, and it closes when they and their threads are gone.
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
    /// If no daemon answers, it is run by another ordinary user, or it refuses.
    pub fn connect_with(options: &Options) -> Result<Client, Error> {
        Ok(Client(Arc::new(Session::connect(options, sys::affinity(0)?)?)))
    }

    /// The CPUs that this client could be granted.
    pub fn grantable_cpus(&self) -> CpuList {
        self.0.grantable()
    }

    /// Asks for this many cores in all, in place of any earlier request. Cores go only to threads
    /// that are waiting for one. If the number falls, some must be released.
    pub fn request(&self, cores: usize, priority: Priority) {
        self.request_by_priority(std::array::from_fn(|level| {
            if level == priority.index() { cores } else { 0 }
        }));
    }

    /// As [`request`](Self::request), with a number for each priority, highest first.
    ///
    /// If six of the numbers are above zero, each counts for at most 511. With seven the limit is
    /// 255, and with eight it is 127.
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
/// Dropping it waits until the daemon has let go of the thread's affinity, for at most two seconds.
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
    /// It then waits for the daemon to take note, and returns any core that was granted meanwhile.
    /// A daemon that is stopped can stretch that to two seconds.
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
        // Until it is rung, the daemon goes by the old rank.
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

    /// A grant that the daemon makes before it hears that this thread has stopped waiting.
    fn late_grant(&self) -> Result<Option<Grant>, Error> {
        let (rings, limit) = (self.session.rings(), Instant::now() + DAEMON_TIMEOUT);
        let mut pause = FIRST_PAUSE;
        // An answer with no grant wakes nobody, so this has to look for it.
        while !self.session.has_acknowledged(rings) && Instant::now() < limit {
            self.sleep(Some(limit.min(Instant::now() + pause)))?;
            pause = LONGEST_PAUSE.min(2 * pause);
        }
        Ok(self.grant())
    }

    /// Returns false at the deadline.
    fn sleep(&self, deadline: Option<Instant>) -> Result<bool, Error> {
        match self.next_wake_up(deadline) {
            WakeUp::Woken => Ok(true),
            WakeUp::TimedOut => Ok(false),
            WakeUp::Closed => {
                sys::set_affinity(0, &self.session.allowed())?;
                Err(Error::Disconnected)
            }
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
        if self.session.leave(self.slot) {
            // The daemon sets the affinity a last time, which must not undo the program's own.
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
        // If the core was taken before the daemon heard that the wait was over, it may have granted
        // another, which nothing else would release.
        self.thread.grant().into_iter().for_each(release);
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
