//! What a worker publishes about itself, for placement, stealing, the policy and metrics.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicU64, AtomicUsize};

use crate::sys::clock::{MICROSECOND, MILLISECOND, Nanos};

/// How long a worker must have been busy without an upkeep before others act on it. The costlier
/// the response, the longer they wait.
#[derive(Clone, Copy)]
pub(crate) struct StuckFor(pub(crate) Nanos);

impl StuckFor {
    /// Spawns avoid the worker, and idle workers steal from it.
    pub(crate) const STEALING: StuckFor = StuckFor(10 * MICROSECOND);
    /// The worker counts as backlogged, when the runtime decides whether to ask for a core at once.
    pub(crate) const NEW_CORE: StuckFor = StuckFor(20 * MICROSECOND);
    /// The monitor moves the worker's waiting work to other workers.
    pub(crate) const RESCUE: StuckFor = StuckFor(500 * MICROSECOND);
    /// The worker is skipped when long-lived threads are spread.
    pub(crate) const SPREADING: StuckFor = StuckFor(MILLISECOND);
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Activity {
    Idle,
    Busy,
    /// Running work of low priority, which does not count as load.
    Background,
}

/// What a worker is doing. It publishes this at each upkeep, and when its activity changes.
#[derive(Default)]
pub(crate) struct Status {
    activity: AtomicU8,
    since: AtomicU64,
    /// The work of normal priority that is queued behind the running work.
    waiting: AtomicUsize,
    /// The queued work of normal priority that another worker could steal.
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

    /// Marks an idle worker busy. Its queues are still empty, so this saves a hand-off two stores.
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

    /// Whether the worker has been busy for `limit` without an upkeep, as it is in a long turn.
    pub(crate) fn is_stuck(&self, now: Nanos, limit: StuckFor) -> bool {
        self.activity() != Activity::Idle && self.age(now) >= limit.0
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

/// A worker's running totals. The times, in nanoseconds, run up to its last published [`Status`].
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
    /// Busy time, weighted by how many threads and tasks were running or queued.
    pub(crate) runnable: Counter,
}

/// Samples of how long runnable work waited. Bucket `n` counts delays of up to 2^n µs.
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
