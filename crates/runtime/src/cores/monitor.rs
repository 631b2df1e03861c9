//! The monitor thread does what a worker cannot do during a long turn: it measures the worker's
//! load, sees to the work that waits behind that turn, and reports stalls.
//!
//! It ticks only while some worker is awake. Once all have been idle for a while, it tells the
//! policy so, and sleeps until a worker wakes it.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::time::Duration;
use std::{io, thread};

use arachne_policy::{Class, Load};

use super::backoff::Backoff;
use super::inherited_pins::InheritedPins;
use super::reclaim::Reclaimer;
use super::stuck::StuckWorkers;
use super::tokio::TokioWatch;
use super::{Controller, StartWatching};
use crate::driver::DriverHandle;
use crate::inspect::{StallSettings, StallWatch};
use crate::sched::{
    Activity, Assignment, CoreControl, Layout, Phase, Scheduler, WorkerShared, deferring_unparks,
};
use crate::sys::affinity::Tid;
use crate::sys::clock::{self, MICROSECOND, MILLISECOND, NEVER, Nanos};
use crate::sys::poller::{Events, Poller};
use crate::sys::thread_state::{Urgency, set_urgency};

/// The tick while a worker could get stuck with no other worker awake to notice. A tick can take a
/// busy worker's CPU for some microseconds, so at other times the monitor ticks more slowly.
const FAST_TICK: Nanos = MILLISECOND;
const SLOW_TICK: Nanos = 5 * MILLISECOND;
/// The tick while a runtime's only worker is idle. There is no other worker to move work to, and
/// the monitor probably shares that worker's CPU.
const SINGLE_WORKER_TICK: Nanos = 20 * MILLISECOND;
const IDLE_AFTER: Nanos = 10 * MILLISECOND;
/// How long a stand-in may leave the arbiter's core idle.
const DISMISS_AFTER: Nanos = 100 * MILLISECOND;
const WATCH_AFTER: Nanos = 250 * MILLISECOND;
const MIN_SAMPLE_INTERVAL: Nanos = 100 * MICROSECOND;

/// What the monitor does last. It is given a function that makes one tick.
type LastJob = Box<dyn FnOnce(&mut dyn FnMut()) + Send>;

pub(crate) struct MonitorHandle {
    thread: thread::JoinHandle<()>,
    driver: DriverHandle,
    last_job: mpsc::Sender<LastJob>,
}

impl MonitorHandle {
    /// Has the monitor run `job` and exit. The runtime must have left [`Phase::Running`].
    pub(crate) fn end_with(
        self,
        job: impl FnOnce(&mut dyn FnMut()) + Send + 'static,
    ) -> thread::JoinHandle<()> {
        let _ = self.last_job.send(Box::new(job));
        self.driver.unpark();
        self.thread
    }
}

pub(crate) struct Monitor {
    scheduler: Arc<Scheduler>,
    controller: Arc<Controller>,
    samplers: Vec<Sampler>,
    stalls: StallWatch,
    /// What it sleeps in, and what last woke it.
    poller: Arc<Poller>,
    events: Events,
    stuck: StuckWorkers,
    backoff: Backoff,
    /// When the next regular tick is due. Other wake-ups are only for stuck workers.
    next_tick: Nanos,
    ticked_at: Nanos,
    /// The workers' total of turns at the last sample.
    sampled_turns: u64,
    reclaimer: Reclaimer,
    inherited_pins: InheritedPins,
    /// With the time at which it is due, unless the runtime goes idle first.
    start_watching: Option<(StartWatching, Nanos)>,
    tokio: Option<TokioWatch>,
    /// The workers' totals of runnable time for each class, at the last sample.
    by_class: [u64; Class::LIMIT as usize],
    sampled_at: Nanos,
    interval: Nanos,
    /// The workers' total of turns at the last tick.
    turns: u64,
    /// When a worker was last seen to have done anything.
    worked_at: Nanos,
    idle_reported: bool,
    is_asleep: bool,
    is_urgent: bool,
}

