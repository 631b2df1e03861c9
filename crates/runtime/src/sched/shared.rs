//! The part of a worker that the rest of its runtime can see.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU16, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, PoisonError};

use arachne_policy::{Class, Shedder};
use crossbeam_utils::CachePadded;

use super::mailbox::Mailbox;
use super::stats::{Counter, Counters, Delays, Status, Times};
use crate::context::{WorkerDebugInfo, WorkerId};
use crate::driver::DriverHandle;
use crate::queue::{Lane, LaneReader, LaneSender, Message, PreemptedQueue, Stealable};
use crate::sys::atomics::{ModelledMutex, ModelledMutexGuard, atomic};
use crate::sys::clock::Nanos;
use crate::sys::heap;

/// The most lanes that lead to one worker. It polls each, and each takes over 4 KiB. Other senders use its inbox.
pub(crate) const MAX_LANES: usize = 16;
const NO_WORKER: u16 = u16::MAX;

pub(crate) struct WorkerShared {
    /// Its index in its runtime's metrics. Dumps show it too.
    pub(crate) number: usize,
    pub(crate) mailbox: &'static Mailbox,
    pub(crate) debug_info: &'static WorkerDebugInfo,
    pub(crate) driver: DriverHandle,
    pub(crate) stealable: Stealable,
    pub(crate) preempted: CachePadded<PreemptedQueue>,
    /// Set on a coreless worker by a thread that has seen a backlog. The worker then asks the
    /// policy for a core, which spares that thread the policy's lock.
    pub(crate) should_request_core: AtomicBool,
    /// The id of a worker that this one has been woken to steal from, or [`NO_WORKER`].
    victim: AtomicU16,
    /// Judges the requests that run here, if the runtime sheds load.
    pub(crate) shedder: Option<Mutex<Shedder>>,
    /// While it is lent: the version of the last layout that it has acted on, and whether it had any
    /// thread of its own then.
    pub(crate) answer_to_loan: Mutex<(u64, bool)>,
    /// The count of turns at which its next upkeep is due.
    pub(crate) upkeep_at: CachePadded<AtomicU64>,
    /// Set, under the lock, when a lane is opened or closed.
    lanes_have_changed: atomic::AtomicBool,
    lane_count: AtomicUsize,
    lanes: CachePadded<ModelledMutex<Lanes>>,
    pub(crate) status: CachePadded<Status>,
    pub(crate) counters: CachePadded<Counters>,
    pub(crate) delays: CachePadded<Delays>,
    /// [`Counters::runnable`], split by class. The time between two upkeeps all goes to the class
    /// that ran last.
    pub(crate) runnable_by_class: CachePadded<[Counter; Class::LIMIT as usize]>,
    /// The highest totals that metrics have shown.
    pub(crate) reported: CachePadded<Mutex<Times>>,
}

/// The lanes that lead to a worker.
#[derive(Default)]
struct Lanes {
    all: Vec<Arc<Lane>>,
    /// The reading ends of new lanes, until the worker collects them.
    unclaimed: Vec<LaneReader>,
}

impl WorkerShared {
    pub(crate) fn new(
        number: usize,
        mailbox: &'static Mailbox,
        driver: DriverHandle,
        stealable: Stealable,
        shedder: Option<Shedder>,
        slice: Nanos,
    ) -> WorkerShared {
        WorkerShared {
            number,
            mailbox,
            debug_info: WorkerDebugInfo::at(mailbox.worker_id),
            driver,
            stealable,
            preempted: PreemptedQueue::new(slice).into(),
            should_request_core: AtomicBool::new(false),
            victim: AtomicU16::new(NO_WORKER),
            shedder: shedder.map(Mutex::new),
            lane_count: AtomicUsize::new(0),
            answer_to_loan: Mutex::default(),
            upkeep_at: CachePadded::default(),
            lanes_have_changed: atomic::AtomicBool::new(false),
            lanes: CachePadded::default(),
            status: CachePadded::default(),
            counters: CachePadded::default(),
            delays: CachePadded::default(),
            reported: CachePadded::default(),
            runnable_by_class: std::array::from_fn(|_| Counter::default()).into(),
        }
    }

    pub(crate) fn id(&self) -> WorkerId {
        self.mailbox.worker_id
    }

