//! Makes the runtime match the policy's plan, as far as the source of cores allows.
//!
//! [`Controller`] has a method for each event that can change which cores the runtime holds. Each
//! takes the one lock, tells the policy of the event, and ends in [`State::reconcile`].

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, TryLockError};
use std::time::Duration;

use arachne_arbiter::Priority;
use arachne_arbiter::internal::Session;
use arachne_policy::{Class, Load, Planner, Sample, Tenant};

use super::pool::{WorkerEntry, WorkerKind};
use super::source::{ArbiterCores, Embedded};
use super::spares::NoSpare;
use super::state::State;
use crate::Error;
use crate::context::WorkerId;
use crate::ops::ambient;
use crate::sched::{Activity, Assignment, CoreControl, Layout, Scheduler, StuckFor};
use crate::sys::affinity::CpuMask;
use crate::sys::atomics::lock;
use crate::sys::clock::{self, MILLISECOND, Nanos};
use crate::worker::WorkerThread;

/// How long to wait for the arbiter's answer. On a busy machine, that is enough for it to take a
/// core from another program by force.
const ARBITER_TIMEOUT: Nanos = 500 * MILLISECOND;
/// A worker has other work to run, so it stops waiting for an arbiter that has not even acknowledged
/// a request in this time.
const ARBITER_HUNG_AFTER: Nanos = 20 * MILLISECOND;

