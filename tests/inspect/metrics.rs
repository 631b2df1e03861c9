//! Metrics, in both of their formats.

use std::collections::BTreeMap;
use std::time::Duration;

use support::{fixed, hold_until, serial};

#[test]
fn a_long_turn_shows_as_delay_in_the_histogram_and_both_formats_agree() {
    const TURN: Duration = Duration::from_millis(40);
    let runtime = serial();
    assert_eq!(runtime.metrics().scheduling_delay().quantile(0.5), None);
    runtime.run(|| std::thread::sleep(TURN));
    hold_until("the turn is counted", || runtime.metrics().scheduling_delay().count() > 1000);
    let metrics = runtime.metrics();
    let delays = metrics.scheduling_delay();
    // Arrivals throughout the turn would have waited for half of it, on average.
    assert!(delays.quantile(1.0).unwrap() >= TURN.mul_f64(0.99));
    assert!(delays.sum() >= 1000 * TURN / 2 && delays.quantile(0.0) < delays.quantile(1.0));

    let page = metrics.prometheus().to_string();
    let samples =
        page.lines().filter(|line| !line.starts_with('#')).map(|it| it.split_once(' ').unwrap());
    let samples: BTreeMap<_, f64> = samples.map(|(name, it)| (name, it.parse().unwrap())).collect();
    let json = serde_json::to_value(&metrics).unwrap();
    for (name, value) in [
        ("arachne_spawned_total", &json["spawned"]),
        ("arachne_cores", &json["cores"]),
        ("arachne_worker_busy_seconds_total{worker=\"0\"}", &json["workers"][0]["busy_seconds"]),
        ("arachne_scheduling_delay_seconds_count", &json["scheduling_delay"]["count"]),
        (
            "arachne_scheduling_delay_seconds_bucket{le=\"+Inf\"}",
            &json["scheduling_delay"]["count"],
        ),
        ("arachne_scheduling_delay_seconds_sum", &json["scheduling_delay"]["sum_seconds"]),
    ] {
        assert!(
            samples[name] > 0.0 && Some(samples[name]) == value.as_f64(),
            "{name}\n{page}\n{json}"
        );
    }
    assert!(samples.contains_key("arachne_scheduling_delay_seconds_bucket{le=\"0.000001\"}"));
}

#[test]
fn an_exclusive_thread_delays_nothing() {
    let runtime = fixed(1);
    let exclusive = arachne::Builder::new().class(arachne::Class::EXCLUSIVE);
    exclusive
        .spawn_on(&runtime.handle(), || std::thread::sleep(Duration::from_millis(20)))
        .unwrap();
    let has_worked = |it: &arachne::WorkerMetrics| it.turns > 0 && it.finished > 0;
    hold_until("it has ended", || runtime.metrics().workers().iter().any(has_worked));
    assert_eq!(runtime.metrics().scheduling_delay().count(), 0);
}

#[test]
fn no_total_of_time_ever_falls() {
    let runtime = support::fixed(2);
    let load = runtime.spawn(|| {
        for round in 0..2000 {
            let work = move || support::spin_for(std::time::Duration::from_micros(round % 50));
            arachne::spawn(work).join().unwrap();
        }
    });
    let totals = || -> Vec<_> {
        let of = |it: &arachne::WorkerMetrics| {
            [it.core_time, it.busy_time, it.idle_time, it.runnable_time, it.scheduling_delay.sum()]
        };
        runtime.metrics().workers().iter().flat_map(of).collect()
    };
    let mut before = totals();
    while !load.is_finished() {
        let after = totals();
        assert!(before.iter().zip(&after).all(|(old, new)| old <= new), "{before:?} {after:?}");
        before = after;
    }
}
