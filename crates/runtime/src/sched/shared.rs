//! What the rest of a runtime can see of one of its workers.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64, AtomicUsize};
use std::sync::{Arc, PoisonError};

use arachne_policy::Class;
use crossbeam_utils::CachePadded;

use super::Mailbox;
use crate::context::WorkerId;
use crate::driver::{EventBuffers, Reactor, Timers};
use crate::queue::{Lane, LaneReader, LaneSender, Message, StealQueue};
use crate::sys::atomics::{ModelledMutex, ModelledMutexGuard, atomic};
use crate::sys::clock::{MICROSECOND, Nanos};

/// A busy worker that has not been through its loop's upkeep for this long is in a long job.
pub(crate) const LONG_JOB: Nanos = 10 * MICROSECOND;

pub(crate) struct WorkerShared {
    /// Its place among its runtime's workers, oldest first.
    pub(crate) number: usize,
    pub(crate) mailbox: &'static Mailbox,
    pub(crate) timers: Arc<Timers>,
    pub(crate) reactor: Arc<Reactor>,
    /// Its runnable work that may move: of normal priority, and of low.
    pub(crate) stealable: [Arc<StealQueue>; 2],
    /// Someone has seen a backlog, and asks this worker to take it to the policy.
    pub(crate) summoned: AtomicBool,
    /// The count of turns at which its next upkeep is due.
    pub(crate) upkeep_at: CachePadded<AtomicU64>,
    lane_count: atomic::AtomicUsize,
    lanes: CachePadded<ModelledMutex<Lanes>>,
    pub(crate) status: CachePadded<Status>,
    pub(crate) counters: CachePadded<Counters>,
    pub(crate) delays: CachePadded<Delays>,
    /// The `runnable` counter, divided by the class that ran last in each period.
    pub(crate) runnable_by_class: [Counter; Class::LIMIT as usize],
}

#[derive(Default)]
struct Lanes {
    all: Vec<Arc<Lane>>,
    /// The reading ends of lanes that the worker has not yet heard of.
    unclaimed: Vec<LaneReader>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Activity {
    Idle,
    Busy,
    /// Running work of low priority, which does not count as load.
    Background,
}

/// Published by the worker every few microseconds, and when its activity changes.
#[derive(Default)]
pub(crate) struct Status {
    activity: AtomicU8,
    since: AtomicU64,
    waiting: AtomicUsize,
    movable: AtomicUsize,
}

impl Status {
    #[inline(always)]
    pub(crate) fn publish(&self, activity: Activity, now: Nanos, waiting: usize, movable: usize) {
        self.since.store(now, Relaxed);
        self.waiting.store(waiting, Relaxed);
        self.movable.store(movable, Relaxed);
        self.activity.store(activity as u8, Release);
    }

    /// As [`publish`](Self::publish), for an idle worker, whose queues are known to be empty.
    #[inline(always)]
    pub(crate) fn publish_busy(&self, now: Nanos) {
        self.since.store(now, Relaxed);
        self.activity.store(Activity::Busy as u8, Release);
    }

    #[inline(always)]
    pub(crate) fn set_waiting(&self, waiting: usize) {
        self.waiting.store(waiting, Relaxed);
    }

    pub(crate) fn activity(&self) -> Activity {
        [Activity::Idle, Activity::Busy, Activity::Background][self.activity.load(Acquire) as usize]
    }

    /// When the worker last published.
    pub(crate) fn since(&self) -> Nanos {
        self.since.load(Relaxed)
    }

    pub(crate) fn age(&self, now: Nanos) -> Nanos {
        now.saturating_sub(self.since())
    }

    /// Whether it has been running jobs for `limit` without looking up.
    pub(crate) fn is_stuck(&self, now: Nanos, limit: Nanos) -> bool {
        self.activity() != Activity::Idle && self.age(now) >= limit
    }

    pub(crate) fn waiting(&self) -> usize {
        self.waiting.load(Relaxed)
    }

    pub(crate) fn movable(&self) -> usize {
        self.movable.load(Relaxed)
    }
}

/// A total that only its worker adds to, so that adding needs no atomic instruction.
#[derive(Default)]
pub(crate) struct Counter(AtomicU64);

impl Counter {
    #[inline(always)]
    pub(crate) fn add(&self, amount: u64) {
        self.0.store(self.0.load(Relaxed).wrapping_add(amount), Release);
    }

    #[inline(always)]
    pub(crate) fn set(&self, total: u64) {
        self.0.store(total, Release);
    }

