//! Cores granted by the arbiter.
//!
//! While the runtime is connected, the daemon sets every worker's affinity. The runtime only says
//! which worker it wants on which core.

use std::collections::BTreeMap;
use std::sync::Arc;

use arachne_arbiter::internal::{Grant, Session, Slot, Watch, unboost};
use arachne_arbiter::{Error, Priority};
use arachne_policy::CoreId;

use crate::context::WorkerId;
use crate::cores::pool::{WorkerEntry, WorkerKind, WorkerPool};
use crate::sched::Assignment;
use crate::sys::affinity::{CpuMask, Tid};
use crate::sys::clock::{self, Nanos};

/// The daemon gives a new core to the worker of highest rank. A waiting tenant outranks all others.
const TENANT_RANK: u32 = 1_000_000;

pub(in crate::cores) struct ArbiterCores {
    session: Arc<Session>,
    priority: Priority,
    /// Each worker's slot in the memory shared with the daemon, by its index in the pool.
    slots: BTreeMap<usize, Slot>,
    /// The monitor, if it is enrolled.
    monitor: Option<Tid>,
    grants: BTreeMap<CoreId, Grant>,
    /// Cores that the runtime has given up. The daemon hears of them in the next report, which
    /// comes after the workers have a layout without them.
    released: Vec<Grant>,
    /// When the daemon was rung, if it has not acknowledged that.
    rung_at: Option<Nanos>,
    /// It has been rung to see whether it is well enough to enroll new workers.
    is_probing: bool,
}

/// What the daemon has done since the runtime last looked.
pub(in crate::cores) struct Changes {
    /// Recalled, or taken by force.
    pub(in crate::cores) lost: Vec<CoreId>,
    pub(in crate::cores) granted: Vec<CoreId>,
}

impl ArbiterCores {
    pub(in crate::cores) fn new(session: Arc<Session>, priority: Priority) -> ArbiterCores {
        ArbiterCores {
            session,
            priority,
            slots: BTreeMap::new(),
            monitor: None,
            grants: BTreeMap::new(),
            released: Vec::new(),
            rung_at: None,
            is_probing: false,
        }
    }

    /// Introduces to the daemon the workers that it does not know yet.
    pub(in crate::cores) fn enroll(&mut self, pool: &WorkerPool) -> Result<(), Error> {
        for index in self.unenrolled(pool) {
            let entry = &pool.entries[index];
            let (slot, wake_ups) = self.session.enroll(entry.tid().0)?;
            self.slots.insert(index, slot);
            entry.worker().driver.unpark_on_data(wake_ups)?;
        }
        Ok(())
    }

    /// A boosted worker would starve the monitor if they shared a CPU, and then nothing could take over
    /// from it. The daemon keeps an enrolled thread that asks for no core off those that it grants.
    pub(in crate::cores) fn enroll_monitor(&mut self, monitor: Option<Tid>) -> Result<(), Error> {
        self.monitor = monitor.filter(|_| self.session.may_boost());
        self.monitor.iter().try_for_each(|monitor| self.session.enroll(monitor.0).map(drop))
    }

    /// Call it when the daemon has gone, before any worker is unpinned.
    pub(in crate::cores) fn undo_boosts(&self, pool: &WorkerPool, cpus: &CpuMask) {
        let workers = self.slots.keys().filter(|_| self.session.may_boost());
        workers.for_each(|&index| unboost(pool.entries[index].tid().0));
        self.monitor.inspect(|&monitor| _ = cpus.apply_to(monitor));
    }

    /// A spare that has no epoll set could not hear the daemon, so it is left out.
    fn unenrolled(&self, pool: &WorkerPool) -> Vec<usize> {
        let can_enroll =
            |entry: &WorkerEntry| !entry.is_retired && entry.worker().driver.poller().is_some();
        (0..pool.entries.len())
            .filter(|&at| !self.is_enrolled(at) && can_enroll(&pool.entries[at]))
            .collect()
    }

    /// Ends the enrolment of a spare that is retiring.
    pub(in crate::cores) fn withdraw(&mut self, index: usize) {
        self.slots.remove(&index).inspect(|&slot| _ = self.session.leave(slot));
    }

    pub(in crate::cores) fn capacity(&self) -> usize {
        self.session.grantable().len()
    }

    pub(in crate::cores) fn watch(&self, index: usize) -> Option<Watch> {
        self.slots.get(&index).map(|&slot| self.session.watch(slot))
    }

