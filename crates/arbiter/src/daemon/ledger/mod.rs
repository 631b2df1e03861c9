//! The ledger records which client holds each core, and which should. It is a state machine with no
//! I/O: events go in, [`Action`]s come out, and time is an argument. Each core goes through these
//! states:
//!
//! ```text
//!            wanted              reallocated           released, or timed out
//!   shared ---------> granted ---------------> recalled ----------------------> vacant
//!     ^                  ^---------------------- wanted ------------------------'  |
//!     '------------------------------ unwanted for a while ------------------------'
//! ```

mod client_state;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

pub(super) use client_state::{ClientState, PageSnapshot};

use crate::CpuList;
use crate::allocate::Allocator;
use crate::protocol::{Order, Slot};
use crate::topology::Topology;

pub(super) type ClientId = u64;

pub(super) struct Timing {
    /// How long a client has to release a recalled core before it is taken by force.
    pub(super) release_timeout: Duration,
    /// How long the daemon waits before it shares an unwanted core, in case it is wanted again.
    pub(super) linger: Duration,
}

impl Default for Timing {
    fn default() -> Timing {
        Timing { release_timeout: Duration::from_millis(10), linger: Duration::from_millis(3) }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Action {
    /// Pin the order's thread to `cpu` if `pins` is set, write `order` to the client's page, and
    /// then wake the thread in `wakes`. An `order` of `None` ends the grant.
    Order { client: ClientId, cpu: usize, order: Option<Order>, pins: bool, wakes: Option<Slot> },
    /// Move a thread to the shared CPUs.
    Unpin { client: ClientId, slot: Slot },
}

#[cfg(any(test, fuzzing))]
impl Action {
    /// Applies this action to `pins`, a model of the CPU to which each thread is pinned.
    pub(super) fn record_in(self, pins: &mut BTreeMap<(ClientId, Slot), usize>) {
        match self {
            Action::Order {
                client,
                cpu,
                order: Some(Order { slot: Some(slot), .. }),
                pins: true,
                ..
            } => pins.insert((client, slot), cpu),
            Action::Unpin { client, slot } => pins.remove(&(client, slot)),
            Action::Order { .. } => None,
        };
    }
}

/// A grant in force: which client has a CPU, and the order last written for it.
#[derive(Clone, Copy)]
pub(super) struct Holding {
    pub(super) client: ClientId,
    pub(super) order: Order,
    /// When the core will be taken by force, if it has been recalled.
    deadline: Option<Instant>,
}

pub(super) struct Ledger {
    topology: Topology,
    allocator: Allocator,
    timing: Timing,
    clients: BTreeMap<ClientId, ClientState>,
    /// The order in which clients are passed to the allocator, which favours earlier ones when
    /// shares cannot be even. A client that asks for more moves to the end, so that it does not
    /// take a core from an equal.
    seniority: Vec<ClientId>,
    /// By CPU.
    holdings: BTreeMap<usize, Holding>,
    /// The CPUs that other work is kept off: those held or allocated, their hypertwins where a
    /// client will not share them, and those in `unwanted_until`.
    unshared: CpuList,
    /// By CPU: when an unshared CPU that nobody wants becomes shared again.
    unwanted_until: BTreeMap<usize, Instant>,
    needs_allocation: bool,
    last_serial: u32,
    actions: Vec<Action>,
    /// Threads that have lost a core. [`advance`](Self::advance) unpins them last, so that one
    /// which gets another core is moved only once.
    displaced: Vec<(ClientId, Slot)>,
}

/// Events.
impl Ledger {
    pub(super) fn new(managed: &Topology, timing: Timing) -> Ledger {
        Ledger {
            topology: managed.clone(),
            allocator: Allocator::new(managed),
            timing,
            clients: BTreeMap::new(),
            seniority: Vec::new(),
            holdings: BTreeMap::new(),
            unshared: CpuList::EMPTY,
            unwanted_until: BTreeMap::new(),
            needs_allocation: false,
            last_serial: 0,
            actions: Vec::new(),
            displaced: Vec::new(),
        }
    }

    pub(super) fn add_client(&mut self, client: ClientId, state: ClientState) {
        self.clients.insert(client, state);
        self.seniority.push(client);
    }

    pub(super) fn remove_client(&mut self, client: ClientId) {
        self.needs_allocation |= self.clients.remove(&client).is_some();
        self.seniority.retain(|&other| other != client);
        self.holdings.retain(|_, holding| holding.client != client);
    }

    /// Applies what a client has written to its page. None of it is trusted to make sense.
    pub(super) fn update_client(&mut self, client: ClientId, snapshot: PageSnapshot) {
        let Some(state) = self.clients.get_mut(&client) else { return };
        if snapshot.requests.iter().sum::<usize>() > state.requests.iter().sum() {
            self.seniority.retain(|&other| other != client);
            self.seniority.push(client);
            self.needs_allocation = true;
        }
        (state.requests, state.ranks) = (snapshot.requests, snapshot.ranks);
        let mut handovers = Vec::new();
        for (cpu, reply) in snapshot.replies {
            match self
                .holdings
                .get(&cpu)
                .filter(|held| held.client == client && held.order.serial == reply.serial)
            {
                Some(_) if reply.is_released => self.vacate(cpu, false),
                Some(held) if held.order.slot != reply.slot => handovers.push((cpu, reply.slot)),
                _ => {}
            }
        }
        self.hand_over(client, &handovers);
    }

    /// Forgets a thread that has left or turned out not to exist, and frees its core.
    pub(super) fn forget_thread(&mut self, client: ClientId, slot: Slot) {
        let Some(state) = self.clients.get_mut(&client) else { return };
        state.ranks.remove(&slot);
        if let Some(&cpu) = state.pinned.get(&slot) {
            self.vacate(cpu, false);
        }
    }

    /// Takes `cpu` from a client for good, because the kernel refused to pin its thread there.
    pub(super) fn forbid(&mut self, client: ClientId, cpu: usize) {
        if let Some(state) = self.clients.get_mut(&client).filter(|state| state.held.contains(cpu))
        {
            state.demand.allowed.0.remove(cpu);
            self.vacate(cpu, true);
        }
    }

    /// Recalls and grants cores to bring the holdings closer to the allocation. Returns the actions
    /// that the server must carry out, in order.
    pub(super) fn advance(&mut self, now: Instant) -> Vec<Action> {
        self.evict_overdue(now);
        self.allocate();
        self.recall(now);
        self.grant();
        self.update_unshared(now);
        for (client, slot) in self.displaced.drain(..) {
            if self.clients.get(&client).is_some_and(|state| !state.pinned.contains_key(&slot)) {
                self.actions.push(Action::Unpin { client, slot });
            }
        }
        std::mem::take(&mut self.actions)
    }
}

/// Queries.
impl Ledger {
    /// The next time at which [`advance`](Self::advance) has work even if no event arrives.
    pub(super) fn next_deadline(&self) -> Option<Instant> {
        self.holdings
            .values()
            .filter_map(|held| held.deadline)
            .chain(self.unwanted_until.values().copied())
            .min()
    }

    pub(super) fn managed(&self) -> CpuList {
        self.topology.cpus()
    }

    pub(super) fn unshared(&self) -> CpuList {
        self.unshared
    }

    pub(super) fn client(&self, client: ClientId) -> Option<&ClientState> {
        self.clients.get(&client)
    }

    pub(super) fn holding(&self, cpu: usize) -> Option<&Holding> {
        self.holdings.get(&cpu)
    }
}

/// Internal steps.
impl Ledger {
    fn client_mut(&mut self, client: ClientId) -> &mut ClientState {
        self.clients.get_mut(&client).expect("holdings and seniority name known clients")
    }

    /// Ends the grant of `cpu`. `tells_client` wakes one of the holder's threads to notice.
    fn vacate(&mut self, cpu: usize, tells_client: bool) {
        let Some(Holding { client, order, .. }) = self.holdings.remove(&cpu) else { return };
        let state = self.client_mut(client);
        state.held.0.remove(cpu);
        state.pinned.retain(|_, pinned_to| *pinned_to != cpu);
        let wakes = state.thread_to_wake(order.slot).filter(|_| tells_client);
        // The client may have released a core that is still allocated to it. Drop that one from its
        // allocation, or the allocator could recall a different one as the surplus.
        if state.demand.current.contains(cpu) {
            state.demand.current.0.remove(cpu);
            self.needs_allocation = true;
        }
        self.displaced.extend(order.slot.map(|slot| (client, slot)));
        self.actions.push(Action::Order { client, cpu, order: None, pins: false, wakes });
        tracing::debug!(client, cpu, "released");
    }

    /// Changes which of a client's threads is pinned to each CPU. All the old pins are removed
    /// first, so that two threads can swap cores.
    fn hand_over(&mut self, client: ClientId, handovers: &[(usize, Option<Slot>)]) {
        let state = self.clients.get_mut(&client).expect("the caller found it");
        state.pinned.retain(|_, cpu| handovers.iter().all(|(changing, _)| changing != cpu));
        for &(cpu, slot) in handovers {
            let slot = slot
                .filter(|slot| state.ranks.contains_key(slot) && !state.pinned.contains_key(slot));
            state.pinned.extend(slot.map(|slot| (slot, cpu)));
            let order = &mut self.holdings.get_mut(&cpu).expect("the reply was checked").order;
            self.displaced
                .extend(std::mem::replace(&mut order.slot, slot).map(|old| (client, old)));
            self.actions.push(Action::Order {
                client,
                cpu,
                order: Some(*order),
                pins: true,
                wakes: None,
            });
        }
    }

    fn evict_overdue(&mut self, now: Instant) {
        let overdue = self
            .holdings
            .iter()
            .filter(|(_, held)| held.deadline.is_some_and(|deadline| deadline <= now));
        for (cpu, client) in overdue.map(|(&cpu, held)| (cpu, held.client)).collect::<Vec<_>>() {
            self.client_mut(client).forced_releases += 1;
            self.vacate(cpu, true);
            tracing::warn!(client, cpu, "took a core back by force");
        }
    }

    fn allocate(&mut self) {
        for state in self.clients.values_mut() {
            self.needs_allocation |= state.update_demand();
        }
        if std::mem::take(&mut self.needs_allocation) {
            let demands: Vec<_> =
                self.seniority.iter().map(|client| self.clients[client].demand.clone()).collect();
            for (client, cpus) in self.seniority.iter().zip(self.allocator.allocate(&demands)) {
                self.clients
                    .get_mut(client)
                    .expect("seniority names open accounts")
                    .demand
                    .current = cpus;
            }
        }
    }

    /// Asks clients to release the cores that they hold but are no longer allocated.
    fn recall(&mut self, now: Instant) {
        for (&client, state) in &self.clients {
            for cpu in (state.held - state.demand.current).iter() {
                let held = self.holdings.get_mut(&cpu).expect("clients and holdings agree");
                if held.deadline.is_none() {
                    (held.order.must_release, held.deadline) =
                        (true, Some(now + self.timing.release_timeout));
                    let wakes = state.thread_to_wake(held.order.slot);
                    self.actions.push(Action::Order {
                        client,
                        cpu,
                        order: Some(held.order),
                        pins: false,
                        wakes,
                    });
                }
            }
        }
    }

    /// Grants each allocated core that is now clear, if its client has a thread to take it.
    fn grant(&mut self) {
        let owed = self.clients.iter().flat_map(|(&client, state)| {
            (state.demand.current - state.held).iter().map(move |cpu| (client, cpu))
        });
        for (client, cpu) in owed.collect::<Vec<_>>() {
            let Some(slot) =
                self.clients[&client].next_thread().filter(|_| self.is_clear_for(client, cpu))
            else {
                continue;
            };
            self.last_serial = self.last_serial.checked_add(1).unwrap_or(1);
            let order = Order { serial: self.last_serial, slot: Some(slot), must_release: false };
            self.holdings.insert(cpu, Holding { client, order, deadline: None });
            let state = self.client_mut(client);
            state.held.0.insert(cpu);
            state.pinned.insert(slot, cpu);
            self.actions.push(Action::Order {
                client,
                cpu,
                order: Some(order),
                pins: true,
                wakes: Some(slot),
            });
            tracing::debug!(client, cpu, "granted");
        }
    }

    /// Whether `cpu` can be granted now. The allocation is valid, but recalled cores that are still
    /// held may occupy this CPU, share its physical core, or be on another NUMA node.
    fn is_clear_for(&self, client: ClientId, cpu: usize) -> bool {
        let state = &self.clients[&client];
        let is_alone = |other: &ClientState| {
            let minds = state.demand.no_shared_hypertwins || other.demand.no_shared_hypertwins;
            !minds || (other.held & self.topology.twins_of(cpu)).is_empty()
        };
        let node_of = |cpu| {
            self.topology.places().iter().find(|place| place.cpu == cpu).map(|place| place.node)
        };
        let leaves_node = state.demand.one_numa_node
            && state.held.iter().next().is_some_and(|held| node_of(held) != node_of(cpu));
        let mut others =
            self.clients.iter().filter(|&(&id, other)| id != client && !other.held.is_empty());
        !self.holdings.contains_key(&cpu)
            && !leaves_node
            && others.all(|(_, other)| is_alone(other))
    }

    fn update_unshared(&mut self, now: Instant) {
        let mut wanted = CpuList::EMPTY;
        for state in self.clients.values() {
            wanted = wanted | state.held | state.demand.current;
            if state.demand.no_shared_hypertwins {
                wanted =
                    state.held.iter().fold(wanted, |cpus, cpu| cpus | self.topology.twins_of(cpu));
            }
        }
        self.unshared = self.unshared | wanted;
        self.unwanted_until.retain(|&cpu, _| !wanted.contains(cpu));
        for cpu in (self.unshared - wanted).iter() {
            if *self.unwanted_until.entry(cpu).or_insert(now + self.timing.linger) <= now {
                self.unwanted_until.remove(&cpu);
                self.unshared.0.remove(cpu);
            }
        }
    }
}
