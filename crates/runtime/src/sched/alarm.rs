//! What the monitor sleeps on.
//!
//! Its alarm rings for each tick. Under the full form of takeover it also rings when a turn has
//! lasted too long. To tick that often would take a tenth of a CPU, so workers that are awake keep
//! *postponing* the alarm, and it rings only when one of them has failed to.

use std::sync::Mutex;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use crossbeam_utils::CachePadded;

use super::{Activity, Layout, Takeover};
use crate::driver::DriverHandle;
use crate::sys::atomics::lock;
use crate::sys::clock::{self, NEVER, Nanos};

pub(crate) struct Alarm {
    pub(crate) driver: DriverHandle,
    /// When a worker should next postpone it.
    postpone_at: CachePadded<AtomicU64>,
    times: Mutex<Times>,
}

struct Times {
    /// When the monitor wants to wake in any case.
    tick_at: Nanos,
    rings_at: Nanos,
}

impl Alarm {
    pub(super) fn new() -> Alarm {
        let times = Mutex::new(Times { tick_at: NEVER, rings_at: NEVER });
        Alarm { driver: DriverHandle::new(), postpone_at: AtomicU64::new(NEVER).into(), times }
    }

    #[inline(always)]
    pub(crate) fn needs_postponing(&self, now: Nanos) -> bool {
        now >= self.postpone_at.load(Relaxed)
    }

    /// For a worker that is about to run work.
    #[cold]
    pub(crate) fn postpone(&self, layout: &Layout, takeover: &Takeover, now: Nanos) {
        let (mut times, after) = (lock(&self.times), takeover.after());
        self.postpone_at.store(now.saturating_add(after / 2), Relaxed);
        // If it has rung, the monitor is about to set it again.
        if times.rings_at > now {
            let deadline = next_long_turn(layout, after, now).min(now.saturating_add(after));
            self.ring_by(&mut times, deadline);
        }
    }

    /// For the monitor, which has dealt with every turn that was too long at `checked_at`.
    pub(crate) fn set(
        &self,
        tick_at: Nanos,
        layout: &Layout,
        takeover: &Takeover,
        checked_at: Nanos,
    ) {
        let (mut times, mut deadline) = (lock(&self.times), NEVER);
        if takeover.is_full() {
            // This comes first, so that a worker that wakes unseen below will postpone the alarm.
            self.postpone_at.store(0, Relaxed);
            deadline = next_long_turn(layout, takeover.after(), checked_at);
        }
        times.tick_at = tick_at;
        self.ring_by(&mut times, deadline);
    }

    fn ring_by(&self, times: &mut Times, deadline: Nanos) {
        times.rings_at = deadline.min(times.tick_at);
        let left = clock::until(times.rings_at).map(|left| left.max(Duration::from_nanos(1)));
        self.driver.poller().inspect(|poller| poller.set_alarm(left));
    }
}

/// The first moment after `now` at which the turn of a worker that is awake could have lasted `after`.
fn next_long_turn(layout: &Layout, after: Nanos, now: Nanos) -> Nanos {
    let serving = layout.assignments.iter().filter(|it| !it.serves.is_empty()).map(|it| &it.worker);
    serving
        .filter(|worker| !worker.mailbox.sleep.is_asleep())
        .map(
            |worker| {
                if worker.status.activity() == Activity::Idle { now } else { worker.status.since() }
            },
        )
        .map(|start| start.saturating_add(after))
        .filter(|&deadline| deadline > now)
        .min()
        .unwrap_or(NEVER)
}