    /// Has the worker do its upkeep as soon as its current turn ends.
    #[inline]
    pub(crate) fn request_upkeep(&self) {
        self.upkeep_at.store(0, Relaxed);
    }

    /// Wakes this worker to steal from `victim`. The worker that asks for cores may be the victim itself, and would
    /// deadlock on its own queues as a thief, so it is only woken.
    pub(super) fn ask_to_steal_from(&self, victim: WorkerId) {
        if victim != self.id() {
            self.victim.store(victim.0, Relaxed);
        }
        self.mailbox.wake();
    }

    pub(crate) fn take_victim(&self) -> Option<WorkerId> {
        let is_asked = self.victim.load(Relaxed) != NO_WORKER;
        is_asked.then(|| WorkerId(self.victim.swap(NO_WORKER, Relaxed)))
    }

    fn lanes(&self) -> ModelledMutexGuard<'_, Lanes> {
        self.lanes.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Makes a lane to this worker, if it has room, and returns its sending end.
    #[cold]
    pub(crate) fn open_lane(&self) -> Option<LaneSender> {
        let add = |count| (count < MAX_LANES).then_some(count + 1);
        self.lane_count.fetch_update(Relaxed, Relaxed, add).ok()?;
        let (sender, reader) = Lane::open();
        let mut lanes = self.lanes();
        lanes.all.push(Arc::clone(sender.lane()));
        lanes.unclaimed.push(reader);
        self.lanes_have_changed.store(true, Release);
        Some(sender)
    }

    /// Frees a lane that has no messages.
    pub(crate) fn close_lane(&self, sender: LaneSender) {
        let mut lanes = self.lanes();
        lanes.all.retain(|lane| !Arc::ptr_eq(lane, sender.lane()));
        drop(sender);
        self.lanes_have_changed.store(true, Release);
        drop(lanes);
        self.lane_count.fetch_sub(1, Relaxed);
        heap::note_freed(size_of::<Lane>());
        // The worker holds the last reference.
        self.mailbox.wake();
    }

    /// Brings the worker's own `readers` up to date with the lanes that have been opened and closed.
    pub(crate) fn claim_lanes(&self, readers: &mut Vec<LaneReader>) {
        if self.lanes_have_changed.load(Acquire) {
            self.update_readers(readers);
        }
    }

    #[cold]
    fn update_readers(&self, readers: &mut Vec<LaneReader>) {
        let mut lanes = self.lanes();
        self.lanes_have_changed.store(false, Relaxed);
        readers.append(&mut lanes.unclaimed);
        readers.retain(|reader| !reader.is_closed());
    }

    /// Takes the messages in this worker's lanes. Any thread may call it.
    pub(crate) fn empty_lanes(&self, taken: &mut Vec<Message>) {
        self.lanes().all.iter().for_each(|lane| lane.take_all(taken));
    }

    /// Whether anything is waiting in this worker's inboxes or lanes.
    pub(crate) fn has_mail(&self) -> bool {
        !self.mailbox.is_empty() || self.lanes().all.iter().any(|lane| !lane.is_empty())
    }

    /// About how much work waits in the ready queue and the inboxes, or has been preempted. Lanes are not counted.
    pub(crate) fn waiting(&self) -> usize {
        self.status.waiting().max(self.stealable.len()) + self.mailbox.len() + self.preempted.len()
    }

    /// Whether anything is waiting that a thief may be able to take, leaving out background work and the halves of joins.
    pub(crate) fn needs_help(&self) -> bool {
        self.stealable.len() + self.preempted.len() > 0 || self.has_mail()
    }
}

impl PartialEq for WorkerShared {
    fn eq(&self, other: &WorkerShared) -> bool {
        self.id() == other.id()
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;
    use crate::queue::{ReadyQueue, RunQueue};
    use crate::sys::clock::NEVER;

    #[test]
    fn a_worker_is_never_its_own_victim() {
        let (driver, stealable) =
            (DriverHandle::new(), ReadyQueue::new().stealable(&RunQueue::new()));
        let mailbox = Mailbox::acquire(driver.clone()).unwrap();
        let worker = WorkerShared::new(0, mailbox, driver, stealable, None, NEVER);
        let other = WorkerId(worker.id().0 + 1);
        for (asked, taken) in [(worker.id(), None), (other, Some(other))] {
            worker.ask_to_steal_from(asked);
            assert_eq!(worker.take_victim(), taken);
        }
    }
}
