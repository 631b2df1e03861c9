//! The controller's own thread. It gives the policy samples of load, and does the controller's other slow work, so that a slow
//! policy cannot hold up the monitor. It sleeps while the runtime is idle.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::time::Duration;
use std::{io, mem, thread};

use arachne_policy::{Class, Load};

use super::inherited_pins::InheritedPins;
use super::reclaim::Reclaimer;
use super::{Controller, StartWatching, TokioWatch};
use crate::sched::{Activity, Phase, Scheduler, WorkerShared};
use crate::sys::atomics::lock;
use crate::sys::clock::{self, MICROSECOND, MILLISECOND, NEVER, Nanos};

/// The sampler ticks at least this often while the runtime is busy, however rarely the policy wants a sample.
const LONGEST_TICK: Nanos = 5 * MILLISECOND;
const SHORTEST_TICK: Nanos = 100 * MICROSECOND;
/// A runtime that found no arbiter starts to watch for one after this long, or when it goes idle.
const WATCH_AFTER: Nanos = 250 * MILLISECOND;

/// What the sampler does last. It is given a function that makes one tick.
type LastJob = Box<dyn FnOnce(&mut dyn FnMut()) + Send>;

pub(crate) struct SamplerHandle {
    thread: thread::JoinHandle<()>,
    last_job: mpsc::Sender<LastJob>,
}

impl SamplerHandle {
    /// Has the sampler run `job` and exit. The runtime must have left [`Phase::Running`].
    pub(crate) fn end_with(
        self,
        job: impl FnOnce(&mut dyn FnMut()) + Send + 'static,
    ) -> thread::JoinHandle<()> {
        let _ = self.last_job.send(Box::new(job));
        self.thread.thread().unpark();
        self.thread
    }
}

pub(crate) struct Sampler {
    scheduler: Arc<Scheduler>,
    controller: Arc<Controller>,
    /// For each worker, and for each class's runnable time.
    totals: Vec<Totals>,
    by_class: [u64; Class::LIMIT as usize],
    sampled_at: Nanos,
    interval: Nanos,
    /// The last value of [`Controller::idle_changes`] that it has acted on.
    idle_changes: u64,
    reclaimer: Reclaimer,
    inherited_pins: InheritedPins,
    /// With the time at which it is due.
    start_watching: Option<(StartWatching, Nanos)>,
    tokio: Option<TokioWatch>,
}

impl Sampler {
    pub(crate) fn start(
        scheduler: &Arc<Scheduler>,
        controller: &Arc<Controller>,
        start_watching: Option<StartWatching>,
    ) -> io::Result<SamplerHandle> {
        let mut sampler = Sampler {
            scheduler: Arc::clone(scheduler),
            controller: Arc::clone(controller),
            totals: Vec::new(),
            by_class: [0; Class::LIMIT as usize],
            sampled_at: clock::now(),
            interval: clock::span(controller.sample_interval()),
            idle_changes: 0,
            reclaimer: Reclaimer::default(),
            inherited_pins: InheritedPins::default(),
            start_watching: start_watching.map(|it| (it, clock::now() + WATCH_AFTER)),
            tokio: scheduler.tokio.get().cloned().map(TokioWatch::new),
        };
        let (threads, (last_job, last_jobs)) =
            (Arc::clone(&scheduler.settings.threads), mpsc::channel::<LastJob>());
        let (has_started, started) = mpsc::channel::<()>();
        let main = move || {
            sampler.controller.sampler.get_or_init(thread::current);
            sampler.controller.add_helper_thread();
            drop(has_started);
            while sampler.scheduler.is_in(Phase::Running) {
                thread::park_timeout(clock::until(sampler.tick()).unwrap_or(Duration::MAX));
            }
            sampler.start_watching = None;
            if let Ok(job) = last_jobs.recv() {
                job(&mut || _ = sampler.tick());
            }
        };
        let builder = thread::Builder::new().name("arachne-cores".to_owned());
        let thread =
            scheduler.settings.threads.spawn(builder, move || threads.serve_as_reference(main))?;
        // It must be the reference thread before the runtime joins an arbiter.
        let _ = started.recv();
        Ok(SamplerHandle { thread, last_job })
    }

