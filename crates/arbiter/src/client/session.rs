//! One connection, at the level of the protocol.
//!
//! Requests, ranks and replies are written to the shared [`Page`]. The daemon reads them only after
//! [`Session::ring`] has signalled the doorbell, an eventfd.

use std::collections::BTreeSet;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, PoisonError};

use super::connect::{DaemonSocket, Options};
use crate::protocol::{ClientMessage, DaemonMessage, Hello, Page, Reply, Slot};
use crate::quota::Quota;
use crate::{CpuList, Error, Priority, sys};

/// A connection to the daemon.
pub struct Session {
    daemon: DaemonSocket,
    page: Arc<Page>,
    /// The eventfd that tells the daemon to read the page.
    doorbell: OwnedFd,
    grantable: CpuList,
    allowed: CpuList,
    /// The slots in use. The lock is held over each exchange on the socket, so that one thread
    /// cannot receive another's answer.
    slots: Mutex<BTreeSet<Slot>>,
    /// Held from the check that a grant is current until its reply is written. Otherwise a late
    /// reply could overwrite the reply to a newer grant of the same CPU.
    pub(super) replying: Mutex<()>,
}

/// A core that the client has not released.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grant {
    /// The CPU.
    pub cpu: usize,
    /// The thread that is pinned there.
    pub holder: Option<Slot>,
    /// Whether the daemon wants the core back.
    pub must_release: bool,
    serial: u32,
}

impl Grant {
    /// Whether both values describe the same grant, perhaps read at different times.
    pub fn is_same(&self, other: &Grant) -> bool {
        (self.cpu, self.serial) == (other.cpu, other.serial)
    }
}

impl Session {
    /// Connects on behalf of a process that may use the `allowed` CPUs.
    pub fn connect(options: &Options, allowed: CpuList) -> Result<Session, Error> {
        let daemon = DaemonSocket::open(options)?;
        let Options { no_shared_hypertwins, one_numa_node, .. } = *options;
        // A daemon in a container cannot see this quota, and none can see a filter that would keep a boost from being dropped.
        let quota = || Quota::of_this_process().cores().map(|cores| cores as u8);
        let most_boosted = if sys::seccomp::may_schedule() { quota() } else { Some(0) };
        let (answer, files) = daemon.request(&ClientMessage::Hello(Hello {
            no_shared_hypertwins,
            one_numa_node,
            most_boosted,
            allowed,
        }))?;
        let (DaemonMessage::Welcome { grantable, allowed }, Ok([page, doorbell])) =
            (answer, <[_; 2]>::try_from(files))
        else {
            return Err(Error::Disconnected);
        };
        let page = Arc::new(Page::open(page.as_fd())?);
        Ok(Session {
            daemon,
            page,
            doorbell,
            grantable,
            allowed,
            slots: Mutex::default(),
            replying: Mutex::default(),
        })
    }

    /// The CPUs that could be granted.
    pub fn grantable(&self) -> CpuList {
        self.grantable
    }

    /// Where the process's threads may run once the daemon has gone.
    pub fn allowed(&self) -> CpuList {
        self.allowed
    }

    /// Whether the daemon boosts a thread while it holds a core. If the daemon dies, the client must
    /// [`unboost`](crate::internal::unboost) each before it unpins it.
    pub fn may_boost(&self) -> bool {
        self.page.may_boost()
    }

    /// Makes this client the wrapper of another process.
    #[cfg(feature = "daemon")]
    pub(crate) fn wrap(&self, program: i32) -> Result<(), Error> {
        let _slots = self.slots.lock().unwrap_or_else(PoisonError::into_inner);
        self.daemon.request(&ClientMessage::Wrap { program }).map(drop)
    }

    /// Lets the daemon set a thread's affinity. Returns the thread's slot, and the socket on which
    /// the daemon wakes it.
    pub fn enroll(&self, thread: i32) -> Result<(Slot, OwnedFd), Error> {
        let mut slots = self.slots.lock().unwrap_or_else(PoisonError::into_inner);
        let slot = (0..).map_while(Slot::new).find(|slot| !slots.contains(slot));
        let slot = slot.ok_or_else(|| Error::Refused {
            reason: format!("a client can enroll {} threads", Slot::LIMIT),
        })?;
        let (answer, mut files) = self.daemon.request(&ClientMessage::Enroll { slot, thread })?;
        let wake_ups =
            files.pop().filter(|_| answer == DaemonMessage::Enrolled).ok_or(Error::Disconnected)?;
        slots.insert(slot);
        Ok((slot, wake_ups))
    }

    /// Ends a thread's enrolment, and returns whether the message was sent. The daemon confirms by
    /// closing the thread's wake-up socket.
    pub fn leave(&self, slot: Slot) -> bool {
        let mut slots = self.slots.lock().unwrap_or_else(PoisonError::into_inner);
        self.set_rank(slot, 0);
        self.daemon.send(&ClientMessage::Leave { slot }).is_ok() && slots.remove(&slot)
    }

