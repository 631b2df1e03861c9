//! What the controller knows, and the one step that brings the cores, the workers and the layout into
//! line with the plan.

use std::mem;
use std::sync::Arc;

use arachne_policy::{CoreId, Planner};

use super::pool::{WorkerEntry, WorkerKind, WorkerPool};
use super::publish::layout_of;
use super::source::{ArbiterCores, Embedded};
use crate::Error;
use crate::context::WorkerId;
use crate::runner::Crews;
use crate::sched::{LONG_TURN, Scheduler};
use crate::sys::affinity::{CpuMask, Tid};
use crate::sys::clock::{self, NEVER};

/// A runtime that can have no more cores than this starts all its workers at once. A larger one
/// starts them as it grows.
const FEW_CORES: usize = 4;

pub(super) struct State {
    pub(super) planner: Planner,
    pub(super) embedded: Embedded,
    /// While the arbiter is connected, cores come from it and not from `embedded`.
    pub(super) arbiter: Option<ArbiterCores>,
    pub(super) pool: WorkerPool,
    /// The monitor and the sampler.
    pub(super) helpers: Vec<Tid>,
    /// The index in `pool` of the coreless worker that takes work while no core is open.
    pub(super) fallback_worker: usize,
    /// The last report of a backlog won no core, so further reports wait for the next sample.
    backlog_refused: bool,
    /// The kernel has refused a worker, so the next attempt waits for the next sample.
    worker_refused: bool,
    worker_refusal_logged: bool,
    policy_failure_logged: bool,
    pub(super) is_stopped: bool,
    cores_gained: u64,
    cores_released: u64,
}

impl State {
    pub(super) fn new(planner: Planner, embedded: Embedded, crews: Arc<Crews>) -> State {
        State {
            pool: WorkerPool::new(planner.plan().max_cores(), crews),
            helpers: Vec::new(),
            planner,
            embedded,
            arbiter: None,
            fallback_worker: 0,
            backlog_refused: false,
            worker_refused: false,
            worker_refusal_logged: false,
            policy_failure_logged: false,
            is_stopped: false,
            cores_gained: 0,
            cores_released: 0,
        }
    }

    /// Takes and returns cores to match the plan, gives them to workers, and tells the workers and
    /// the arbiter. Among equally busy workers, `preferred` gets a new core.
    pub(super) fn reconcile(&mut self, scheduler: &Arc<Scheduler>, preferred: Option<WorkerId>) {
        self.follow_affinity(scheduler);
        self.trade_cores(scheduler);
        if self.planner.has_failed() && !mem::replace(&mut self.policy_failure_logged, true) {
            tracing::error!("the core policy panicked, and the default policy has replaced it");
        }
        let plan = self.planner.plan();
        let arbiters_choice = |core| self.arbiter.as_ref()?.chosen_for(core);
        self.pool.assign(plan, preferred, arbiters_choice, clock::now());
        if !self.pool.entries[self.fallback_worker].is_coreless() {
            // If every general worker has a core but none is open, a closed core must do.
            let coreless = self.pool.entries.iter().position(WorkerEntry::is_coreless);
            self.fallback_worker =
                coreless.or(self.pool.position(WorkerKind::General)).unwrap_or(0);
        }
        let wanted = plan.requested().min(self.core_limit());
        if self.arbiter.is_none() {
            self.pool.pin(|core| self.embedded.pin_for(core), || scheduler.settings.threads.cpus());
        }
        if let Some(arbiter) = self.arbiter.as_mut().filter(|_| !self.is_stopped) {
            arbiter.follow_threads(&self.pool);
        }
        self.publish(scheduler);
        if let Some(arbiter) = &mut self.arbiter {
            arbiter.report(wanted, &self.pool, preferred);
        }
    }

    /// Takes and returns cores until the policy has as many as it requests. It may change its
    /// request each time that it hears of one, so the number of steps is bounded.
    pub(super) fn trade_cores(&mut self, scheduler: &Arc<Scheduler>) {
        if let Some(changes) = self.arbiter.as_mut().map(ArbiterCores::read_changes) {
            changes.lost.into_iter().for_each(|core| self.lose(core));
            changes.granted.into_iter().for_each(|core| self.gain(core));
        }
        for _ in 0..4 * self.planner.plan().max_cores() {
            if let Err(error) = self.start_workers(scheduler) {
                self.note_refusal(&error);
            }
            let plan = self.planner.plan();
            let (held, wanted) = (plan.cores().len(), plan.requested().min(self.core_limit()));
            if held < wanted && self.arbiter.is_none() {
                self.gain(self.embedded.free_core(plan));
            } else if let Some(core) = plan.next_to_release().filter(|_| held > wanted) {
                if let Some(arbiter) = &mut self.arbiter {
                    arbiter.release(core);
                }
                self.lose(core);
            } else {
                return;
            }
        }
    }

    /// Tells the policy of a backlog, unless the last such report won no core.
    pub(super) fn request_core(&mut self, scheduler: &Arc<Scheduler>, reporter: Option<WorkerId>) {
        if self.backlog_refused {
            return;
        }
        let gained = self.cores_gained;
        self.planner.backlog();
        self.trade_cores(scheduler);
        self.backlog_refused = self.cores_gained == gained;
        self.reconcile(scheduler, reporter);
    }

    /// With no core and no takeover, the only way past a long turn is to send new work to another coreless worker.
    pub(super) fn replace_stuck_fallback_worker(&mut self, scheduler: &Arc<Scheduler>) {
        let is_stuck = |it: &WorkerEntry| it.worker().status.is_busy_for(LONG_TURN, clock::now());
        if scheduler.takeover.threshold() == NEVER
            && !scheduler.layout().has_open_core()
            && is_stuck(&self.pool.entries[self.fallback_worker])
        {
            let free = self.pool.entries.iter().position(|it| it.is_coreless() && !is_stuck(it));
            let free = free.or_else(|| self.add_general_worker(scheduler));
            self.fallback_worker = free.unwrap_or(self.fallback_worker);
        }
    }

