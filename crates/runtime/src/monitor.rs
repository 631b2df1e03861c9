//! The monitor thread sees to what a worker cannot during a long turn: it gets the waiting work past that turn, and reports
//! stalls. It runs none of the program's code, and takes no lock that such code may hold.
//!
//! It ticks only while some worker is awake. Once all have been idle for a while, it tells the
//! controller so, and sleeps until a worker wakes it.

use std::io;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use crate::cores::{Controller, TokioWatch};
use crate::inspect::{StallSettings, StallWatch};
use crate::runner::Crew;
use crate::sched::{Activity, Layout, Phase, Scheduler};
use crate::sys::atomics::lock;
use crate::sys::clock::{self, MILLISECOND, Nanos};
use crate::sys::nap::{LONGEST_NAP, Napper};
use crate::sys::thread_state;
use crate::takeover::LongTurns;

/// The tick while a worker is busy and another could help it. A tick can take a busy worker's CPU for some
/// microseconds, so at other times the monitor ticks more slowly.
const FAST_TICK: Nanos = MILLISECOND;
/// A tick costs CPU time, so it is fast only when it may help.
const SLOW_TICK: Nanos = 5 * MILLISECOND;
const IDLE_AFTER: Nanos = 10 * MILLISECOND;

pub(crate) struct Monitor {
    scheduler: Arc<Scheduler>,
    controller: Arc<Controller>,
    crews: Vec<Arc<Crew>>,
    long_turns: LongTurns,
    stalls: StallWatch,
    tokio: Option<TokioWatch>,
    /// Only preemption needs its ticks to be exact.
    napper: Option<Napper>,
    /// The workers' total of turns at the last tick.
    turns: u64,
    /// When a worker was last seen to have done anything.
    worked_at: Nanos,
}

impl Monitor {
    /// It runs until the runtime stops, and is then unparked.
    pub(crate) fn start(
        scheduler: &Arc<Scheduler>,
        controller: &Arc<Controller>,
        stalls: StallSettings,
    ) -> io::Result<JoinHandle<()>> {
        let mut monitor = Monitor {
            scheduler: Arc::clone(scheduler),
            controller: Arc::clone(controller),
            crews: Vec::new(),
            long_turns: LongTurns::new(scheduler),
            stalls: StallWatch::new(stalls, Arc::clone(scheduler)),
            tokio: scheduler.tokio.get().cloned().map(TokioWatch::new),
            napper: scheduler
                .settings
                .preempt_after
                .map(|_| Napper::new(&scheduler.settings.threads))
                .transpose()?,
            turns: 0,
            worked_at: clock::now(),
        };
        let (has_started, started) = std::sync::mpsc::channel::<()>();
        let main = move || {
            monitor.scheduler.monitor.get_or_init(thread::current);
            monitor.controller.add_helper_thread();
            drop(has_started);
            thread_state::shorten_own_slice();
            monitor.run();
        };
        let builder = thread::Builder::new().name("arachne-monitor".to_owned());
        let thread = scheduler.settings.threads.spawn(builder, main)?;
        let _ = started.recv();
        Ok(thread)
    }

    fn run(&mut self) {
        while !self.scheduler.is_in(Phase::Stopped) {
            let (layout, now) = (self.scheduler.layout(), clock::now());
            if self.crews.len() < layout.assignments.len() {
                self.crews = lock(&self.controller.crews).clone();
            }
            self.wake_sleepers_with_mail(&layout);
            let mut next_look = self.long_turns.check(&layout, &self.crews, now);
            self.stalls.follow(self.long_turns.taken_over.drain(..));
            let next_stall = self.stalls.check(&layout, now);
            let has_tokio_worked = self.tokio.as_mut().is_some_and(TokioWatch::has_worked);
            if let Some(tokio) = self.scheduler.tokio.get().filter(|_| has_tokio_worked) {
                next_look = next_look.min(tokio.attend(&self.scheduler, now));
            }
            let is_idle = self.has_gone_idle(&layout, has_tokio_worked, now);
            self.controller.set_idle(is_idle);
            let sleeps = is_idle && self.announce_sleep();
            let next = if sleeps { next_stall } else { next_look.min(now + tick_for(&layout)) };
            self.sleep_until(next, now);
            if sleeps {
                self.scheduler.monitor_sleep.wake_up();
                self.worked_at = clock::now();
                self.controller.set_idle(false);
            }
        }
    }

    fn sleep_until(&self, next: Nanos, now: Nanos) {
        match &self.napper {
            Some(napper) if next < now + LONGEST_NAP => return napper.nap_until(next),
            Some(napper) => napper.stop_nudging(),
            None => {}
        }
        thread::park_timeout(clock::until(next).unwrap_or(Duration::MAX));
    }

    /// Whether nothing has run for [`IDLE_AFTER`].
    fn has_gone_idle(&mut self, layout: &Layout, has_tokio_worked: bool, now: Nanos) -> bool {
        let turns = layout.turns();
        if has_tokio_worked || turns != self.turns || is_busy(layout) {
            (self.turns, self.worked_at) = (turns, now);
        }
        now.saturating_sub(self.worked_at) >= IDLE_AFTER
    }

    /// If every worker is asleep, arranges for the first that wakes to wake the monitor, and returns true.
    fn announce_sleep(&mut self) -> bool {
        let state = &self.scheduler.monitor_sleep;
        state.announce();
        let layout = self.scheduler.layout();
        let sleeps = layout.workers().all(|worker| worker.mailbox.sleep.is_asleep())
            && !self.wake_sleepers_with_mail(&layout)
            && layout.turns() == self.turns
            && !self.tokio.as_mut().is_some_and(TokioWatch::has_worked)
            && state.commit();
        if !sleeps {
            state.wake_up();
        }
        sleeps
    }

    /// A hand-off by lane has no fence, so its sender can miss that the receiver is falling asleep. And the worker that was woken
    /// for the shared queue may have begun a long turn instead. This wakes a worker for each, and returns whether there was any.
    fn wake_sleepers_with_mail(&self, layout: &Layout) -> bool {
        let has_shared = !self.scheduler.queue.is_empty();
        if has_shared {
            self.scheduler.wake_for_shared_queue(layout);
        }
        let missed = layout.workers().filter(|it| it.mailbox.sleep.is_asleep() && it.has_mail());
        missed.map(|worker| worker.mailbox.wake()).count() > 0 || has_shared
    }
}

fn is_busy(layout: &Layout) -> bool {
    layout.workers().any(|worker| worker.status.activity() != Activity::Idle)
}

fn tick_for(layout: &Layout) -> Nanos {
    let has_helper = layout.core_requester.is_some()
        || layout.serving().any(|it| it.worker.mailbox.sleep.is_parking_or_asleep());
    if has_helper && is_busy(layout) { FAST_TICK } else { SLOW_TICK }
}
