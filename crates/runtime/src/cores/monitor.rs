//! The monitor thread does what a worker cannot do during a long turn: it measures the worker's
//! load, moves the work that waits behind that turn, and reports stalls.
//!
//! It ticks only while some worker is awake. Once all have been idle for a while, it tells the
//! policy so, and sleeps until a worker wakes it.

use std::sync::Arc;
use std::time::Duration;
use std::{io, thread};

use arachne_policy::{Class, Load};

use super::Controller;
use crate::context::Runnable;
use crate::inspect::{StallSettings, StallWatch};
use crate::ops::wake;
use crate::sched::{
    Activity, Assignment, CoreControl, Layout, Phase, Scheduler, StuckFor, WorkerShared,
};
use crate::sys::clock::{self, MICROSECOND, MILLISECOND, Nanos};
use crate::worker::Rescuer;

/// The tick while a worker could get stuck with no other worker awake to notice. A tick can take a
/// busy worker's CPU for some microseconds, so at other times the monitor ticks more slowly.
const FAST_TICK: Nanos = MILLISECOND;
const SLOW_TICK: Nanos = 5 * MILLISECOND;
/// The tick while a runtime's only worker is idle. There is no other worker to move work to, and
/// the monitor probably shares that worker's CPU.
const SINGLE_WORKER_TICK: Nanos = 20 * MILLISECOND;
const IDLE_AFTER: Nanos = 10 * MILLISECOND;
const MIN_SAMPLE_INTERVAL: Nanos = 100 * MICROSECOND;
/// The most work to move from one worker in one tick.
const MAX_RESCUED: usize = 1024;

pub(crate) struct Monitor {
    scheduler: Arc<Scheduler>,
    controller: Arc<Controller>,
    samplers: Vec<Sampler>,
    stalls: StallWatch,
    rescuer: Rescuer,
    /// The workers' totals of runnable time for each class, at the last sample.
    by_class: [u64; Class::LIMIT as usize],
    sampled_at: Nanos,
    interval: Nanos,
    /// The workers' total of turns at the last tick.
    turns: u64,
    /// When a worker was last seen to have done anything.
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
            rescuer: Rescuer::default(),
            by_class: [0; Class::LIMIT as usize],
            sampled_at: clock::now(),
            interval: clock::span(controller.sample_interval()),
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
        let mut tick = FAST_TICK;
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
            for assignment in &layout.assignments {
                if assignment.worker.status.is_stuck(now, StuckFor::RESCUE) {
                    self.rescue(assignment, now);
                }
            }
            self.stalls.check(&layout, now);
            if now >= next_sample {
                self.sample(&layout, now);
            }
            tick = tick_for(&layout);
            if self.has_gone_idle(&layout, now) && self.sleep() {
                tick = FAST_TICK;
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
        let interval = self.controller.sample(now, &loads, classes);
        self.interval = clock::span(interval).max(MIN_SAMPLE_INTERVAL);
    }

    /// Whether nothing has run for [`IDLE_AFTER`]. The first time that is so, it tells the policy.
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

    /// If every worker is asleep, sleeps until one wakes. Returns whether it slept.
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

