//! Sets of cores, solitary threads and NUMA nodes, on a real runtime.

use std::collections::HashSet;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use arachne::policy::{DefaultPolicy, Estimator, FixedPolicy, SetsPolicy};
use arachne::{Builder, Class, Runtime, UseArbiter, current_core};
use arachne_arbiter::internal::Topology;
use support::process::allowed_cpus;
use support::{cores, hold_until, spin_for};

fn topology() -> Topology {
    Topology::of_this_machine(allowed_cpus().into_iter().collect())
}

fn cpu() -> Option<usize> {
    current_core().map(|core| core.number())
}

#[test]
fn a_class_with_a_set_gets_cores_that_normal_work_stays_off() {
    const REPORTS: Class = Class::new(8);
    let policy = SetsPolicy::new(Estimator::new()).with(REPORTS, Estimator::new());
    let (runtime, is_over) = (cores(0, 4).policy(policy).build().unwrap(), AtomicBool::new(false));
    let run_in = |class, work: fn() -> Option<usize>| {
        Builder::new().class(class).spawn_on(&runtime.handle(), work).unwrap().join().unwrap()
    };
    std::thread::scope(|scope| {
        for class in [Class::NORMAL, REPORTS] {
            let (is_over, run_in) = (&is_over, &run_in);
            scope.spawn(move || {
                while !is_over.load(Relaxed) {
                    run_in(class, || (spin_for(Duration::from_micros(300)), None).1);
                }
            });
        }
        hold_until("the classes are apart", || {
            let [normal, reports] = [Class::NORMAL, REPORTS]
                .map(|class| (0..20).map(|_| run_in(class, cpu)).collect::<HashSet<_>>());
            normal.is_disjoint(&reports) && !normal.contains(&None) && !reports.contains(&None)
        });
        is_over.store(true, Relaxed);
    });
    hold_until("the cores are back", || runtime.metrics().cores() == 0);
}

#[test]
fn nothing_runs_on_a_solitary_threads_hypertwin() {
    let builder =
        Runtime::builder().arbiter(UseArbiter::Never).pin(true).policy(FixedPolicy::new());
    let (runtime, topology) = (builder.build().unwrap(), topology());
    let solitary = Builder::new().class(Class::SOLITARY).spawn_on(&runtime.handle(), move || {
        let others: Vec<_> = (0..200).map(|_| arachne::spawn(cpu)).collect();
        let twins = topology.twins_of(cpu().unwrap());
        let is_near = |other| Some(other) == cpu() || twins.contains(other);
        others
            .into_iter()
            .filter_map(|other| other.join().unwrap())
            .filter(|&other| is_near(other))
            .count()
    });
    assert_eq!(solitary.unwrap().join().unwrap(), 0);
}

#[test]
fn spawns_stay_on_their_spawners_node() {
    let (topology, all) =
        (topology(), Runtime::builder().arbiter(UseArbiter::Never).policy(FixedPolicy::new()));
    let count = all.build().unwrap().metrics().cores();
    let builder = Runtime::builder().arbiter(UseArbiter::Never).pin(true).min_cores(count);
    let runtime = builder.policy(DefaultPolicy::default().stay_on_node(true)).build().unwrap();
    let node_of =
        |cpu: Option<usize>| topology.places().iter().find(|it| Some(it.cpu) == cpu).unwrap().node;
    for core in 0..count {
        // An idle worker on another node may steal a few.
        hold_until("a run of spawns stays on the node", || {
            let spawner = Builder::new().on_core(core);
            let spawner = spawner.spawn_on(&runtime.handle(), || {
                (cpu(), [(); 12].map(|()| arachne::spawn(cpu).join().unwrap()))
            });
            let (parent, children) = spawner.unwrap().join().unwrap();
            children.into_iter().all(|child| node_of(child) == node_of(parent))
        });
    }
}
