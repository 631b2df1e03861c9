//! The source of cores that is a connection to the arbiter.
//!
//! While there is a link, the daemon sets every worker's affinity. The runtime only says which
//! worker it wants on which core.

use std::collections::BTreeMap;
use std::sync::Arc;

use arachne_arbiter::internal::{Grant, Session, Slot, Watch};
use arachne_arbiter::{Error, Priority};
use arachne_policy::CoreId;

use crate::cores::pool::{WorkerEntry, WorkerKind, WorkerPool};

/// A tenant without a core is first in line for the next.
const TENANT_RANK: u32 = 1_000_000;

pub(in crate::cores) struct ArbiterCores {
    session: Arc<Session>,
    priority: Priority,
    /// For each member of the crew, in order.
    slots: Vec<Slot>,
    grants: BTreeMap<CoreId, Grant>,
    /// Given up, but the daemon is told only once the workers have been.
    surrendered: Vec<Grant>,
}

impl ArbiterCores {
    pub(in crate::cores) fn new(session: Arc<Session>, priority: Priority) -> ArbiterCores {
        ArbiterCores {
            session,
            priority,
            slots: Vec::new(),
            grants: BTreeMap::new(),
            surrendered: Vec::new(),
        }
    }

    /// Enrolls the members that are new.
    pub(in crate::cores) fn enroll(&mut self, crew: &WorkerPool) -> Result<(), Error> {
        for member in &crew.members[self.slots.len()..] {
            let (slot, wake_ups) = self.session.enroll(member.tid().number())?;
            self.slots.push(slot);
            member.worker().mailbox.also_wake_on(wake_ups)?;
        }
        Ok(())
    }

    pub(in crate::cores) fn capacity(&self) -> usize {
        self.session.grantable().len()
    }

    pub(in crate::cores) fn watch(&self, member: usize) -> Option<Watch> {
        self.slots.get(member).map(|&slot| self.session.watch(slot))
    }

    /// The member that the daemon pinned to a core when it granted it.
    pub(in crate::cores) fn chosen_for(&self, core: CoreId) -> Option<usize> {
        let holder = self.grants.get(&core)?.holder?;
        self.slots.iter().position(|&slot| slot == holder)
    }

    /// Returns the cores that have been recalled or taken, and then those that have been granted.
    pub(in crate::cores) fn read_orders(&mut self) -> (Vec<CoreId>, Vec<CoreId>) {
        let is_surrendered = |grant: &Grant| self.surrendered.iter().any(|old| old.is_same(grant));
        let live = self.session.grants().filter(|grant| !is_surrendered(grant));
        let (recalled, kept): (Vec<_>, Vec<_>) = live.partition(|grant| grant.must_release);
        self.surrendered.extend(recalled);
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
        (missing(&earlier, &self.grants), missing(&self.grants, &earlier))
    }

    pub(in crate::cores) fn surrender(&mut self, core: CoreId) {
        self.surrendered.extend(self.grants.remove(&core));
    }

    /// Tells the daemon what the runtime wants and has done, if any of that is news.
    pub(in crate::cores) fn report(
        &mut self,
        wanted: usize,
        crew: &WorkerPool,
        claim: impl Fn(&WorkerEntry) -> f64,
    ) {
        for (member, &slot) in crew.members.iter().zip(&self.slots) {
            let rank = match member.post {
                WorkerKind::General => 1 + (claim(member) * 1000.0) as u32,
                WorkerKind::Dedicated(tenant) => tenant.map_or(0, |_| TENANT_RANK),
            };
            self.session.set_rank(slot, rank);
        }
        let requests = std::array::from_fn(|level| {
            if level == usize::from(self.priority.level()) { wanted } else { 0 }
        });
        let mut is_news = self.session.set_requests(requests) || !self.surrendered.is_empty();
        self.surrendered.drain(..).for_each(|grant| self.session.release(&grant));
        for (&core, grant) in &self.grants {
            let holder =
                crew.members.iter().zip(&self.slots).find(|(member, _)| member.core == Some(core));
            is_news |= self.session.hand_over(grant, holder.map(|(_, &slot)| slot));
        }
        if is_news {
            self.session.ring();
        }
    }

    /// Whether the daemon has acted on the last report, and no core is on its way in or out.
    pub(in crate::cores) fn is_settled(&self) -> bool {
        self.session.allotment() == Some(self.grants.len())
    }
}
