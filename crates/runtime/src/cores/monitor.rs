//! The thread that does what a worker in a long job cannot: measure it, and move its work.
//!
//! It ticks only while some worker is awake. Once all have slept for a while, it tells the policy
//! so, and sleeps until a worker wakes it.

use std::sync::Arc;
use std::time::Duration;
use std::{io, thread};

use arachne_policy::Class;

use super::Controller;
use super::sampler::Sampler;
use crate::context::Runnable;
use crate::inspect::{StallSettings, StallWatch};
use crate::ops::wake;
use crate::sched::{Activity, Assignment, CoreControl, Layout, Phase, Scheduler, WorkerShared};
use crate::sys::clock::{self, MICROSECOND, MILLISECOND, Nanos};
use crate::worker::rescue;

/// The tick while a worker could get stuck with nobody else to notice. Each tick may take a busy
/// worker's CPU for some microseconds, so at other times it is slower.
const WATCHFUL_TICK: Nanos = MILLISECOND;
const SLOW_TICK: Nanos = 5 * MILLISECOND;
/// A lone worker has nobody to pass work to, and probably shares its CPU with the monitor.
const LONE_TICK: Nanos = 20 * MILLISECOND;
const STUCK: Nanos = 500 * MICROSECOND;
const IDLE_AFTER: Nanos = 10 * MILLISECOND;
const MOST_RESCUED: usize = 1024;

pub(crate) struct Monitor {
    scheduler: Arc<Scheduler>,
    controller: Arc<Controller>,
    samplers: Vec<Sampler>,
    stalls: StallWatch,
    /// The workers' totals of runnable time for each class, at the last sample.
    by_class: [u64; Class::LIMIT as usize],
    sampled_at: Nanos,
    interval: Nanos,
    turns: u64,
    worked_at: Nanos,
    idle_reported: bool,
}

impl Monitor {
    pub(crate) fn start(
        scheduler: &Arc<Scheduler>,
        controller: &Arc<Controller>,
        stalls: StallSettings,
    ) -> io::Result<thread::JoinHandle<()>> {
        let mut monitor = Monitor {
            scheduler: Arc::clone(scheduler),
            controller: Arc::clone(controller),
            samplers: Vec::new(),
            stalls: StallWatch::new(stalls, Arc::clone(scheduler)),
            by_class: [0; Class::LIMIT as usize],
            sampled_at: clock::now(),
            interval: clock::span(controller.interval()),
            turns: 0,
            worked_at: clock::now(),
            idle_reported: false,
        };
        let builder = thread::Builder::new().name("arachne-monitor".to_owned());
        let cpus = Arc::clone(&scheduler.settings.cpus);
        let handle = scheduler
            .settings
            .cpus
            .spawn(builder, move || cpus.serve_as_model(|| monitor.run()))?;
        scheduler.monitor.get_or_init(|| handle.thread().clone());
        Ok(handle)
    }

    fn run(&mut self) {
        let mut tick = WATCHFUL_TICK;
        loop {
            let next_sample = self.sampled_at.saturating_add(self.interval);
            thread::park_timeout(Duration::from_nanos(
                tick.min(next_sample.saturating_sub(clock::now())),
            ));
            if self.scheduler.is_in(Phase::Stopped) {
                return;
            }
            let (layout, now) = (self.scheduler.layout(), clock::now());
            wake_sleepers_with_mail(&layout);
            for assignment in layout
                .assignments
                .iter()
                .filter(|assignment| assignment.worker.status.is_stuck(now, STUCK))
            {
                self.rescue(assignment, now);
            }
            self.stalls.check(&layout, now);
            if now >= next_sample {
                self.sample(&layout, now);
            }
            tick = tick_for(&layout);
            if self.has_gone_idle(&layout, now) && self.sleep() {
                tick = WATCHFUL_TICK;
            }
        }
    }

    fn sample(&mut self, layout: &Layout, now: Nanos) {
        let elapsed = now - std::mem::replace(&mut self.sampled_at, now);
        self.samplers.resize(layout.assignments.len(), Sampler::default());
        let samplers = self.samplers.iter_mut().zip(layout.workers());
        let loads: Vec<_> =
            samplers.map(|(sampler, worker)| sampler.take(worker, now, elapsed)).collect();
        let mut classes = Vec::new();
        for (class, before) in self.by_class.iter_mut().enumerate() {
            let total = layout
                .workers()
                .map(|it| it.runnable_by_class[class].get())
                .fold(0, u64::wrapping_add);
            let gained = total.wrapping_sub(std::mem::replace(before, total));
            classes.extend(
                (gained > 0)
                    .then(|| (Class::new(class as u8), gained as f64 / elapsed.max(1) as f64)),
            );
        }
        let least = 100 * MICROSECOND;
        self.interval = clock::span(self.controller.sample(now, &loads, classes)).max(least);
    }

