//! Makes the runtime match the policy's plan, as far as the source of cores allows.
//!
//! [`Controller`] has a method for each event that can change which cores the runtime holds. Each
//! takes the one lock, tells the policy of the event, and ends in [`State::reconcile`].

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use arachne_arbiter::Priority;
use arachne_arbiter::internal::Session;
use arachne_policy::{Class, CoreId, CoreUse, Load, Planner, Sample, Tenant};

use super::pool::{WorkerEntry, WorkerKind, WorkerPool};
use super::publish::layout_of;
use super::source::{ArbiterCores, Embedded};
use crate::Error;
use crate::context::WorkerId;
use crate::sched::{Activity, Assignment, CoreControl, Scheduler, StuckFor, WorkerShared};
use crate::sys::atomics::lock;
use crate::sys::clock::{self, MILLISECOND, Nanos};
use crate::worker::WorkerThread;

/// How long to wait for the arbiter's answer. On a busy machine, that is enough for it to take a
/// core from another program by force.
const ARBITER_TIMEOUT: Nanos = 500 * MILLISECOND;

pub(crate) struct Controller {
    scheduler: Arc<Scheduler>,
    state: Mutex<State>,
}

struct State {
    planner: Planner,
    embedded: Embedded,
    /// While the arbiter is connected, cores come from it and not from `embedded`.
    arbiter: Option<ArbiterCores>,
    pool: WorkerPool,
    /// The index in `pool` of the coreless worker that takes work while no core is open.
    fallback_worker: usize,
    /// The last report of a backlog won no core, so further reports wait for the next sample.
    backlog_refused: bool,
    policy_failure_logged: bool,
    is_stopped: bool,
    cores_gained: u64,
    cores_released: u64,
}

impl Controller {
    pub(crate) fn new(
        scheduler: &Arc<Scheduler>,
        planner: Planner,
        embedded: Embedded,
    ) -> Arc<Controller> {
        let state = Mutex::new(State::new(planner, embedded));
        let controller = Arc::new(Controller { scheduler: Arc::clone(scheduler), state });
        scheduler.control.get_or_init(|| Arc::<Controller>::downgrade(&controller) as _);
        controller
    }

    /// Starts the workers and takes the first cores.
    pub(crate) fn start(&self) -> Result<(), Error> {
        let mut state = lock(&self.state);
        for _ in 0..state.planner.plan().max_cores() {
            state.pool.add(&self.scheduler, WorkerKind::General)?;
        }
        state.reconcile(&self.scheduler, None);
        Ok(())
    }

    /// Makes the arbiter the source of cores. If that fails, the embedded source stays.
    pub(crate) fn join_arbiter(
        &self,
        session: Arc<Session>,
        priority: Priority,
    ) -> Result<(), arachne_arbiter::Error> {
        let Some(mut state) = self.running() else { return Ok(()) };
        let mut arbiter = ArbiterCores::new(session, priority);
        state.pool.unpin_all(&self.scheduler.settings.cpus.process);
        let enrolled = arbiter.enroll(&state.pool);
        state.change_source(enrolled.is_ok().then_some(arbiter), &self.scheduler);
        enrolled
    }

    pub(super) fn leave_arbiter(&self) {
        if let Some(mut state) = self.running() {
            state.pool.unpin_all(&self.scheduler.settings.cpus.process);
            state.change_source(None, &self.scheduler);
        }
    }

