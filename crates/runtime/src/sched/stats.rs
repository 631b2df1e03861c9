//! What a worker publishes about itself, for placement, stealing, the policy and metrics.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64, AtomicUsize};

use crate::sys::clock::{MICROSECOND, NEVER, Nanos};

/// A worker that has gone this long without an upkeep is *stuck*: spawns avoid it, and thieves look at its timers and descriptors.
pub(crate) const STUCK: Nanos = 10 * MICROSECOND;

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
    /// The work that is queued behind the running work. It leaves out background work.
    waiting: AtomicUsize,
    /// Its private queue may hold work that was sent to its core by name, which a spare could run.
    has_work_for_core: AtomicBool,
    /// When the oldest queued work of normal priority came, plus one. So zero stands for `NEVER`.
    oldest_arrival: AtomicU64,
}

impl Status {
    #[inline]
    pub(crate) fn publish(&self, activity: Activity, now: Nanos, waiting: usize) {
        self.since.store(now, Relaxed);
        self.waiting.store(waiting, Relaxed);
        self.activity.store(activity as u8, Release);
    }

    /// As [`publish`](Self::publish), when the queues have not changed. It saves a hand-off a store.
    #[inline]
    pub(crate) fn publish_activity(&self, activity: Activity, since: Nanos) {
        self.since.store(since, Relaxed);
        self.activity.store(activity as u8, Release);
    }

    #[inline]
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
    pub(crate) fn is_busy_for(&self, limit: Nanos, now: Nanos) -> bool {
        self.activity() != Activity::Idle && self.age(now) >= limit
    }

    pub(crate) fn waiting(&self) -> usize {
        self.waiting.load(Relaxed)
    }

    pub(crate) fn has_work_for_core(&self) -> bool {
        self.has_work_for_core.load(Relaxed)
    }

    #[inline]
    pub(crate) fn set_has_work_for_core(&self, has_some: bool) {
        self.has_work_for_core.store(has_some, Relaxed);
    }

    /// It is [`NEVER`] if nothing is waiting.
    pub(crate) fn oldest_arrival(&self) -> Nanos {
        self.oldest_arrival.load(Relaxed).wrapping_add(NEVER)
    }

    pub(crate) fn set_oldest_arrival(&self, time: Nanos) {
        self.oldest_arrival.store(time.wrapping_sub(NEVER), Relaxed);
    }
}

/// A total that only its worker adds to, so that adding needs no atomic instruction.
#[derive(Default)]
pub(crate) struct Counter(AtomicU64);

impl Counter {
    #[inline]
    pub(crate) fn add(&self, amount: u64) {
        self.0.store(self.0.load(Relaxed).wrapping_add(amount), Release);
    }

    #[inline]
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
    #[inline]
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
        let (delays, hour, samples) = (Delays::default(), 3_600_000_000 * MICROSECOND, 110_000_000);
        (0..3).for_each(|_| delays.record(hour, samples));
        assert_eq!(delays.sum.get(), 3 * u128::from(hour) * u128::from(samples));
    }
}