pub(crate) struct Controller {
    scheduler: Arc<Scheduler>,
    state: Mutex<State>,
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
        state.start_workers(&self.scheduler)?;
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
        self.scheduler.settings.may_pin.store(true, Relaxed);
        state.set_cpus(CpuMask::of(session.allowed().iter()), &self.scheduler);
        let mut arbiter = ArbiterCores::new(session, priority);
        let monitor = self.scheduler.settings.threads.reference_thread();
        let enrolled = arbiter.enroll(&state.pool).and_then(|()| arbiter.enroll_monitor(monitor));
        state.change_source(enrolled.is_ok().then_some(arbiter), &self.scheduler);
        enrolled.inspect(|()| tracing::info!("using the arbiter's cores"))
    }

    pub(super) fn leave_arbiter(&self) {
        if let Some(mut state) = self.running() {
            let cpus = self.scheduler.settings.threads.cpus();
            state.arbiter.iter().for_each(|arbiter| arbiter.undo_boosts(&state.pool, &cpus));
            state.pool.unpin_all(&cpus);
            state.change_source(None, &self.scheduler);
        }
    }

    /// Locks the state, unless the controller has stopped.
    fn running(&self) -> Option<MutexGuard<'_, State>> {
        Some(lock(&self.state)).filter(|state| !state.is_stopped)
    }

    pub(super) fn is_locked(&self) -> bool {
        matches!(self.state.try_lock(), Err(TryLockError::WouldBlock))
    }

    /// Gives the policy the load of each worker, oldest first, of tokio's together, and of each class.
    /// Returns the time until it wants the next sample.
    pub(super) fn sample(
        &self,
        now: Nanos,
        loads: &[Load],
        of_tokio: Load,
        classes: Vec<(Class, f64)>,
    ) -> Duration {
        let Some(mut guard) = self.running() else { return Duration::MAX };
        let state = &mut *guard;
        let mut sample = Sample::new(Duration::from_nanos(now), Vec::new(), of_tokio);
        sample.classes = classes;
        for (entry, &load) in state.pool.entries.iter_mut().zip(loads) {
            entry.utilization = load.utilization;
            match (entry.core(), entry.kind) {
                (Some(core), _) => sample.cores.push((core, load)),
                (None, WorkerKind::General | WorkerKind::Spare) => {
                    sample.coreless = sample.coreless + load
                }
                // Each exclusive thread counts as one core, so ignore its measured load.
                (None, WorkerKind::Dedicated(_)) => {}
            }
        }
        state.forget_refusals();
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
        state.forget_refusals();
        state.planner.idle();
        state.reconcile(&self.scheduler, None);
    }

    /// Sends new work to another coreless worker, because the fallback worker is stuck and no core
    /// can be had.
    pub(super) fn replace_fallback_worker(&self, now: Nanos) {
        let Some(mut state) = self.running() else { return };
        if state.pool.entries[state.fallback_worker].assignment.stand_in.is_some() {
            return;
        }
        let is_free = |entry: &WorkerEntry| {
            entry.is_coreless() && !entry.worker().status.is_stuck(now, StuckFor::NEW_CORE)
        };
        let free = state.pool.entries.iter().position(is_free);
        if let Some(free) = free.or_else(|| state.add_general_worker(&self.scheduler)) {
            state.fallback_worker = free;
            state.reconcile(&self.scheduler, None);
        }
    }

    /// Tells the policy of a backlog that the monitor has just seen for itself.
    pub(super) fn request_core(&self) {
        if let Some(mut state) = self.running() {
            state.request_core(&self.scheduler, None);
        }
    }

    /// Has a spare stand in for a worker that is stuck.
    pub(super) fn take_over(
        &self,
        stuck: WorkerId,
        ignores_cap: bool,
        now: Nanos,
    ) -> Result<(), NoSpare> {
        let mut state = self.running().ok_or(NoSpare::Refused(Error::ShutDown))?;
        state.pool.take_over(&self.scheduler, stuck, ignores_cap, now)?;
        state.reconcile(&self.scheduler, None);
        Ok(())
    }

    /// Gives `tenant` a worker, and returns its index.
    fn find_worker<'a>(
        &'a self,
        mut state: MutexGuard<'a, State>,
        tenant: Tenant,
    ) -> Result<usize, Error> {
        let mut tried = Vec::new();
        while let Some(loan) = state.lend_worker(tenant, &tried, &self.scheduler) {
            drop(state);
            if loan.is_accepted(&self.scheduler) {
                return Ok(loan.index);
            }
            tried.push(loan.index);
            state = self.running().ok_or(Error::ShutDown)?;
            state.free_worker_of(tenant);
        }
        state.dedicate_worker(tenant, &self.scheduler)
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
        if has_unserved_backlog(&self.scheduler.layout()) {
            state.request_core(&self.scheduler, reporter);
        }
    }

    fn admit_tenant(&self, class: Class) -> Result<(Tenant, WorkerId), Error> {
        let mut state = self.running().ok_or(Error::ShutDown)?;
        let plan = state.planner.plan();
        if plan.tenants().len() >= plan.max_cores() {
            return Err(Error::NoCoreAvailable(class));
        }
        let tenant = state.planner.tenant_arrived(class);
        let index = self.find_worker(state, tenant).inspect_err(|_| self.remove_tenant(tenant))?;
        // While the arbiter hangs, the tenant starts on its own worker, and gets a core later.
        let has_answer = self.await_arbiter();
        let mut state = self.running().ok_or(Error::ShutDown)?;
        let is_enrolled = state.arbiter.as_ref().is_none_or(|arbiter| arbiter.is_enrolled(index));
        if has_answer && !(is_enrolled && state.pool.entries[index].core().is_some()) {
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

    fn await_arbiter(&self) -> bool {
        let deadline = clock::now() + ARBITER_TIMEOUT;
        while let Some(mut state) = self.running().filter(|state| state.arbiter.is_some()) {
            state.reconcile(&self.scheduler, None);
            let Some(arbiter) = state.arbiter.as_ref().filter(|it| !it.is_settled()) else { break };
            let (now, unanswered_since) = (clock::now(), arbiter.unanswered_since());
            drop(state);
            let seems_hung = unanswered_since.is_some_and(|at| now >= at + ARBITER_HUNG_AFTER);
            if seems_hung && ambient::worker_number().is_some() {
                return false;
            } else if now >= deadline {
                break;
            }
            std::thread::sleep(Duration::from_micros(20));
        }
        true
    }

    fn add_worker(&self) -> Option<WorkerId> {
        let mut state = self.running()?;
        let index = state.add_general_worker(&self.scheduler)?;
        state.reconcile(&self.scheduler, None);
        Some(state.pool.entries[index].worker().id())
    }

    fn end_takeover(&self, returned: WorkerId) {
        if let Some(mut state) = self.running() {
            state.pool.end_takeover(returned);
            state.reconcile(&self.scheduler, None);
        }
    }

    fn retire_spare(&self, spare: WorkerId) -> bool {
        let Some(mut state) = self.running() else { return false };
        let Some(index) = state.pool.retire(spare) else { return false };
        state.arbiter.iter_mut().for_each(|arbiter| arbiter.withdraw(index));
        state.reconcile(&self.scheduler, None);
        true
    }
}

/// Whether another core would help: work is waiting, and no open core that could take it is free.
fn has_unserved_backlog(layout: &Layout) -> bool {
    let now = clock::now();
    let acting = |&holder| layout.assignment(layout.assignment(holder)?.acting());
    let open = || layout.cores.iter().flatten().filter_map(acting);
    let has_queue = |it: &Assignment| {
        it.worker.waiting() > 0 || it.worker.has_mail() || it.worker.mailbox.forks.has_any()
    };
    let is_free = |it: &Assignment| {
        let status = &it.worker.status;
        let is_stuck =
            status.activity() == Activity::Busy && status.is_stuck(now, StuckFor::NEW_CORE);
        !is_stuck && !has_queue(it)
    };
    let has_helper =
        |it: &Assignment| open().any(|peer| peer.serves.covers(it.serves) && is_free(peer));
    open().next().is_none() || open().any(|it| has_queue(it) && !has_helper(it))
}
