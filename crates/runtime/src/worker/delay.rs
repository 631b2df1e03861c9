//! How long work waits on this worker, measured without a timestamp on each piece of it. The metrics, the policy and
//! shedding all use this.
//!
//! At fixed intervals of busy time, the worker leaves a *mark* at the back of its queue. The mail of a turn
//! is queued at the upkeep after it, so the work between two marks came between their times, wherever it waited first. Work that
//! is stolen, or comes from the shared queue, gets a mark of its own, and so keeps its age.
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
    /// How long the last batch had waited in the shared queue, where a new arrival would wait too.
    shared_wait: Nanos,
}

/// The work at these positions of a level came between these times.
#[derive(Clone, Copy)]
struct Mark {
    positions: (u64, u64),
    times: (Nanos, Nanos),
    /// It ends some intervals, which give samples.
    is_sampled: bool,
}

impl DelayMeter {
    /// Leaves out a time in which the worker was not busy.
    pub(super) fn skip_to(&mut self, now: Nanos) {
        (self.marked_at, self.shared_wait) = (now, 0);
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
            for level in Level::ALL {
                self.mark(level, queue.added(level), (self.marked_at, now), level == Level::Normal);
            }
            self.marked_at = now;
        }
        for (level, marks) in Level::ALL.into_iter().zip(&mut self.marks) {
            let passed = marks.partition_point(|mark| mark.positions.1 <= queue.left(level));
            for mark in marks.drain(..passed) {
                if mark.is_sampled {
                    record_samples(mark.times, now + self.shared_wait, &shared.delays);
                }
            }
        }
        if is_due && self.marks[Level::Normal as usize].is_empty() {
            self.shared_wait = 0;
        }
        let next = queue.left(Level::Normal) + 1;
        shared.status.set_oldest_arrival(self.arrival(Level::Normal, next).unwrap_or(NEVER));
    }

    fn mark(&mut self, level: Level, added: u64, times: (Nanos, Nanos), is_sampled: bool) {
        let before = std::mem::replace(&mut self.marked[level as usize], added);
        if added > before || is_sampled {
            self.marks[level as usize].push_back(Mark {
                positions: (before, added),
                times,
                is_sampled,
            });
        }
    }

    /// About when the work at `position` came, unless that was after the last mark.
    fn arrival(&self, level: Level, position: u64) -> Option<Nanos> {
        let marks = &self.marks[level as usize];
        let Mark { positions: (first, last), times: (from, to), .. } =
            *marks.get(marks.partition_point(|mark| mark.positions.1 < position))?;
        let share = (position.saturating_sub(first) as f64 - 0.5) / (last - first).max(1) as f64;
        Some(from + (share * to.saturating_sub(from) as f64) as Nanos)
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
    /// Records that the normal work which has been added since there was `before` came between these `times`.
    pub(super) fn note_older_work(&mut self, before: u64, times: (Nanos, Nanos), now: Nanos) {
        let (delay, is_idle) = (&mut self.meter.delay, self.idle.is_idle());
        if now.saturating_sub(times.0) >> INTERVAL_BITS > 0 {
            delay.mark(
                Level::Normal,
                before,
                (if is_idle { now } else { delay.marked_at }, now),
                false,
            );
            delay.mark(Level::Normal, self.ready.added(Level::Normal), times, false);
        }
        delay.shared_wait =
            if self.scheduler.queue.is_empty() { 0 } else { now.saturating_sub(times.1) };
    }

    /// How long the work that left `level` last had waited.
    pub(crate) fn queue_delay(&self, level: Level) -> Nanos {
        let arrival = self.meter.delay.arrival(level, self.ready.left(level));
        arrival.map_or(0, |arrival| self.meter.now().saturating_sub(arrival))
    }
}
