//! What the ledger knows of one client.

use std::collections::BTreeMap;

use crate::allocate::Demand;
use crate::daemon::caps::Limits;
use crate::protocol::{Hello, Page, Reply, Slot};
use crate::{CpuList, Priority};

/// A copy of the words that the client writes in its shared page.
#[derive(Default)]
pub(crate) struct PageSnapshot {
    pub(crate) requests: [usize; Priority::COUNT],
    /// The rank of each enrolled thread.
    pub(crate) ranks: BTreeMap<Slot, u32>,
    /// Pairs of a CPU and the client's reply to its grant.
    pub(crate) replies: Vec<(usize, Reply)>,
}

impl PageSnapshot {
    /// Reads only what concerns the `held` CPUs and the enrolled `threads`.
    pub(crate) fn read(
        page: &Page,
        held: CpuList,
        threads: impl Iterator<Item = Slot>,
    ) -> PageSnapshot {
        // A client lowers its request before it releases a core, so read the replies first.
        // Otherwise a release could be seen with the old request, and the core be granted again.
        let replies = held.iter().filter_map(|cpu| Some((cpu, page.reply(cpu)?))).collect();
        let ranks = threads.map(|slot| (slot, page.rank(slot))).collect();
        PageSnapshot { requests: page.requests(), ranks, replies }
    }
}

pub(crate) struct ClientState {
    /// The allocator's input: `requests`, cut down to the user's limits and to the threads that
    /// could take a core. `demand.current` is the set of CPUs that the client should have.
    pub(crate) demand: Demand,
    pub(crate) requests: [usize; Priority::COUNT],
    pub(crate) held: CpuList,
    /// The CPU of each thread that has one.
    pub(crate) pinned: BTreeMap<Slot, usize>,
    pub(crate) forced_releases: u64,
    pub(super) ranks: BTreeMap<Slot, u32>,
    /// The highest priority that the user's cap allows.
    best_priority: Priority,
}

impl ClientState {
    pub(crate) fn new(user: u32, hello: &Hello, limits: Limits) -> ClientState {
        let &Hello { no_shared_hypertwins, one_numa_node, allowed, .. } = hello;
        let nothing = Demand::new(user, 0, Priority::DEFAULT);
        ClientState {
            demand: Demand {
                user_limit: limits.cores,
                no_shared_hypertwins,
                one_numa_node,
                allowed,
                ..nothing
            },
            requests: [0; Priority::COUNT],
            held: CpuList::EMPTY,
            pinned: BTreeMap::new(),
            forced_releases: 0,
            ranks: BTreeMap::new(),
            best_priority: limits.priority,
        }
    }

    /// The threads that want a core and have none, with their ranks.
    fn free_threads(&self) -> impl DoubleEndedIterator<Item = (&Slot, &u32)> {
        self.ranks.iter().filter(|&(slot, &rank)| rank > 0 && !self.pinned.contains_key(slot))
    }

    /// The thread to pin to the next core: the free one of highest rank, and then of lowest slot.
    pub(super) fn next_thread(&self) -> Option<Slot> {
        self.free_threads().rev().max_by_key(|&(_, rank)| rank).map(|(&slot, _)| slot)
    }

    /// The thread to wake when a core's order changes: its holder, or else any enrolled thread.
    pub(super) fn thread_to_wake(&self, holder: Option<Slot>) -> Option<Slot> {
        holder.or_else(|| self.ranks.keys().next().copied())
    }

    /// Recomputes `demand.cores` from `requests`, leaving out cores that no thread could take.
    /// Returns whether it changed.
    pub(super) fn update_demand(&mut self) -> bool {
        let held = self.held.len();
        let lacking = self.requests.iter().sum::<usize>().saturating_sub(held);
        let (mut usable, mut cores) =
            (held + self.free_threads().take(lacking).count(), [0; Priority::COUNT]);
        for (level, &requested) in self.requests.iter().enumerate() {
            cores[level.max(self.best_priority.index())] += requested.min(usable);
            usable -= requested.min(usable);
        }
        std::mem::replace(&mut self.demand.cores, cores) != cores
    }
}
