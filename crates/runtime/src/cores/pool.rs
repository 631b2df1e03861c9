//! A runtime's workers, and which core each holds.

use std::io;
use std::sync::Arc;

use arachne_policy::{CoreId, CoreUse, Plan, Tenant};

use crate::context::WorkerId;
use crate::sched::{Activity, Scheduler, WorkerShared};
use crate::sys::affinity::{CpuMask, Tid};
use crate::sys::clock::Nanos;
use crate::worker::{WorkerThread, start_worker};

/// A core changes hands only for this much more utilization, so that it does not swing.
const WORTH_A_SWAP: f64 = 0.25;

#[derive(Default)]
pub(super) struct WorkerPool {
    pub(super) members: Vec<WorkerEntry>,
}

pub(super) struct WorkerEntry {
    thread: WorkerThread,
    pub(super) post: WorkerKind,
    pub(super) core: Option<CoreId>,
    pinned_to: Option<usize>,
    /// Over the last interval.
    pub(super) utilization: f64,
    pub(super) held_since: Nanos,
    pub(super) held_before: Nanos,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum WorkerKind {
    /// Runs shared work. There are `max_cores` of these.
    General,
    /// Runs only tenants, one at a time, so that it is always empty for the next.
    Dedicated(Option<Tenant>),
}

impl WorkerEntry {
    pub(super) fn worker(&self) -> &Arc<WorkerShared> {
        &self.thread.worker
    }

    pub(super) fn is_spare(&self) -> bool {
        self.post == WorkerKind::General && self.core.is_none()
    }

    pub(super) fn tid(&self) -> Tid {
        self.thread.tid
    }

    /// How much it needs a core: by how busy it is, and among equals, by being the `volunteer`.
    pub(super) fn claim(&self, volunteer: Option<WorkerId>) -> f64 {
        let is_running = self.worker().status.activity() == Activity::Busy;
        let has_volunteered = Some(self.worker().worker_id()) == volunteer;
        self.utilization + f64::from(is_running) + 0.01 * f64::from(has_volunteered)
    }

    fn take_core(&mut self, core: CoreId, now: Nanos) {
        (self.core, self.held_since) = (Some(core), now);
    }

    fn give_up_core(&mut self, now: Nanos) {
        if self.core.take().is_some() {
            self.held_before += now.saturating_sub(self.held_since);
        }
    }
}

impl WorkerPool {
    pub(super) fn hire(
        &mut self,
        scheduler: &Arc<Scheduler>,
        post: WorkerKind,
    ) -> io::Result<usize> {
        let thread = start_worker(scheduler, self.members.len())?;
        self.members.push(WorkerEntry {
            thread,
            post,
            core: None,
            pinned_to: None,
            utilization: 0.0,
            held_since: 0,
            held_before: 0,
        });
        Ok(self.members.len() - 1)
    }

    pub(super) fn holder_of(&self, core: CoreId) -> Option<&WorkerEntry> {
        self.members.iter().find(|member| member.core == Some(core))
    }

    pub(super) fn position(&self, post: WorkerKind) -> Option<usize> {
        self.members.iter().position(|member| member.post == post)
    }

    /// Gives each core of the plan the right kind of worker. A core for shared work goes to the
    /// member that the arbiter has `chosen` for it, or else to the one with the best claim.
    pub(super) fn assign(
        &mut self,
        plan: &Plan,
        volunteer: Option<WorkerId>,
        chosen: impl Fn(CoreId) -> Option<usize>,
        now: Nanos,
    ) {
        let post_on = |core| match plan.use_of(core)? {
            CoreUse::Open | CoreUse::Closed => Some(WorkerKind::General),
            CoreUse::Seated(tenant) => Some(WorkerKind::Dedicated(Some(tenant))),
            _ => None,
        };
        for member in &mut self.members {
            if member.core.is_some_and(|core| post_on(core) != Some(member.post)) {
                member.give_up_core(now);
            }
        }
        for &core in plan.cores() {
            if self.holder_of(core).is_some() {
                continue;
            }
            let post = post_on(core);
            let members = self.members.iter_mut().enumerate().rev();
            let free =
                members.filter(|(_, member)| member.core.is_none() && Some(member.post) == post);
            let claims = free
                .map(|(at, member)| ((chosen(core) == Some(at), member.claim(volunteer)), member));
            if let Some((_, member)) =
                claims.max_by(|a, b| a.0.partial_cmp(&b.0).expect("loads are numbers"))
            {
                member.take_core(core, now);
            }
        }
    }

    /// Moves one open core from a quiet worker to a coreless one that is much busier.
    pub(super) fn rebalance(&mut self, plan: &Plan, now: Nanos) {
        let members = &mut self.members;
        let by_load =
            |&a: &usize, &b: &usize| members[a].utilization.total_cmp(&members[b].utilization);
        let is_open = |core| plan.use_of(core) == Some(CoreUse::Open);
        let holders = (0..members.len()).filter(|&at| members[at].core.is_some_and(is_open));
        let spares = (0..members.len()).filter(|&at| members[at].is_spare());
        if let (Some(quiet), Some(busy)) = (holders.min_by(by_load), spares.max_by(by_load))
            && members[busy].utilization > members[quiet].utilization + WORTH_A_SWAP
            && let Some(core) = members[quiet].core
        {
            members[quiet].give_up_core(now);
            members[busy].take_core(core, now);
        }
    }

    /// Pins and unpins from outside, so that it works on a worker that is stuck. Workers leave
    /// their CPUs before others arrive.
    pub(super) fn pin(&mut self, pin_for: impl Fn(CoreId) -> Option<usize>, shared: &CpuMask) {
        for arriving in [false, true] {
            for member in &mut self.members {
                let cpu = member.core.and_then(&pin_for);
                if cpu == member.pinned_to || cpu.is_some() != arriving {
                    continue;
                }
                member.pinned_to = cpu;
                let mask = cpu.map_or(Ok(*shared), |cpu| CpuMask::of([cpu]));
                if let Err(error) = mask.and_then(|mask| mask.apply_to(member.thread.tid)) {
                    tracing::warn!(%error, cpu, "could not set a worker's CPU affinity");
                }
            }
        }
    }

    /// Frees every worker, whoever pinned it.
    pub(super) fn unpin_all(&mut self, shared: &CpuMask) {
        for member in &mut self.members {
            member.pinned_to = None;
            let _ = shared.apply_to(member.tid());
        }
    }

    pub(super) fn dismiss(&mut self) -> Vec<WorkerThread> {
        self.members.drain(..).map(|member| member.thread).collect()
    }
}