    fn has_gone_idle(&mut self, layout: &Layout, now: Nanos) -> bool {
        let turns = layout.turns();
        if turns != self.turns || layout.workers().any(|w| w.status.activity() != Activity::Idle) {
            (self.turns, self.worked_at, self.idle_reported) = (turns, now, false);
        }
        let is_idle = now - self.worked_at >= IDLE_AFTER;
        if is_idle && !std::mem::replace(&mut self.idle_reported, true) {
            self.controller.report_idle();
        }
        is_idle
    }

    /// Sleeps if every worker does. Returns whether it did.
    fn sleep(&mut self) -> bool {
        let state = &self.scheduler.monitor_sleep;
        state.announce();
        let layout = self.scheduler.layout();
        let sleeps = layout.workers().all(|worker| worker.mailbox.sleep.is_asleep())
            && !wake_sleepers_with_mail(&layout)
            && layout.turns() == self.turns
            && state.commit();
        while sleeps && state.is_asleep() && !self.scheduler.is_in(Phase::Stopped) {
            thread::park();
        }
        state.wake_up();
        if sleeps {
            let now = clock::now();
            (self.sampled_at, self.worked_at, self.idle_reported) = (now, now, false);
        }
        sleeps
    }

    /// Serves a stuck worker's timers and descriptors, and moves its movable work, to a new core if
    /// need be.
    fn rescue(&self, stuck: &Assignment, now: Nanos) {
        let victim = &*stuck.worker;
        victim.request_upkeep();
        if stuck.watch.is_some() {
            self.controller.hear_arbiter();
        }
        victim.drive_for(now, &mut Default::default());
        rescue::unload_lanes(victim, &mut Vec::new());
        if !victim.has_movable_work() {
            return;
        }
        let has_helper = |layout: &Layout| {
            layout.assignments.iter().any(|assignment| {
                let shares_work = assignment.serves.overlaps(stuck.serves)
                    || (stuck.serves.is_empty() && assignment.serves.contains(Class::NORMAL));
                shares_work
                    && *assignment.worker != *victim
                    && !assignment.worker.status.is_stuck(now, STUCK)
            })
        };
        if !has_helper(&self.scheduler.layout()) && victim.needs_help() {
            self.controller.report_backlog(None);
            if !self.scheduler.layout().has_open_core() {
                self.controller.replace_fallback_worker(now);
            }
        }
        let layout = self.scheduler.layout();
        if !has_helper(&layout) {
            return;
        }
        let mut rescued: Vec<Runnable> = Vec::new();
        while rescued.len() < MOST_RESCUED && victim.has_movable_work() {
            rescue::from_queue(victim, MOST_RESCUED, &mut rescued);
            rescue::from_inbox(victim, &mut rescued);
        }
        for (turn, runnable) in rescued.into_iter().enumerate() {
            let helper = helper_for(&layout, runnable.flags().class(), now, turn).unwrap_or(victim);
            wake::post(helper.mailbox, runnable);
        }
    }
}

/// A worker that runs `class` and is not stuck, starting the search at `turn`.
fn helper_for(layout: &Layout, class: Class, now: Nanos, turn: usize) -> Option<&WorkerShared> {
    let worker_ids = &layout.route_or_normal(class).workers;
    let in_turn = worker_ids.iter().cycle().skip(turn % worker_ids.len()).take(worker_ids.len());
    let mut workers = in_turn.filter_map(|&worker_id| Some(&*layout.assignment(worker_id)?.worker));
    workers.find(|worker| !worker.status.is_stuck(now, STUCK))
}

fn tick_for(layout: &Layout) -> Nanos {
    let is_parking_or_asleep = |assignment: &Assignment| {
        !assignment.serves.is_empty() && assignment.worker.mailbox.sleep.is_parking_or_asleep()
    };
    let is_busy = layout.workers().any(|worker| worker.status.activity() != Activity::Idle);
    if is_busy
        && (layout.core_requester.is_some() || layout.assignments.iter().any(is_parking_or_asleep))
    {
        WATCHFUL_TICK
    } else if is_busy || layout.assignments.len() > 1 || layout.has_arbiter {
        SLOW_TICK
    } else {
        LONE_TICK
    }
}

/// The backstop for hand-offs that make no fence. Returns whether it woke anyone.
fn wake_sleepers_with_mail(layout: &Layout) -> bool {
    let missed =
        layout.workers().filter(|worker| worker.mailbox.sleep.is_asleep() && worker.has_mail());
    missed.map(|worker| worker.mailbox.wake()).count() > 0
}
