//! The built-in policies, driven as a runtime would drive them.

use std::time::Duration;

use arachne_policy::{
    Class, CoreId, CoreUse, DefaultPolicy, FixedPolicy, InvalidSetting, Load, Placement, Plan,
    Planner, Policy, Sample,
};

fn start(policy: impl Policy, min: usize, max: usize) -> Planner {
    let mut planner = Planner::start(Box::new(policy), min, max).unwrap();
    grant(&mut planner, max);
    planner
}

/// Adds or removes cores until the plan has what it requests, up to `supply`.
fn grant(planner: &mut Planner, supply: usize) {
    loop {
        let plan = planner.plan();
        let (held, due) = (plan.cores().len(), plan.requested().min(supply));
        if held < due {
            let free = (0..).map(CoreId::new).find(|&core| plan.use_of(core).is_none());
            planner.core_added(free.unwrap());
        } else if held > due {
            planner.core_removed(plan.next_to_release().unwrap());
        } else {
            return;
        }
    }
}

fn sample(loads: &[(usize, f64)], coreless: f64) -> Sample {
    let cores = loads.iter().map(|&(id, busy)| (CoreId::new(id), Load::new(busy, busy))).collect();
    Sample::new(Duration::ZERO, cores, Load::new(coreless, coreless))
}

#[test]
fn default_follows_backlog_up_and_idleness_down_to_the_minimum() {
    let mut planner = start(DefaultPolicy::default(), 2, 256);
    for expected in 3..=256 {
        planner.backlog();
        grant(&mut planner, 256);
        assert_eq!(planner.plan().cores().len(), expected);
    }
    planner.backlog();
    assert_eq!(planner.plan().requested(), 256);
    planner.idle();
    assert_eq!(planner.plan().requested(), 2);
}

#[test]
fn default_gives_up_the_quietest_core() {
    let mut planner = start(DefaultPolicy::default(), 0, 3);
    (0..3).for_each(|id| planner.core_added(CoreId::new(id)));
    planner.sample(&sample(&[(0, 0.7), (1, 0.1), (2, 0.7)], 0.0));
    grant(&mut planner, 3);
    assert_eq!(planner.plan().cores(), [0, 2].map(CoreId::new));
}

#[test]
fn coreless_load_is_demand() {
    let mut planner = start(DefaultPolicy::default(), 1, 4);
    planner.sample(&sample(&[(0, 0.9)], 0.9));
    assert_eq!(planner.plan().requested(), 2);
}

#[test]
fn an_exclusive_thread_adds_a_core_and_closes_it_to_others() {
    let mut planner = start(DefaultPolicy::default(), 0, 4);
    planner.backlog();
    grant(&mut planner, 4);
    let tenant = planner.tenant_arrived(Class::EXCLUSIVE);
    grant(&mut planner, 4);
    let seat = planner.plan().seat_of(tenant).unwrap();
    let normal = planner.plan().cores_for(Class::NORMAL);
    assert!(normal.len() == 1 && !normal.contains(&seat));

    planner.idle();
    grant(&mut planner, 4);
    assert_eq!(planner.plan().cores(), [seat]);
    planner.tenant_left(tenant);
    assert_eq!(planner.plan().requested(), 0);
}

#[test]
fn tenants_outlast_a_shrinking_grant_and_are_seated_again() {
    for mut planner in [start(DefaultPolicy::default(), 0, 3), start(FixedPolicy::new(), 0, 3)] {
        let tenants = [(); 4].map(|()| planner.tenant_arrived(Class::EXCLUSIVE));
        let seated = |planner: &Planner| tenants.map(|t| planner.plan().seat_of(t).is_some());
        grant(&mut planner, 3);
        assert_eq!(seated(&planner), [true, true, true, false]);
        planner.tenant_left(tenants[3]);
        grant(&mut planner, 1);
        assert_eq!(seated(&planner).iter().filter(|&&has_core| has_core).count(), 1);
        grant(&mut planner, 3);
        assert_eq!(seated(&planner), [true, true, true, false]);
    }
}

#[test]
fn fixed_ignores_load() {
    let mut planner = start(FixedPolicy::new(), 0, 8);
    planner.sample(&sample(&[], 0.0));
    planner.idle();
    assert_eq!(planner.plan().requested(), 8);
}

#[test]
fn a_policy_that_panics_is_replaced_and_its_classes_stay_known() {
    const OWN: Class = Class::new(9);
    struct Fragile;
    impl Policy for Fragile {
        fn start(&mut self, plan: &mut Plan) -> Result<(), InvalidSetting> {
            plan.share_on(OWN, []);
            plan.share(Class::new(Class::LIMIT));
            plan.request(2);
            Ok(())
        }
        fn core_added(&mut self, core: CoreId, plan: &mut Plan) {
            plan.drain(core);
        }
        fn backlog(&mut self, _: &mut Plan) {
            panic!("fragile");
        }
    }
    let mut planner = start(Fragile, 0, 4);
    assert_eq!(planner.plan().use_of(CoreId::new(0)), Some(CoreUse::Idle));
    assert_eq!(planner.plan().placement(Class::new(Class::LIMIT)), None);
    planner.backlog();
    assert!(planner.has_failed());
    assert_eq!(planner.plan().placement(OWN), Some(&Placement::Anywhere));
    planner.backlog();
    assert_eq!(planner.plan().requested(), 3);
}
