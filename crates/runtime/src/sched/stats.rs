//! What a worker publishes about itself, for placement, stealing, the policy and metrics.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicU64, AtomicUsize};

use crate::sys::clock::{MICROSECOND, MILLISECOND, NEVER, Nanos};

/// How long a worker must have been busy without an upkeep before others act on it. The costlier
/// the response, the longer they wait.
#[derive(Clone, Copy)]
pub(crate) struct StuckFor(pub(crate) Nanos);

impl StuckFor {
    /// Spawns avoid the worker, and idle workers steal from it.
    pub(crate) const STEALING: StuckFor = StuckFor(10 * MICROSECOND);
    /// The worker counts as backlogged, when the runtime decides whether to ask for a core at once.
    pub(crate) const NEW_CORE: StuckFor = StuckFor(20 * MICROSECOND);
    /// A `checkpoint` yields.
    pub(crate) const CHECKPOINT: StuckFor = StuckFor(20 * MICROSECOND);
    /// The monitor moves the worker's waiting work to other workers.
    pub(crate) const RESCUE: StuckFor = StuckFor(500 * MICROSECOND);
    /// The worker is skipped when long-lived threads are spread.
    pub(crate) const SPREADING: StuckFor = StuckFor(MILLISECOND);
    /// The worker is not lent to a tenant. This allows for one that the kernel has only preempted.
    pub(crate) const LENDING: StuckFor = StuckFor(50 * MILLISECOND);
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Activity {
    Idle,
    Busy,
    /// Running work of a class of low priority, which does not count as load.
    Background,
    /// Between turns, and otherwise idle, but calling wakers or the policy, which may take any time.
    Callbacks,
}

/// What a worker is doing. It publishes this at each upkeep, and when its activity changes.
#[derive(Default)]
pub(crate) struct Status {
    activity: AtomicU8,
    since: AtomicU64,
    /// The work that is queued behind the running work. Neither this nor the next counts background work.
    waiting: AtomicUsize,
    /// The queued work that another worker could steal.
    movable: AtomicUsize,
    /// While the monitor keeps moving this worker's work to others, how much is waiting on them.
    /// Without it, a stuck worker would look empty however far behind the runtime was.
    displaced: AtomicUsize,
    /// If the runtime sheds load: when the oldest queued work of normal priority came, or zero if none has.
    oldest_arrival: AtomicU64,
}

impl Status {
    #[inline(always)]
    pub(crate) fn publish(&self, activity: Activity, now: Nanos, waiting: usize, movable: usize) {
        self.since.store(now, Relaxed);
        self.waiting.store(waiting, Relaxed);
        self.movable.store(movable, Relaxed);
        self.activity.store(activity as u8, Release);
    }

    /// As [`publish`](Self::publish), when the queues have not changed. It saves a hand-off two
    /// stores.
    #[inline(always)]
    pub(crate) fn publish_activity(&self, activity: Activity, since: Nanos) {
        self.since.store(since, Relaxed);
        self.activity.store(activity as u8, Release);
    }

    #[inline(always)]
    pub(crate) fn set_waiting(&self, waiting: usize) {
        self.waiting.store(waiting, Relaxed);
    }

    pub(crate) fn activity(&self) -> Activity {
        use Activity::*;
        [Idle, Busy, Background, Callbacks][self.activity.load(Acquire) as usize]
    }

    /// When the worker last published.
    pub(crate) fn since(&self) -> Nanos {
        self.since.load(Relaxed)
    }

    /// Whether the worker is still busy, with no upkeep after the one at `since`.
    pub(crate) fn is_in_period(&self, since: Nanos) -> bool {
        self.activity() != Activity::Idle && self.since() == since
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

    #[inline(always)]
    pub(crate) fn displaced(&self) -> usize {
        self.displaced.load(Relaxed)
    }

    pub(crate) fn set_displaced(&self, waiting: usize) {
        if self.displaced() != waiting {
            self.displaced.store(waiting, Relaxed);
        }
    }

    /// It is [`NEVER`] if nothing is waiting.
    pub(crate) fn oldest_arrival(&self) -> Nanos {
        self.oldest_arrival.load(Relaxed).wrapping_add(NEVER)
    }

    pub(crate) fn set_oldest_arrival(&self, time: Nanos) {
        self.oldest_arrival.store(time.wrapping_sub(NEVER), Relaxed);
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

/// A [`Counter`] for a total of weighted time, which can outgrow 64 bits within hours.
#[derive(Default)]
pub(crate) struct WideCounter {
    low: Counter,
    high: Counter,
}

impl WideCounter {
    #[inline(always)]
    pub(crate) fn add(&self, amount: u128) {
        let sum = u128::from(self.low.get()) + amount;
        self.low.set(sum as u64);
        if sum >> 64 != 0 {
            self.high.add((sum >> 64) as u64);
        }
    }

    /// A reading that races with a carry is too low, and never too high.
    pub(crate) fn get(&self) -> u128 {
        u128::from(self.high.get()) << 64 | u128::from(self.low.get())
    }

    /// The total modulo 2^64, for taking differences.
    pub(crate) fn wrapped(&self) -> u64 {
        self.low.get()
    }
}

/// A worker's totals of time, in nanoseconds.
#[derive(Clone, Copy, Default)]
pub(crate) struct Times {
    pub(crate) core: u128,
    pub(crate) busy: u128,
    pub(crate) idle: u128,
    pub(crate) runnable: u128,
    pub(crate) delay: u128,
}

impl Times {
    /// Raises each total to that in `other`, if that is higher, and returns the result.
    pub(crate) fn raise_to(&mut self, other: Times) -> Times {
        *self = Times {
            core: self.core.max(other.core),
            busy: self.busy.max(other.busy),
            idle: self.idle.max(other.idle),
            runnable: self.runnable.max(other.runnable),
            delay: self.delay.max(other.delay),
        };
        *self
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
    pub(crate) runnable: WideCounter,
}

/// Samples of how long runnable work waited. Bucket `n` counts delays of up to 2^n µs.
#[derive(Default)]
pub(crate) struct Delays {
    pub(crate) counts: [Counter; Delays::BUCKETS],
    pub(crate) sum: WideCounter,
}

impl Delays {
    pub(crate) const BUCKETS: usize = 24;

    pub(crate) fn record(&self, delay: Nanos, samples: u64) {
        let bucket = delay.div_ceil(MICROSECOND).next_power_of_two().ilog2() as usize;
        self.counts[bucket.min(Self::BUCKETS - 1)].add(samples);
        self.sum.add(u128::from(delay) * u128::from(samples));
    }

    pub(crate) fn count(&self) -> u64 {
        self.counts.iter().map(Counter::get).sum()
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn the_sum_of_delays_outgrows_64_bits() {
        // An hour's stall yields this many samples.
        let (delays, hour, samples) = (Delays::default(), 3_600_000 * MILLISECOND, 110_000_000);
        (0..3).for_each(|_| delays.record(hour, samples));
        assert_eq!(delays.sum.get(), 3 * u128::from(hour) * u128::from(samples));
    }
}
