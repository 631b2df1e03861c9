//! The allocator's promises, on worked examples and on seeded random machines.

use arachne_arbiter::internal::Topology;
use arachne_arbiter::internal::allocate::{Allocator, Demand};
use arachne_arbiter::{CpuList, Priority};
use fastrand::Rng;

fn demand(user: u32, cores: usize, level: u8) -> Demand {
    Demand::new(user, cores, Priority::new(level).unwrap())
}

fn counts(topology: &Topology, demands: &[Demand]) -> Vec<usize> {
    Allocator::new(topology).allocate(demands).iter().map(CpuList::len).collect()
}

/// Allocates, stores each grant as its demand's `current`, and returns the grants as text.
fn settle(topology: &Topology, demands: &mut [Demand]) -> Vec<String> {
    let grants = Allocator::new(topology).allocate(demands);
    demands.iter_mut().zip(&grants).for_each(|(demand, &grant)| demand.current = grant);
    grants.iter().map(CpuList::to_string).collect()
}

#[test]
fn the_dissertations_example() {
    let mut demands = [demand(0, 5, 0), demand(1, 3, 0), demand(2, 1, 1)];
    demands.iter_mut().for_each(|demand| demand.one_numa_node = true);
    demands[0].no_shared_hypertwins = true;
    assert_eq!(settle(&Topology::uniform(1, 4, 2), &mut demands), ["0-3", "4-6", "7"]);
}

#[test]
fn priorities_are_strict_and_shares_within_one_are_even() {
    let machine = Topology::uniform(1, 10, 1);
    assert_eq!(counts(&machine, &[demand(0, 9, 5), demand(1, 9, 2), demand(2, 9, 7)]), [1, 9, 0]);
    assert_eq!(counts(&machine, &[demand(0, 9, 3), demand(1, 1, 3), demand(2, 9, 3)]), [5, 1, 4]);
    let mut split = demand(0, 2, 0);
    split.cores[7] = 20;
    assert_eq!(counts(&machine, &[split, demand(1, 5, 4)]), [5, 5]);
}

#[test]
fn a_user_gains_nothing_from_more_connections_and_keeps_to_its_limit() {
    let machine = Topology::uniform(1, 12, 1);
    let mut demands = [demand(7, 12, 4), demand(7, 12, 4), demand(3, 12, 4), demand(7, 12, 4)];
    assert_eq!(counts(&machine, &demands), [2, 2, 6, 2]);
    demands[1].user_limit = 3;
    assert_eq!(counts(&machine, &demands), [1, 1, 9, 1]);
}

#[test]
fn twins_and_sockets_stay_together_and_cores_stay_put() {
    let machine = Topology::uniform(2, 4, 2);
    let mut demands = [demand(0, 3, 4), demand(1, 4, 4)];
    assert_eq!(settle(&machine, &mut demands), ["0-2", "8-11"]);
    (demands[0].cores[4], demands[1].cores[4]) = (6, 3);
    assert_eq!(settle(&machine, &mut demands), ["0-5", "8-10"]);
    demands[1].cores[4] = 2;
    assert_eq!(settle(&machine, &mut demands), ["0-5", "8-9"]);
}

fn random_machine(random: &mut Rng) -> Topology {
    let scale = if random.u8(..20) == 0 { 64 } else { 5 };
    let machine =
        Topology::uniform(random.usize(1..=4), random.usize(1..=scale), 1 << random.usize(..3));
    machine.restricted_to(machine.cpus().iter().filter(|_| random.u8(..8) > 0).collect())
}

fn random_demand(random: &mut Rng, machine: &Topology, has_constraints: bool) -> Demand {
    let mut demand =
        demand(random.u32(..4), random.usize(..=machine.cpus().len() / 2), random.u8(..3));
    demand.cores[random.usize(..8)] += random.usize(..3);
    if has_constraints {
        demand.no_shared_hypertwins = random.u8(..3) == 0;
        demand.one_numa_node = random.u8(..3) == 0;
        demand.user_limit = if demand.user == 0 { 5 } else { usize::MAX };
        if random.u8(..5) == 0 {
            demand.allowed = machine.cpus().iter().filter(|_| random.bool()).collect();
        }
    }
    demand
}

fn is_valid(machine: &Topology, demands: &[Demand], grants: &[CpuList]) -> bool {
    let pairs = || demands.iter().zip(grants);
    let granted = grants.iter().fold(CpuList::EMPTY, |all, &grant| all | grant);
    granted.len() == grants.iter().map(CpuList::len).sum::<usize>()
        && pairs().all(|(demand, &grant)| {
            let places = || machine.places().iter().filter(|place| grant.contains(place.cpu));
            let node = places().next().map(|place| place.node);
            let of_user = pairs().filter(|(other, _)| other.user == demand.user);
            let is_shared = |cpu| !(machine.twins_of(cpu) & (granted - grant)).is_empty();
            (grant - (demand.allowed & machine.cpus())).is_empty()
                && grant.len() <= demand.cores.iter().sum()
                && of_user.map(|(_, grant)| grant.len()).sum::<usize>() <= demand.user_limit
                && !(demand.one_numa_node && places().any(|place| Some(place.node) != node))
                && !(demand.no_shared_hypertwins && grant.iter().any(is_shared))
        })
}

/// Calls `check` with the demands and grants of each step, as one demand after another changes.
fn evolve(has_constraints: bool, check: impl Fn(&Topology, &[Demand], &[CpuList], u64)) {
    for seed in 0..400 {
        let random = &mut Rng::with_seed(seed);
        let machine = random_machine(random);
        let allocator = Allocator::new(&machine);
        let mut demands: Vec<_> = (0..random.usize(1..8))
            .map(|_| random_demand(random, &machine, has_constraints))
            .collect();
        for _ in 0..8 {
            let grants = allocator.allocate(&demands);
            check(&machine, &demands, &grants, seed);
            demands.iter_mut().zip(&grants).for_each(|(demand, &grant)| demand.current = grant);
            assert_eq!(
                allocator.allocate(&demands),
                grants,
                "seed {seed}: the same input moved cores"
            );
            let changed = random.usize(..demands.len());
            demands[changed] = random_demand(random, &machine, has_constraints);
            demands[changed].current = grants[changed];
        }
    }
}

#[test]
fn constraints_hold_and_no_core_idles_while_a_request_fits() {
    evolve(true, |machine, demands, grants, seed| {
        assert!(is_valid(machine, demands, grants), "seed {seed}");
        let idle = grants.iter().fold(machine.cpus(), |rest, &grant| rest - grant);
        let unmet =
            (0..demands.len()).filter(|&who| grants[who].len() < demands[who].cores.iter().sum());
        for who in unmet {
            for cpu in idle.iter().take(12) {
                let mut more = grants.to_vec();
                more[who] = more[who] | CpuList::from_iter([cpu]);
                assert!(!is_valid(machine, demands, &more), "seed {seed}: {who} could have {cpu}");
            }
        }
    });
}

#[test]
fn without_constraints_a_core_moves_only_when_its_owners_number_falls() {
    evolve(false, |_, demands, grants, seed| {
        for (demand, &grant) in demands.iter().zip(grants) {
            assert_eq!(
                (demand.current & grant).len(),
                demand.current.len().min(grant.len()),
                "seed {seed}"
            );
        }
    });
}
