//! Predicting which new threads will live long, from their entry points.
//!
//! A started light thread stays on its runner. If connections that opened while the program was idle all
//! started on the one core that it held then, later load could never use more cores. So threads
//! that will live long are spread over all workers before they start, coreless workers included.
//!
//! For each entry point, a runner counts the threads that are alive on it, and those that ended in
//! about the last millisecond. By Little's law, if the first number is the greater, then those
//! threads live longer than a millisecond on average.

use rustc_hash::FxHashMap;

use super::Loop;
use crate::context::{BOUND_LATE, LATE_BOUND_THREADS, Runnable, SchedFlags, WorkerId};
use crate::ops::wake;
use crate::sched::{LONG_TURN, Mailbox, Route};
use crate::sys::biased::Borrow;
use crate::sys::clock::Nanos;
use crate::worker::Worker;

/// The count of exits halves every 2^19 ns, so it covers about the last millisecond.
const HALF_LIFE_BITS: u32 = 19;

#[derive(Default)]
pub(super) struct LifetimeStats {
    by_entry: FxHashMap<usize, EntryStats>,
    /// A one-word Bloom filter of the map's keys. It saves most threads that never pause a look-up.
    filter: u64,
    live: usize,
}

#[derive(Default)]
struct EntryStats {
    /// Threads that have paused and not yet ended.
    live: usize,
    recent_exits: usize,
    /// The time, in half-lives, at which `recent_exits` was last decayed.
    epoch: u64,
    spread: usize,
}

impl LifetimeStats {
    /// If threads of `entry` live long, how many workers after this one the next should start on.
    /// That goes up by one each time, so they are spread round-robin.
    #[inline]
    pub(super) fn spread_offset(&mut self, entry: usize, now: Nanos) -> Option<usize> {
        let stats = self.get(entry)?;
        let epoch = now >> HALF_LIFE_BITS;
        stats.recent_exits >>= epoch.saturating_sub(stats.epoch).min(63);
        stats.epoch = epoch;
        (stats.live > stats.recent_exits).then(|| {
            stats.spread += 1;
            stats.spread
        })
    }

    pub(super) fn record_first_pause(&mut self, entry: usize) {
        self.by_entry.entry(entry).or_default().live += 1;
        self.filter |= filter_bit(entry);
        self.live += 1;
    }

    /// Records the end of a thread that had paused.
    #[inline]
    pub(super) fn record_exit(&mut self, entry: usize) {
        if entry == BOUND_LATE {
            return LATE_BOUND_THREADS.set(LATE_BOUND_THREADS.get() - 1);
        }
        let stats = self.by_entry.entry(entry).or_default();
        stats.live -= 1;
        stats.recent_exits += 1;
        self.live -= 1;
    }

    pub(super) fn record_exit_without_pause(&mut self, entry: usize) {
        if let Some(stats) = self.get(entry) {
            stats.recent_exits += 1;
        }
    }

    fn get(&mut self, entry: usize) -> Option<&mut EntryStats> {
        if self.filter & filter_bit(entry) == 0 { None } else { self.by_entry.get_mut(&entry) }
    }

    /// How many threads can never leave this runner, and have not ended.
    pub(super) fn live(&self) -> usize {
        self.live + LATE_BOUND_THREADS.get()
    }
}

/// Functions are aligned to 16 bytes, so the lowest bits of an entry point would not vary.
fn filter_bit(entry: usize) -> u64 {
    1 << (entry / 16 % 64)
}

/// Where a long-lived thread should start.
pub(super) enum Target {
    Worker(WorkerId),
    NewWorker,
}

/// The worker `offset` places after this one, or `None` if that is this one, or is in a long turn.
#[cold]
pub(super) fn spread_target(worker: &Worker, flags: SchedFlags, offset: usize) -> Option<Target> {
    // The inner threads of a tree live long only because they wait for the others.
    let Route { spread_targets, unstarted_targets, .. } =
        worker.layout.route(flags.class()).filter(|_| !worker.has_many_joiners())?;
    let own = spread_targets.iter().position(|&id| id == worker.id).unwrap_or(0);
    let index = (own + offset) % (spread_targets.len() + unstarted_targets);
    let Some(&target) = spread_targets.get(index) else { return Some(Target::NewWorker) };
    let is_free =
        !worker.layout.assignment(target)?.worker.status.is_busy_for(LONG_TURN, worker.meter.now());
    (target != worker.id && is_free).then_some(Target::Worker(target))
}

impl Loop<'_> {
    #[cold]
    pub(super) fn spread(&self, mut worker: Borrow<'_, Worker>, thread: Runnable, target: Target) {
        if let Target::Worker(target) = target {
            return worker.send(target, thread.spread());
        }
        drop(worker);
        let added = self.scheduler.control().and_then(|control| control.add_worker());
        wake::post(Mailbox::at(added.unwrap_or(self.worker_id)), thread.spread());
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;
    use crate::sys::clock::{MICROSECOND, MILLISECOND};

    #[test]
    fn threads_that_stay_alive_are_spread_round_robin() {
        let mut stats = LifetimeStats::default();
        assert_eq!(stats.spread_offset(16, 0), None);
        stats.record_first_pause(16);
        assert_eq!([0; 3].map(|now| stats.spread_offset(16, now)), [1, 2, 3].map(Some));
        assert_eq!(stats.spread_offset(32, 0), None);
    }

    #[test]
    fn threads_that_block_briefly_stay_put_until_they_pile_up() {
        let mut stats = LifetimeStats::default();
        (0..4).for_each(|_| stats.record_first_pause(16));
        for step in 0..1000 {
            let spreads = stats.spread_offset(16, step * 10 * MICROSECOND).is_some();
            assert_eq!(spreads, step < 4, "{step}");
            stats.record_first_pause(16);
            stats.record_exit(16);
        }
        assert!(stats.spread_offset(16, 20 * MILLISECOND).is_some());
    }
}
