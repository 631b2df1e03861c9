//! The part of a worker that any thread can reach from a context alone.
//!
//! A waker may outlive its runtime, and holds no reference to it. So mailboxes, like contexts, are
//! never freed: a later runtime reuses them.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};

use crossbeam_utils::CachePadded;

use crate::context::{Home, Runnable, Traits};
use crate::handoff::{Inbox, Nudge, SleepState};
use crate::primitives::lock;
use crate::sys::poller::Poller;

static BY_HOME: [OnceLock<&Mailbox>; Home::LIMIT] = [const { OnceLock::new() }; Home::LIMIT];
static UNUSED: Mutex<Unused> = Mutex::new(Unused { returned: Vec::new(), next_home: 0 });

struct Unused {
    returned: Vec<&'static Mailbox>,
    next_home: u16,
}

pub(crate) struct Mailbox {
    pub(crate) home: Home,
    /// Senders read this on every hand-off, so it shares a line with nothing that changes.
    pub(crate) sleep: CachePadded<SleepState>,
    pub(super) pinned: Inbox,
    /// Apart from `pinned`, so that a thief takes only what it can use.
    pub(super) movable: Inbox,
    /// Work of this worker that others have ended for it.
    pub(super) cancelled: AtomicU64,
    doorbell: Mutex<Option<Arc<Poller>>>,
}

impl Mailbox {
    pub(super) fn acquire(doorbell: Arc<Poller>) -> io::Result<&'static Mailbox> {
        let mut unused = lock(&UNUSED);
        let mailbox = match unused.returned.pop() {
            Some(mailbox) => mailbox,
            None => {
                let home = Home(unused.next_home);
                let entry = BY_HOME.get(home.index()).ok_or_else(|| {
                    io::Error::other(format!("a process can have {} workers", Home::LIMIT))
                })?;
                unused.next_home += 1;
                entry.get_or_init(|| Box::leak(Box::new(Mailbox::new(home))))
            }
        };
        *lock(&mailbox.doorbell) = Some(doorbell);
        mailbox.cancelled.store(0, Relaxed);
        mailbox.pinned.reopen();
        mailbox.movable.reopen();
        mailbox.sleep.wake_up();
        Ok(mailbox)
    }

    pub(super) fn new(home: Home) -> Mailbox {
        Mailbox {
            home,
            sleep: SleepState::new().into(),
            pinned: Inbox::new(),
            movable: Inbox::new(),
            cancelled: AtomicU64::new(0),
            doorbell: Mutex::new(None),
        }
    }

    /// Offers the mailbox to later runtimes. No context may still be on its way here.
    pub(super) fn recycle(&'static self) {
        lock(&UNUSED).returned.push(self);
    }

    pub(crate) fn at(home: Home) -> &'static Mailbox {
        BY_HOME[home.index()].get().expect("a context's home has a mailbox")
    }

    /// Fails if the worker has stopped.
    pub(crate) fn post(&self, runnable: Runnable) -> Result<(), Runnable> {
        let is_pinned = runnable.traits().has(Traits::PINNED);
        (if is_pinned { &self.pinned } else { &self.movable }).push(runnable)?;
        self.wake();
        Ok(())
    }

    /// Makes sure that the worker sees what the caller has written.
    pub(crate) fn wake(&self) {
        if self.sleep.nudge() == Nudge::Ring {
            self.ring();
        }
    }

    /// Has the worker's sleep end when `socket` has data, in place of any earlier socket.
    pub(crate) fn also_wake_on(&self, socket: OwnedFd) -> io::Result<()> {
        lock(&self.doorbell).as_ref().map_or(Ok(()), |poller| poller.also_wake_on(socket))
    }

    #[cold]
    pub(super) fn ring(&self) {
        if let Some(doorbell) = &*lock(&self.doorbell) {
            doorbell.ring();
        }
    }

    #[inline(always)]
    pub(super) fn is_empty(&self) -> bool {
        self.pinned.is_empty() && self.movable.is_empty()
    }

    pub(super) fn len(&self) -> usize {
        self.pinned.len() + self.movable.len()
    }

    /// Refuses all later mail, and appends what has arrived to `left`.
    pub(super) fn close(&self, left: &mut Vec<Runnable>) {
        self.sleep.leave();
        self.pinned.close(left);
        self.movable.close(left);
        *lock(&self.doorbell) = None;
    }
}