    /// Locks the state, unless the controller has stopped.
    fn running(&self) -> Option<MutexGuard<'_, State>> {
        Some(lock(&self.state)).filter(|state| !state.is_stopped)
    }

    /// Gives the policy the load of each worker, oldest first, and of each class. Returns the time
    /// until it wants the next sample.
    pub(super) fn sample(
        &self,
        now: Nanos,
        loads: &[Load],
        classes: Vec<(Class, f64)>,
    ) -> Duration {
        let Some(mut guard) = self.running() else { return Duration::MAX };
        let state = &mut *guard;
        let mut sample = Sample::new(Duration::from_nanos(now), Vec::new(), Load::default());
        sample.classes = classes;
        for (entry, &load) in state.pool.entries.iter_mut().zip(loads) {
            entry.utilization = load.utilization;
            match (entry.core(), entry.kind) {
                (Some(core), _) => sample.cores.push((core, load)),
                (None, WorkerKind::General) => sample.coreless = sample.coreless + load,
                // Each exclusive thread counts as one core, so ignore its measured load.
                (None, WorkerKind::Dedicated(_)) => {}
            }
        }
        state.backlog_refused = false;
        state.embedded.refresh(now);
        state.planner.sample(&sample);
        state.pool.rebalance(state.planner.plan(), now);
        state.reconcile(&self.scheduler, None);
        state.planner.interval()
    }

    pub(super) fn sample_interval(&self) -> Duration {
        lock(&self.state).planner.interval()
    }

    /// Tells the policy that nothing has run for a while.
    pub(super) fn report_idle(&self) {
        let Some(mut state) = self.running() else { return };
        // A worker may have woken, and been given a core, since the monitor saw them all idle.
        if state.pool.entries.iter().any(WorkerEntry::is_busy) {
            return;
        }
        state.pool.entries.iter_mut().for_each(|entry| entry.utilization = 0.0);
        state.backlog_refused = false;
        state.planner.idle();
        state.reconcile(&self.scheduler, None);
    }

    /// Sends new work to another coreless worker, because the fallback worker is stuck and no core
    /// can be had.
    pub(super) fn replace_fallback_worker(&self, now: Nanos) {
        let Some(mut state) = self.running() else { return };
        let is_free = |entry: &WorkerEntry| {
            entry.is_coreless() && !entry.worker().status.is_stuck(now, StuckFor::NEW_CORE)
        };
        if let Some(free) = state.pool.entries.iter().position(is_free) {
            state.fallback_worker = free;
            state.reconcile(&self.scheduler, None);
        }
    }

    /// Gives back every core, and returns the workers' threads. Call it before those exit, since
    /// the controller pins them by their kernel ids, which the kernel reuses.
    pub(crate) fn stop(&self) -> Vec<WorkerThread> {
        let Some(mut state) = self.running() else { return Vec::new() };
        state.is_stopped = true;
        if !state.pool.entries.is_empty() {
            state.reconcile(&self.scheduler, None);
        }
        state.pool.take_threads()
    }
}

impl CoreControl for Controller {
    fn report_backlog(&self, reporter: Option<WorkerId>) {
        let Some(mut state) = self.running() else { return };
        // The report may be out of date: a burst of short jobs is often over before it arrives.
        if state.backlog_refused || !state.every_open_core_has_backlog() {
            return;
        }
        let gained = state.cores_gained;
        state.planner.backlog();
        state.trade_cores();
        state.backlog_refused = state.cores_gained == gained;
        state.reconcile(&self.scheduler, reporter);
    }

    fn admit_tenant(&self, class: Class) -> Result<(Tenant, WorkerId), Error> {
        let mut state = self.running().ok_or(Error::ShutDown)?;
        let plan = state.planner.plan();
        if plan.tenants().len() >= plan.max_cores() {
            return Err(Error::NoCoreAvailable(class));
        }
        let vacant = WorkerKind::Dedicated(None);
        let index = match state.pool.position(vacant) {
            Some(index) => index,
            None => state.pool.add(&self.scheduler, vacant)?,
        };
        let State { arbiter, pool, .. } = &mut *state;
        if let Some(Err(error)) = arbiter.as_mut().map(|arbiter| arbiter.enroll(pool)) {
            tracing::warn!(%error, "could not enroll a worker");
            return Err(Error::NoCoreAvailable(class));
        }
        let tenant = state.planner.tenant_arrived(class);
        state.pool.entries[index].kind = WorkerKind::Dedicated(Some(tenant));
        state.reconcile(&self.scheduler, None);
        drop(state);
        self.await_arbiter();
        let mut state = self.running().ok_or(Error::ShutDown)?;
        if state.pool.entries[index].core().is_none() {
            state.remove_tenant(tenant, &self.scheduler);
            return Err(Error::NoCoreAvailable(class));
        }
        Ok((tenant, state.pool.entries[index].worker().id()))
    }

    fn remove_tenant(&self, tenant: Tenant) {
        if let Some(mut state) = self.running() {
            state.remove_tenant(tenant, &self.scheduler);
        }
    }

    fn poll_arbiter(&self) {
        if let Some(mut state) = self.running() {
            state.reconcile(&self.scheduler, None);
        }
    }

    fn await_arbiter(&self) {
        let deadline = clock::now() + ARBITER_TIMEOUT;
        while let Some(mut state) = self.running().filter(|state| state.arbiter.is_some()) {
            state.reconcile(&self.scheduler, None);
            let has_answered = state.arbiter.as_ref().is_none_or(ArbiterCores::is_settled);
            if has_answered || clock::now() >= deadline {
                return;
            }
            drop(state);
            std::thread::sleep(Duration::from_micros(20));
        }
    }
}

impl State {
    fn new(planner: Planner, embedded: Embedded) -> State {
        State {
            planner,
            embedded,
            arbiter: None,
            pool: WorkerPool::default(),
            fallback_worker: 0,
            backlog_refused: false,
            policy_failure_logged: false,
            is_stopped: false,
            cores_gained: 0,
            cores_released: 0,
        }
    }

