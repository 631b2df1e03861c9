//! A model of one runtime: a queue for each core, the less loaded of two for each request, and a
//! steal from one other core whenever a queue runs out. It tells its policy what the real one
//! would.

use std::collections::VecDeque;
use std::time::Duration;

use arachne::policy::{CoreId, Load, Planner, Sample};
use arachne_arbiter::CpuList;
use hdrhistogram::Histogram;

use crate::load::Time;

/// As in the runtime: this many waiting on a core is reported, at most this often, if every core
/// has a queue or has been in one request this long.
const BACKLOG: usize = 4;
const BETWEEN_REPORTS: Time = 100_000;
const TIED_UP: Time = 20_000;

#[derive(Clone, Copy)]
pub struct Request {
    pub arrived: Time,
    pub service: Time,
}

#[derive(Default)]
struct Core {
    cpu: usize,
    queue: VecDeque<Request>,
    /// When its request began, and when that ends.
    running: Option<(Time, Time)>,
    accounted_until: Time,
    busy: Time,
    runnable: Time,
    waited: Time,
    started: u64,
}

impl Core {
    fn load(&self) -> usize {
        self.queue.len() + usize::from(self.running.is_some())
    }

    /// Call it before any change to the load.
    fn account(&mut self, now: Time) {
        let elapsed = now - std::mem::replace(&mut self.accounted_until, now);
        self.busy += elapsed * Time::from(self.running.is_some());
        self.runnable += elapsed * self.load() as Time;
    }
}

pub struct Program {
    pub planner: Planner,
    pub delays: Histogram<u64>,
    /// The CPU and the end of each request that has been started, for the machine to collect.
    pub started: Vec<(usize, Time)>,
    cores: Vec<Core>,
    /// Requests that came while it had no core.
    stranded: Vec<Request>,
    random: fastrand::Rng,
    sampled_at: Time,
    next_report: Time,
}

impl Program {
    pub fn new(planner: Planner, seed: u64) -> Program {
        Program {
            planner,
            delays: Histogram::new(3).unwrap(),
            started: Vec::new(),
            cores: Vec::new(),
            stranded: Vec::new(),
            random: fastrand::Rng::with_seed(seed),
            sampled_at: 0,
            next_report: 0,
        }
    }

    pub fn cpus(&self) -> CpuList {
        self.cores.iter().map(|core| core.cpu).collect()
    }

    pub fn arrive(&mut self, request: Request, now: Time) {
        let Some(at) = self.choose() else {
            self.stranded.push(request);
            return self.planner.backlog();
        };
        self.enqueue(at, request, now);
        let is_behind = |core: &Core| {
            !core.queue.is_empty() || core.running.is_some_and(|(began, _)| now - began >= TIED_UP)
        };
        if self.cores[at].queue.len() >= BACKLOG && now >= self.next_report {
            self.next_report = now + BETWEEN_REPORTS;
            if self.cores.iter().all(is_behind) {
                self.planner.backlog();
            }
        }
    }

    pub fn finish(&mut self, cpu: usize, now: Time) {
        // A request whose core was taken away ends without one.
        let is_it =
            |core: &Core| core.cpu == cpu && core.running.is_some_and(|(_, end)| end == now);
        if let Some(at) = self.cores.iter().position(is_it) {
            self.cores[at].account(now);
            self.cores[at].running = None;
            self.start_next(at, now);
        }
    }

    pub fn sample(&mut self, now: Time) {
        let elapsed = (now - std::mem::replace(&mut self.sampled_at, now)) as f64;
        let take = |core: &mut Core| {
            core.account(now);
            let mut load = Load::new(core.busy as f64 / elapsed, core.runnable as f64 / elapsed);
            load.queue_delay = Duration::from_nanos(core.waited / core.started.max(1));
            (core.busy, core.runnable, core.waited, core.started) = (0, 0, 0, 0);
            (CoreId::new(core.cpu), load)
        };
        let loads = self.cores.iter_mut().map(take).collect();
        let stranded = self.stranded.len() as f64;
        self.planner.sample(&Sample::new(
            Duration::from_nanos(now),
            loads,
            Load::new(stranded.min(1.0), stranded),
        ));
    }

    /// Returns how many cores came or went.
    pub fn grant(&mut self, cpus: CpuList, now: Time) -> usize {
        let (before, mut displaced) = (self.cpus(), std::mem::take(&mut self.stranded));
        for core in self.cores.extract_if(.., |core| !cpus.contains(core.cpu)) {
            self.planner.core_removed(CoreId::new(core.cpu));
            displaced.extend(core.queue);
        }
        for cpu in cpus.iter().filter(|&cpu| !before.contains(cpu)) {
            self.cores.push(Core { cpu, accounted_until: now, ..Core::default() });
            self.planner.core_added(CoreId::new(cpu));
            self.start_next(self.cores.len() - 1, now);
        }
        for request in displaced {
            match self.choose() {
                Some(at) => self.enqueue(at, request, now),
                None => self.stranded.push(request),
            }
        }
        before
            .iter()
            .chain(cpus.iter())
            .filter(|&cpu| before.contains(cpu) != cpus.contains(cpu))
            .count()
    }

    fn choose(&mut self) -> Option<usize> {
        let first = self.random.choice(0..self.cores.len())?;
        let second = self.other_than(first);
        Some(if self.cores[second].load() < self.cores[first].load() { second } else { first })
    }

    fn other_than(&mut self, at: usize) -> usize {
        (at + self.random.choice(1..self.cores.len()).unwrap_or(0)) % self.cores.len()
    }

    fn enqueue(&mut self, at: usize, request: Request, now: Time) {
        self.cores[at].account(now);
        self.cores[at].queue.push_back(request);
        if self.cores[at].running.is_none() {
            self.start_next(at, now);
        }
    }

    fn start_next(&mut self, at: usize, now: Time) {
        if self.cores[at].queue.is_empty() {
            let victim = self.other_than(at);
            let victim = &mut self.cores[victim];
            victim.account(now);
            self.cores[at].queue = victim.queue.drain(..victim.queue.len().div_ceil(2)).collect();
        }
        let core = &mut self.cores[at];
        let Some(Request { arrived, service }) = core.queue.pop_front() else { return };
        core.running = Some((now, now + service));
        (core.waited, core.started) = (core.waited + now - arrived, core.started + 1);
        self.delays.record(now - arrived).unwrap();
        self.started.push((core.cpu, now + service));
    }
}