impl Monitor {
    pub(crate) fn start(
        scheduler: &Arc<Scheduler>,
        controller: &Arc<Controller>,
        stalls: StallSettings,
        start_watching: Option<StartWatching>,
    ) -> io::Result<MonitorHandle> {
        let driver = scheduler.alarm.driver.clone();
        let poller = driver.open_epoll()?;
        let mut monitor = Monitor {
            scheduler: Arc::clone(scheduler),
            controller: Arc::clone(controller),
            samplers: Vec::new(),
            stalls: StallWatch::new(stalls, Arc::clone(scheduler)),
            stuck: StuckWorkers::new(scheduler, &poller),
            poller,
            events: Events::default(),
            backoff: Backoff::default(),
            next_tick: 0,
            ticked_at: 0,
            sampled_turns: 0,
            reclaimer: Reclaimer::default(),
            inherited_pins: InheritedPins::default(),
            start_watching: start_watching.map(|it| (it, clock::now() + WATCH_AFTER)),
            tokio: scheduler.tokio.get().cloned().map(TokioWatch::new),
            by_class: [0; Class::LIMIT as usize],
            sampled_at: clock::now(),
            interval: clock::span(controller.sample_interval()),
            turns: 0,
            worked_at: clock::now(),
            idle_reported: false,
            is_asleep: false,
            is_urgent: false,
        };
        let builder = thread::Builder::new().name("arachne-monitor".to_owned());
        let (threads, (last_job, last_jobs)) =
            (Arc::clone(&scheduler.settings.threads), mpsc::channel::<LastJob>());
        let (has_started, started) = mpsc::channel::<()>();
        let main = move || {
            drop(has_started);
            monitor.run();
            monitor.start_watching = None;
            last_jobs.recv().into_iter().for_each(|job| job(&mut || monitor.tick_now()));
            monitor.scheduler.alarm.driver.close_io();
        };
        let thread =
            scheduler.settings.threads.spawn(builder, move || threads.serve_as_reference(main))?;
        // It must be the reference thread before the runtime joins an arbiter.
        let _ = started.recv();
        Ok(MonitorHandle { thread, driver, last_job })
    }

    fn run(&mut self) {
        self.set_alarm(clock::now() + FAST_TICK);
        while self.scheduler.is_in(Phase::Running) {
            self.scheduler.alarm.note_ticking(false);
            self.poller.wait(&mut self.events);
            self.scheduler.alarm.note_ticking(self.scheduler.takeover.is_full());
            self.leave_sleep();
            if self.scheduler.is_in(Phase::Running) {
                deferring_unparks(|| {
                    let next = self.tick();
                    let sleeps = self.has_gone_idle()
                        && self.reclaimer.is_done(&self.scheduler.stacks)
                        && self.enter_sleep();
                    self.set_alarm(if sleeps { NEVER } else { next });
                });
            }
        }
    }

    fn set_alarm(&mut self, tick_at: Nanos) {
        let Scheduler { alarm, takeover, .. } = &*self.scheduler;
        if takeover.is_full() && !std::mem::replace(&mut self.is_urgent, true) {
            set_urgency(Tid::current(), Urgency::High);
        }
        alarm.set(tick_at, &self.scheduler.layout(), takeover, self.ticked_at);
    }

    fn tick_now(&mut self) {
        self.next_tick = 0;
        self.tick();
    }

    /// Returns the time of the next tick.
    fn tick(&mut self) -> Nanos {
        let (layout, now) = (self.scheduler.layout(), clock::now());
        self.ticked_at = now;
        // A worker may be stuck inside the policy, with the controller locked.
        let controller = Some(&*self.controller).filter(|controller| !controller.is_locked());
        let events: Vec<usize> = self.events.drain().map(|(worker, _)| worker).collect();
        let for_stuck = self.stuck.check(controller, &events, now);
        if now >= self.next_tick {
            self.next_tick = self.regular_tick(&layout, controller.is_some(), now);
        }
        self.next_tick.min(for_stuck)
    }

    /// Returns the time of the next.
    fn regular_tick(&mut self, layout: &Layout, may_sample: bool, now: Nanos) -> Nanos {
        wake_sleepers_with_mail(layout);
        self.stalls.check(layout, now);
        self.start_watching_by(now);
        if may_sample && now >= self.sampled_at.saturating_add(self.interval) {
            self.sample(layout, now);
            self.dismiss_idle_stand_ins(layout, now);
        }
        self.check_pins(now, false);
        if self.reclaimer.step(&self.scheduler.stacks, now) {
            return now;
        }
        let sample_at = Some(self.sampled_at.saturating_add(self.interval)).filter(|&at| at > now);
        let sample_at = sample_at.unwrap_or(now + MIN_SAMPLE_INTERVAL);
        (now + tick_for(layout)).min(sample_at)
    }

    fn start_watching_by(&mut self, time: Nanos) {
        self.start_watching
            .take_if(|(_, due)| *due <= time)
            .into_iter()
            .for_each(|(it, _)| it.now());
    }

    fn check_pins(&mut self, now: Nanos, is_about_to_sleep: bool) {
        if !self.scheduler.may_pin() {
            return;
        }
        let pins = &mut self.inherited_pins;
        self.tokio.iter().for_each(|tokio| pins.note(&tokio.confine(&self.scheduler.layout())));
        pins.check(&self.scheduler, now, is_about_to_sleep);
    }