    pub(crate) fn get(&self) -> u64 {
        self.0.load(Acquire)
    }
}

/// Times cover the periods that ended by the last [`Status`].
#[derive(Default)]
pub(crate) struct Counters {
    pub(crate) spawned: Counter,
    pub(crate) finished: Counter,
    pub(crate) turns: Counter,
    pub(crate) overflows: Counter,
    pub(crate) stolen: Counter,
    pub(crate) sleeps: Counter,
    pub(crate) busy: Counter,
    pub(crate) idle: Counter,
    /// Busy time, multiplied by the number that were runnable.
    pub(crate) runnable: Counter,
}

/// Samples of how long runnable work waited. Bucket `n` reaches 2^n microseconds.
#[derive(Default)]
pub(crate) struct Delays {
    pub(crate) counts: [Counter; Delays::BUCKETS],
    pub(crate) sum: Counter,
}

impl Delays {
    pub(crate) const BUCKETS: usize = 24;

    pub(crate) fn record(&self, delay: Nanos, samples: u64) {
        let bucket = delay.div_ceil(MICROSECOND).next_power_of_two().ilog2() as usize;
        self.counts[bucket.min(Self::BUCKETS - 1)].add(samples);
        self.sum.add(delay.wrapping_mul(samples));
    }

    pub(crate) fn count(&self) -> u64 {
        self.counts.iter().map(Counter::get).sum()
    }
}

impl WorkerShared {
    pub(crate) fn new(
        number: usize,
        mailbox: &'static Mailbox,
        reactor: Arc<Reactor>,
        stealable: [Arc<StealQueue>; 2],
    ) -> WorkerShared {
        WorkerShared {
            number,
            mailbox,
            timers: Timers::new(),
            reactor,
            stealable,
            summoned: AtomicBool::new(false),
            upkeep_at: CachePadded::default(),
            lane_count: atomic::AtomicUsize::new(0),
            lanes: CachePadded::default(),
            status: CachePadded::default(),
            counters: CachePadded::default(),
            delays: CachePadded::default(),
            runnable_by_class: std::array::from_fn(|_| Counter::default()),
        }
    }

    #[inline(always)]
    pub(crate) fn worker_id(&self) -> WorkerId {
        self.mailbox.worker_id
    }

    /// Has the worker do its upkeep after its current turn.
    #[inline(always)]
    pub(crate) fn request_upkeep(&self) {
        self.upkeep_at.store(0, Relaxed);
    }

    /// Serves its timers and descriptors, from another thread, while it is stuck.
    pub(crate) fn drive_for(&self, now: Nanos, buffers: &mut EventBuffers) {
        self.timers.fire(now, &mut buffers.wakers);
        self.reactor.poll_for_owner(buffers);
    }

    fn lanes(&self) -> ModelledMutexGuard<'_, Lanes> {
        self.lanes.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Makes a lane to this worker.
    #[cold]
    pub(crate) fn open_lane(&self) -> LaneSender {
        let (sender, reader) = Lane::open();
        let mut lanes = self.lanes();
        lanes.all.push(Arc::clone(sender.lane()));
        lanes.unclaimed.push(reader);
        self.lane_count.store(lanes.all.len(), Release);
        sender
    }

    /// Brings the worker's own list of its lanes up to date.
    #[inline(always)]
    pub(crate) fn claim_lanes(&self, readers: &mut Vec<LaneReader>) {
        if self.lane_count.load(Acquire) != readers.len() {
            readers.append(&mut self.lanes().unclaimed);
        }
    }

    /// Takes the messages in its lanes, from another thread.
    pub(crate) fn empty_lanes(&self, taken: &mut Vec<Message>) {
        self.lanes().all.iter().for_each(|lane| lane.take_all(taken));
    }

    pub(crate) fn has_mail(&self) -> bool {
        !self.mailbox.is_empty() || self.lanes().all.iter().any(|lane| !lane.is_empty())
    }

    /// About how much normal work waits for it, lanes aside.
    pub(crate) fn waiting(&self) -> usize {
        self.status.waiting().max(self.stealable[0].len()) + self.mailbox.len()
    }

    /// Whether a thief would find anything, lanes aside.
    pub(crate) fn has_movable_work(&self) -> bool {
        !self.mailbox.movable.is_empty() || self.stealable.iter().any(|queue| queue.len() > 0)
    }

    /// Whether anything of normal priority waits that another core could run, lanes aside.
    pub(crate) fn needs_help(&self) -> bool {
        !self.mailbox.movable.is_empty() || self.stealable[0].len() > 0
    }
}

impl PartialEq for WorkerShared {
    fn eq(&self, other: &WorkerShared) -> bool {
        self.worker_id() == other.worker_id()
    }
}
