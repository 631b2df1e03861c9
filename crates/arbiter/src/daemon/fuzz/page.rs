//! Fuzzes the ledger with shared pages to which clients have written arbitrary words.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use crate::daemon::caps::Limits;
use crate::daemon::ledger::{ClientId, ClientState, Ledger, PageSnapshot, Timing};
use crate::protocol::{Hello, Page, Slot};
use crate::topology::Topology;
use crate::{CpuList, Priority};

/// The clients, each with a constraint of its own.
const NO_TWINS: ClientId = 0;
const ONE_NODE: ClientId = 1;
const CAPPED: ClientId = 2;
const CONFINED: ClientId = 3;
const CLIENTS: [ClientId; 4] = [NO_TWINS, ONE_NODE, CAPPED, CONFINED];

const CAP: Limits = Limits { priority: Priority::DEFAULT, cores: 2 };
const THREADS: u16 = 4;
const CPUS_PER_NODE: usize = 4;

/// Reads `bytes` as steps of eleven bytes. In each, a client overwrites one word of its page and
/// the ledger reads the page.
///
/// From its lowest bit up, the first byte has two bits each for the client, the area of the page,
/// and the milliseconds that pass. Two bytes of index follow, and then the word.
pub fn page(bytes: &[u8]) {
    let mut world = World::new();
    for &[choices, low, high, ref word @ ..] in bytes.as_chunks::<11>().0 {
        let (client, index) = (ClientId::from(choices & 3), u16::from_le_bytes([low, high]));
        world.pages[client as usize].overwrite(
            choices >> 2,
            index.into(),
            u64::from_le_bytes(*word),
        );
        world.update_client(client);
        world.advance(Duration::from_millis((choices >> 4 & 3).into()));
    }
    // Whatever was written, the ledger must run out of deadlines, and must get every core back once
    // the requests are withdrawn.
    for _ in 0..100 {
        let Some(deadline) = world.ledger.next_deadline() else { break };
        world.advance(deadline.saturating_duration_since(world.now));
    }
    assert_eq!(world.ledger.next_deadline(), None);
    for client in CLIENTS {
        assert_eq!(world.client(client).held, world.client(client).demand.current);
    }
    for client in CLIENTS {
        world.pages[client as usize].set_requests([0; Priority::COUNT]);
        world.update_client(client);
    }
    (0..3).for_each(|_| world.advance(Duration::from_secs(1)));
    assert!(world.pins.is_empty() && world.ledger.unshared().is_empty());
}

struct World {
    machine: Topology,
    ledger: Ledger,
    pages: [Page; CLIENTS.len()],
    /// Where the ledger's actions have left each pinned thread.
    pins: BTreeMap<(ClientId, Slot), usize>,
    now: Instant,
}

impl World {
    fn new() -> World {
        let machine = Topology::uniform(2, CPUS_PER_NODE / 2, 2);
        let mut ledger = Ledger::new(&machine, Timing::default());
        for client in CLIENTS {
            let hello = Hello {
                most_boosted: None,
                no_shared_hypertwins: client == NO_TWINS,
                one_numa_node: client == ONE_NODE,
                allowed: if client == CONFINED { (1..6).collect() } else { CpuList::ALL },
            };
            let limits = if client == CAPPED { CAP } else { Limits::NONE };
            ledger.add_client(client, ClientState::new(client as u32, &hello, limits));
        }
        let pages = CLIENTS.map(|_| Page::create().expect("there is memory for a page").0);
        World { machine, ledger, pages, pins: BTreeMap::new(), now: Instant::now() }
    }

    fn client(&self, client: ClientId) -> &ClientState {
        self.ledger.client(client).expect("no client is removed")
    }

    fn update_client(&mut self, client: ClientId) {
        let (page, held) = (&self.pages[client as usize], self.client(client).held);
        let snapshot = PageSnapshot::read(page, held, (0..THREADS).map(Slot));
        assert!(snapshot.requests.iter().all(|&cores| cores <= CpuList::LIMIT));
        self.ledger.update_client(client, snapshot);
    }

    fn advance(&mut self, time: Duration) {
        self.now += time;
        for action in self.ledger.advance(self.now) {
            action.record_in(&mut self.pins);
        }
        self.check_consistency();
        self.check_constraints();
    }

    /// Checks that the clients' states, the holdings and the pins agree with each other.
    fn check_consistency(&self) {
        let holdings =
            || self.machine.cpus().iter().filter_map(|cpu| Some((cpu, self.ledger.holding(cpu)?)));
        let pins: Vec<_> = holdings()
            .filter_map(|(cpu, held)| Some(((held.client, held.order.slot?), cpu)))
            .collect();
        assert_eq!((pins.len(), &BTreeMap::from_iter(pins)), (self.pins.len(), &self.pins));
        for client in CLIENTS {
            let ClientState { held, pinned, demand, requests, .. } = self.client(client);
            let theirs = holdings().filter(|(_, holding)| holding.client == client);
            assert_eq!(*held, theirs.map(|(cpu, _)| cpu).collect());
            let pins = self.pins.iter().filter(|((owner, _), _)| *owner == client);
            assert_eq!(*pinned, pins.map(|(&(_, slot), &cpu)| (slot, cpu)).collect());
            assert!(pinned.keys().all(|slot| slot.0 < THREADS));
            assert!((*held - (demand.allowed & self.ledger.unshared())).is_empty());
            assert!(demand.current.len() <= requests.iter().sum());
        }
        for (cpu, held) in holdings() {
            assert!(
                held.order.must_release || self.client(held.client).demand.current.contains(cpu)
            );
        }
    }

    fn check_constraints(&self) {
        let twins =
            self.client(NO_TWINS).held.iter().flat_map(|cpu| self.machine.twins_of(cpu).iter());
        assert!(
            twins.filter_map(|cpu| self.ledger.holding(cpu)).all(|held| held.client == NO_TWINS)
        );
        let nodes: CpuList =
            self.client(ONE_NODE).held.iter().map(|cpu| cpu / CPUS_PER_NODE).collect();
        assert!(nodes.len() <= 1);
        let capped = &self.client(CAPPED).demand;
        assert!(capped.current.len() <= CAP.cores);
        assert!(capped.cores[..CAP.priority.index()].iter().all(|&cores| cores == 0));
    }
}
