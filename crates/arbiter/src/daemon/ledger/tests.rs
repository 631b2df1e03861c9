//! The ledger on a virtual clock.

use super::*;
use crate::Priority;
use crate::daemon::caps::Limits;
use crate::protocol::{Hello, Reply};

const MS: Duration = Duration::from_millis(1);

fn ledger(machine: &Topology, clients: u64) -> Ledger {
    let mut ledger = Ledger::new(machine, Timing::default());
    for client in 0..clients {
        let hello = Hello {
            most_boosted: None,
            no_shared_hypertwins: client % 3 == 2,
            one_numa_node: client % 2 == 1,
            allowed: CpuList::ALL,
        };
        ledger.add_client(client, ClientState::new(client as u32, &hello, Limits::NONE));
    }
    ledger
}

/// A request for `cores` at priority `level`, from a client with four free threads.
fn asks(cores: usize, level: usize) -> PageSnapshot {
    let mut snapshot = PageSnapshot {
        ranks: (0..4).map(|slot| (Slot(slot), 1)).collect(),
        ..PageSnapshot::default()
    };
    snapshot.requests[level] = cores;
    snapshot
}

fn holder(ledger: &Ledger, cpu: usize) -> Option<ClientId> {
    ledger.holding(cpu).map(|held| held.client)
}

#[test]
fn a_core_moves_when_it_is_released_or_when_time_runs_out() {
    for cooperates in [true, false] {
        let (mut ledger, start) = (ledger(&Topology::uniform(1, 1, 1), 2), Instant::now());
        ledger.update_client(0, asks(1, 5));
        ledger.advance(start);
        ledger.update_client(1, asks(1, 2));
        let [Action::Order { client: 0, order: Some(order), wakes: Some(_), .. }] =
            ledger.advance(start)[..]
        else {
            panic!()
        };
        assert!(order.must_release && ledger.advance(start + 9 * MS).is_empty());
        assert_eq!(ledger.next_deadline(), Some(start + 10 * MS));
        if cooperates {
            let replies = vec![(0, Reply { serial: order.serial, slot: None, is_released: true })];
            ledger.update_client(0, PageSnapshot { replies, ..asks(1, 5) });
        }
        let actions = ledger.advance(start + if cooperates { 9 * MS } else { 10 * MS });
        assert!(matches!(
            actions[..],
            [_, Action::Order { client: 1, pins: true, .. }, Action::Unpin { client: 0, .. }]
        ));
        assert_eq!(ledger.client(0).unwrap().forced_releases, u64::from(!cooperates));
        assert_eq!(ledger.next_deadline(), None);
    }
}

#[test]
fn an_unwanted_core_lingers_and_is_then_shared() {
    let (mut ledger, start) = (ledger(&Topology::uniform(1, 1, 1), 1), Instant::now());
    ledger.update_client(0, asks(1, 4));
    ledger.advance(start);
    ledger.remove_client(0);
    ledger.advance(start);
    assert_eq!((ledger.unshared().len(), ledger.next_deadline()), (1, Some(start + 3 * MS)));
    ledger.advance(start + 3 * MS);
    assert_eq!((ledger.unshared().len(), ledger.next_deadline()), (0, None));
}

#[test]
fn an_equal_does_not_displace_the_incumbent_and_a_cap_demotes() {
    let (mut ledger, now) = (ledger(&Topology::uniform(1, 1, 1), 2), Instant::now());
    let hello = Hello {
        most_boosted: None,
        no_shared_hypertwins: false,
        one_numa_node: false,
        allowed: CpuList::ALL,
    };
    ledger.add_client(
        9,
        ClientState::new(9, &hello, Limits { priority: Priority::DEFAULT, cores: 8 }),
    );
    for (client, level) in [(1, 4), (0, 4), (9, 0)] {
        ledger.update_client(client, asks(1, level));
        ledger.advance(now);
    }
    assert_eq!((holder(&ledger, 0), ledger.next_deadline()), (Some(1), None));
}

#[test]
fn nonsense_from_clients_never_breaks_a_constraint_or_pins_two_threads_to_a_cpu() {
    let machine = Topology::uniform(2, 2, 2);
    for seed in 0..100 {
        let (mut ledger, mut now, mut random) =
            (ledger(&machine, 5), Instant::now(), fastrand::Rng::with_seed(seed));
        let mut pins = BTreeMap::new();
        for _ in 0..200 {
            let mut snapshot = asks(random.usize(..7), random.usize(..3));
            snapshot.ranks.values_mut().for_each(|rank| *rank = random.u32(..3));
            for cpu in 0..8 {
                let serial = ledger
                    .holding(cpu)
                    .filter(|_| random.bool())
                    .map_or(1, |held| held.order.serial);
                snapshot.replies.push((
                    cpu,
                    Reply {
                        serial,
                        slot: Some(Slot(random.u16(..6))),
                        is_released: random.u8(..4) == 0,
                    },
                ));
            }
            ledger.update_client(random.u64(..6), snapshot);
            now += random.u32(..4) * MS;
            for action in ledger.advance(now) {
                action.record_in(&mut pins);
            }
            assert_eq!(
                pins.values().copied().collect::<CpuList>().len(),
                pins.len(),
                "seed {seed}"
            );
            assert!(pins.iter().all(|(&(client, _), &cpu)| holder(&ledger, cpu) == Some(client)));
            let twin_of_2 = |cpu| holder(&ledger, cpu ^ 1).is_none_or(|twin| twin == 2);
            assert!(ledger.clients[&2].held.iter().all(twin_of_2), "seed {seed}");
            let held = ledger.clients[&1].held;
            assert!(
                held.iter().all(|cpu| cpu < 4) || held.iter().all(|cpu| cpu >= 4),
                "seed {seed}"
            );
        }
    }
}
