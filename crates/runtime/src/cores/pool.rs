//! A runtime's workers, and which core each holds.

use std::ops::Range;
use std::sync::Arc;

use arachne_policy::{CoreId, CoreUse, Plan, Tenant};

use crate::Error;
use crate::context::WorkerId;
use crate::sched::{Activity, Assignment, Scheduler, WorkerShared};
use crate::sys::affinity::{CpuMask, Tid};
use crate::sys::clock::Nanos;
use crate::worker::{Role, WorkerThread};

/// A core moves to a coreless worker only if that worker's utilization is higher by this much.
/// Without a margin, the core would move back and forth between two similar workers.
const REBALANCE_MARGIN: f64 = 0.25;

pub(super) struct WorkerPool {
    /// The workers that have been started, oldest first.
    pub(super) entries: Vec<WorkerEntry>,
    /// The numbers that are kept for general workers that have yet to be started. Metrics list
    /// those workers from the start, so that a program can size a table by that list.
    reserved_numbers: Range<usize>,
    pub(super) next_number: usize,
}

pub(super) struct WorkerEntry {
    thread: WorkerThread,
    pub(super) kind: WorkerKind,
    /// Its classes and its watch stay empty here. They are filled in for each layout.
    pub(super) assignment: Assignment,
    /// It is a spare whose thread has exited, or is about to. So its kernel id must not be used.
    pub(super) is_retired: bool,
    /// The fraction of the last sample interval for which it was busy.
    pub(super) utilization: f64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum WorkerKind {
    /// Runs shared work. There are up to `max_cores` of these.
    General,
    /// Runs one tenant at a time and nothing else, so the next tenant finds no other thread on it.
    Dedicated(Option<Tenant>),
    /// Stands in for a general worker that is stuck.
    Spare,
}

impl WorkerEntry {
    pub(super) fn worker(&self) -> &Arc<WorkerShared> {
        &self.assignment.worker
    }

    pub(super) fn core(&self) -> Option<CoreId> {
        self.assignment.core
    }

    pub(super) fn tid(&self) -> Tid {
        self.thread.tid
    }

    /// Whether it is a general worker that has no core.
    pub(super) fn is_coreless(&self) -> bool {
        self.kind == WorkerKind::General && self.core().is_none()
    }

    pub(super) fn is_busy(&self) -> bool {
        self.worker().status.activity() == Activity::Busy
    }

    /// How much it needs a core. Busier workers score higher, and `preferred` wins a tie.
    pub(super) fn need(&self, preferred: Option<WorkerId>) -> f64 {
        let is_preferred = Some(self.worker().id()) == preferred;
        self.utilization + f64::from(self.is_busy()) + 0.01 * f64::from(is_preferred)
    }

    /// As [`WorkerThread::restart`].
    pub(super) fn restart(&mut self, wants_epoll: bool) -> Option<Result<(), Error>> {
        let restarted = self.thread.restart(Role::Spare { wants_epoll })?;
        (self.is_retired, self.assignment.pinned_to) = (restarted.is_err(), None);
        Some(restarted.map_err(Error::os("start a spare worker")))
    }

    fn take_core(&mut self, core: CoreId, now: Nanos) {
        (self.assignment.core, self.assignment.held_since) = (Some(core), now);
    }

    fn give_up_core(&mut self, now: Nanos) {
        if self.assignment.core.take().is_some() {
            self.assignment.held_before += now.saturating_sub(self.assignment.held_since);
        }
    }
}

impl WorkerPool {
    pub(super) fn new(max_cores: usize) -> WorkerPool {
        WorkerPool { entries: Vec::new(), reserved_numbers: 0..max_cores, next_number: max_cores }
    }

    /// It counts those that are lent to tenants.
    pub(super) fn general_workers(&self) -> usize {
        let is_general =
            |it: &&WorkerEntry| it.kind == WorkerKind::General || it.assignment.is_lent;
        self.entries.iter().filter(is_general).count()
    }

    /// Starts a worker, and returns its index.
    pub(super) fn add(
        &mut self,
        scheduler: &Arc<Scheduler>,
        kind: WorkerKind,
    ) -> Result<usize, Error> {
        let is_reserved = kind == WorkerKind::General && !self.reserved_numbers.is_empty();
        let number =
            if is_reserved { &mut self.reserved_numbers.start } else { &mut self.next_number };
        let thread = WorkerThread::start(scheduler, *number, Role::Permanent)
            .map_err(Error::os("start a worker"))?;
        *number += 1;
        Ok(self.push(thread, kind))
    }

    /// Starts a spare, of which there are `rank` already, and returns its index. Its number is above
    /// that of any other kind of worker, so that those do not depend on when a takeover happened.
    pub(super) fn add_spare(
        &mut self,
        scheduler: &Arc<Scheduler>,
        rank: usize,
        wants_epoll: bool,
    ) -> Result<usize, Error> {
        let number = 2 * scheduler.layout().max_cores + rank;
        let thread = WorkerThread::start(scheduler, number, Role::Spare { wants_epoll });
        Ok(self.push(thread.map_err(Error::os("start a spare worker"))?, WorkerKind::Spare))
    }