    /// The arbiter lets one worker at a time use a core. So a stand-in that has nothing to do gives it back
    /// to the stuck worker, until more work waits.
    fn dismiss_idle_stand_ins(&self, layout: &Layout, now: Nanos) {
        for owner in layout.assignments.iter().filter(|_| layout.has_arbiter) {
            if let Some(stand_in) = owner.stand_in.and_then(|spare| layout.assignment(spare))
                && stand_in.worker.status.activity() == Activity::Idle
                && stand_in.worker.status.age(now) >= DISMISS_AFTER
            {
                self.controller.end_takeover(owner.worker.id());
            }
        }
    }

    fn sample(&mut self, layout: &Layout, now: Nanos) {
        let elapsed = now - std::mem::replace(&mut self.sampled_at, now);
        self.samplers.resize(layout.assignments.len(), Sampler::default());
        let samplers = self.samplers.iter_mut().zip(layout.workers());
        let mut loads: Vec<_> =
            samplers.map(|(sampler, worker)| sampler.take(worker, now, elapsed)).collect();
        let (mut busy, cpus) = (0.0, layout.shared_cpus() as f64);
        for (index, (load, assignment)) in loads.iter_mut().zip(&layout.assignments).enumerate() {
            if !assignment.is_spare {
                busy += load.utilization;
            } else if self.stuck.is_blocked(index) {
                // Another core would be of no use to it.
                *load = Load::default();
            }
        }
        let total = layout.turns();
        let turns = total.saturating_sub(std::mem::replace(&mut self.sampled_turns, total));
        let backs_off = self.backoff.update(busy / cpus, turns as f64 / cpus, elapsed);
        self.scheduler.takeover.backs_off.store(backs_off, Relaxed);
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
        let of_tokio = self.tokio.as_mut().map(|tokio| tokio.sample(elapsed)).unwrap_or_default();
        let interval = self.controller.sample(now, &loads, of_tokio, classes);
        self.interval = clock::span(interval).max(MIN_SAMPLE_INTERVAL);
    }

    /// Whether nothing has run for [`IDLE_AFTER`]. The first time that is so, it tells the policy.
    fn has_gone_idle(&mut self) -> bool {
        let (layout, now) = (self.scheduler.layout(), clock::now());
        let turns = layout.turns();
        let is_busy = layout.workers().any(|worker| worker.status.activity() != Activity::Idle);
        if self.tokio.as_mut().is_some_and(TokioWatch::has_worked) || turns != self.turns || is_busy
        {
            (self.turns, self.worked_at, self.idle_reported) = (turns, now, false);
        }
        let is_idle = now - self.worked_at >= IDLE_AFTER;
        if is_idle && !std::mem::replace(&mut self.idle_reported, true) {
            self.check_pins(now, true);
            self.controller.report_idle();
            self.start_watching_by(NEVER);
        }
        is_idle
    }

    /// If every worker is asleep, arranges for the first that wakes to wake the monitor, and returns
    /// true. The monitor then needs no ticks.
    fn enter_sleep(&mut self) -> bool {
        let state = &self.scheduler.monitor_sleep;
        state.announce();
        let layout = self.scheduler.layout();
        self.is_asleep = layout.workers().all(|worker| worker.mailbox.sleep.is_asleep())
            && !wake_sleepers_with_mail(&layout)
            && layout.turns() == self.turns
            && !self.tokio.as_mut().is_some_and(TokioWatch::has_worked)
            && state.commit();
        if !self.is_asleep {
            state.wake_up();
        }
        self.is_asleep
    }

    fn leave_sleep(&mut self) {
        if std::mem::take(&mut self.is_asleep) {
            self.scheduler.monitor_sleep.wake_up();
            let now = clock::now();
            (self.sampled_at, self.worked_at, self.idle_reported) = (now, now, false);
            (self.next_tick, self.backoff) = (now + FAST_TICK, Backoff::default());
            // tokio's workers may have gone to sleep on a core that has been given back since.
            if self.tokio.is_some() {
                self.check_pins(now, false);
            }
        }
    }
}

fn tick_for(layout: &Layout) -> Nanos {
    let is_parking_or_asleep = |it: &Assignment| it.worker.mailbox.sleep.is_parking_or_asleep();
    let is_busy = layout.workers().any(|worker| worker.status.activity() != Activity::Idle);
    if is_busy && (layout.core_requester.is_some() || layout.serving().any(is_parking_or_asleep)) {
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
            runnable: counters.runnable.wrapped(),
            delay: worker.delays.sum.wrapped(),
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