    /// Returns the time of the next tick.
    fn tick(&mut self) -> Nanos {
        let awaits_arbiter = self.controller.review();
        let (changes, now) = (self.controller.idle_changes.load(Relaxed), clock::now());
        let (has_changed, is_idle) =
            (mem::replace(&mut self.idle_changes, changes) != changes, changes % 2 == 1);
        if has_changed && !is_idle {
            self.sampled_at = now;
        } else if has_changed || (!is_idle && now >= self.sampled_at.saturating_add(self.interval))
        {
            self.sample(now);
        }
        self.check_pins(now, is_idle);
        self.add_standbys();
        if is_idle && has_changed {
            self.controller.report_idle();
        }
        if let Some((start, _)) = self.start_watching.take_if(|(_, due)| is_idle || *due <= now) {
            start.now();
        }
        if self.reclaimer.step(&self.scheduler.stacks, now) {
            now
        } else if awaits_arbiter {
            now + SHORTEST_TICK
        } else if !is_idle {
            self.sampled_at.saturating_add(self.interval).min(now + LONGEST_TICK)
        } else if self.reclaimer.is_done(&self.scheduler.stacks) {
            NEVER
        } else {
            now + LONGEST_TICK
        }
    }

    /// The monitor would be late for its next look if it started them.
    fn add_standbys(&self) {
        if self.scheduler.settings.preempt_after.is_some() {
            let (layout, crews) = (self.scheduler.layout(), lock(&self.controller.crews).clone());
            layout.serving.iter().for_each(|&index| crews[index].add_standbys());
        }
    }

    fn check_pins(&mut self, now: Nanos, is_about_to_sleep: bool) {
        if !self.scheduler.may_pin() {
            return;
        }
        if let Some(tokio) = &mut self.tokio {
            let shared = self.scheduler.settings.threads.current_cpus();
            self.inherited_pins.note(&tokio.confine(&self.scheduler.layout(), shared, now));
        }
        self.inherited_pins.check(&self.scheduler, &self.controller.crews, now, is_about_to_sleep);
    }

    fn sample(&mut self, now: Nanos) {
        let (layout, elapsed) =
            (self.scheduler.layout(), now - mem::replace(&mut self.sampled_at, now));
        self.totals.resize(layout.assignments.len(), Totals::default());
        let totals = self.totals.iter_mut().zip(layout.workers());
        let loads: Vec<_> =
            totals.map(|(totals, worker)| totals.advance(worker, now, elapsed)).collect();
        let mut classes = Vec::new();
        for (class, before) in self.by_class.iter_mut().enumerate() {
            let times = layout.workers().map(|it| it.runnable_by_class[class].get());
            let total = times.fold(0, u64::wrapping_add);
            let gained = total.wrapping_sub(mem::replace(before, total));
            if gained > 0 {
                classes.push((Class::new(class as u8), gained as f64 / elapsed.max(1) as f64));
            }
        }
        let of_tokio = self.tokio.as_mut().map(|tokio| tokio.sample(elapsed)).unwrap_or_default();
        let interval = self.controller.sample(now, &loads, of_tokio, classes);
        self.interval = clock::span(interval).max(SHORTEST_TICK);
    }
}

/// A worker's running totals at the last sample.
#[derive(Clone, Copy, Default)]
struct Totals {
    /// The busy time reported so far. Unlike `busy`, it includes part of any turn that was running.
    credited: Nanos,
    busy: Nanos,
    runnable: u64,
    delay: Nanos,
    delay_samples: u64,
}

impl Totals {
    /// The load over the `elapsed` time up to `now`. The next interval starts there.
    fn advance(&mut self, worker: &WorkerShared, now: Nanos, elapsed: Nanos) -> Load {
        let counters = &worker.counters;
        // A worker records a long turn only when it ends, so the time so far is added here. `busy`
        // is read first: a turn that ends between the reads then counts in the next sample, and
        // not twice.
        let busy = counters.busy.get();
        let ongoing =
            if worker.status.activity() == Activity::Busy { worker.status.age(now) } else { 0 };
        let unseen = (busy + ongoing).saturating_sub(self.credited);
        let (before, credited) = (*self, self.credited + unseen);
        *self = Totals {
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
