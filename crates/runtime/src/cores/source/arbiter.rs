//! Cores granted by the arbiter.
//!
//! While the runtime is connected, the daemon sets every worker's affinity. The runtime only says
//! which worker it wants on which core. The daemon knows only threads, so when a worker passes to another runner, the runtime
//! takes the core from the old thread, enrolls the new one, and gives it the core.

use std::collections::BTreeMap;
use std::sync::Arc;

use arachne_arbiter::internal::{Grant, Session, Slot, Watch, may_schedule, unboost};
use arachne_arbiter::{Error, Priority};
use arachne_policy::CoreId;

use crate::context::WorkerId;
use crate::cores::pool::{WorkerKind, WorkerPool};
use crate::sys::affinity::{CpuMask, Tid};
use crate::sys::clock::{self, Nanos};

/// The daemon gives a new core to the worker of highest rank. A waiting tenant outranks all others.
const TENANT_RANK: u32 = 1_000_000;

pub(in crate::cores) struct ArbiterCores {
    session: Arc<Session>,
    priority: Priority,
    /// Each worker's thread, and its slot in the memory shared with the daemon, by its index in the pool.
    slots: BTreeMap<usize, (Tid, Slot)>,
    /// The threads that have lost their workers. Each leaves once the daemon has taken its core from it, since a thread that left
    /// with one would end the grant.
    leaving: Vec<(Tid, Slot)>,
    /// The runtime's own threads, if they are enrolled.
    helpers: Vec<Tid>,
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
            leaving: Vec::new(),
            helpers: Vec::new(),
            grants: BTreeMap::new(),
            released: Vec::new(),
            rung_at: None,
            is_probing: false,
        }
    }

    pub(in crate::cores) fn may_boost(&self) -> bool {
        self.session.may_boost()
    }

    /// Introduces to the daemon the workers that it does not know yet.
    pub(in crate::cores) fn enroll(&mut self, pool: &WorkerPool) -> Result<(), Error> {
        for (index, thread) in self.unenrolled(pool) {
            let (slot, wake_ups) = self.session.enroll(thread.0)?;
            self.slots.insert(index, (thread, slot));
            pool.entries[index].worker().driver.unpark_on_data(wake_ups)?;
        }
        Ok(())
    }

    /// A boosted worker would starve these threads if they shared a CPU, and then nothing could take over
    /// from it. The daemon keeps an enrolled thread that asks for no core off those that it grants.
    pub(in crate::cores) fn enroll_helpers(&mut self, helpers: &[Tid]) -> Result<(), Error> {
        if self.session.may_boost() {
            self.helpers = helpers.to_vec();
        }
        self.helpers.iter().try_for_each(|helper| self.session.enroll(helper.0).map(drop))
    }

    /// Undoes what a daemon that has gone has done to threads. Each loses its boost before its pin.
    pub(in crate::cores) fn undo_pins(&self, cpus: &CpuMask) {
        for &(thread, _) in self.slots.values().chain(&self.leaving) {
            if self.session.may_boost() && may_schedule() {
                unboost(thread.0);
            }
            let _ = cpus.apply_to(thread);
        }
        self.helpers.iter().for_each(|&helper| _ = cpus.apply_to(helper));
    }

    /// The workers that the daemon does not know, by index, and their threads. One that is back on a thread that has yet to
    /// leave must wait for that.
    fn unenrolled(&self, pool: &WorkerPool) -> Vec<(usize, Tid)> {
        let threads =
            pool.entries.iter().enumerate().filter_map(|(at, entry)| Some((at, entry.tid()?)));
        let is_leaving = |thread| self.leaving.iter().any(|&(leaving, _)| leaving == thread);
        threads.filter(|&(at, thread)| !self.is_enrolled(at) && !is_leaving(thread)).collect()
    }

    /// Ends the enrolment of a thread that is about to exit.
    pub(in crate::cores) fn withdraw(&mut self, exiting: Tid) {
        for (thread, slot) in self.slots.values().chain(&self.leaving).copied() {
            if thread == exiting {
                self.session.leave(slot);
            }
        }
        self.slots.retain(|_, &mut (thread, _)| thread != exiting);
        self.leaving.retain(|&(thread, _)| thread != exiting);
    }

    pub(in crate::cores) fn capacity(&self) -> usize {
        self.session.grantable().len()
    }

    pub(in crate::cores) fn watch(&self, index: usize) -> Option<Watch> {
        self.slots.get(&index).map(|&(_, slot)| self.session.watch(slot))
    }

    /// The index of the worker that the daemon pinned to `core` when it granted it.
    pub(in crate::cores) fn chosen_for(&self, core: CoreId) -> Option<usize> {
        let holder = self.grants.get(&core)?.holder?;
        self.slots.iter().find(|&(_, &(_, slot))| slot == holder).map(|(&index, _)| index)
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
        for (&index, &(_, slot)) in &self.slots {
            let entry = &pool.entries[index];
            let rank = match entry.kind {
                WorkerKind::General => 1 + (entry.need(preferred) * 1000.0) as u32,
                WorkerKind::Dedicated(tenant) => tenant.map_or(0, |_| TENANT_RANK),
            };
            self.session.set_rank(slot, rank);
        }
        let requests = std::array::from_fn(|level| {
            if level == usize::from(self.priority.level()) { wanted } else { 0 }
        });
        let mut has_changed = self.session.set_requests(requests) || !self.released.is_empty();
        self.released.drain(..).for_each(|grant| self.session.release(&grant));
        let holders = pool.holders();
        for (core, grant) in &self.grants {
            let holder = holders.get(core).and_then(|index| self.slots.get(index));
            has_changed |= self.session.hand_over(grant, holder.map(|&(_, slot)| slot));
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

    fn is_enrolled(&self, index: usize) -> bool {
        self.slots.contains_key(&index)
    }

    /// Has the daemon know the thread of each worker, and no other, over several calls. Enrolling waits for the daemon's reply,
    /// so it is done only just after the daemon has shown that it is answering.
    pub(in crate::cores) fn follow_threads(&mut self, pool: &WorkerPool) {
        if self.is_probing && self.unanswered_since().is_none() {
            self.is_probing = false;
            let has_core = |slot| self.session.grants().any(|grant| grant.holder == Some(slot));
            self.leaving.retain(|&(_, slot)| has_core(slot) || !self.session.leave(slot));
            match self.enroll(pool) {
                Ok(()) => self.ring(),
                Err(error) => return tracing::warn!(%error, "could not enroll a worker"),
            }
        }
        self.slots.retain(|&index, &mut (thread, slot)| {
            let has_worker = pool.entries[index].tid() == Some(thread);
            if !has_worker {
                self.session.set_rank(slot, 0);
                self.leaving.push((thread, slot));
            }
            has_worker
        });
        if !self.is_probing && (!self.leaving.is_empty() || !self.unenrolled(pool).is_empty()) {
            self.is_probing = true;
            self.ring();
        }
    }

    pub(in crate::cores) fn is_changing_threads(&self) -> bool {
        self.is_probing
    }

    /// Whether the daemon has acted on the last report, and no core is on its way in or out.
    pub(in crate::cores) fn is_settled(&self) -> bool {
        !self.is_probing && self.session.allotment() == Some(self.grants.len())
    }
}
