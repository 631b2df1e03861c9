//! The state of a runtime that a test has given a paused clock or a seed. `worker::simulation` has its
//! loop.

use std::collections::BTreeSet;
use std::sync::Mutex;
use std::task::Waker;

use crate::driver::{DriverHandle, TIMER_RESOLUTION, Timer};
use crate::sys::atomics::lock;
use crate::sys::clock::{self, MILLISECOND, NEVER, Nanos};

/// A thread outside the runtime may be about to wake some work, so a deadlock must last this long.
pub(crate) const DEADLOCKED_AFTER: Nanos = 500 * MILLISECOND;

pub(crate) struct Simulation {
    pub(crate) seed: Option<u64>,
    paused: Option<Mutex<PausedClock>>,
    /// The timers of the test's own work. The runtime's housekeeping stays on the worker's.
    pub(crate) timers: DriverHandle,
    pub(crate) on_deadlock: Box<dyn Fn() + Send + Sync>,
}

struct PausedClock {
    now: Nanos,
    /// The deadlines that timers have been set for. The timers themselves keep them rounded up.
    deadlines: BTreeSet<Nanos>,
    /// How many waits need it to go at real speed, and the real time at which `now` was right.
    real_waits: isize,
    read_at: Nanos,
}

impl PausedClock {
    fn read(&mut self) -> Nanos {
        let real = clock::now();
        let passed = real - std::mem::replace(&mut self.read_at, real);
        self.now += if self.real_waits > 0 { passed } else { 0 };
        self.now
    }
}

impl Simulation {
    pub(crate) fn new(
        is_paused: bool,
        seed: Option<u64>,
        on_deadlock: impl Fn() + Send + Sync + 'static,
    ) -> Simulation {
        // Starting on a tick makes the rounding, and so the order of close timers, repeat.
        let now = clock::now().next_multiple_of(TIMER_RESOLUTION);
        let paused = is_paused.then(|| {
            Mutex::new(PausedClock { now, deadlines: BTreeSet::new(), real_waits: 0, read_at: 0 })
        });
        Simulation { seed, paused, timers: DriverHandle::new(), on_deadlock: Box::new(on_deadlock) }
    }

    pub(crate) fn now(&self) -> Nanos {
        self.paused.as_ref().map_or_else(clock::now, |clock| lock(clock).read())
    }

    pub(crate) fn count_real_waits(&self, change: isize) {
        if let Some(mut clock) = self.paused.as_ref().map(lock) {
            clock.read();
            clock.real_waits += change;
        }
    }

    pub(crate) fn set_timer(&self, deadline: Nanos, waker: Waker) -> Timer {
        if let Some(clock) = &self.paused {
            let _ = lock(clock).deadlines.insert(deadline);
        }
        self.timers.set_timer(deadline, waker)
    }

    /// When the next timer fires. One for a deadline that never comes does not count.
    pub(crate) fn next_timer(&self) -> Option<Nanos> {
        Some(self.timers.next_deadline()).filter(|&at| at < NEVER - TIMER_RESOLUTION)
    }

    /// Moves the clock to the exact deadline of the timer that fires at `rounded`. Returns false if
    /// the clock is not paused, or is going at real speed.
    pub(crate) fn jump_to(&self, rounded: Nanos) -> bool {
        let Some(mut clock) = self.paused.as_ref().map(lock).filter(|it| it.real_waits == 0) else {
            return false;
        };
        let passed = clock.now.max(rounded.saturating_sub(TIMER_RESOLUTION));
        clock.deadlines = clock.deadlines.split_off(&(passed + 1));
        clock.now = clock.deadlines.first().copied().filter(|&at| at <= rounded).unwrap_or(passed);
        true
    }
}
