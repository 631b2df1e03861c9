//! The part of a worker that the rest of its runtime can see.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU16, AtomicU64};
use std::sync::{Arc, Mutex, PoisonError};

use arachne_policy::Class;
use crossbeam_utils::CachePadded;

use super::mailbox::Mailbox;
use super::stats::{Counter, Counters, Delays, Status, Times};
use crate::context::{WorkerDebugInfo, WorkerId};
use crate::driver::DriverHandle;
use crate::queue::{Lane, LaneReader, LaneSender, Message, Stealable};
use crate::sys::atomics::{ModelledMutex, ModelledMutexGuard, atomic};
use crate::sys::heap;

const NO_JOB: u16 = u16::MAX;

pub(crate) struct WorkerShared {
    /// Its index in its runtime's metrics. Dumps show it too.
    pub(crate) number: usize,
    pub(crate) mailbox: &'static Mailbox,
    pub(crate) debug_info: &'static WorkerDebugInfo,
    pub(crate) driver: DriverHandle,
    pub(crate) stealable: Stealable,
    /// Set on a coreless worker by a thread that has seen a backlog. The worker then asks the
    /// policy for a core, which spares that thread the policy's lock.
    pub(crate) should_request_core: AtomicBool,
    /// The id of a worker whose long job competes with this one for a CPU, or [`NO_JOB`].
    long_job: AtomicU16,
    /// It is a spare whose thread has exited. The monitor forwards its mail.
    is_retired: AtomicBool,
    /// While it is lent: the version of the last layout that it has acted on, and whether it had any
    /// thread of its own then.
    pub(crate) answer_to_loan: Mutex<(u64, bool)>,
    /// The count of turns at which its next upkeep is due.
    pub(crate) upkeep_at: CachePadded<AtomicU64>,
    /// Set, under the lock, when a lane is opened or closed.
    lanes_have_changed: atomic::AtomicBool,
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
    ) -> WorkerShared {
        WorkerShared {
            number,
            mailbox,
            debug_info: WorkerDebugInfo::at(mailbox.worker_id),
            driver,
            stealable,
            should_request_core: AtomicBool::new(false),
            long_job: AtomicU16::new(NO_JOB),
            is_retired: AtomicBool::new(false),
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

    #[inline(always)]
    pub(crate) fn id(&self) -> WorkerId {
        self.mailbox.worker_id
    }

    /// Has the worker do its upkeep as soon as its current turn ends.
    #[inline(always)]
    pub(crate) fn request_upkeep(&self) {
        self.upkeep_at.store(0, Relaxed);
    }

    /// The job that this worker should leave its CPU to as soon as it is idle.
    #[inline(always)]
    pub(crate) fn long_job(&self) -> Option<WorkerId> {
        Some(self.long_job.load(Relaxed)).filter(|&id| id != NO_JOB).map(WorkerId)
    }

    pub(crate) fn set_long_job(&self, worker: Option<WorkerId>) {
        self.long_job.store(worker.map_or(NO_JOB, |it| it.0), Relaxed);
    }

    pub(crate) fn is_retired(&self) -> bool {
        self.is_retired.load(Acquire)
    }

    pub(crate) fn set_retired(&self, is_retired: bool) {
        self.is_retired.store(is_retired, Release);
    }

    fn lanes(&self) -> ModelledMutexGuard<'_, Lanes> {
        self.lanes.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Makes a lane to this worker, and returns its sending end.
    #[cold]
    pub(crate) fn open_lane(&self) -> LaneSender {
        let (sender, reader) = Lane::open();
        let mut lanes = self.lanes();
        lanes.all.push(Arc::clone(sender.lane()));
        lanes.unclaimed.push(reader);
        self.lanes_have_changed.store(true, Release);
        sender
    }

    /// Frees a lane that has no messages.
    pub(crate) fn close_lane(&self, sender: LaneSender) {
        let mut lanes = self.lanes();
        lanes.all.retain(|lane| !Arc::ptr_eq(lane, sender.lane()));
        drop(sender);
        self.lanes_have_changed.store(true, Release);
        drop(lanes);
        heap::note_freed(size_of::<Lane>());
        // The worker holds the last reference.
        self.mailbox.wake();
    }

    /// Brings the worker's own `readers` up to date with the lanes that have been opened and closed.
    #[inline(always)]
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

    /// Keeps the worker's `readers` for the next thread that it has.
    pub(crate) fn return_lanes(&self, readers: &mut Vec<LaneReader>) {
        let mut lanes = self.lanes();
        lanes.unclaimed.append(readers);
        self.lanes_have_changed.store(true, Release);
    }

    /// Takes the messages in this worker's lanes. Any thread may call it.
    pub(crate) fn empty_lanes(&self, taken: &mut Vec<Message>) {
        self.lanes().all.iter().for_each(|lane| lane.take_all(taken));
    }

    /// Whether anything is waiting in this worker's inboxes or lanes.
    pub(crate) fn has_mail(&self) -> bool {
        !self.mailbox.is_empty() || self.has_lane_mail()
    }

    pub(crate) fn has_lane_mail(&self) -> bool {
        self.lanes().all.iter().any(|lane| !lane.is_empty())
    }

    /// About how much work another worker could take, leaving out background work.
    pub(crate) fn movable_waiting(&self) -> usize {
        self.mailbox.movable.len() + self.stealable.len()
    }

    /// About how much work waits in the ready queue and the inboxes. Lanes are not counted.
    pub(crate) fn waiting(&self) -> usize {
        self.status.waiting().max(self.stealable.len()) + self.mailbox.len()
    }

    /// Whether the run queues or the inbox hold work that another worker could take.
    pub(crate) fn has_movable_work(&self) -> bool {
        !self.mailbox.movable.is_empty() || self.stealable.has_any()
    }

    /// As [`has_movable_work`](Self::has_movable_work), with the halves of joins, and without background
    /// work, which is not worth another core.
    pub(crate) fn needs_help(&self) -> bool {
        !self.mailbox.movable.is_empty() || self.stealable.len() > 0 || self.mailbox.forks.has_any()
    }
}

impl PartialEq for WorkerShared {
    fn eq(&self, other: &WorkerShared) -> bool {
        self.id() == other.id()
    }
}
