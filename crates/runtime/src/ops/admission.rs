//! Measuring how long a request has waited, for the `Shedder` that admits or refuses it.
//!
//! A request waits in two places. Its worker measures its time as mail and in a run queue. Its time in a socket is
//! bounded by when that socket was last found empty.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use arachne_policy::{Arrival, Class};

use super::ambient;
use crate::context::{Level, current};
use crate::sched::placement::two_choices;
use crate::sched::{Layout, Scheduler, WorkerShared};
use crate::sys::atomics::lock;
use crate::sys::clock::{self, NEVER, Nanos};
use crate::worker::current::worker;

/// Whether the caller's request should be served.
pub(crate) fn admit() -> bool {
    let level = current::priority().level();
    let Some(mut worker) = worker() else {
        return ambient::scheduler()
            .is_none_or(|scheduler| admit_without_worker(&scheduler, level));
    };
    if worker.shared.shedder.is_none() {
        return true;
    }
    let now = clock::now();
    // Input that waited while the worker was idle was held up by something other than load.
    let unread_since = input_age().max(worker.meter.busy_since);
    let delay = worker.queue_delay(level).max(now.saturating_sub(unread_since));
    let is_admitted = judge(&worker.scheduler, &worker.layout, &worker.shared, level, (now, delay));
    if !is_admitted {
        // Otherwise a low level's backlog would grow faster than its guard lets it be refused.
        worker.ready.refund_turn(level);
    }
    is_admitted
}

/// A caller with no worker is judged by the wait of what it might spawn, here or on a hosted tokio. It may be a task of tokio's.
fn admit_without_worker(scheduler: &Scheduler, level: Level) -> bool {
    if scheduler.settings.shed_above.is_none() || scheduler.process.is_ancestor() {
        return true;
    }
    let (layout, now) = (scheduler.layout(), clock::now());
    let (first, second) = two_choices(&layout.route_or_normal(Class::NORMAL).workers, || now);
    let [first, second] =
        [first, second].map(|id| &*layout.assignment(id).expect("it is routed").worker);
    let oldest = first.status.oldest_arrival().max(second.status.oldest_arrival());
    let in_tokio = scheduler.tokio.get().map_or(0, |tokio| tokio.delay(now));
    judge(scheduler, &layout, first, level, (now, now.saturating_sub(oldest).max(in_tokio)))
}

fn judge(
    scheduler: &Scheduler,
    layout: &Layout,
    worker: &WorkerShared,
    level: Level,
    (now, delay): (Nanos, Nanos),
) -> bool {
    let mut arrival = Arrival::new(Duration::from_nanos(now), Duration::from_nanos(delay));
    (arrival.priority, arrival.has_room) = (level.into(), layout.room > 0);
    let is_admitted = worker.shedder.as_ref().is_none_or(|shedder| lock(shedder).admit(arrival));
    if !is_admitted {
        scheduler.refusals.fetch_add(1, Relaxed);
    }
    is_admitted
}

/// The earliest time at which a descriptor's unread input can have come. It is [`NEVER`] if the reader
/// has had to wait, since it is then woken as soon as there is any.
pub(crate) struct InputAge(AtomicU64);

impl InputAge {
    pub(crate) fn new() -> InputAge {
        InputAge(AtomicU64::new(NEVER))
    }

    /// Call it when a read must wait.
    #[inline]
    pub(crate) fn note_wait(&self) {
        if self.0.load(Relaxed) != NEVER {
            self.0.store(NEVER, Relaxed);
            inherit_input_age(NEVER);
        }
    }

    /// Call it when a read succeeds. The caller's next requests count as having waited since then.
    #[inline]
    pub(crate) fn note_read(&self, has_drained: bool) {
        if worker().is_some_and(|worker| worker.shared.shedder.is_some()) {
            self.record_read(has_drained);
        }
    }

    #[inline(never)]
    fn record_read(&self, has_drained: bool) {
        let now = clock::now();
        let queued = worker().map(|worker| worker.queue_delay(current::priority().level()));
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
