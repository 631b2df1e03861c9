//! The events that can change which cores a runtime holds. One lock puts them in order.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use arachne_arbiter::Priority;
use arachne_arbiter::internal::Session;
use arachne_policy::{Class, Load, Planner, Sample, Tenant};

use super::Embedded;
use super::pool::{WorkerEntry, WorkerKind};
use super::source::arbiter::ArbiterCores;
use super::state::{State, TIED_UP};
use crate::Error;
use crate::context::WorkerId;
use crate::sched::{Activity, CoreControl, Scheduler};
use crate::sys::atomics::lock;
use crate::sys::clock::{self, MILLISECOND, Nanos};
use crate::worker::WorkerThread;

/// Long enough for a core to be taken from another program by force, on a busy machine.
const ARBITER_PATIENCE: Nanos = 500 * MILLISECOND;

pub(crate) struct Controller {
    scheduler: Arc<Scheduler>,
    state: Mutex<State>,
}

impl Controller {
    pub(crate) fn new(
        scheduler: &Arc<Scheduler>,
        planner: Planner,
        source: Embedded,
    ) -> Arc<Controller> {
        let state = Mutex::new(State::new(planner, source));
        let controller = Arc::new(Controller { scheduler: Arc::clone(scheduler), state });
        scheduler.control.get_or_init(|| Arc::<Controller>::downgrade(&controller) as _);
        controller
    }

    /// Starts the workers and takes the first cores.
    pub(crate) fn start(&self) -> Result<(), Error> {
        let mut state = lock(&self.state);
        for _ in 0..state.planner.plan().max_cores() {
            state
                .crew
                .hire(&self.scheduler, WorkerKind::General)
                .map_err(Error::os("start a worker"))?;
        }
        state.reconcile(&self.scheduler, None);
        Ok(())
    }

    /// Hands the workers to the arbiter. If that fails, they stay with the embedded source.
    pub(crate) fn join_arbiter(
        &self,
        session: Arc<Session>,
        priority: Priority,
    ) -> Result<(), arachne_arbiter::Error> {
        let Some(mut state) = self.running() else { return Ok(()) };
        let mut link = ArbiterCores::new(session, priority);
        state.crew.unpin_all(&self.scheduler.settings.cpus.process);
        let enrolled = link.enroll(&state.crew);
        state.change_source(enrolled.is_ok().then_some(link), &self.scheduler);
        enrolled
    }

    pub(super) fn leave_arbiter(&self) {
        if let Some(mut state) = self.running() {
            state.crew.unpin_all(&self.scheduler.settings.cpus.process);
            state.change_source(None, &self.scheduler);
        }
    }

    fn running(&self) -> Option<MutexGuard<'_, State>> {
        Some(lock(&self.state)).filter(|state| !state.is_stopped)
    }

    /// Passes on the load of each worker, oldest first. Returns the time until the next sample.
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
        for (member, &load) in state.crew.members.iter_mut().zip(loads) {
            member.utilization = load.utilization;
            match (member.core, member.post) {
                (Some(core), _) => sample.cores.push((core, load)),
                (None, WorkerKind::General) => sample.coreless = sample.coreless + load,
                // A tenant's demand is counted by the head.
                (None, WorkerKind::Dedicated(_)) => {}
            }
        }
        state.backlog_refused = false;
        state.source.refresh(now);
        state.planner.sample(&sample);
        state.crew.rebalance(state.planner.plan(), now);
        state.reconcile(&self.scheduler, None);
        state.planner.interval()
    }

    pub(super) fn interval(&self) -> Duration {
        lock(&self.state).planner.interval()
    }

    pub(super) fn report_idle(&self) {
        let Some(mut state) = self.running() else { return };
        // A worker that has just woken may have been given a core since the monitor looked.
        if state.crew.members.iter().any(|m| m.worker().status.activity() == Activity::Busy) {
            return;
        }
        state.crew.members.iter_mut().for_each(|member| member.utilization = 0.0);
        state.backlog_refused = false;
        state.planner.idle();
        state.reconcile(&self.scheduler, None);
    }

    /// The refuge is stuck and no core can be had, so another spare worker takes its place.
    pub(super) fn replace_fallback_worker(&self, now: Nanos) {
        let Some(mut state) = self.running() else { return };
        let is_free = |member: &WorkerEntry| {
            member.is_spare() && !member.worker().status.is_stuck(now, TIED_UP)
        };
        if let Some(free) = state.crew.members.iter().position(is_free) {
            state.fallback_worker = free;
            state.reconcile(&self.scheduler, None);
        }
    }

    /// Gives back every core, and returns the workers' threads. Call it before they can exit, as
    /// their ids must not be used afterwards.
    pub(crate) fn stop(&self) -> Vec<WorkerThread> {
        let Some(mut state) = self.running() else { return Vec::new() };
        state.is_stopped = true;
        if !state.crew.members.is_empty() {
            state.reconcile(&self.scheduler, None);
        }
        state.crew.dismiss()
    }
}

impl CoreControl for Controller {
    fn report_backlog(&self, reporter: Option<WorkerId>) {
        let Some(mut state) = self.running() else { return };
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
        let member = match state.crew.position(vacant) {
            Some(member) => member,
            None => {
                state.crew.hire(&self.scheduler, vacant).map_err(Error::os("start a worker"))?
            }
        };
        let State { link, crew, .. } = &mut *state;
        if let Some(Err(error)) = link.as_mut().map(|link| link.enroll(crew)) {
            tracing::warn!(%error, "could not enroll a worker");
            return Err(Error::NoCoreAvailable(class));
        }
        let tenant = state.planner.tenant_arrived(class);
        state.crew.members[member].post = WorkerKind::Dedicated(Some(tenant));
        state.reconcile(&self.scheduler, None);
        drop(state);
        self.await_arbiter();
        let mut state = self.running().ok_or(Error::ShutDown)?;
        if state.crew.members[member].core.is_none() {
            state.evict(tenant, &self.scheduler);
            return Err(Error::NoCoreAvailable(class));
        }
        Ok((tenant, state.crew.members[member].worker().worker_id()))
    }

    fn hear_arbiter(&self) {
        if let Some(mut state) = self.running() {
            state.reconcile(&self.scheduler, None);
        }
    }

    fn await_arbiter(&self) {
        let deadline = clock::now() + ARBITER_PATIENCE;
        while let Some(mut state) = self.running().filter(|state| state.link.is_some()) {
            state.reconcile(&self.scheduler, None);
            if state.link.as_ref().is_none_or(ArbiterCores::is_settled) || clock::now() >= deadline
            {
                return;
            }
            drop(state);
            std::thread::sleep(Duration::from_micros(20));
        }
    }

    fn remove_tenant(&self, tenant: Tenant) {
        if let Some(mut state) = self.running() {
            state.evict(tenant, &self.scheduler);
        }
    }
}
