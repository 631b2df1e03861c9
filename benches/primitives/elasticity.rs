//! How fast cores come and go, and what a runtime costs when it has nothing to do.

use std::sync::Mutex;
use std::thread::sleep;
use std::time::{Duration, Instant};

use arachne::Runtime;
use support::bench::{Figure, Table, is_selected, scaled};
use support::{process, spin_for};

pub fn report(table: &mut Table) {
    if is_selected("burst to a second core, calm to the minimum") {
        let (up, down) = bursts(scaled(100));
        let target = ("p50 ≤ 200 µs".to_owned(), up.p50 <= 200e3);
        table.row(
            "burst to a second core",
            &[("Arachne", up.to_string())],
            String::new(),
            Some(target),
        );
        let target = ("p99 ≤ 50 ms".to_owned(), down.p99 <= 50e6);
        table.row(
            "calm to the minimum",
            &[("Arachne", down.to_string())],
            String::new(),
            Some(target),
        );
    }
    if is_selected("idle program") {
        let (percent, wakes) = idle_cost(Duration::from_millis(scaled(3000) as u64));
        let target = ("< 0.5%, none".to_owned(), percent < 0.5 && wakes == 0);
        let cell = format!("{percent:.3}% CPU, {wakes} wake-ups");
        table.row("idle program", &[("Arachne", cell)], String::new(), Some(target));
    }
}

/// The two times of [`burst`], over `count` bursts.
fn bursts(count: usize) -> (Figure, Figure) {
    let runtime = Runtime::builder().min_cores(1).build().unwrap();
    let (up, down) = (0..count).map(|_| burst(&runtime)).unzip();
    (Figure::of(up), Figure::of(down))
}

/// The percentage of a CPU that an idle runtime uses over `window`, and how often it wakes.
fn idle_cost(window: Duration) -> (f64, u64) {
    let runtime = Runtime::builder().build().unwrap();
    burst(&runtime);
    sleep(Duration::from_millis(300));
    let (sleeps, used) = (process::arachne_sleeps(), process::cpu_time());
    sleep(window);
    let percent = 100.0 * (process::cpu_time() - used).div_duration_f64(window);
    (percent, process::arachne_sleeps() - sleeps)
}

/// Spawns 32 threads of 100 µs at once, on a runtime that holds at most one core. Returns the time
/// until one runs on another core, and from the end of the last until the extra cores have gone.
/// If none ran on another core, the first is the whole burst's time.
fn burst(runtime: &Runtime) -> (f64, f64) {
    let spread_after = Mutex::new(Duration::MAX);
    let length = runtime.run(|| {
        let (first_core, start) = (arachne::current_core(), Instant::now());
        let spread_after = &spread_after;
        arachne::scope(|scope| {
            for _ in 0..32 {
                scope.spawn(move || {
                    if arachne::current_core() != first_core {
                        let mut earliest = spread_after.lock().unwrap();
                        *earliest = start.elapsed().min(*earliest);
                    }
                    spin_for(Duration::from_micros(100));
                });
            }
        });
        start.elapsed()
    });
    let calm = Instant::now();
    support::hold_until("the cores are back", || runtime.metrics().cores() <= 1);
    let returned_after = calm.elapsed();
    // Let the workers and the monitor fall asleep, so that the next burst starts cold.
    sleep(Duration::from_millis(30));
    let spread_after = spread_after.into_inner().unwrap().min(length);
    (spread_after.as_nanos() as f64, returned_after.as_nanos() as f64)
}
