//! Measuring how long runnable work waits, at no cost to each turn.
//!
//! Imaginary work arrives at fixed intervals while the worker is busy. It joins the back of the
//! queue at the next upkeep, as mail does, and its delay is known when all before it have left. So
//! a long turn yields as many samples as real arrivals would have.

use std::collections::VecDeque;
use std::ops::RangeInclusive;

use crate::queue::{Position, RunQueue};
use crate::sched::WorkerShared;
use crate::sys::clock::Nanos;

/// Arrivals are 2^15 ns, or 33 µs, apart.
const INTERVAL_BITS: u32 = 15;
/// The arrivals during a long turn are counted in about this many groups.
const GROUPS: u64 = 256;

/// Places in the queue, and the numbers of the arrivals that are standing in each.
#[derive(Default)]
pub(super) struct Probes(VecDeque<(Position, RangeInclusive<u64>)>);

impl Probes {
    /// Follows a busy period, from `since` until `now`.
    #[inline(always)]
    pub(super) fn advance(
        &mut self,
        since: Nanos,
        now: Nanos,
        queue: &RunQueue,
        worker: &WorkerShared,
    ) {
        let arrivals = (since >> INTERVAL_BITS) + 1..=now >> INTERVAL_BITS;
        if !arrivals.is_empty() || self.0.front().is_some_and(|it| queue.has_reached(it.0)) {
            self.update(arrivals, now, queue, worker);
        }
    }

    #[inline(never)]
    fn update(
        &mut self,
        new: RangeInclusive<u64>,
        now: Nanos,
        queue: &RunQueue,
        worker: &WorkerShared,
    ) {
        self.0.extend((!new.is_empty()).then(|| (queue.end(), new)));
        while let Some((place, arrivals)) = self.0.front().cloned()
            && queue.has_reached(place)
        {
            self.0.pop_front();
            let (first, last) = arrivals.into_inner();
            let group = 1 + (last - first) / GROUPS;
            for arrival in (first..=last).step_by(group as usize) {
                let delay = now.saturating_sub(arrival << INTERVAL_BITS);
                worker.delays.record(delay, group.min(last + 1 - arrival));
            }
        }
    }
}