    /// Does a stuck worker's upkeep, and moves its movable work to other workers. If none could run
    /// that work, it asks for another core first.
    fn rescue(&mut self, stuck: &Assignment, now: Nanos) {
        let victim = &*stuck.worker;
        if stuck.watch.is_some() {
            self.controller.poll_arbiter();
        }
        self.rescuer.do_upkeep_for(victim, now);
        victim.mailbox.spend_budget();
        if !victim.has_movable_work() {
            return;
        }
        let has_helper = |layout: &Layout| {
            layout.assignments.iter().any(|assignment| {
                let shares_work = assignment.serves.overlaps(stuck.serves)
                    || (stuck.serves.is_empty() && assignment.serves.contains(Class::NORMAL));
                shares_work
                    && *assignment.worker != *victim
                    && !assignment.worker.status.is_stuck(now, StuckFor::RESCUE)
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
        while rescued.len() < MAX_RESCUED && victim.has_movable_work() {
            let before = rescued.len();
            self.rescuer.take(victim, MAX_RESCUED, now, &mut rescued);
            if rescued.len() == before {
                // The victim's turn has ended, and it will see to the rest itself.
                break;
            }
        }
        for (index, runnable) in rescued.into_iter().enumerate() {
            let helper =
                helper_for(&layout, runnable.flags().class(), now, index).unwrap_or(victim);
            wake::post(helper.mailbox, runnable);
        }
    }
}

/// A worker that runs `class` and is not stuck. Successive values of `start` spread work over all
/// such workers.
fn helper_for(layout: &Layout, class: Class, now: Nanos, start: usize) -> Option<&WorkerShared> {
    let worker_ids = &layout.route_or_normal(class).workers;
    let rotated = worker_ids.iter().cycle().skip(start % worker_ids.len()).take(worker_ids.len());
    let mut workers = rotated.filter_map(|&worker_id| Some(&*layout.assignment(worker_id)?.worker));
    workers.find(|worker| !worker.status.is_stuck(now, StuckFor::RESCUE))
}

fn tick_for(layout: &Layout) -> Nanos {
    let is_parking_or_asleep = |assignment: &Assignment| {
        !assignment.serves.is_empty() && assignment.worker.mailbox.sleep.is_parking_or_asleep()
    };
    let is_busy = layout.workers().any(|worker| worker.status.activity() != Activity::Idle);
    if is_busy
        && (layout.core_requester.is_some() || layout.assignments.iter().any(is_parking_or_asleep))
    {
        FAST_TICK
    } else if is_busy || layout.assignments.len() > 1 || layout.has_arbiter {
        SLOW_TICK
    } else {
        SINGLE_WORKER_TICK
    }
}

/// A hand-off by lane has no fence, so its sender can miss that the receiver is falling asleep.
/// This wakes any such worker, and returns whether there was one.
fn wake_sleepers_with_mail(layout: &Layout) -> bool {
    let missed =
        layout.workers().filter(|worker| worker.mailbox.sleep.is_asleep() && worker.has_mail());
    missed.map(|worker| worker.mailbox.wake()).count() > 0
}

/// Turns a worker's running totals into its load over an interval. It holds the totals at the start
/// of that interval.
#[derive(Clone, Copy, Default)]
struct Sampler {
    /// The busy time reported so far. Unlike `busy`, it includes part of any turn that was running.
    credited: Nanos,
    busy: Nanos,
    runnable: u64,
    delay: Nanos,
    delay_samples: u64,
}

impl Sampler {
    /// The load over the `elapsed` time up to `now`. The next interval starts there.
    fn take(&mut self, worker: &WorkerShared, now: Nanos, elapsed: Nanos) -> Load {
        let counters = &worker.counters;
        // A worker records a long turn only when it ends, so the time so far is added here. `busy`
        // is read first: a turn that ends between the reads then counts in the next sample, and
        // not twice.
        let busy = counters.busy.get();
        let ongoing =
            if worker.status.activity() == Activity::Busy { worker.status.age(now) } else { 0 };
        let unseen = (busy + ongoing).saturating_sub(self.credited);
        let (before, credited) = (*self, self.credited + unseen);
        *self = Sampler {
            credited,
            busy,
            runnable: counters.runnable.get(),
            delay: worker.delays.sum.get(),
            delay_samples: worker.delays.count(),
        };

        let utilization = unseen.min(elapsed) as f64 / elapsed.max(1) as f64;
        let recorded = busy - before.busy;
        let weighted = self.runnable.wrapping_sub(before.runnable) as f64
            + ongoing.min(elapsed) as f64 * (1 + worker.waiting()) as f64;
        let depth = weighted / (recorded + ongoing.min(elapsed)).max(1) as f64;
        let mut load = Load::new(utilization, utilization * depth.max(1.0));
        let delay = self
            .delay
            .wrapping_sub(before.delay)
            .checked_div(self.delay_samples - before.delay_samples);
        load.queue_delay = Duration::from_nanos(delay.unwrap_or(0));
        load
    }
}
