//! One core serves requests of 1 µs, of which one in a hundred takes 1 ms instead. The generator has the other CPU.

use std::iter;
use std::time::{Duration, Instant};

use support::bench::go::GO;
use support::bench::{is_selected, on_cpus, show_nanos, two_cpus};
use support::compute_for;

use crate::report::{Figures, Report, Target, round_length, show_share};
use crate::service::{ARACHNE, Generator, OS_THREADS, PREEMPTING, Service, TOKIO, Work};

pub fn run(report: &mut Report) {
    for percent in [10, 30, 60, 75, 85] {
        let name = format!("1% long, {percent}% load");
        if is_selected(&name) {
            at_load(&name, percent, report);
        }
    }
    for percent in [1, 10] {
        let name = format!("0% long, {percent}% load");
        if is_selected(&name) {
            let figures = compare(&name, &[PREEMPTING, ARACHNE], 0.0, percent, report);
            report.row(&name, "p99", &figures, 0, show_nanos, Target::None);
            report.row(&name, "CPU", &figures, 4, show_share, Target::AtMost(1.1));
        }
    }
    if is_selected("interrupted calls") {
        let peers = [("one CPU", 1), ("two CPUs", 2)];
        let name = "interrupted calls";
        let figures = report
            .comparison(name, &peers, |&cpus| [on_cpus(&two_cpus()[..cpus], interrupted_calls)]);
        report.row(name, "after a long turn", &figures, 0, show_share, Target::None);
    }
}

/// The share of `poll` calls that fail in the worst case: each ends a long turn, and other work is always waiting.
fn interrupted_calls() -> f64 {
    let runtime =
        arachne::Runtime::builder().max_cores(1).preempt_after(Duration::from_micros(100));
    let (runtime, began) = (runtime.build().unwrap(), Instant::now());
    let is_running = move || began.elapsed() < 5 * round_length();
    runtime.spawn(move || {
        while is_running() {
            arachne::yield_now()
        }
    });
    let call = || {
        compute_for(Duration::from_micros(fastrand::u64(100..1000)));
        nix::poll::poll(&mut [], 1u8).is_err()
    };
    let calls: Vec<_> = iter::from_fn(|| is_running().then(|| runtime.run(call))).collect();
    calls.iter().filter(|&&has_failed| has_failed).count() as f64 / calls.len() as f64
}

fn at_load(name: &str, percent: u32, report: &mut Report) {
    // A thread for each request cannot keep up with the higher loads.
    let peers = [PREEMPTING, GO, TOKIO, OS_THREADS, ARACHNE];
    let peers: Vec<_> = peers.into_iter().filter(|&it| it != OS_THREADS || percent == 10).collect();
    let figures = compare(name, &peers, 0.01, percent, report);
    let better = if figures.of(GO)[0] < figures.of(TOKIO)[0] { GO } else { TOKIO };
    let (short, long, rate) = match percent {
        10 => (Target::AtMost(0.2), Target::AtMost(1.5), Target::None),
        30 => (Target::AtMost(0.1), Target::AtMost(1.5), Target::None),
        60 => (Target::AtMost(0.1), Target::AtMost(2.5), Target::None),
        75 => (Target::AtMost(0.1), Target::None, Target::None),
        _ => (Target::None, Target::None, Target::AtLeast(0.97)),
    };
    report.row(name, "short p99", &figures.against(better), 0, show_nanos, short);
    report.row(name, "long p50", &figures, 1, show_nanos, long);
    report.row(name, "long p99", &figures, 2, show_nanos, Target::None);
    report.row(name, "requests a second", &figures, 3, |rate| format!("{rate:.0}"), rate);
    report.row(name, "CPU", &figures, 4, show_share, Target::None);
}

fn compare(
    name: &str,
    peers: &[&'static str],
    long_share: f64,
    percent: u32,
    report: &Report,
) -> Figures<5> {
    let [generator, server] = two_cpus();
    let work = Work {
        usual: Duration::from_micros(1),
        long: (long_share, Duration::from_millis(1)),
        busy_cores: f64::from(percent) / 100.0,
        length: 5 * round_length(),
        spell: Duration::MAX,
        generator: Generator::Apart(generator),
    };
    let peers: Vec<_> = peers.iter().map(|&it| (it, it)).collect();
    report.comparison(name, &peers, |&peer| {
        if peer == GO {
            let [figures @ .., _] = work.offer_to_go(&[server]);
            return figures;
        }
        let (outcome, used) = Service::start(peer, &[server]).offer(work);
        let (short, long, took) = (outcome.latency, outcome.long_latency, outcome.took);
        let rate = (short.count() + long.count()) as f64 / took.as_secs_f64();
        let cpus = used.div_duration_f64(took);
        [short.percentile(99.0), long.percentile(50.0), long.percentile(99.0), rate, cpus]
    })
}