    /// The index of the worker that the daemon pinned to `core` when it granted it.
    pub(in crate::cores) fn chosen_for(&self, core: CoreId) -> Option<usize> {
        let holder = self.grants.get(&core)?.holder?;
        self.slots.iter().find(|&(_, &slot)| slot == holder).map(|(&index, _)| index)
    }

    pub(in crate::cores) fn read_changes(&mut self) -> Changes {
        let is_released = |grant: &Grant| self.released.iter().any(|old| old.is_same(grant));
        let live = self.session.grants().filter(|grant| !is_released(grant));
        let (recalled, kept): (Vec<_>, Vec<_>) = live.partition(|grant| grant.must_release);
        self.released.extend(recalled);
        let kept = kept.into_iter().map(|grant| (CoreId::new(grant.cpu), grant)).collect();
        let earlier = std::mem::replace(&mut self.grants, kept);
        let missing = |from: &BTreeMap<CoreId, Grant>, other: &BTreeMap<CoreId, Grant>| {
            let is_in_other =
                |core, grant| other.get(core).is_some_and(|found| found.is_same(grant));
            from.iter()
                .filter(|(core, grant)| !is_in_other(*core, grant))
                .map(|(&core, _)| core)
                .collect()
        };
        Changes { lost: missing(&earlier, &self.grants), granted: missing(&self.grants, &earlier) }
    }

    pub(in crate::cores) fn release(&mut self, core: CoreId) {
        self.released.extend(self.grants.remove(&core));
    }

    /// Tells the daemon how many cores the runtime wants, which it has released, and which worker is
    /// on each. It wakes the daemon only if one of those has changed.
    pub(in crate::cores) fn report(
        &mut self,
        wanted: usize,
        pool: &WorkerPool,
        preferred: Option<WorkerId>,
    ) {
        for (&index, &slot) in &self.slots {
            let entry = &pool.entries[index];
            let rank = match entry.kind {
                WorkerKind::General => 1 + (entry.need(preferred) * 1000.0) as u32,
                WorkerKind::Dedicated(tenant) => tenant.map_or(0, |_| TENANT_RANK),
                WorkerKind::Spare => 0,
            };
            self.session.set_rank(slot, rank);
        }
        let requests = std::array::from_fn(|level| {
            if level == usize::from(self.priority.level()) { wanted } else { 0 }
        });
        let mut has_changed = self.session.set_requests(requests) || !self.released.is_empty();
        self.released.drain(..).for_each(|grant| self.session.release(&grant));
        for (&core, grant) in &self.grants {
            // A stand-in gets the core, if the daemon knows it.
            let slot_of = |uses: &dyn Fn(&Assignment) -> Option<CoreId>| {
                let index =
                    pool.entries.iter().position(|it| uses(&it.assignment) == Some(core))?;
                self.slots.get(&index).copied()
            };
            let holder = slot_of(&|it| it.borrowed_core).or_else(|| slot_of(&|it| it.core));
            has_changed |= self.session.hand_over(grant, holder);
        }
        if has_changed {
            self.ring();
        }
    }

    fn ring(&mut self) {
        self.rung_at = self.unanswered_since().or_else(|| Some(clock::now()));
        self.session.ring();
    }

    /// Since when the daemon has owed an acknowledgement.
    pub(in crate::cores) fn unanswered_since(&self) -> Option<Nanos> {
        self.rung_at.filter(|_| self.session.allotment().is_none())
    }

    pub(in crate::cores) fn is_enrolled(&self, index: usize) -> bool {
        self.slots.contains_key(&index)
    }

    /// As [`enroll`](Self::enroll), over several calls. Enrolling waits for the daemon's reply, so it
    /// is done only just after the daemon has shown that it is answering.
    pub(in crate::cores) fn enroll_when_responsive(&mut self, pool: &WorkerPool) {
        if self.unenrolled(pool).is_empty() {
            return;
        }
        if !std::mem::replace(&mut self.is_probing, true) {
            self.ring();
        } else if self.unanswered_since().is_none() {
            self.is_probing = false;
            match self.enroll(pool) {
                Ok(()) => self.ring(),
                Err(error) => tracing::warn!(%error, "could not enroll a worker"),
            }
        }
    }

    /// Whether the daemon has acted on the last report, and no core is on its way in or out.
    pub(in crate::cores) fn is_settled(&self) -> bool {
        !self.is_probing && self.session.allotment() == Some(self.grants.len())
    }
}