    /// Takes and returns cores to match the plan, gives them to workers, and tells the workers and
    /// the arbiter. Among equally busy workers, `preferred` gets a new core.
    fn reconcile(&mut self, scheduler: &Scheduler, preferred: Option<WorkerId>) {
        self.trade_cores();
        if self.planner.has_failed() && !std::mem::replace(&mut self.policy_failure_logged, true) {
            tracing::error!("the core policy panicked, and the default policy has replaced it");
        }
        let plan = self.planner.plan();
        let arbiters_choice = |core| self.arbiter.as_ref()?.chosen_for(core);
        self.pool.assign(plan, preferred, arbiters_choice, clock::now());
        let wanted = plan.requested().min(self.core_limit());
        if self.arbiter.is_none() {
            self.pool.pin(|core| self.embedded.pin_for(core), &scheduler.settings.cpus.process);
        }
        self.publish(scheduler);
        if let Some(arbiter) = &mut self.arbiter {
            arbiter.report(wanted, &self.pool, preferred);
        }
    }

    /// Takes and returns cores until the policy has as many as it requests. It may change its
    /// request each time that it hears of one, so the number of steps is bounded.
    fn trade_cores(&mut self) {
        if let Some(changes) = self.arbiter.as_mut().map(ArbiterCores::read_changes) {
            changes.lost.into_iter().for_each(|core| self.lose(core));
            changes.granted.into_iter().for_each(|core| self.gain(core));
        }
        for _ in 0..4 * self.planner.plan().max_cores() {
            let plan = self.planner.plan();
            let (held, wanted) = (plan.cores().len(), plan.requested().min(self.core_limit()));
            if held < wanted && self.arbiter.is_none() {
                self.gain(self.embedded.free_core(plan));
            } else if let Some(core) = plan.next_to_release().filter(|_| held > wanted) {
                self.arbiter.iter_mut().for_each(|arbiter| arbiter.release(core));
                self.lose(core);
            } else {
                return;
            }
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
        if self.is_stopped { 0 } else { self.planner.plan().max_cores().min(grantable) }
    }

    /// Gives the workers a new layout, if anything in it has changed.
    fn publish(&mut self, scheduler: &Scheduler) {
        let (plan, entries) = (self.planner.plan(), &self.pool.entries);
        if !entries[self.fallback_worker].is_coreless() {
            // If every general worker has a core but none is open, a closed core must do.
            self.fallback_worker = entries.iter().position(WorkerEntry::is_coreless).unwrap_or(0);
        }
        let fallback_worker = entries[self.fallback_worker].worker().id();
        let room = self.core_limit().saturating_sub(plan.cores().len());
        let mut layout = layout_of(plan, &self.pool, fallback_worker, room);
        if let Some(arbiter) = &self.arbiter {
            layout.has_arbiter = true;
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
        // A worker that has gained a core is woken, since there may be work for it to steal. One
        // that has lost its core can learn of that when it next wakes.
        let has_core = |assignment: &Assignment| assignment.core.is_some();
        for (index, entry) in entries.iter().enumerate() {
            if entry.core().is_some() && !previous.assignments.get(index).is_some_and(has_core) {
                entry.worker().mailbox.wake();
                scheduler.wake_monitor();
            }
        }
    }

    /// Gives up every core, and takes new ones from `arbiter`, or with `None` from the embedded
    /// source.
    fn change_source(&mut self, arbiter: Option<ArbiterCores>, scheduler: &Scheduler) {
        for core in self.planner.plan().cores().to_vec() {
            self.lose(core);
        }
        self.pool.assign(self.planner.plan(), None, |_| None, clock::now());
        (self.arbiter, self.backlog_refused) = (arbiter, false);
        self.reconcile(scheduler, None);
    }

    /// Whether another core would help: work is waiting, and no open core is free to take it.
    fn every_open_core_has_backlog(&self) -> bool {
        let (plan, now) = (self.planner.plan(), clock::now());
        let is_open = |core| plan.use_of(core) == Some(CoreUse::Open);
        let holders = self.pool.entries.iter().filter(|entry| entry.core().is_some_and(is_open));
        let open = || holders.clone().map(|entry| &**entry.worker());
        let has_queue = |worker: &WorkerShared| worker.waiting() > 0 || worker.has_mail();
        let is_stuck = |worker: &WorkerShared| {
            worker.status.activity() == Activity::Busy
                && worker.status.is_stuck(now, StuckFor::NEW_CORE)
        };
        open().next().is_none()
            || (open().any(has_queue) && open().all(|worker| has_queue(worker) || is_stuck(worker)))
    }

    fn remove_tenant(&mut self, tenant: Tenant, scheduler: &Scheduler) {
        if let Some(index) = self.pool.position(WorkerKind::Dedicated(Some(tenant))) {
            self.pool.entries[index].kind = WorkerKind::Dedicated(None);
        }
        self.planner.tenant_left(tenant);
        self.reconcile(scheduler, None);
    }
}
