//! A runtime's workers, and which core each holds.

use std::ops::Range;
use std::sync::Arc;

use arachne_policy::{CoreId, CoreUse, Plan, Tenant};
use rustc_hash::FxHashMap;

use crate::Error;
use crate::context::WorkerId;
use crate::runner::{Crew, Crews};
use crate::sched::{Activity, Assignment, Scheduler, WorkerShared};
use crate::sys::affinity::{CpuMask, Tid};
use crate::sys::atomics::lock;
use crate::sys::clock::Nanos;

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
    crews: Arc<Crews>,
}

pub(super) struct WorkerEntry {
    pub(super) kind: WorkerKind,
    /// Its classes and its watch stay empty here. They are filled in for each layout.
    pub(super) assignment: Assignment,
    /// The thread that the runtime has pinned for it, and the CPU.
    pin: Option<(Tid, usize)>,
    /// The fraction of the last sample interval for which it was busy.
    pub(super) utilization: f64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum WorkerKind {
    /// Runs shared work. There are up to `max_cores` of these.
    General,
    /// Runs one tenant at a time and nothing else, so the next tenant finds no other thread on it.
    Dedicated(Option<Tenant>),
}

impl WorkerEntry {
    pub(super) fn worker(&self) -> &Arc<WorkerShared> {
        &self.assignment.worker
    }

    pub(super) fn core(&self) -> Option<CoreId> {
        self.assignment.core
    }

    /// The thread of the runner that holds it, unless that has yet to start.
    pub(super) fn tid(&self) -> Option<Tid> {
        Some(self.worker().debug_info.tid()).filter(|&tid| tid != Tid(0))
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
    pub(super) fn new(max_cores: usize, crews: Arc<Crews>) -> WorkerPool {
        WorkerPool {
            entries: Vec::new(),
            reserved_numbers: 0..max_cores,
            next_number: max_cores,
            crews,
        }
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
        let crew = Crew::start(scheduler, *number).map_err(Error::os("start a worker"))?;
        *number += 1;
        let assignment = Assignment::empty(Arc::clone(&crew.shared));
        lock(&self.crews).push(crew);
        self.entries.push(WorkerEntry { kind, assignment, pin: None, utilization: 0.0 });
        Ok(self.entries.len() - 1)
    }

    /// The index of the worker on each core.
    pub(super) fn holders(&self) -> FxHashMap<CoreId, usize> {
        self.entries
            .iter()
            .zip(0..)
            .filter_map(|(entry, index)| Some((entry.core()?, index)))
            .collect()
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
        let holders = self.holders();
        for &core in plan.cores().iter().filter(|core| !holders.contains_key(core)) {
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

    /// Pins each worker's runner to the CPU that `pin_for` gives for its core, and lets the rest use the
    /// `shared` CPUs. The pool does this, and not each worker, because a worker may be stuck.
    pub(super) fn pin(
        &mut self,
        pin_for: impl Fn(CoreId) -> Option<usize>,
        shared: impl Fn() -> CpuMask,
    ) {
        let wanted = |entry: &WorkerEntry| entry.tid().zip(entry.core().and_then(&pin_for));
        let confine = |thread, cpus: CpuMask| {
            if let Err(error) = cpus.apply_to(thread) {
                tracing::warn!(%error, "could not set a worker's CPU affinity");
            }
        };
        // Unpin first, so that two threads are never both pinned to one core.
        for entry in &mut self.entries {
            let wanted = wanted(entry);
            if let Some((thread, _)) = entry.pin.take_if(|pin| Some(*pin) != wanted) {
                confine(thread, shared());
            }
        }
        for entry in self.entries.iter_mut().filter(|entry| entry.pin.is_none()) {
            entry.pin = wanted(entry);
            if let Some((thread, cpu)) = entry.pin {
                confine(thread, CpuMask::of([cpu]));
            }
        }
    }

    /// Unpins every worker, whether the pool or the arbiter pinned it.
    pub(super) fn unpin_all(&mut self, shared: &CpuMask) {
        for entry in &mut self.entries {
            for thread in entry.pin.take().map(|(thread, _)| thread).into_iter().chain(entry.tid())
            {
                let _ = shared.apply_to(thread);
            }
        }
    }

    pub(super) fn forget_pin_of(&mut self, exiting: Tid) {
        for entry in &mut self.entries {
            entry.pin.take_if(|(thread, _)| *thread == exiting);
        }
    }
}
