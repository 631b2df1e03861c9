//! Finding a worker for a tenant: a thread or task that has a core to itself.
//!
//! A tenant usually gets a worker that runs nothing else, ever. But a C program may keep a slot for each
//! core, and fill one from each kernel thread that it sees. So there a general worker is *lent* to the
//! tenant, if one holds no started thread:
//!
//! 1. The controller publishes a layout in which the worker is lent.
//! 2. The worker acts on that between turns. From then on it sends on any other thread that has not
//!    started. It answers whether a started one is left.
//! 3. If one is, or the worker is stuck, the controller ends the loan and tries another.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use arachne_policy::Tenant;

use super::pool::{WorkerEntry, WorkerKind};
use super::state::State;
use crate::Error;
use crate::ops::ambient;
use crate::sched::{Phase, Scheduler, WorkerShared};
use crate::sys::atomics::lock;
use crate::sys::clock::{self, MILLISECOND, NEVER, Nanos};

/// A worker that has been in one turn for this long is not lent. It allows for one that the kernel has only preempted.
const LONGEST_WAIT: Nanos = 50 * MILLISECOND;
const VACANT: WorkerKind = WorkerKind::Dedicated(None);

/// A worker that has been lent, and has yet to answer.
pub(super) struct Loan {
    pub(super) index: usize,
    worker: Arc<WorkerShared>,
    layout_version: u64,
}

impl State {
    /// Lends `tenant` a general worker whose index is not among those `tried`.
    pub(super) fn lend_worker(
        &mut self,
        tenant: Tenant,
        tried: &[usize],
        scheduler: &Arc<Scheduler>,
    ) -> Option<Loan> {
        if !may_lend(scheduler) || self.pool.position(VACANT).is_some() {
            return None;
        }
        let index = self.lendable(tried).or_else(|| self.add_general_worker(scheduler))?;
        let entry = &mut self.pool.entries[index];
        (entry.kind, entry.assignment.is_lent) = (WorkerKind::Dedicated(Some(tenant)), true);
        let worker = Arc::clone(entry.worker());
        self.reconcile(scheduler, None);
        // The version may rise with no wake-up, so it is read before the worker is woken.
        let layout_version = scheduler.layout_version();
        worker.mailbox.wake();
        Some(Loan { index, worker, layout_version })
    }

    /// One general worker must be left. Those without a core come first, and then the newest.
    fn lendable(&self, tried: &[usize]) -> Option<usize> {
        let (own, now) = (ambient::runner_number(), clock::now());
        let entries = self.pool.entries.iter().enumerate();
        let general = entries.filter(|(_, entry)| entry.kind == WorkerKind::General);
        let may_be_free = |(index, entry): &(usize, &WorkerEntry)| {
            !tried.contains(index)
                && Some(entry.worker().number) != own
                && !entry.worker().status.is_busy_for(LONGEST_WAIT, now)
        };
        general.clone().nth(1)?;
        general.filter(may_be_free).max_by_key(|(_, it)| it.is_coreless()).map(|(index, _)| index)
    }

    /// Gives `tenant` a worker that has never been a general one, and returns its index.
    pub(super) fn dedicate_worker(
        &mut self,
        tenant: Tenant,
        scheduler: &Arc<Scheduler>,
    ) -> Result<usize, Error> {
        let index =
            self.pool.position(VACANT).map_or_else(|| self.pool.add(scheduler, VACANT), Ok)?;
        self.pool.entries[index].kind = WorkerKind::Dedicated(Some(tenant));
        self.reconcile(scheduler, None);
        Ok(index)
    }

    /// Takes the tenant's worker from it. The caller must then reconcile.
    pub(super) fn free_worker_of(&mut self, tenant: Tenant) {
        if let Some(index) = self.pool.position(WorkerKind::Dedicated(Some(tenant))) {
            let entry = &mut self.pool.entries[index];
            let was_lent = std::mem::take(&mut entry.assignment.is_lent);
            entry.kind = if was_lent { WorkerKind::General } else { VACANT };
        }
    }

    pub(super) fn remove_tenant(&mut self, tenant: Tenant, scheduler: &Arc<Scheduler>) {
        self.free_worker_of(tenant);
        self.planner.tenant_left(tenant);
        self.reconcile(scheduler, None);
    }
}

impl Loan {
    /// Waits for the worker's answer. Call it without the controller's lock, which the worker may need.
    pub(super) fn is_accepted(&self, scheduler: &Scheduler) -> bool {
        while scheduler.is_in(Phase::Running) {
            let (version, has_threads) = *lock(&self.worker.answer_to_loan);
            if version >= self.layout_version {
                return !has_threads && may_lend(scheduler);
            } else if self.worker.status.is_busy_for(LONGEST_WAIT, clock::now()) {
                break;
            }
            std::thread::sleep(Duration::from_micros(20));
        }
        false
    }
}

/// With takeover, a program sees further kernel threads anyway.
fn may_lend(scheduler: &Scheduler) -> bool {
    scheduler.settings.is_for_c
        && scheduler.takeover.threshold() == NEVER
        && !scheduler.has_uncounted_work.load(SeqCst)
}
