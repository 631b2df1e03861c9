//! The policies that divide cores, on machines with hypertwins.

use std::collections::BTreeSet;
use std::time::Duration;

use arachne_policy::{
    Class, CoreId, CoreUse, CpuLocation, DefaultPolicy, Estimator, Load, Planner, Policy, Sample,
    SetsPolicy, StagePolicy,
};

/// Starts `policy` on a machine where CPU `n`'s hypertwin is `n + cpus / 2`, as Linux numbers them.
fn start(policy: impl Policy, cpus: usize, min: usize) -> Planner {
    let locations = (0..cpus).map(|cpu| (CoreId::new(cpu), CpuLocation::new(0, cpu % (cpus / 2))));
    let mut planner = Planner::start_on(locations, Box::new(policy), min, cpus).unwrap();
    grant(&mut planner, cpus);
    planner
}

/// Adds or removes cores until the plan has what it requests, up to `supply`.
fn grant(planner: &mut Planner, supply: usize) {
    loop {
        let plan = planner.plan();
        let wanted = [plan.preferred(), &plan.machine()].concat();
        let free = wanted.into_iter().find(|&core| plan.use_of(core).is_none());
        match plan.cores().len().cmp(&plan.requested().min(supply)) {
            std::cmp::Ordering::Less => planner.core_added(free.unwrap()),
            std::cmp::Ordering::Greater => planner.core_removed(plan.next_to_release().unwrap()),
            std::cmp::Ordering::Equal => return,
        }
    }
}

/// Feeds the planner many samples in which each class's demand is spread over its cores.
fn offer(planner: &mut Planner, demands: &[(Class, f64)], supply: usize) {
    for _ in 0..300 {
        let mut sample = Sample::new(Duration::ZERO, Vec::new(), Load::default());
        for &(class, demand) in demands {
            let cores = planner.plan().cores_for(class);
            let each = demand / cores.len() as f64;
            let load = Load::new(each.min(1.0), if each > 0.8 { 3.0 * each } else { each });
            sample.cores.extend(cores.into_iter().map(|core| (core, load)));
            sample.classes.push((class, demand));
        }
        planner.sample(&sample);
        grant(planner, supply);
    }
}

fn cores_of(planner: &Planner, class: Class) -> BTreeSet<usize> {
    planner.plan().cores_for(class).into_iter().map(CoreId::number).collect()
}

fn with_stages<const N: usize>(cpus: usize) -> (Planner, [Class; N]) {
    let mut policy = StagePolicy::default();
    let stages = std::array::from_fn(|at| policy.add(&at.to_string()).unwrap());
    (start(policy, cpus, cpus), stages)
}

#[test]
fn stages_divide_whole_physical_cores_in_proportion_with_the_fewest_changes() {
    let (mut planner, stages @ [a, b, c]) = with_stages(256);
    offer(&mut planner, &[(a, 64.0), (b, 32.0), (c, 32.0)], 256);
    let before = stages.map(|stage| cores_of(&planner, stage));
    assert_eq!(before.each_ref().map(BTreeSet::len), [128, 64, 64]);
    assert!(
        before.iter().all(|cores| cores.iter().all(|cpu| cores.contains(&((cpu + 128) % 256))))
    );

    offer(&mut planner, &[(a, 64.2), (b, 31.9), (c, 31.9)], 256);
    assert_eq!(stages.map(|stage| cores_of(&planner, stage)), before);
    offer(&mut planner, &[(a, 48.0), (b, 48.0), (c, 32.0)], 256);
    let after = stages.map(|stage| cores_of(&planner, stage));
    assert_eq!(after.each_ref().map(BTreeSet::len), [96, 96, 64]);
    assert!(
        after[0].is_subset(&before[0]) && after[1].is_superset(&before[1]) && after[2] == before[2]
    );
}

#[test]
fn an_odd_core_does_not_swing_between_stages_of_about_equal_load() {
    let (mut planner, stages @ [a, b, c]) = with_stages(8);
    offer(&mut planner, &[(a, 1.85), (b, 1.75), (c, 0.4)], 8);
    let before = stages.map(|stage| cores_of(&planner, stage));
    offer(&mut planner, &[(a, 1.75), (b, 1.85), (c, 0.4)], 8);
    assert_eq!(stages.map(|stage| cores_of(&planner, stage)), before);
}

