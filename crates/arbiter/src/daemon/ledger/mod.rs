//! Who holds each core and who should, as a state machine: events in, actions out, and time as an
//! argument.
//!
//! ```text
//!            wanted            another's now           released, or timed out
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
    pub(super) release_timeout: Duration,
    /// How long an unwanted core stays out of the shared pool, in case it is wanted again.
    pub(super) linger: Duration,
}

impl Default for Timing {
    fn default() -> Timing {
        Timing { release_timeout: Duration::from_millis(10), linger: Duration::from_millis(3) }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Action {
    /// Pin the order's thread to the CPU if `pins`, write the order, and wake a thread to read it.
    Order { client: ClientId, cpu: usize, order: Option<Order>, pins: bool, wakes: Option<Slot> },
    /// Move a thread to the shared CPUs.
    Unpin { client: ClientId, slot: Slot },
}

#[cfg(any(test, fuzzing))]
impl Action {
    /// Keeps `pins` as the kernel would have them: the CPU of each thread that is pinned.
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

#[derive(Clone, Copy)]
pub(super) struct Holding {
    pub(super) client: ClientId,
    pub(super) order: Order,
    /// When a recalled core is taken by force.
    deadline: Option<Instant>,
}

pub(super) struct Ledger {
    topology: Topology,
    allocator: Allocator,
    timing: Timing,
    clients: BTreeMap<ClientId, ClientState>,
    /// Whoever last asked for more comes last, so an uneven share does not displace an incumbent.
    seniority: Vec<ClientId>,
    holdings: BTreeMap<usize, Holding>,
    /// The CPUs that are not shared.
    unshared: CpuList,
    unwanted_until: BTreeMap<usize, Instant>,
    needs_allocation: bool,
    last_serial: u32,
    actions: Vec<Action>,
    /// Threads that have lost a core. They are unpinned last, unless they get another.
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

    /// Takes in what a client has written, none of which need make sense.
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

    /// A thread has left, or has turned out not to exist.
    pub(super) fn forget_thread(&mut self, client: ClientId, slot: Slot) {
        let Some(state) = self.clients.get_mut(&client) else { return };
        state.ranks.remove(&slot);
        if let Some(&cpu) = state.pinned.get(&slot) {
            self.vacate(cpu, false);
        }
    }

    /// The kernel will not let this client run on `cpu`.
    pub(super) fn forbid(&mut self, client: ClientId, cpu: usize) {
        if let Some(state) = self.clients.get_mut(&client).filter(|state| state.held.contains(cpu))
        {
            state.demand.allowed.0.remove(cpu);
            self.vacate(cpu, true);
        }
    }

    /// Moves towards the allocation, and returns what has to be done, in order.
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

/// Questions.
impl Ledger {
    /// When [`advance`](Self::advance) next has something to do of its own accord.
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

/// Steps.
impl Ledger {
    fn client_mut(&mut self, client: ClientId) -> &mut ClientState {
        self.clients.get_mut(&client).expect("holdings and seniority name known clients")
    }

    fn vacate(&mut self, cpu: usize, tells_client: bool) {
        let Some(Holding { client, order, .. }) = self.holdings.remove(&cpu) else { return };
        let state = self.client_mut(client);
        state.held.0.remove(cpu);
        state.pinned.retain(|_, pinned_to| *pinned_to != cpu);
        let wakes = state.thread_to_wake(order.slot).filter(|_| tells_client);
        // If the client has chosen which core to lose, the allocator must not pick another.
        if state.demand.current.contains(cpu) {
            state.demand.current.0.remove(cpu);
            self.needs_allocation = true;
        }
        self.displaced.extend(order.slot.map(|slot| (client, slot)));
        self.actions.push(Action::Order { client, cpu, order: None, pins: false, wakes });
        tracing::debug!(client, cpu, "released");
    }

    /// All the old threads leave first, so that two may swap.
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

    /// Whether a grant would keep every constraint while recalled cores are still held.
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