    /// Sets the number of cores wanted at each priority. Returns whether that is a change.
    pub fn set_requests(&self, cores: [usize; Priority::COUNT]) -> bool {
        self.page.set_requests(cores)
    }

    /// Sets a thread's rank. The next core goes to the highest-ranked thread that has none. A
    /// thread of rank zero gets no core.
    pub fn set_rank(&self, slot: Slot, rank: u32) {
        self.page.set_rank(slot, rank);
    }

    /// The cores held, including those that the daemon wants back.
    pub fn grants(&self) -> impl Iterator<Item = Grant> {
        self.grantable.iter().filter_map(|cpu| self.grant_of(cpu))
    }

    #[inline]
    pub(super) fn grant_of(&self, cpu: usize) -> Option<Grant> {
        // Read the reply before the order. Read after it, the reply could belong to a newer grant
        // of this CPU, and an order that was already released would look held.
        let reply = self.page.reply(cpu);
        let order = self.page.order(cpu)?;
        let is_released =
            reply.is_some_and(|reply| reply.serial == order.serial && reply.is_released);
        (!is_released).then_some(Grant {
            cpu,
            holder: order.slot,
            must_release: order.must_release,
            serial: order.serial,
        })
    }

    #[inline]
    pub(super) fn must_release(&self, grant: &Grant) -> bool {
        self.page
            .order(grant.cpu)
            .is_none_or(|order| order.serial != grant.serial || order.must_release)
    }

    /// Asks the daemon to pin another thread, or none, to a granted core. Returns whether that is a
    /// change.
    pub fn hand_over(&self, grant: &Grant, slot: Option<Slot>) -> bool {
        let earlier = self.page.reply(grant.cpu).filter(|reply| reply.serial == grant.serial);
        self.reply(grant.cpu, Reply { serial: grant.serial, slot, is_released: false });
        earlier.map_or(grant.holder, |reply| reply.slot) != slot
    }

    /// Gives a core back. It does nothing if the core has been taken and granted anew.
    pub fn release(&self, grant: &Grant) {
        self.reply(grant.cpu, Reply { serial: grant.serial, slot: None, is_released: true });
    }

    fn reply(&self, cpu: usize, reply: Reply) {
        let _replying = self.replying.lock().unwrap_or_else(PoisonError::into_inner);
        if self.page.order(cpu).is_some_and(|order| order.serial == reply.serial) {
            self.page.set_reply(cpu, reply);
        }
    }

    /// Signals the doorbell, so that the daemon reads the page.
    pub fn ring(&self) {
        self.page.count_ring();
        // Errors are ignored: the eventfd's counter cannot fill, and the socket reports a daemon
        // that has gone.
        let _ = nix::unistd::write(&self.doorbell, &1u64.to_ne_bytes());
    }

    /// The number of calls to [`ring`](Self::ring) so far. It wraps around.
    pub(super) fn rings(&self) -> u32 {
        self.page.rings()
    }

    /// Whether the daemon has handled the first `rings` rings, and written the resulting orders.
    pub(super) fn has_acknowledged(&self, rings: u32) -> bool {
        self.page.acknowledged().0.wrapping_sub(rings).cast_signed() >= 0
    }

    /// How many cores the daemon intends this client to have. `None` until it has handled the
    /// latest ring.
    pub fn allotment(&self) -> Option<usize> {
        let (acknowledged, allotted) = self.page.acknowledged();
        (acknowledged == self.page.rings()).then_some(allotted)
    }

    /// Returns a [`Watch`] for the thread in `slot`.
    pub fn watch(&self, slot: Slot) -> Watch {
        Watch { page: Arc::clone(&self.page), slot, seen: 0 }
    }

    /// Disconnects, even if a forked child has the socket too.
    pub fn close(&self) {
        self.daemon.close();
    }

    pub(super) fn socket(&self) -> BorrowedFd<'_> {
        self.daemon.socket.as_fd()
    }
}

/// Lets a thread check cheaply whether the daemon has changed a grant that it should look at.
#[derive(Clone)]
pub struct Watch {
    page: Arc<Page>,
    slot: Slot,
    seen: u64,
}

impl Watch {
    /// Whether there has been a change since [`take_news`](Self::take_news). It costs one load.
    #[inline]
    pub fn has_news(&self) -> bool {
        self.page.news(self.slot) != self.seen
    }

    /// As [`has_news`](Self::has_news), and marks the change as seen. Read the grants after this
    /// call, so that no change is missed.
    pub fn take_news(&mut self) -> bool {
        let news_version = self.page.news(self.slot);
        std::mem::replace(&mut self.seen, news_version) != news_version
    }
}

impl PartialEq for Watch {
    fn eq(&self, other: &Watch) -> bool {
        Arc::ptr_eq(&self.page, &other.page) && self.slot == other.slot
    }
}
