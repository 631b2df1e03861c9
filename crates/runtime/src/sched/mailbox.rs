//! The part of a worker that any thread can reach, given only the worker's id.
//!
//! A waker finds the worker to send to by the id in its context. It holds no reference to the
//! runtime, and may outlive it. So mailboxes, like contexts, are never freed: a later runtime
//! reuses them.

use std::io;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Mutex, OnceLock};

use crossbeam_utils::CachePadded;

use super::given_up::{GivenUp, GivenUpCounts};
use crate::context::{Runnable, SchedFlags, WorkerId};
use crate::driver::DriverHandle;
use crate::queue::{AfterNotify, Forks, Inbox, SleepState};
use crate::sys::atomics::lock;
use crate::sys::fork::{PerProcess, Process};

static BY_WORKER: [OnceLock<&Mailbox>; WorkerId::LIMIT] =
    [const { OnceLock::new() }; WorkerId::LIMIT];
static NEXT_ID: AtomicUsize = AtomicUsize::new(0);
/// The mailboxes that earlier runtimes have returned.
static UNUSED: PerProcess<Mutex<Vec<&Mailbox>>> = PerProcess::new();

pub(crate) struct Mailbox {
    pub(crate) worker_id: WorkerId,
    /// Senders read this on every hand-off, so it has a cache line to itself.
    pub(crate) sleep: CachePadded<SleepState>,
    /// Work that only this worker may run.
    pub(crate) bound: Inbox,
    /// Work that may be stolen. An inbox can only be emptied whole, so the two kinds are kept apart.
    pub(crate) movable: Inbox,
    /// How much of this worker's work has ended without it: on a runner that had lost it, or by being cancelled at shutdown.
    pub(crate) finished_elsewhere: AtomicU64,
    pub(crate) forks: Forks,
    /// How many threads have blocked in a join on this worker, and are in it still.
    pub(crate) joiners: CachePadded<AtomicUsize>,
    pub(crate) given_up: GivenUp,
    driver: Mutex<Option<DriverHandle>>,
    process: Process,
}

impl Mailbox {
    /// Takes an unused mailbox, and with it a worker id.
    pub(crate) fn acquire(driver: DriverHandle) -> io::Result<&'static Mailbox> {
        let unused = lock(UNUSED.get_or_init(Mutex::default)).pop();
        let mailbox = match unused {
            Some(mailbox) => mailbox,
            None => {
                let id = NEXT_ID.fetch_add(1, Relaxed);
                let entry = BY_WORKER.get(id).ok_or_else(|| {
                    io::Error::other(format!("a process can have {} workers", WorkerId::LIMIT))
                })?;
                entry.get_or_init(|| Box::leak(Box::new(Mailbox::new(WorkerId(id as u16)))))
            }
        };
        mailbox.given_up.drain_into(&mut GivenUpCounts::default());
        *lock(&mailbox.driver) = Some(driver);
        mailbox.finished_elsewhere.store(0, Relaxed);
        mailbox.forks.reset();
        mailbox.joiners.store(0, Relaxed);
        mailbox.bound.reopen();
        mailbox.movable.reopen();
        mailbox.sleep.wake_up();
        Ok(mailbox)
    }

    pub(crate) fn new(worker_id: WorkerId) -> Mailbox {
        Mailbox {
            worker_id,
            sleep: SleepState::new().into(),
            bound: Inbox::new(),
            movable: Inbox::new(),
            finished_elsewhere: AtomicU64::new(0),
            forks: Forks::new(),
            joiners: CachePadded::default(),
            given_up: GivenUp::default(),
            driver: Mutex::new(None),
            process: Process::current(),
        }
    }

    /// Offers the mailbox to later runtimes. No context may still be on its way here.
    pub(crate) fn recycle(&'static self) {
        lock(UNUSED.get_or_init(Mutex::default)).push(self);
    }

    pub(crate) fn at(worker_id: WorkerId) -> &'static Mailbox {
        BY_WORKER[worker_id.index()].get().expect("a worker's id has a mailbox")
    }

    /// Adds work to an inbox, and wakes the worker. Returns the work if the worker has stopped.
    pub(crate) fn post(&self, runnable: Runnable) -> Result<(), Runnable> {
        let is_bound = runnable.flags().has(SchedFlags::BOUND);
        (if is_bound { &self.bound } else { &self.movable }).push(runnable)?;
        self.wake();
        Ok(())
    }

    /// Wakes the worker if it is asleep. Either way, it will see what the caller has written.
    pub(crate) fn wake(&self) {
        if self.sleep.notify() == AfterNotify::Unpark {
            self.unpark();
        }
    }

    #[cold]
    pub(crate) fn unpark(&self) {
        // A forked child shares the worker's eventfd, but must not disturb its parent.
        if !self.process.is_ancestor()
            && let Some(driver) = &*lock(&self.driver)
        {
            driver.unpark();
        }
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.bound.is_empty() && self.movable.is_empty()
    }

    pub(crate) fn len(&self) -> usize {
        self.bound.len() + self.movable.len()
    }

    /// Refuses all later mail, and appends what has arrived to `left`.
    pub(crate) fn close(&self, left: &mut Vec<Runnable>) {
        self.sleep.leave();
        self.bound.close(left);
        self.movable.close(left);
        *lock(&self.driver) = None;
    }
}
