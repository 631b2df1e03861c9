//! Tells the policy what has happened, and makes the runtime match its plan.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use arachne_policy::{Class, CoreUse, Load, Planner, Sample, Tenant};

use super::Embedded;
use super::crew::{Crew, Member, Post};
use super::publish::layout_of;
use crate::Error;
use crate::context::Home;
use crate::primitives::lock;
use crate::sched::{Activity, CoreControl, Scheduler, Worker, WorkerThread};
use crate::sys::clock::{self, MICROSECOND, Nanos};

/// For the fast trigger, a core that has been in one job this long is as good as backlogged.
const TIED_UP: Nanos = 20 * MICROSECOND;

pub(crate) struct Controller {
    scheduler: Arc<Scheduler>,
    state: Mutex<State>,
}

struct State {
    planner: Planner,
    source: Embedded,
    crew: Crew,
    /// The member that takes work while no core is open, if it is spare.
    refuge: usize,
    /// A backlog won no core, so none is reported again before the next sample.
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
        source: Embedded,
    ) -> Arc<Controller> {
        let state = Mutex::new(State {
            planner,
            source,
            crew: Crew::default(),
            refuge: 0,
            backlog_refused: false,
            policy_failure_logged: false,
            is_stopped: false,
            cores_gained: 0,
            cores_released: 0,
        });
        let controller = Arc::new(Controller { scheduler: Arc::clone(scheduler), state });
        scheduler.control.get_or_init(|| Arc::<Controller>::downgrade(&controller) as _);
        controller
    }

    /// Starts the workers and takes the first cores.
    pub(crate) fn start(&self) -> Result<(), Error> {
        let mut state = lock(&self.state);
        for _ in 0..state.planner.plan().max_cores() {
            state.crew.hire(&self.scheduler, Post::General).map_err(Error::os("start a worker"))?;
        }
        state.reconcile(&self.scheduler, None);
        Ok(())
    }

    fn running(&self) -> Option<MutexGuard<'_, State>> {
        Some(lock(&self.state)).filter(|state| !state.is_stopped)
    }

    /// Passes on the load of each worker, oldest first. Returns the time until the next sample.
    pub(super) fn sample(&self, now: Nanos, loads: &[Load]) -> Duration {
        let Some(mut guard) = self.running() else { return Duration::MAX };
        let state = &mut *guard;
        let mut sample = Sample::new(Duration::from_nanos(now), Vec::new(), Load::default());
        for (member, &load) in state.crew.members.iter_mut().zip(loads) {
            member.utilization = load.utilization;
            match (member.core, member.post) {
                (Some(core), _) => sample.cores.push((core, load)),
                (None, Post::General) => sample.coreless = sample.coreless + load,
                // A tenant's demand is counted by the head.
                (None, Post::Dedicated(_)) => {}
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
    pub(super) fn replace_refuge(&self, now: Nanos) {
        let Some(mut state) = self.running() else { return };
        let is_free =
            |member: &Member| member.is_spare() && !member.worker().status.is_stuck(now, TIED_UP);
        if let Some(free) = state.crew.members.iter().position(is_free) {
            state.refuge = free;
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
    fn report_backlog(&self, reporter: Option<Home>) {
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

    fn admit_tenant(&self, class: Class) -> Result<(Tenant, Home), Error> {
        let mut state = self.running().ok_or(Error::ShutDown)?;
        let plan = state.planner.plan();
        if plan.tenants().len() >= plan.max_cores() {
            return Err(Error::NoCoreAvailable(class));
        }
        let vacant = Post::Dedicated(None);
        let member = match state.crew.position(vacant) {
            Some(member) => member,
            None => {
                state.crew.hire(&self.scheduler, vacant).map_err(Error::os("start a worker"))?
            }
        };
        let tenant = state.planner.tenant_arrived(class);
        state.crew.members[member].post = Post::Dedicated(Some(tenant));
        state.reconcile(&self.scheduler, None);
        if state.crew.members[member].core.is_none() {
            state.evict(tenant, &self.scheduler);
            return Err(Error::NoCoreAvailable(class));
        }
        Ok((tenant, state.crew.members[member].worker().home()))
    }

    fn remove_tenant(&self, tenant: Tenant) {
        if let Some(mut state) = self.running() {
            state.evict(tenant, &self.scheduler);
        }
    }
}

impl State {
    /// The report may be old by now, and a burst of short jobs is often over before it arrives.
    fn every_open_core_has_backlog(&self) -> bool {
        let (plan, now) = (self.planner.plan(), clock::now());
        let open = || {
            let is_open = |core| plan.use_of(core) == Some(CoreUse::Open);
            self.crew
                .members
                .iter()
                .filter(move |m| m.core.is_some_and(is_open))
                .map(|m| m.worker())
        };
        let has_queue = |worker: &Arc<Worker>| worker.waiting() > 0 || worker.has_mail();
        let is_tied_up = |worker: &Arc<Worker>| {
            worker.status.activity() == Activity::Busy && worker.status.is_stuck(now, TIED_UP)
        };
        open().next().is_none()
            || (open().any(has_queue)
                && open().all(|worker| has_queue(worker) || is_tied_up(worker)))
    }

    fn evict(&mut self, tenant: Tenant, scheduler: &Scheduler) {
        if let Some(member) = self.crew.position(Post::Dedicated(Some(tenant))) {
            self.crew.members[member].post = Post::Dedicated(None);
        }
        self.planner.tenant_left(tenant);
        self.reconcile(scheduler, None);
    }

    /// The most cores that the program could hold now.
    fn ceiling(&self) -> usize {
        if self.is_stopped {
            0
        } else {
            self.planner.plan().max_cores().min(self.source.capacity())
        }
    }

    /// Takes and returns cores until the request is met. The policy may change its request as it
    /// hears of each, so the steps are bounded.
    fn trade_cores(&mut self) {
        for _ in 0..4 * self.planner.plan().max_cores() {
            let plan = self.planner.plan();
            let (held, due) = (plan.cores().len(), plan.requested().min(self.ceiling()));
            if held < due {
                self.cores_gained += 1;
                self.planner.core_added(self.source.free_core(plan.cores()));
            } else if let Some(core) = plan.next_to_release().filter(|_| held > due) {
                self.cores_released += 1;
                self.planner.core_removed(core);
            } else {
                return;
            }
        }
    }

    fn reconcile(&mut self, scheduler: &Scheduler, volunteer: Option<Home>) {
        self.trade_cores();
        if self.planner.has_failed() && !std::mem::replace(&mut self.policy_failure_logged, true) {
            tracing::error!("the core policy panicked, and the default policy has replaced it");
        }
        let plan = self.planner.plan();
        self.crew.assign(plan, volunteer, clock::now());
        self.crew.pin(|core| self.source.pin_for(core), &scheduler.tuning.cpus);

        // If every general worker has a core but none is open, a closed core is the last resort.
        let members = &self.crew.members;
        if !members[self.refuge].is_spare() {
            self.refuge = members.iter().position(|member| member.is_spare()).unwrap_or(0);
        }
        let room = self.ceiling().saturating_sub(plan.cores().len());
        let mut layout = layout_of(plan, &self.crew, members[self.refuge].worker().home(), room);
        layout.scout.take_if(|_| self.backlog_refused);
        (layout.cores_gained, layout.cores_released) = (self.cores_gained, self.cores_released);

        let previous = scheduler.layout();
        if layout == *previous {
            return;
        }
        scheduler.publish(layout);
        // A sleeper learns of a loss when it next wakes. One that gains may have work to steal.
        let had_core = |at: usize| previous.roles.get(at).is_some_and(|role| role.core.is_some());
        for (_, member) in
            members.iter().enumerate().filter(|(at, m)| m.core.is_some() && !had_core(*at))
        {
            member.worker().mailbox.wake();
            scheduler.wake_monitor();
        }
    }
}
