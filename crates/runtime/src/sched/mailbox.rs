//! The part of a worker that any thread can reach from a context alone.
//!
//! A waker may outlive its runtime, and holds no reference to it. So mailboxes, like contexts, are
//! never freed: a later runtime reuses them.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock};

use crossbeam_utils::CachePadded;

use crate::context::{Runnable, SchedFlags, WorkerId};
use crate::queue::{AfterNotify, Inbox, SleepState};
use crate::sys::atomics::lock;
use crate::sys::poller::Poller;

static BY_WORKER: [OnceLock<&Mailbox>; WorkerId::LIMIT] =
    [const { OnceLock::new() }; WorkerId::LIMIT];
static UNUSED: Mutex<Unused> = Mutex::new(Unused { returned: Vec::new(), next_id: 0 });

struct Unused {
    returned: Vec<&'static Mailbox>,
    next_id: u16,
}

pub(crate) struct Mailbox {
    pub(crate) worker_id: WorkerId,
    /// Senders read this on every hand-off, so it shares a line with nothing that changes.
    pub(crate) sleep: CachePadded<SleepState>,
    pub(crate) pinned: Inbox,
    /// Apart from `pinned`, so that a thief takes only what it can use.
    pub(crate) movable: Inbox,
    /// Work of this worker that others have ended for it.
    pub(crate) cancelled: AtomicU64,
    doorbell: Mutex<Option<Arc<Poller>>>,
}

impl Mailbox {
    pub(crate) fn acquire(doorbell: Arc<Poller>) -> io::Result<&'static Mailbox> {
        let mut unused = lock(&UNUSED);
        let mailbox = match unused.returned.pop() {
            Some(mailbox) => mailbox,
            None => {
                let worker_id = WorkerId(unused.next_id);
                let entry = BY_WORKER.get(worker_id.index()).ok_or_else(|| {
                    io::Error::other(format!("a process can have {} workers", WorkerId::LIMIT))
                })?;
                unused.next_id += 1;
                entry.get_or_init(|| Box::leak(Box::new(Mailbox::new(worker_id))))
            }
        };
        *lock(&mailbox.doorbell) = Some(doorbell);
        mailbox.cancelled.store(0, Relaxed);
        mailbox.pinned.reopen();
        mailbox.movable.reopen();
        mailbox.sleep.wake_up();
        Ok(mailbox)
    }

    pub(crate) fn new(worker_id: WorkerId) -> Mailbox {
        Mailbox {
            worker_id,
            sleep: SleepState::new().into(),
            pinned: Inbox::new(),
            movable: Inbox::new(),
            cancelled: AtomicU64::new(0),
            doorbell: Mutex::new(None),
        }
    }

    /// Offers the mailbox to later runtimes. No context may still be on its way here.
    pub(crate) fn recycle(&'static self) {
        lock(&UNUSED).returned.push(self);
    }

    pub(crate) fn at(worker_id: WorkerId) -> &'static Mailbox {
        BY_WORKER[worker_id.index()].get().expect("a context's home has a mailbox")
    }

    /// Fails if the worker has stopped.
    pub(crate) fn post(&self, runnable: Runnable) -> Result<(), Runnable> {
        let is_pinned = runnable.flags().has(SchedFlags::BOUND);
        (if is_pinned { &self.pinned } else { &self.movable }).push(runnable)?;
        self.wake();
        Ok(())
    }

    /// Makes sure that the worker sees what the caller has written.
    pub(crate) fn wake(&self) {
        if self.sleep.notify() == AfterNotify::Unpark {
            self.ring();
        }
    }

    /// Has the worker's sleep end when `socket` has data, in place of any earlier socket.
    pub(crate) fn also_wake_on(&self, socket: OwnedFd) -> io::Result<()> {
        lock(&self.doorbell).as_ref().map_or(Ok(()), |poller| poller.also_wake_on(socket))
    }

    #[cold]
    pub(crate) fn ring(&self) {
        if let Some(doorbell) = &*lock(&self.doorbell) {
            doorbell.ring();
        }
    }

    #[inline(always)]
    pub(crate) fn is_empty(&self) -> bool {
        self.pinned.is_empty() && self.movable.is_empty()
    }

    pub(crate) fn len(&self) -> usize {
        self.pinned.len() + self.movable.len()
    }

    /// Refuses all later mail, and appends what has arrived to `left`.
    pub(crate) fn close(&self, left: &mut Vec<Runnable>) {
        self.sleep.leave();
        self.pinned.close(left);
        self.movable.close(left);
        *lock(&self.doorbell) = None;
    }
}
