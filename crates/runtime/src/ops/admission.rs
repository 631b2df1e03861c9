//! Measuring how long a request has waited, for the [`Shedder`] that admits or refuses it.
//!
//! A request waits in two places. Its time in a run queue comes from marks that the worker leaves there.
//! Its time in a socket is bounded by when that socket was last found empty.

use std::collections::VecDeque;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use arachne_policy::{Arrival, Shedder};

use super::ambient;
use super::local::{WorkerLocal, borrow_local};
use crate::context::{Level, current};
use crate::queue::ReadyQueue;
use crate::sched::{Activity, Layout, Scheduler};
use crate::sys::atomics::lock;
use crate::sys::clock::{self, MICROSECOND, NEVER, Nanos};

const BETWEEN_MARKS: Nanos = 50 * MICROSECOND;

/// A worker has one if its runtime sheds load.
pub(crate) struct Admission {
    shedder: Shedder,
    /// For each level: that much work had been added to it by that time.
    marks: [VecDeque<(u64, Nanos)>; Level::COUNT],
    marked_at: Nanos,
    /// When the worker was last idle, or [`NEVER`] if it is now.
    busy_since: Nanos,
}

impl Admission {
    pub(super) fn new(target: Duration) -> Admission {
        let (shedder, marks) = (Shedder::new(target), Default::default());
        Admission { shedder, marks, marked_at: 0, busy_since: NEVER }
    }

    /// How long the work that left `level` last had waited.
    fn queue_delay(&self, queue: &ReadyQueue, level: Level) -> Nanos {
        let (marks, left) = (&self.marks[level as usize], queue.left(level));
        let mark = marks.get(marks.partition_point(|&(added, _)| added < left));
        mark.map_or(0, |&(_, at)| self.marked_at - at)
    }
}

impl WorkerLocal {
    /// Call it between turns, at each upkeep and each change of activity.
    #[inline(never)]
    pub(crate) fn mark_queues(&mut self, activity: Activity, now: Nanos) {
        let Some(admission) = &mut self.admission else { return };
        admission.marked_at = admission.marked_at.max(now);
        admission.busy_since =
            if activity == Activity::Busy { admission.busy_since.min(now) } else { NEVER };
        for (level, marks) in Level::ALL.into_iter().zip(&mut admission.marks) {
            let (added, left) = (self.ready.added(level), self.ready.left(level));
            marks.drain(..marks.partition_point(|&(added, _)| added <= left));
            let is_due = |&(before, at): &(u64, Nanos)| added > before && now >= at + BETWEEN_MARKS;
            if added > left && marks.back().is_none_or(is_due) {
                marks.push_back((added, now));
            }
        }
        let oldest = admission.marks[Level::Normal as usize].front();
        self.shared.status.set_oldest_arrival(oldest.map_or(NEVER, |&(_, at)| at));
    }
}

/// Whether the caller's request should be served.
pub(crate) fn admit() -> bool {
    let level = current::priority().level();
    let Some(mut local) = borrow_local() else {
        return ambient::scheduler().is_none_or(|scheduler| admit_from_outside(&scheduler, level));
    };
    let WorkerLocal { admission: Some(admission), ready, layout, scheduler, .. } = &mut *local
    else {
        return true;
    };
    let now = clock::now();
    // Input that waited while the worker was idle was held up by something other than load.
    let unread_since = current::get().controls().input_since.max(admission.busy_since);
    let delay = admission.queue_delay(ready, level).max(now.saturating_sub(unread_since));
    let is_admitted = admission.shedder.admit(arrival(now, delay, level, layout));
    if !is_admitted {
        scheduler.refusals.fetch_add(1, Relaxed);
        // Otherwise a low level's backlog would grow faster than its guard lets it be refused.
        ready.refund_turn(level);
    }
    is_admitted
}

/// An OS thread has not queued, so it is judged by the wait of what it might spawn.
fn admit_from_outside(scheduler: &Scheduler, level: Level) -> bool {
    let Some(shedder) = scheduler.shedder.as_ref().filter(|_| !scheduler.process.is_ancestor())
    else {
        return true;
    };
    let (layout, mut shedder) = (scheduler.layout(), lock(shedder));
    let serving = layout.serving();
    let since = serving.map(|it| it.worker.status.oldest_arrival()).max().unwrap_or(NEVER);
    let now = clock::now();
    let is_admitted = shedder.admit(arrival(now, now.saturating_sub(since), level, &layout));
    scheduler.refusals.fetch_add((!is_admitted).into(), Relaxed);
    is_admitted
}

fn arrival(now: Nanos, delay: Nanos, level: Level, layout: &Layout) -> Arrival {
    let mut arrival = Arrival::new(Duration::from_nanos(now), Duration::from_nanos(delay));
    (arrival.priority, arrival.has_room) = (level.into(), layout.room > 0);
    arrival
}

/// The earliest time at which a descriptor's unread input can have come. It is [`NEVER`] if the reader
/// has had to wait, since it is then woken as soon as there is any.
pub(crate) struct InputAge(AtomicU64);

impl InputAge {
    pub(crate) fn new() -> InputAge {
        InputAge(AtomicU64::new(NEVER))
    }

    /// Call it when a read must wait.
    #[inline(always)]
    pub(crate) fn note_wait(&self) {
        if self.0.load(Relaxed) != NEVER {
            self.0.store(NEVER, Relaxed);
            inherit_input_age(NEVER);
        }
    }

    /// Call it when a read succeeds. The caller's next requests count as having waited since then.
    #[inline(always)]
    pub(crate) fn note_read(&self, has_drained: bool) {
        if borrow_local().is_some_and(|local| local.admission.is_some()) {
            self.record_read(has_drained);
        }
    }

    #[inline(never)]
    fn record_read(&self, has_drained: bool) {
        let now = clock::now();
        let queued = borrow_local().and_then(|local| {
            Some(local.admission.as_ref()?.queue_delay(&local.ready, current::priority().level()))
        });
        let since = self.0.load(Relaxed).min(now.saturating_sub(queued.unwrap_or(0)));
        self.0.store(if has_drained { now } else { since }, Relaxed);
        inherit_input_age(since);
    }

    /// For a connection that the caller has just accepted, whose input may have waited as long as it did.
    pub(crate) fn inherit(&self) {
        self.0.store(input_age(), Relaxed);
    }
}

/// Since when the input that the caller last read may have been waiting.
#[inline]
pub(crate) fn input_age() -> Nanos {
    current::get().controls().input_since
}

/// For a thread that handles input which other work has read.
#[inline]
pub(crate) fn inherit_input_age(since: Nanos) {
    if input_age() != since {
        current::get().edit_controls(|controls| controls.input_since = since);
    }
}
