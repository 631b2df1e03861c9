//! Makes the runtime match the policy's plan, as far as the source of cores allows.

use std::sync::Arc;

use arachne_policy::{CoreId, CoreUse, Planner, Tenant};

use super::Embedded;
use super::pool::{WorkerKind, WorkerPool};
use super::publish::layout_of;
use super::source::arbiter::ArbiterCores;
use crate::context::WorkerId;
use crate::sched::{Activity, Scheduler, WorkerShared};
use crate::sys::clock::{self, MICROSECOND, Nanos};

/// For the fast trigger, a core that has been in one job this long is as good as backlogged.
pub(super) const TIED_UP: Nanos = 20 * MICROSECOND;

pub(super) struct State {
    pub(super) planner: Planner,
    pub(super) source: Embedded,
    /// While there is one, it is the source instead.
    pub(super) link: Option<ArbiterCores>,
    pub(super) crew: WorkerPool,
    /// The member that takes work while no core is open, if it is spare.
    pub(super) fallback_worker: usize,
    /// A backlog won no core, so none is reported again before the next sample.
    pub(super) backlog_refused: bool,
    policy_failure_logged: bool,
    pub(super) is_stopped: bool,
    pub(super) cores_gained: u64,
    cores_released: u64,
}

impl State {
    pub(super) fn new(planner: Planner, source: Embedded) -> State {
        State {
            planner,
            source,
            link: None,
            crew: WorkerPool::default(),
            fallback_worker: 0,
            backlog_refused: false,
            policy_failure_logged: false,
            is_stopped: false,
            cores_gained: 0,
            cores_released: 0,
        }
    }

    /// Gives up every core of the present source, and carries on with the other.
    pub(super) fn change_source(&mut self, link: Option<ArbiterCores>, scheduler: &Scheduler) {
        for core in self.planner.plan().cores().to_vec() {
            self.lose(core);
        }
        self.crew.assign(self.planner.plan(), None, |_| None, clock::now());
        (self.link, self.backlog_refused) = (link, false);
        self.reconcile(scheduler, None);
    }

    fn gain(&mut self, core: CoreId) {
        (self.cores_gained, self.backlog_refused) = (self.cores_gained + 1, false);
        self.planner.core_added(core);
    }

    fn lose(&mut self, core: CoreId) {
        self.cores_released += 1;
        self.planner.core_removed(core);
    }

    /// The report may be old by now, and a burst of short jobs is often over before it arrives.
    pub(super) fn every_open_core_has_backlog(&self) -> bool {
        let (plan, now) = (self.planner.plan(), clock::now());
        let open = || {
            let is_open = |core| plan.use_of(core) == Some(CoreUse::Open);
            self.crew
                .members
                .iter()
                .filter(move |m| m.core.is_some_and(is_open))
                .map(|m| m.worker())
        };
        let has_queue = |worker: &Arc<WorkerShared>| worker.waiting() > 0 || worker.has_mail();
        let is_tied_up = |worker: &Arc<WorkerShared>| {
            worker.status.activity() == Activity::Busy && worker.status.is_stuck(now, TIED_UP)
        };
        open().next().is_none()
            || (open().any(has_queue)
                && open().all(|worker| has_queue(worker) || is_tied_up(worker)))
    }

    pub(super) fn evict(&mut self, tenant: Tenant, scheduler: &Scheduler) {
        if let Some(member) = self.crew.position(WorkerKind::Dedicated(Some(tenant))) {
            self.crew.members[member].post = WorkerKind::Dedicated(None);
        }
        self.planner.tenant_left(tenant);
        self.reconcile(scheduler, None);
    }

    /// The most cores that the program could hold now.
    fn ceiling(&self) -> usize {
        let grantable = self
            .link
            .as_ref()
            .map_or(usize::MAX, ArbiterCores::capacity)
            .min(self.source.capacity());
        if self.is_stopped { 0 } else { self.planner.plan().max_cores().min(grantable) }
    }

    /// Takes and returns cores until the request is met. The policy may change its request as it
    /// hears of each, so the steps are bounded.
    pub(super) fn trade_cores(&mut self) {
        if let Some((lost, granted)) = self.link.as_mut().map(ArbiterCores::read_orders) {
            lost.into_iter().for_each(|core| self.lose(core));
            granted.into_iter().for_each(|core| self.gain(core));
        }
        for _ in 0..4 * self.planner.plan().max_cores() {
            let plan = self.planner.plan();
            let (held, due) = (plan.cores().len(), plan.requested().min(self.ceiling()));
            if held < due && self.link.is_none() {
                self.gain(self.source.free_core(plan));
            } else if let Some(core) = plan.next_to_release().filter(|_| held > due) {
                self.link.iter_mut().for_each(|link| link.surrender(core));
                self.lose(core);
            } else {
                return;
            }
        }
    }

    pub(super) fn reconcile(&mut self, scheduler: &Scheduler, volunteer: Option<WorkerId>) {
        self.trade_cores();
        if self.planner.has_failed() && !std::mem::replace(&mut self.policy_failure_logged, true) {
            tracing::error!("the core policy panicked, and the default policy has replaced it");
        }
        let plan = self.planner.plan();
        self.crew.assign(
            plan,
            volunteer,
            |core| self.link.as_ref()?.chosen_for(core),
            clock::now(),
        );
        let wanted = plan.requested().min(self.ceiling());
        if self.link.is_none() {
            self.crew.pin(|core| self.source.pin_for(core), &scheduler.settings.cpus.process);
        }
        self.publish(scheduler);
        if let Some(link) = &mut self.link {
            link.report(wanted, &self.crew, |member| member.claim(volunteer));
        }
    }

    fn publish(&mut self, scheduler: &Scheduler) {
        let plan = self.planner.plan();
        // If every general worker has a core but none is open, a closed core is the last resort.
        let members = &self.crew.members;
        if !members[self.fallback_worker].is_spare() {
            self.fallback_worker = members.iter().position(|member| member.is_spare()).unwrap_or(0);
        }
        let room = self.ceiling().saturating_sub(plan.cores().len());
        let mut layout =
            layout_of(plan, &self.crew, members[self.fallback_worker].worker().worker_id(), room);
        if let Some(link) = &self.link {
            layout.has_arbiter = true;
            layout
                .assignments
                .iter_mut()
                .enumerate()
                .for_each(|(member, assignment)| assignment.watch = link.watch(member));
        }
        layout.core_requester.take_if(|_| self.backlog_refused);
        (layout.cores_gained, layout.cores_released) = (self.cores_gained, self.cores_released);

        let previous = scheduler.layout();
        if layout == *previous {
            return;
        }
        scheduler.publish(layout);
        // A sleeper learns of a loss when it next wakes. One that gains may have work to steal.
        let had_core = |at: usize| {
            previous.assignments.get(at).is_some_and(|assignment| assignment.core.is_some())
        };
        for (_, member) in
            members.iter().enumerate().filter(|(at, m)| m.core.is_some() && !had_core(*at))
        {
            member.worker().mailbox.wake();
            scheduler.wake_monitor();
        }
    }
}
