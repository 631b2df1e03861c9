//! What the monitor sleeps on.
//!
//! Its alarm rings for each tick. Under the full form of takeover it also rings when a turn has
//! lasted too long. To tick that often would take a tenth of a CPU, so workers that are awake keep
//! *postponing* the alarm, and it rings only when one of them has failed to.

use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::Duration;

use crossbeam_utils::CachePadded;
use nix::sched::sched_getcpu;

use super::{Activity, Layout, NAP, Takeover, WorkerShared};
use crate::driver::DriverHandle;
use crate::sys::atomics::lock;
use crate::sys::clock::{self, MICROSECOND, NEVER, Nanos};
use crate::sys::thread_state;

/// The monitor may have preempted a worker in a short turn, which gets this long to end it.
const TIME_TO_CATCH_UP: Nanos = 30 * MICROSECOND;
const LONGEST_REST: Nanos = 250 * MICROSECOND;
const NO_CPU: usize = usize::MAX;

pub(crate) struct Alarm {
    pub(crate) driver: DriverHandle,
    /// When a worker should next postpone it.
    postpone_at: CachePadded<AtomicU64>,
    times: Mutex<Times>,
    /// Under the full form, the CPU on which the monitor is making a tick.
    ticking_on: AtomicUsize,
}

struct Times {
    /// When the monitor wants to wake in any case.
    tick_at: Nanos,
    rings_at: Nanos,
}

impl Alarm {
    pub(super) fn new() -> Alarm {
        let times = Mutex::new(Times { tick_at: NEVER, rings_at: NEVER });
        Alarm {
            driver: DriverHandle::new(),
            postpone_at: AtomicU64::new(NEVER).into(),
            times,
            ticking_on: NO_CPU.into(),
        }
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
            // The caller's own status may still be that of its last turn.
            let deadline = next_long_turn(layout, after, now)
                .min(now.saturating_add(after).saturating_add(NAP / 2));
            self.ring_by(&mut times, deadline);
        }
    }

    /// For the monitor, which has dealt with every turn that was too long at `checked_at`.
    pub(crate) fn set(
        &self,
        mut tick_at: Nanos,
        layout: &Layout,
        takeover: &Takeover,
        checked_at: Nanos,
    ) {
        let (mut times, mut deadline) = (lock(&self.times), NEVER);
        if takeover.is_full() {
            // This comes first, so that a worker that wakes unseen below will postpone the alarm.
            self.postpone_at.store(0, Relaxed);
            // The kernel lets the monitor preempt a job only if it has rested for longer than it ran.
            let now = clock::now();
            let earliest = now + (2 * (now - checked_at)).clamp(TIME_TO_CATCH_UP, LONGEST_REST);
            tick_at = tick_at.max(earliest);
            deadline = next_long_turn(layout, takeover.after(), checked_at).max(earliest);
            if deadline != NEVER {
                self.postpone_at.store(deadline.saturating_sub(takeover.after() / 2), Relaxed);
            }
        }
        times.tick_at = tick_at;
        self.ring_by(&mut times, deadline);
    }

    pub(crate) fn note_ticking(&self, is_ticking: bool) {
        self.ticking_on
            .store(is_ticking.then(sched_getcpu).and_then(Result::ok).unwrap_or(NO_CPU), Relaxed);
    }

    /// For a worker that has just woken. It may have preempted the monitor, which would then not run
    /// again until the end of a long turn.
    #[inline]
    pub(crate) fn let_monitor_finish(&self) {
        for _ in (0..3).take_while(|_| self.is_monitor_behind_caller()) {
            thread_state::step_aside();
        }
    }

    /// For a worker that is about to nap. If it has preempted the monitor, the kernel would now run the
    /// long job, because the monitor has had more than its share, and nobody could preempt that job.
    /// Running on for a moment evens out the shares.
    pub(crate) fn even_out_with_monitor(&self) {
        if self.is_monitor_behind_caller() {
            let until = clock::now() + TIME_TO_CATCH_UP;
            while clock::now() < until {}
        }
    }

    fn is_monitor_behind_caller(&self) -> bool {
        let cpu = self.ticking_on.load(Relaxed);
        cpu != NO_CPU && sched_getcpu() == Ok(cpu)
    }

    fn ring_by(&self, times: &mut Times, deadline: Nanos) {
        times.rings_at = deadline.min(times.tick_at);
        let left = clock::until(times.rings_at).map(|left| left.max(Duration::from_nanos(1)));
        self.driver.poller().inspect(|poller| poller.set_alarm(left));
    }
}

/// The first moment after `now` at which the turn of a worker that is awake could have lasted `after`.
fn next_long_turn(layout: &Layout, after: Nanos, now: Nanos) -> Nanos {
    let earliest_start = |worker: &WorkerShared| match worker.status.activity() {
        // It may be about to nap.
        Activity::Idle if worker.long_job().is_some() => now + NAP / 2,
        Activity::Idle => now,
        _ => worker.status.since(),
    };
    let serving = layout.serving().map(|it| &it.worker);
    let awake = serving.filter(|worker| !worker.mailbox.sleep.is_asleep());
    let deadlines = awake.map(|worker| earliest_start(worker).saturating_add(after));
    deadlines.filter(|&deadline| deadline > now).min().unwrap_or(NEVER)
}
