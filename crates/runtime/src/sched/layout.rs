//! The policy's plan, in terms of workers. It is immutable, so a spawn reads it without a lock.

use std::sync::Arc;

use arachne_arbiter::internal::Watch;
use arachne_policy::{Class, CoreId};

use super::WorkerShared;
use crate::context::WorkerId;
use crate::sys::clock::Nanos;

#[derive(Default, PartialEq)]
pub(crate) struct Layout {
    /// Every worker, oldest first.
    pub(crate) assignments: Vec<Assignment>,
    /// For each core held, oldest first: its worker, if it is open.
    pub(crate) cores: Vec<Option<WorkerId>>,
    /// By class number. `None` for a class that is unknown or dedicated.
    pub(crate) routes: Vec<Option<Route>>,
    pub(crate) dedicated: ClassSet,
    pub(crate) low_priority: ClassSet,
    /// The coreless worker to wake for a backlog, if that could win the program a core.
    pub(crate) core_requester: Option<WorkerId>,
    /// By CPU number: its NUMA node.
    pub(crate) nodes: Vec<usize>,
    pub(crate) max_cores: usize,
    pub(crate) has_arbiter: bool,
    pub(crate) cores_gained: u64,
    pub(crate) cores_released: u64,
}

#[derive(Clone, PartialEq)]
pub(crate) struct Assignment {
    pub(crate) worker: Arc<WorkerShared>,
    pub(crate) core: Option<CoreId>,
    /// The classes whose movable work belongs here.
    pub(crate) serves: ClassSet,
    /// Where the arbiter, if there is one, says that it has orders for this worker's core.
    pub(crate) watch: Option<Watch>,
    /// When it got its core, and how long it had held cores before that.
    pub(crate) held_since: Nanos,
    pub(crate) held_before: Nanos,
}

#[derive(Clone, PartialEq)]
pub(crate) struct Route {
    /// Never empty: a class that has no core is given a coreless worker.
    pub(crate) workers: Vec<WorkerId>,
    /// Where its long-lived threads may settle. These include workers that have no core yet.
    pub(crate) spread_targets: Vec<WorkerId>,
    /// By NUMA node: those of the workers that are on it. Empty unless the class stays on its
    /// spawner's.
    pub(crate) by_node: Vec<Vec<WorkerId>>,
}

impl Route {
    /// The workers for a spawn that is made on `node`.
    #[inline(always)]
    pub(crate) fn near(&self, node: impl FnOnce() -> Option<usize>) -> &[WorkerId] {
        if self.by_node.is_empty() {
            return &self.workers;
        }
        node()
            .and_then(|node| self.by_node.get(node))
            .filter(|near| !near.is_empty())
            .unwrap_or(&self.workers)
    }
}

impl Layout {
    #[inline(always)]
    pub(crate) fn route(&self, class: Class) -> Option<&Route> {
        self.routes.get(usize::from(class.number()))?.as_ref()
    }

    /// For work that exists already, and so must go somewhere even if its class has changed.
    pub(crate) fn route_or_normal(&self, class: Class) -> &Route {
        self.route(class).or_else(|| self.route(Class::NORMAL)).expect("normal work has a route")
    }

    pub(crate) fn assignment(&self, worker_id: WorkerId) -> Option<&Assignment> {
        // Homes are handed out in no particular order, and this is not on a worker's hot path.
        self.assignments.iter().find(|assignment| assignment.worker.worker_id() == worker_id)
    }

    /// The NUMA node that the caller is running on.
    pub(crate) fn current_node(&self) -> Option<usize> {
        self.nodes.get(nix::sched::sched_getcpu().ok()?).copied()
    }

    pub(crate) fn workers(&self) -> impl Iterator<Item = &Arc<WorkerShared>> {
        self.assignments.iter().map(|assignment| &assignment.worker)
    }

    /// All the turns that the workers have given.
    pub(crate) fn turns(&self) -> u64 {
        self.workers().map(|worker| worker.counters.turns.get()).sum()
    }

    pub(crate) fn has_open_core(&self) -> bool {
        self.cores.iter().any(Option::is_some)
    }
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct ClassSet(u64);

const _: () = assert!(Class::LIMIT == 64, "a set and a context's traits have room for no more");

impl ClassSet {
    pub(crate) const ALL: ClassSet = ClassSet(u64::MAX);

    pub(crate) fn insert(&mut self, class: Class) {
        self.0 |= 1 << class.number();
    }

    #[inline(always)]
    pub(crate) fn contains(self, class: Class) -> bool {
        class.number() < Class::LIMIT && self.0 >> class.number() & 1 != 0
    }

    pub(crate) fn is_empty(self) -> bool {
        self.0 == 0
    }

    pub(crate) fn overlaps(self, other: ClassSet) -> bool {
        self.0 & other.0 != 0
    }

    /// Whether a worker with these classes could run all the movable work of one with `other`.
    pub(crate) fn covers(self, other: ClassSet) -> bool {
        !self.is_empty() && other.0 & !self.0 == 0
    }
}
