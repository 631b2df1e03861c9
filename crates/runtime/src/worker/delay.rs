//! How long work waits on this worker, measured without a timestamp on each piece of it. The metrics, the policy and
//! shedding all use this.
//!
//! At fixed intervals of busy time, the worker leaves a *mark* at the back of its queue. The mail of a turn
//! is queued at the upkeep after it, so the work between two marks came between their times, wherever it waited first.
//!
//! Each interval also gives one sample, as if work had come just then, once all the work ahead of its mark has left.
//! So a long turn yields as many samples as it would have delayed real arrivals.

use std::collections::VecDeque;

use super::Worker;
use crate::context::Level;
use crate::queue::ReadyQueue;
use crate::sched::{Delays, WorkerShared};
use crate::sys::clock::{NEVER, Nanos};

/// The interval is 2^15 ns, or 33 µs.
const INTERVAL_BITS: u32 = 15;

#[derive(Default)]
pub(super) struct DelayMeter {
    marks: [VecDeque<Mark>; Level::COUNT],
    /// For each level, how much work had been added to it at the last mark.
    marked: [u64; Level::COUNT],
    marked_at: Nanos,
}

/// The work at these positions of a level came between these times.
#[derive(Clone, Copy)]
struct Mark {
    positions: (u64, u64),
    times: (Nanos, Nanos),
}

impl DelayMeter {
    /// Leaves out a time in which the worker was not busy.
    #[inline]
    pub(super) fn skip_to(&mut self, now: Nanos) {
        self.marked_at = now;
    }

    /// Call it at the end of each busy period.
    #[inline]
    pub(super) fn advance(&mut self, queue: &ReadyQueue, shared: &WorkerShared, now: Nanos) {
        let is_due = now >> INTERVAL_BITS > self.marked_at >> INTERVAL_BITS;
        let first = self.marks[Level::Normal as usize].front();
        if is_due || first.is_some_and(|mark| mark.positions.1 <= queue.left(Level::Normal)) {
            self.update(is_due, queue, shared, now);
        }
    }

    #[inline(never)]
    fn update(&mut self, is_due: bool, queue: &ReadyQueue, shared: &WorkerShared, now: Nanos) {
        if is_due {
            self.mark(queue, (self.marked_at, now));
            self.marked_at = now;
        }
        for (level, marks) in Level::ALL.into_iter().zip(&mut self.marks) {
            let passed = marks.partition_point(|mark| mark.positions.1 <= queue.left(level));
            for mark in marks.drain(..passed) {
                if level == Level::Normal {
                    record_samples(mark.times, now, &shared.delays);
                }
            }
        }
        let next = queue.left(Level::Normal) + 1;
        shared.status.set_oldest_arrival(self.arrival(Level::Normal, next).unwrap_or(NEVER));
    }

    fn mark(&mut self, queue: &ReadyQueue, times: (Nanos, Nanos)) {
        for level in Level::ALL {
            let added = queue.added(level);
            let before = std::mem::replace(&mut self.marked[level as usize], added);
            if added > before || level == Level::Normal {
                self.marks[level as usize].push_back(Mark { positions: (before, added), times });
            }
        }
    }

    /// Has the work that an idle worker has just stolen keep its age. The `oldest` came at that time.
    pub(super) fn note_stolen(&mut self, queue: &ReadyQueue, oldest: Nanos, now: Nanos) {
        self.mark(queue, (oldest.min(now), oldest.min(now)));
    }

    /// About when the work at `position` came, unless that was after the last mark.
    fn arrival(&self, level: Level, position: u64) -> Option<Nanos> {
        let marks = &self.marks[level as usize];
        let Mark { positions: (first, last), times: (from, to) } =
            *marks.get(marks.partition_point(|mark| mark.positions.1 < position))?;
        let share = (position.saturating_sub(first) as f64 - 0.5) / (last - first).max(1) as f64;
        Some(from + (share * (to - from) as f64) as Nanos)
    }
}

fn record_samples((from, to): (Nanos, Nanos), now: Nanos, delays: &Delays) {
    let (first, last) = ((from >> INTERVAL_BITS) + 1, to >> INTERVAL_BITS);
    // The samples of a very long turn are recorded in groups, which bounds the time that this takes.
    let group = 1 + (last.saturating_sub(first) >> 8);
    for sample in (first..=last).step_by(group as usize) {
        delays.record(now.saturating_sub(sample << INTERVAL_BITS), group.min(last + 1 - sample));
    }
}

impl Worker {
    /// How long the work that left `level` last had waited.
    pub(crate) fn queue_delay(&self, level: Level) -> Nanos {
        let arrival = self.meter.delay.arrival(level, self.ready.left(level));
        arrival.map_or(0, |arrival| self.meter.now().saturating_sub(arrival))
    }
}