    fn gain(&mut self, core: CoreId) {
        (self.cores_gained, self.backlog_refused) = (self.cores_gained + 1, false);
        self.planner.core_added(core);
    }

    fn lose(&mut self, core: CoreId) {
        self.cores_released += 1;
        self.planner.core_removed(core);
    }

    /// The most cores that the runtime could hold now.
    fn core_limit(&self) -> usize {
        let of_arbiter = self.arbiter.as_ref().map_or(usize::MAX, ArbiterCores::capacity);
        let grantable = of_arbiter.min(self.embedded.capacity());
        let plan = self.planner.plan();
        if self.is_stopped {
            0
        } else if self.worker_refused {
            plan.max_cores().min(grantable).min(self.pool.general_workers() + plan.tenants().len())
        } else {
            plan.max_cores().min(grantable)
        }
    }

    /// Starts a worker for each core that the plan requests, and one more to ask for the next core.
    pub(super) fn start_workers(&mut self, scheduler: &Arc<Scheduler>) -> Result<(), Error> {
        let (limit, requested) = (self.core_limit(), self.planner.plan().requested());
        let wanted = if limit <= FEW_CORES { limit } else { limit.min(requested + 1) };
        while !self.worker_refused && self.pool.general_workers() < wanted {
            self.pool.add(scheduler, WorkerKind::General)?;
            self.worker_refusal_logged = false;
        }
        Ok(())
    }

    /// Starts one more worker, unless there are as many as there can be cores. Returns its index.
    pub(super) fn add_general_worker(&mut self, scheduler: &Arc<Scheduler>) -> Option<usize> {
        if self.worker_refused || self.pool.general_workers() >= self.core_limit() {
            return None;
        }
        self.pool.add(scheduler, WorkerKind::General).inspect_err(|it| self.note_refusal(it)).ok()
    }

    fn note_refusal(&mut self, error: &Error) {
        self.worker_refused = true;
        if !mem::replace(&mut self.worker_refusal_logged, true) {
            tracing::warn!("the runtime cannot take another core for now: {error}");
        }
    }

    /// Lets the runtime ask again for the cores and the workers that it was refused.
    pub(super) fn forget_refusals(&mut self) {
        (self.backlog_refused, self.worker_refused) = (false, false);
    }

    /// Acts on a change that an operator has made to the process's CPUs. Under the arbiter it does
    /// not, because the daemon changes them too.
    fn follow_affinity(&mut self, scheduler: &Scheduler) {
        if self.arbiter.is_none()
            && let Some(cpus) = scheduler.settings.threads.reference_cpus()
            && self.embedded.has_changed_to(&cpus)
        {
            self.set_cpus(cpus, scheduler);
        }
    }

    /// Makes these the CPUs that the runtime may use, and gives up any core outside them.
    pub(super) fn set_cpus(&mut self, cpus: CpuMask, scheduler: &Scheduler) {
        scheduler.settings.threads.set_cpus(cpus);
        self.embedded.set_cpus(&cpus);
        if scheduler.may_pin() {
            self.pool.unpin_all(&cpus);
        }
        self.planner.raise_max_cores(self.embedded.max_cores());
        for core in self.planner.plan().cores().to_vec() {
            if !self.embedded.allows(core) {
                self.lose(core);
            }
        }
    }

    /// Gives the workers a new layout, if anything in it has changed.
    fn publish(&mut self, scheduler: &Scheduler) {
        let (plan, entries) = (self.planner.plan(), &self.pool.entries);
        let room = self.core_limit().saturating_sub(plan.cores().len());
        let mut layout =
            layout_of(plan, &self.pool, entries[self.fallback_worker].worker().id(), room);
        let more = if self.arbiter.is_some() { 0 } else { room };
        layout.shared_cpus = (layout.cores.iter().flatten().count() + more).max(1);
        layout.usable_cpus = self.embedded.capacity().min(self.embedded.cpu_count());
        if let Some(arbiter) = &self.arbiter {
            (layout.has_arbiter, layout.may_be_boosted) = (true, arbiter.may_boost());
            for (index, assignment) in layout.assignments.iter_mut().enumerate() {
                assignment.watch = arbiter.watch(index);
            }
        }
        layout.core_requester.take_if(|_| self.backlog_refused);
        (layout.cores_gained, layout.cores_released) = (self.cores_gained, self.cores_released);

        let previous = scheduler.layout();
        if layout == *previous {
            return;
        }
        scheduler.publish(layout);
        // A worker that has gained a core is woken, since there may be work for it to steal. One that has
        // lost its core can learn of that when it next wakes.
        for (index, entry) in entries.iter().enumerate() {
            if entry.core().is_some()
                && previous.assignments.get(index).is_none_or(|it| it.core.is_none())
            {
                entry.worker().mailbox.wake();
            }
        }
    }

    /// Gives up every core, and takes new ones from `arbiter`, or with `None` from the embedded
    /// source.
    pub(super) fn change_source(
        &mut self,
        arbiter: Option<ArbiterCores>,
        scheduler: &Arc<Scheduler>,
    ) {
        for core in self.planner.plan().cores().to_vec() {
            self.lose(core);
        }
        self.pool.assign(self.planner.plan(), None, |_| None, clock::now());
        self.embedded.forget_affinity();
        (self.arbiter, self.backlog_refused) = (arbiter, false);
        self.reconcile(scheduler, None);
    }
}
