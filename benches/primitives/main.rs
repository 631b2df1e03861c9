//! Thread and task primitives, beside tokio, may, std threads and the machine's floors.
//!
//! `cargo bench --bench primitives -- WORD` measures only the rows whose names contain `WORD`, and
//! `-- criterion` has criterion track the single-core figures from run to run instead.

mod crowds;
mod elasticity;
mod local;
mod memory;
mod peers;
mod remote;

use std::time::Duration;

use support::bench::runtimes::{Kinds, LIGHT, pinned};
use support::bench::{Comparison, Goal, Table, floor, is_quick, is_selected, two_cpus};

const ROUNDS: usize = 21;

fn main() {
    two_cpus();
    if memory::serve_as_child() || crowds::serve_as_child() {
        return;
    }
    let one_core = Kinds::pinned(1);
    let asks_for_criterion = std::env::args().any(|word| word == "criterion");
    if asks_for_criterion || is_quick() {
        track_with_criterion(&one_core.default);
    }
    if asks_for_criterion {
        return;
    }

    let mut table =
        Table::new(&["Arachne", LIGHT, "tokio", remote::FROM_OUTSIDE, "Go", "may", "std", "floor"]);
    // First, because may's threads never stop, and would count as the idle program's.
    elasticity::report(&mut table);
    {
        let (two_cores, peers) = (Kinds::pinned(2), peers::Peers::start());
        let crowd = is_selected("blocked on target").then(|| remote::Crowd::gather(pinned(2)));
        let mut comparison = Comparison::default();
        comparison.local("wake floor", Goal::LineFloor(None)).with("floor", floor::wake);
        remote::enter(&mut comparison, &two_cores, crowd.as_ref(), &peers);
        local::enter(&mut comparison, &one_core, &peers);
        comparison.run(ROUNDS, &mut table);
        remote::report_cpu(&mut table, &two_cores.default, &peers);
    }
    drop(one_core);
    memory::report(&mut table);
    memory::report_bursts(&mut table);
    crowds::report(&mut table);
    println!("{table}");
}

fn track_with_criterion(one_core: &arachne::Runtime) {
    let time = Duration::from_millis(if is_quick() { 20 } else { 2000 });
    let mut criterion =
        criterion::Criterion::default().warm_up_time(time).measurement_time(time).sample_size(10);
    let mut track = |name, operation: fn()| {
        criterion.bench_function(name, |bencher| {
            bencher.iter_custom(|count| {
                one_core.run(|| {
                    let start = std::time::Instant::now();
                    (0..count).for_each(|_| operation());
                    start.elapsed()
                })
            });
        });
    };
    track("null yield", arachne::yield_now);
    track("local spawn+join", || arachne::spawn(|| ()).join().unwrap());
    track("local spawn+wait, task", || arachne::wait(arachne::task::spawn(async {})).unwrap());
}
