//! A worker's account of its own time and of how long work waits, and the pace of its upkeep.

use std::collections::VecDeque;
use std::ops::RangeInclusive;

use super::WorkerRefs;
use crate::queue::ReadyQueue;
use crate::sched::{Activity, Delays};
use crate::sys::clock::{self, MICROSECOND, Nanos};

/// The time between upkeeps that a busy worker aims for.
const UPKEEP_PERIOD: Nanos = 2 * MICROSECOND;
/// The most turns between upkeeps. If short turns suddenly become long, mail waits for this many of
/// them, unless another thread requests an upkeep first.
const LONGEST_STRIDE: u64 = 128;
/// Delay is sampled every 2^15 ns, or 33 µs, of busy time.
const PROBE_INTERVAL_BITS: u32 = 15;
/// The samples from one long turn are recorded in at most about this many groups.
const PROBE_GROUPS: u64 = 256;

/// Divides a worker's time into periods, each of one activity. A period ends at each upkeep of a
/// busy worker, and at each change of activity.
pub(super) struct Meter<'a> {
    refs: WorkerRefs<'a>,
    activity: Activity,
    /// When the present period began, and how much work was waiting then.
    since: Nanos,
    waiting: usize,
    /// The number of turns between two upkeeps.
    stride: u64,
    probes: DelayProbes,
}

impl<'a> Meter<'a> {
    pub(super) fn new(refs: WorkerRefs<'a>) -> Meter<'a> {
        let (since, probes) = (clock::now(), DelayProbes::default());
        Meter { refs, activity: Activity::Idle, since, waiting: 0, stride: 1, probes }
    }

    /// When the present period began. A turn uses this for the time, so as not to read the clock.
    #[inline(always)]
    pub(super) fn now(&self) -> Nanos {
        self.since
    }

    /// Ends an idle period, without publishing the worker's status. After a hand-off this runs only
    /// when the work has had its turn, and the status was published before that.
    #[inline(always)]
    pub(super) fn leave_idle(&mut self, now: Nanos) {
        self.refs.shared.counters.idle.add(now.saturating_sub(self.since));
        // The stride starts again from 1, since the new work's turns may be long.
        (self.activity, self.since, self.waiting, self.stride) = (Activity::Busy, now, 0, 1);
    }

    /// How many turns to give before the next upkeep. That doubles while upkeeps come too often,
    /// and drops to 1 when one comes late.
    #[inline(always)]
    pub(super) fn next_stride(&mut self, now: Nanos) -> u64 {
        self.stride = match now.saturating_sub(self.since) / UPKEEP_PERIOD {
            0 => (self.stride * 2).min(LONGEST_STRIDE),
            1 => self.stride,
            _ => 1,
        };
        self.stride
    }

    /// Ends the present period, begins one of `activity`, and publishes the worker's status.
    /// `holds_yielded` says that some runnable work is in hand, and not yet in the queue.
    #[inline(always)]
    pub(super) fn enter(&mut self, activity: Activity, now: Nanos, holds_yielded: bool) {
        let (shared, local) = (self.refs.shared, self.refs.local.borrow());
        let elapsed = now.saturating_sub(self.since).max(1);
        let queued = local.ready.len();
        let waiting = (queued + usize::from(holds_yielded)).saturating_sub(1);
        shared.status.publish(activity, now, waiting, local.ready.movable_len());
        match self.activity {
            Activity::Idle => shared.counters.idle.add(elapsed),
            Activity::Busy => {
                let class = self.refs.debug_info.class();
                // The mean number runnable: one running, plus the mean of the numbers that were
                // waiting at the period's two ends.
                let twice_mean = (2 + self.waiting + queued) as u64;
                let runnable = u128::from(elapsed) * u128::from(twice_mean) / 2;
                shared.counters.runnable.add(runnable);
                shared.runnable_by_class[usize::from(class.number())].add(runnable as u64);
                shared.counters.busy.add(elapsed);
                // No work is ever queued behind a thread that has its own core.
                if !local.layout.dedicated.contains(class) {
                    self.probes.advance(self.since, now, &local.ready, &shared.delays);
                }
            }
            Activity::Background | Activity::Callbacks => {}
        }
        (self.activity, self.since, self.waiting) = (activity, now, waiting);
    }
}

/// Measures how long runnable work waits, without a timestamp on each piece of work.
///
/// A *probe* is imaginary work that arrives at fixed intervals while the worker is busy. Like mail,
/// it joins the back of the queue at the next upkeep. Its delay is recorded once all the work ahead
/// of it has left. So a long turn yields as many samples as it would have delayed real arrivals.
///
/// Each entry is a position, as a count of all the work that has been queued, and the numbers of the probes that are waiting there.
#[derive(Default)]
struct DelayProbes(VecDeque<(u64, RangeInclusive<u64>)>);

impl DelayProbes {
    /// Accounts for a busy period, from `since` until `now`.
    #[inline(always)]
    fn advance(&mut self, since: Nanos, now: Nanos, queue: &ReadyQueue, delays: &Delays) {
        let arrived = (since >> PROBE_INTERVAL_BITS) + 1..=now >> PROBE_INTERVAL_BITS;
        if !arrived.is_empty() || self.0.front().is_some_and(|it| has_reached(queue, it.0)) {
            self.update(arrived, now, queue, delays);
        }
    }

    #[inline(never)]
    fn update(
        &mut self,
        new: RangeInclusive<u64>,
        now: Nanos,
        queue: &ReadyQueue,
        delays: &Delays,
    ) {
        self.0.extend((!new.is_empty()).then(|| (queue.added_to_all(), new)));
        while let Some((position, probes)) = self.0.front().cloned()
            && has_reached(queue, position)
        {
            self.0.pop_front();
            let (first, last) = probes.into_inner();
            let group = 1 + (last - first) / PROBE_GROUPS;
            for probe in (first..=last).step_by(group as usize) {
                let delay = now.saturating_sub(probe << PROBE_INTERVAL_BITS);
                delays.record(delay, group.min(last + 1 - probe));
            }
        }
    }
}

#[inline(always)]
fn has_reached(queue: &ReadyQueue, position: u64) -> bool {
    queue.added_to_all() - queue.len() as u64 >= position
}
