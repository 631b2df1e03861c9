//! The time by which a program's timers and deadlines go. It is the real time, except on the worker of
//! a test that has paused its clock.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use crate::sched::Simulation;
use crate::sys::clock::{self, NEVER, Nanos};
use crate::worker::current::worker;

static HAS_SIMULATIONS: AtomicBool = AtomicBool::new(false);

/// Call it before starting a simulation's workers.
pub(crate) fn allow_simulations() {
    HAS_SIMULATIONS.store(true, Relaxed);
}

/// The simulation that the caller is part of.
#[inline]
pub(super) fn simulation() -> Option<Arc<Simulation>> {
    #[cold]
    #[inline(never)]
    fn of_worker() -> Option<Arc<Simulation>> {
        worker().filter(|worker| !worker.has_stopped)?.scheduler.settings.simulation.clone()
    }
    (cfg!(feature = "macros") && HAS_SIMULATIONS.load(Relaxed)).then(of_worker)?
}

pub(crate) fn now() -> Nanos {
    simulation().map_or_else(clock::now, |simulation| simulation.now())
}

#[inline]
pub(crate) fn instant() -> Instant {
    simulation().map_or_else(Instant::now, |simulation| clock::instant_at(simulation.now()))
}

pub(crate) fn deadline_after(duration: Duration) -> Nanos {
    now().saturating_add(clock::span(duration))
}

/// The time left until `deadline`, or `None` if it is [`NEVER`].
pub(crate) fn until(deadline: Nanos) -> Option<Duration> {
    (deadline != NEVER).then(|| Duration::from_nanos(deadline.saturating_sub(now())))
}

/// While this lives, a paused clock goes at the speed of the real one, and does not jump. A child process goes by real time, so a jump
/// would make any timeout beat it, and a clock that stood still would never end a wait for one that hangs.
pub(crate) struct RealTime(Option<Arc<Simulation>>);

impl RealTime {
    pub(crate) fn begin() -> RealTime {
        RealTime(simulation().inspect(|it| it.count_real_waits(1)))
    }
}

impl Drop for RealTime {
    fn drop(&mut self) {
        if let Some(simulation) = &self.0 {
            simulation.count_real_waits(-1);
        }
    }
}

/// In a simulation, gives the real time at which `deadline` will come, for as long as the first value lives.
pub(crate) fn in_real_time(deadline: Nanos) -> Option<(RealTime, Nanos)> {
    let clock = Some(RealTime::begin()).filter(|it| it.0.is_some())?;
    let left = deadline.saturating_sub(now());
    Some((clock, clock::now().saturating_add(left)))
}