    fn push(&mut self, thread: WorkerThread, kind: WorkerKind) -> usize {
        let is_spare = kind == WorkerKind::Spare;
        let assignment = Assignment { is_spare, ..Assignment::empty(Arc::clone(&thread.worker)) };
        self.entries.push(WorkerEntry {
            thread,
            kind,
            assignment,
            is_retired: false,
            utilization: 0.0,
        });
        self.entries.len() - 1
    }

    pub(super) fn holder_of(&self, core: CoreId) -> Option<&WorkerEntry> {
        self.entries.iter().find(|entry| entry.core() == Some(core))
    }

    pub(super) fn position(&self, kind: WorkerKind) -> Option<usize> {
        self.entries.iter().position(|entry| entry.kind == kind)
    }

    /// Gives each core of the plan to a worker of the right kind. If several are free, it takes the
    /// one whose index `arbiters_choice` gives, or else the one with the greatest
    /// [`need`](WorkerEntry::need), or else the oldest.
    pub(super) fn assign(
        &mut self,
        plan: &Plan,
        preferred: Option<WorkerId>,
        arbiters_choice: impl Fn(CoreId) -> Option<usize>,
        now: Nanos,
    ) {
        let kind_for = |core| match plan.use_of(core)? {
            CoreUse::Open | CoreUse::Closed => Some(WorkerKind::General),
            CoreUse::Seated(tenant) => Some(WorkerKind::Dedicated(Some(tenant))),
            _ => None,
        };
        for entry in &mut self.entries {
            if entry.core().is_some_and(|core| kind_for(core) != Some(entry.kind)) {
                entry.give_up_core(now);
            }
        }
        for &core in plan.cores() {
            if self.holder_of(core).is_some() {
                continue;
            }
            let kind = kind_for(core);
            // `max_by` returns the last of equals, so the oldest worker must come last.
            let best = (self.entries.iter_mut().enumerate().rev())
                .filter(|(_, entry)| entry.core().is_none() && Some(entry.kind) == kind)
                .map(|(index, entry)| {
                    ((arbiters_choice(core) == Some(index), entry.need(preferred)), entry)
                })
                .max_by(|(a, _), (b, _)| a.partial_cmp(b).expect("loads are numbers"));
            if let Some((_, entry)) = best {
                entry.take_core(core, now);
            }
        }
    }

    /// Moves one open core from a quiet worker to a coreless one that is much busier.
    pub(super) fn rebalance(&mut self, plan: &Plan, now: Nanos) {
        let entries = &mut self.entries;
        let by_load =
            |&a: &usize, &b: &usize| entries[a].utilization.total_cmp(&entries[b].utilization);
        let is_open = |core| plan.use_of(core) == Some(CoreUse::Open);
        let holders = (0..entries.len()).filter(|&at| entries[at].core().is_some_and(is_open));
        let coreless = (0..entries.len()).filter(|&at| entries[at].is_coreless());
        if let (Some(quiet), Some(busy)) = (holders.min_by(by_load), coreless.max_by(by_load))
            && entries[busy].utilization > entries[quiet].utilization + REBALANCE_MARGIN
            && let Some(core) = entries[quiet].core()
        {
            entries[quiet].give_up_core(now);
            entries[busy].take_core(core, now);
        }
    }

    /// Pins each worker to the CPU that `pin_for` gives for its core, and lets the rest use the
    /// `shared` CPUs. The pool does this, and not each worker, because a worker may be stuck.
    pub(super) fn pin(
        &mut self,
        pin_for: impl Fn(CoreId) -> Option<usize>,
        shared: impl Fn() -> CpuMask,
    ) {
        // Unpin first, so that a core's old and new holders are never both pinned to it.
        for is_pinning in [false, true] {
            for entry in self.entries.iter_mut().filter(|entry| !entry.is_retired) {
                let cpu = entry.core().or(entry.assignment.last_borrowed).and_then(&pin_for);
                if cpu == entry.assignment.pinned_to || cpu.is_some() != is_pinning {
                    continue;
                }
                entry.assignment.pinned_to = cpu;
                let mask = cpu.map_or_else(&shared, |cpu| CpuMask::of([cpu]));
                if let Err(error) = mask.apply_to(entry.tid()) {
                    tracing::warn!(%error, cpu, "could not set a worker's CPU affinity");
                }
            }
        }
    }

    /// Unpins every worker, whether the pool or the arbiter pinned it.
    pub(super) fn unpin_all(&mut self, shared: &CpuMask) {
        for entry in self.entries.iter_mut().filter(|entry| !entry.is_retired) {
            entry.assignment.pinned_to = None;
            let _ = shared.apply_to(entry.tid());
        }
    }

    /// Empties the pool.
    pub(super) fn take_threads(&mut self) -> Vec<WorkerThread> {
        self.entries.drain(..).map(|entry| entry.thread).collect()
    }
}
