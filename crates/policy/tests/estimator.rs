//! The estimator's decisions, as a function of load alone.

use std::time::Duration;

use arachne_policy::{Estimator, Load};

/// The estimate once a load has lasted long enough not to be noise.
fn settled(estimator: &mut Estimator, cores: usize, load: Load) -> usize {
    (0..100).fold(cores, |_, _| estimator.estimate(cores, load))
}

#[test]
fn grows_at_the_load_factor_and_not_below() {
    let mut estimator = Estimator::new();
    assert_eq!(estimator.estimate(4, Load::new(3.95, 5.9)), 4);
    assert_eq!(estimator.estimate(4, Load::new(3.95, 6.0)), 5);
    assert_eq!(Estimator::new().load_factor(3.0).estimate(4, Load::new(3.95, 6.0)), 4);
}

#[test]
fn shrinks_only_below_the_mark_by_the_hysteresis() {
    let mut estimator = Estimator::new().hysteresis(0.2);
    assert_eq!(estimator.estimate(2, Load::new(1.6, 3.0)), 3);
    assert_eq!(settled(&mut estimator, 3, Load::new(1.41, 1.5)), 3);
    assert_eq!(settled(&mut estimator, 3, Load::new(1.39, 1.5)), 2);
}

#[test]
fn a_utilization_threshold_replaces_the_load_factor() {
    let mut estimator = Estimator::new().max_utilization(0.5);
    assert_eq!(estimator.estimate(2, Load::new(0.9, 50.0)), 2);
    assert_eq!(estimator.estimate(2, Load::new(1.0, 1.0)), 3);
    assert_eq!(settled(&mut estimator, 3, Load::new(0.95, 1.0)), 3);
    assert_eq!(settled(&mut estimator, 3, Load::new(0.9, 1.0)), 2);
}

#[test]
fn a_burst_core_stays_for_its_interval_and_goes_once_the_load_fits() {
    let mut estimator = Estimator::new();
    assert_eq!(estimator.burst(1), 2);
    assert_eq!(estimator.estimate(2, Load::new(0.01, 0.01)), 2);
    assert_eq!(estimator.estimate(2, Load::new(1.2, 1.3)), 2);
    assert_eq!(settled(&mut estimator, 2, Load::new(0.8, 1.6)), 2, "one core would be overloaded");
    assert_eq!(settled(&mut estimator, 2, Load::new(0.8, 1.0)), 1);
}

#[test]
fn a_mark_near_zero_does_not_keep_a_core_for_ever() {
    let mut estimator = Estimator::new();
    assert_eq!(estimator.estimate(1, Load::new(0.05, 4.0)), 2);
    assert_eq!(estimator.estimate(2, Load::new(0.02, 0.02)), 1);
}

#[test]
fn calm_returns_256_cores_in_one_step() {
    let mut estimator = Estimator::new();
    for cores in 0..256 {
        let load = Load::new(0.9 * cores as f64 + 0.01, 2.0 * cores as f64 + 0.01);
        assert_eq!(estimator.estimate(cores, load), cores + 1);
    }
    assert_eq!(estimator.estimate(256, Load::new(0.3, 0.3)), 1);
    assert_eq!(estimator.estimate(1, Load::default()), 0);
}

#[test]
fn more_running_than_cores_is_overload() {
    assert_eq!(Estimator::new().estimate(3, Load::new(4.0, 4.0)), 4);
}

#[test]
fn steady_load_settles() {
    for tenths in 1..400 {
        let demand = f64::from(tenths) / 10.0;
        let mut estimator = Estimator::new();
        let mut history = vec![0];
        for _ in 0..200 {
            let cores = history[history.len() - 1];
            // Each core is a single-server queue with random arrivals.
            let busy = (demand / cores.max(1) as f64).min(0.99);
            let load =
                Load::new(demand.min(cores.max(1) as f64), cores as f64 * busy / (1.0 - busy));
            history.push(estimator.estimate(cores, load));
        }
        let settled = history[100];
        assert!(history[100..].iter().all(|&cores| cores == settled), "{demand}: {history:?}");
        assert!(settled as f64 >= demand);
    }
}

#[test]
fn a_dip_within_the_noise_moves_no_core_and_a_backlog_under_steady_load_is_remembered() {
    let (mut estimator, steady) = (Estimator::new(), Load::new(3.6, 4.5));
    assert_eq!(settled(&mut estimator, 5, steady), 4);
    assert_eq!(estimator.burst(4), 5);
    assert_eq!(settled(&mut estimator, 5, steady), 5);
    assert_eq!(estimator.estimate(5, Load::new(3.0, 3.5)), 5);
    assert_eq!(estimator.estimate(5, Load::new(0.5, 0.5)), 1);
}

#[test]
fn a_delay_target_replaces_the_thresholds_and_ignores_a_backlog_of_short_turns() {
    let mut estimator = Estimator::new().queue_delay(Duration::from_micros(100));
    let waiting = |micros, runnable| {
        let mut load = Load::new(1.8, runnable);
        load.queue_delay = Duration::from_micros(micros);
        load
    };
    assert_eq!(estimator.estimate(2, waiting(90, 90.0)), 2);
    assert_eq!(estimator.burst(2), 2);
    assert_eq!(estimator.estimate(2, waiting(110, 2.5)), 3);
    assert_eq!(estimator.burst(3), 4);
    assert_eq!(settled(&mut estimator, 4, Load::new(0.5, 0.5)), 1);
}

#[test]
fn bad_settings_are_named_with_their_values() {
    let new = Estimator::new;
    for (estimator, expected) in [
        (new().load_factor(f64::NAN), "load_factor = NaN"),
        (new().load_factor(-1.0), "load_factor = -1"),
        (new().max_utilization(90.0), "max_utilization = 90"),
        (new().hysteresis(9.0), "hysteresis = 9"),
        (new().queue_delay(Duration::ZERO), "queue_delay = 0s"),
        (new().interval(Duration::ZERO), "interval = 0ns"),
    ] {
        let message = estimator.validate().unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
}
