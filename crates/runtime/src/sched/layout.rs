//! The policy's plan, translated from cores to workers. A layout is immutable, so each worker keeps
//! a reference to the latest, and a spawn reads that without a lock.

use std::sync::Arc;

use arachne_arbiter::internal::Watch;
use arachne_policy::{Class, CoreId};
use rustc_hash::FxHashMap;

use super::WorkerShared;
use crate::context::{Runnable, SchedFlags, WorkerId};
use crate::sys::clock::Nanos;

#[derive(Default, PartialEq)]
pub(crate) struct Layout {
    /// Every worker that has been started, oldest first.
    pub(crate) assignments: Vec<Assignment>,
    /// The index of each worker's assignment.
    pub(crate) indexes: FxHashMap<WorkerId, usize>,
    /// The indexes of the assignments that serve some class.
    pub(crate) serving: Vec<usize>,
    /// One more than the highest number that a worker has, or is reserved for one.
    pub(crate) worker_numbers: usize,
    /// The worker on each core held, oldest core first. `None` if the core takes no shared work.
    pub(crate) cores: Vec<Option<WorkerId>>,
    /// Indexed by class number. `None` for a class that is unknown or dedicated.
    pub(crate) routes: Vec<Option<Route>>,
    /// The classes whose threads each get a core to themselves.
    pub(crate) dedicated: ClassSet,
    /// The classes that run wherever normal work does, and at its priority.
    pub(crate) shared: ClassSet,
    /// The classes of low priority, and of high.
    pub(crate) background: ClassSet,
    pub(crate) high_priority: ClassSet,
    /// The coreless worker that should ask for a core when there is a backlog. `None` if no more
    /// cores can be had.
    pub(crate) core_requester: Option<WorkerId>,
    /// The NUMA node of each CPU. Empty unless some class stays on its spawner's node.
    pub(crate) nodes: Vec<usize>,
    pub(crate) min_cores: usize,
    pub(crate) max_cores: usize,
    /// How many more cores the runtime could be granted.
    pub(crate) room: usize,
    /// How many CPUs shared work may use at once.
    pub(crate) shared_cpus: usize,
    /// How many CPUs the affinity and the quota allow, whatever `max_cores` is.
    pub(crate) usable_cpus: usize,
    pub(crate) has_arbiter: bool,
    pub(crate) may_be_boosted: bool,
    pub(crate) cores_gained: u64,
    pub(crate) cores_released: u64,
}

/// One worker's core and classes.
#[derive(Clone, PartialEq)]
pub(crate) struct Assignment {
    pub(crate) worker: Arc<WorkerShared>,
    pub(crate) core: Option<CoreId>,
    /// The classes whose movable work this worker runs. It sends any other movable work on.
    pub(crate) serves: ClassSet,
    /// A word that the arbiter, if there is one, changes when it grants or recalls this worker's
    /// core.
    pub(crate) watch: Option<Watch>,
    /// When the worker got its present core.
    pub(crate) held_since: Nanos,
    /// The total time for which it held cores before that.
    pub(crate) held_before: Nanos,
    /// It is a general worker that is running a tenant for now, and so starts no other thread.
    pub(crate) is_lent: bool,
}

impl Assignment {
    /// No core, and no classes.
    pub(crate) fn empty(worker: Arc<WorkerShared>) -> Assignment {
        Assignment {
            worker,
            core: None,
            serves: ClassSet::default(),
            watch: None,
            held_since: 0,
            held_before: 0,
            is_lent: false,
        }
    }
}

/// Where the work of one class goes.
#[derive(Clone, PartialEq)]
pub(crate) struct Route {
    /// Never empty: a class that has no core is given a coreless worker.
    pub(crate) workers: Vec<WorkerId>,
    /// The workers over which the class's long-lived threads are spread. They include coreless
    /// workers, so that those threads can use the cores that come later.
    pub(crate) spread_targets: Vec<WorkerId>,
    /// How many more workers may be started to join `spread_targets`.
    pub(crate) unstarted_targets: usize,
    /// `workers`, grouped by NUMA node. Empty unless the class stays on its spawner's node.
    pub(crate) by_node: Vec<Vec<WorkerId>>,
}

impl Route {
    /// The workers for a spawn that is made on `node`.
    #[inline]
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
    pub(crate) fn route(&self, class: Class) -> Option<&Route> {
        self.routes.get(usize::from(class.number()))?.as_ref()
    }

    /// The route for work that has been spawned already. Such work must go somewhere, even if the
    /// policy has since dropped or dedicated its class.
    pub(crate) fn route_or_normal(&self, class: Class) -> &Route {
        self.route(class).or_else(|| self.route(Class::NORMAL)).expect("normal work has a route")
    }

    /// Whether such work may wait in the shared queue, which has one order and serves the workers of normal work.
    pub(crate) fn may_share(&self, flags: SchedFlags) -> bool {
        !flags.has(SchedFlags::BOUND | SchedFlags::SPREAD | SchedFlags::PRIORITY)
            && self.shared.contains(flags.class())
    }

    /// Whether a worker that has been lent to a tenant must keep this work, or may send it on.
    pub(crate) fn stays_on_lent_worker(&self, runnable: &Runnable) -> bool {
        runnable.flags().has(SchedFlags::BOUND)
            && (!runnable.is_unstarted_thread()
                || self.dedicated.contains(runnable.flags().class()))
    }

    pub(crate) fn assignment(&self, worker_id: WorkerId) -> Option<&Assignment> {
        self.indexes.get(&worker_id).map(|&index| &self.assignments[index])
    }

    /// The NUMA node that the caller is running on.
    pub(crate) fn current_node(&self) -> Option<usize> {
        self.nodes.get(nix::sched::sched_getcpu().ok()?).copied()
    }

    pub(crate) fn workers(&self) -> impl Iterator<Item = &Arc<WorkerShared>> {
        self.assignments.iter().map(|assignment| &assignment.worker)
    }

    /// The workers that take new work.
    pub(crate) fn serving(&self) -> impl ExactSizeIterator<Item = &Assignment> {
        self.serving.iter().map(|&index| &self.assignments[index])
    }

    /// The total of all workers' turns. If it has not changed, nothing has run.
    pub(crate) fn turns(&self) -> u64 {
        self.workers().map(|worker| worker.counters.turns.get()).sum()
    }

    pub(crate) fn has_open_core(&self) -> bool {
        self.cores.iter().any(Option::is_some)
    }
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct ClassSet(u64);

const _: () = assert!(Class::LIMIT == 64, "a set and `SchedFlags` have room for no more");

impl ClassSet {
    pub(crate) fn of(class: Class) -> ClassSet {
        ClassSet(1 << class.number())
    }

    pub(crate) fn insert(&mut self, class: Class) {
        self.0 |= 1 << class.number();
    }

    pub(crate) fn contains(self, class: Class) -> bool {
        class.number() < Class::LIMIT && self.0 >> class.number() & 1 != 0
    }

    pub(crate) fn union(self, other: ClassSet) -> ClassSet {
        ClassSet(self.0 | other.0)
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