#[test]
fn an_empty_stage_has_somewhere_to_run_but_takes_no_core_from_the_others() {
    let (mut planner, stages @ [a, b, _]) = with_stages(8);
    offer(&mut planner, &[(a, 3.0), (b, 1.0)], 8);
    assert_eq!(stages.map(|stage| cores_of(&planner, stage).len()), [6, 2, 2]);
    assert!(cores_of(&planner, a).is_disjoint(&cores_of(&planner, b)));
}

#[test]
fn more_stages_than_cores_are_packed_evenly_and_follow_the_grant() {
    let (mut planner, stages @ [a, b, c, d]) = with_stages(4);
    let demands = [(a, 0.2), (b, 0.2), (c, 0.2), (d, 0.6)];
    offer(&mut planner, &demands, 4);
    let cores = stages.map(|stage| cores_of(&planner, stage));
    assert!(
        cores[0] == cores[1] && cores[1] == cores[2] && cores[3].is_disjoint(&cores[0]),
        "{cores:?}"
    );
    offer(&mut planner, &demands, 1);
    assert_eq!(stages.map(|stage| cores_of(&planner, stage).len()), [1; 4]);
    offer(&mut planner, &demands, 4);
    assert!(cores_of(&planner, d).is_disjoint(&cores_of(&planner, a)));
}

#[test]
fn stage_names_are_checked() {
    let mut policy = StagePolicy::default();
    (0..56).for_each(|at| _ = policy.add(&at.to_string()).unwrap());
    assert!(policy.add("7").unwrap_err().to_string().contains("another stage"));
    assert!(policy.add("more").unwrap_err().to_string().contains("56"));
}

#[test]
fn each_set_follows_its_own_load_and_they_share_a_shortage() {
    let (normal, reports) = (Class::NORMAL, Class::new(8));
    let policy =
        SetsPolicy::new(Estimator::new()).with(reports, Estimator::new().max_utilization(0.5));
    let mut planner = start(policy, 64, 0);
    let mut sizes = |demands: [f64; 2], supply| {
        offer(&mut planner, &[(normal, demands[0]), (reports, demands[1])], supply);
        assert!(cores_of(&planner, normal).is_disjoint(&cores_of(&planner, reports)));
        [normal, reports].map(|class| cores_of(&planner, class).len())
    };
    assert_eq!(sizes([7.0, 2.2], 64), [9, 5]);
    assert_eq!(sizes([0.5, 10.2], 64), [1, 21]);
    let short = sizes([7.0, 10.2], 12);
    assert!(short[0] + short[1] == 12 && !short.contains(&0), "{short:?}");
    assert_eq!(sizes([0.5, 0.2], 64), [1, 1]);
    assert_eq!(sizes([0.5, 0.0], 64), [1, 0]);

    let twice = SetsPolicy::new(Estimator::new())
        .with(reports, Estimator::new())
        .with(reports, Estimator::new());
    assert!(Planner::start(Box::new(twice), 0, 4).unwrap_err().to_string().contains("class = 8"));
}

#[test]
fn a_solitary_thread_has_its_twin_held_and_idle_until_it_leaves() {
    let mut planner = start(DefaultPolicy::default(), 8, 0);
    planner.backlog();
    let tenants = [Class::SOLITARY, Class::EXCLUSIVE, Class::SOLITARY].map(|class| {
        let tenant = planner.tenant_arrived(class);
        grant(&mut planner, 8);
        tenant
    });
    planner.idle();
    grant(&mut planner, 8);
    let plan = planner.plan();
    let twin_of = |tenant| plan.use_of(plan.twins_of(plan.seat_of(tenant).unwrap())[0]);
    assert_eq!(
        (plan.cores().len(), [tenants[0], tenants[2]].map(twin_of)),
        (5, [Some(CoreUse::Idle); 2])
    );
    tenants.into_iter().for_each(|tenant| planner.tenant_left(tenant));
    grant(&mut planner, 8);
    assert!(planner.plan().cores().is_empty());
}
