//! Lending a stuck worker's place to a spare, and taking it back.
//!
//! The worker keeps its core, and with it the work that is sent to that core by name. Only the routes
//! change: they name its *stand-in* instead, until its turn ends.

use std::fmt;
use std::sync::Arc;

use super::pool::{WorkerEntry, WorkerKind, WorkerPool};
use crate::Error;
use crate::context::WorkerId;
use crate::sched::{Scheduler, StuckFor};
use crate::sys::clock::Nanos;

const MAX_SPARES: usize = 256;
/// A C server that has only just left pthreads may keep a thread blocked in the kernel for each connection.
const MAX_SPARES_FOR_PTHREADS_CODE: usize = 4096;
/// An epoll set takes three descriptors. Later spares have none, and leave their sockets to the
/// fallback driver.
const SPARES_WITH_EPOLL: usize = 32;

/// Why there is no spare to take over.
pub(super) enum NoSpare {
    AtCap(usize),
    /// As many long jobs are computing as the cores can usefully share.
    TooManyComputing(usize),
    Refused(Error),
}

impl fmt::Display for NoSpare {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            NoSpare::AtCap(cap) => write!(f, "the limit of {cap} spare workers is reached"),
            NoSpare::TooManyComputing(limit) => {
                write!(f, "the limit of {limit} long jobs that compute is reached")
            }
            NoSpare::Refused(error) => error.fmt(f),
        }
    }
}

impl WorkerPool {
    /// Gives the place of `stuck` to a spare. That place may be its own, or one that it is filling as a
    /// stand-in.
    pub(super) fn take_over(
        &mut self,
        scheduler: &Arc<Scheduler>,
        stuck: WorkerId,
        ignores_cap: bool,
        now: Nanos,
    ) -> Result<(), NoSpare> {
        let fills = |entry: &WorkerEntry| {
            entry.kind == WorkerKind::General && entry.assignment.acting() == stuck
        };
        let Some(owner) = self.entries.iter().position(fills) else { return Ok(()) };
        let spare = self.find_spare(scheduler, ignores_cap, now)?;
        self.entries[owner].assignment.stand_in = Some(self.entries[spare].worker().id());
        Ok(())
    }

    pub(super) fn end_takeover(&mut self, returned: WorkerId) {
        self.entry_mut(returned).into_iter().for_each(|entry| entry.assignment.stand_in = None);
    }

    fn is_standing_in(&self, spare: WorkerId) -> bool {
        self.entries.iter().any(|entry| entry.assignment.stand_in == Some(spare))
    }

    /// The index of a spare that is free. It is started if need be.
    fn find_spare(
        &mut self,
        scheduler: &Arc<Scheduler>,
        ignores_cap: bool,
        now: Nanos,
    ) -> Result<usize, NoSpare> {
        let spares: Vec<usize> = (0..self.entries.len())
            .filter(|&at| self.entries[at].kind == WorkerKind::Spare)
            .collect();
        let running = || spares.iter().copied().filter(|&at| !self.entries[at].is_retired);
        let is_free = |&at: &usize| {
            let worker = self.entries[at].worker();
            !worker.status.is_stuck(now, StuckFor::STEALING) && !self.is_standing_in(worker.id())
        };
        let is_pthreads_code =
            scheduler.settings.is_for_c && !scheduler.settings.thread_kind.is_light();
        let cap = if is_pthreads_code { MAX_SPARES_FOR_PTHREADS_CODE } else { MAX_SPARES };
        if let Some(free) = running().find(is_free) {
            return Ok(free);
        } else if running().count() >= cap && !ignores_cap {
            return Err(NoSpare::AtCap(cap));
        }
        for (rank, &at) in spares.iter().enumerate() {
            if self.entries[at].is_retired
                && let Some(restarted) = self.entries[at].restart(rank < SPARES_WITH_EPOLL)
            {
                return restarted.map(|()| at).map_err(NoSpare::Refused);
            }
        }
        self.add_spare(scheduler, spares.len(), spares.len() < SPARES_WITH_EPOLL)
            .map_err(NoSpare::Refused)
    }

    /// Lets an idle spare's thread exit, unless it is a stand-in. Returns its index if so.
    pub(super) fn retire(&mut self, spare: WorkerId) -> Option<usize> {
        let index = self.entries.iter().position(|entry| entry.worker().id() == spare)?;
        let may_retire = !self.is_standing_in(spare);
        self.entries[index].is_retired = may_retire;
        may_retire.then_some(index)
    }

    /// Ends the takeovers of workers that no longer have a place, and tells each stand-in its core. A former
    /// stand-in stays on its core, unless there is an arbiter, which has one thread at a time on each.
    pub(super) fn update_stand_ins(&mut self, fallback_worker: usize, has_arbiter: bool) {
        let general = self.entries.iter().filter(|entry| entry.kind == WorkerKind::General);
        let shared_cores: Vec<_> = general.filter_map(WorkerEntry::core).collect();
        let mut lent = Vec::new();
        for (index, WorkerEntry { assignment, .. }) in self.entries.iter_mut().enumerate() {
            assignment.stand_in.take_if(|_| assignment.core.is_none() && index != fallback_worker);
            assignment.borrowed_core = None;
            assignment.last_borrowed.take_if(|core| has_arbiter || !shared_cores.contains(core));
            lent.extend(assignment.stand_in.map(|spare| (spare, assignment.core)));
        }
        for (spare, core) in lent {
            let entry = self.entry_mut(spare).expect("a stand-in is in the pool");
            (entry.assignment.borrowed_core, entry.assignment.last_borrowed) = (core, core);
        }
    }

    fn entry_mut(&mut self, worker: WorkerId) -> Option<&mut WorkerEntry> {
        self.entries.iter_mut().find(|entry| entry.worker().id() == worker)
    }
}
