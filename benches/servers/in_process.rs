//! The experiments that need no sockets: long requests among short ones, and CPU time.

use std::time::Duration;

use support::bench::go::GO;
use support::bench::{is_selected, show_nanos};
use support::process::allowed_cpus;

use crate::arrivals::Outcome;
use crate::chart::Chart;
use crate::report::{Report, Target, round_length, show_share};
use crate::service::{ARACHNE, Generator, Service, TOKIO, Work};

const PEERS: [(&str, &str); 2] = [(ARACHNE, ARACHNE), (TOKIO, TOKIO)];

pub fn run(report: &mut Report) {
    let cpus = allowed_cpus();
    if is_selected("long requests") {
        long_requests(&cpus, report);
    }
    if is_selected("CPU time") {
        cpu_time(&cpus, report);
    }
}

pub fn steady(busy_cores: f64, generator: Generator) -> Work {
    let (usual, long) = (Duration::from_micros(10), (0.0, Duration::ZERO));
    Work { usual, long, busy_cores, length: round_length(), spell: Duration::MAX, generator }
}

fn long_requests(cpus: &[usize], report: &mut Report) {
    let (cpus, generator) = match cpus {
        [first, rest @ ..] if rest.len() > 1 => (rest, Generator::Apart(*first)),
        all => (all, Generator::Among(all)),
    };
    let mut chart = Chart::new("long-requests", "load, %", "latency of the short requests, µs");
    for percent in [10, 30, 60] {
        let (usual, long) = (Duration::from_micros(1), (0.01, Duration::from_millis(1)));
        let busy_cores = cpus.len() as f64 * f64::from(percent) / 100.0;
        let work = Work { usual, long, ..steady(busy_cores, generator) };
        let name = format!("1% long requests, {percent}% load");
        let figures = report
            .comparison(&name, &PEERS, |peer| Service::start(peer, cpus).offer(work).0.figures());
        report.latency_rows(&name, &figures, Target::AtMost(1.0), Target::AtMost(1.0));
        for (at, figure) in Outcome::FIGURES[..2].iter().enumerate() {
            let points = figures.scaled(at, 1e-3).map(|(peer, y)| (format!("{peer}, {figure}"), y));
            chart.add(percent.into(), points);
        }
    }
    report.save(&chart.log_y());
}

fn cpu_time(cpus: &[usize], report: &mut Report) {
    let (generator, cpus) = (Generator::Apart(cpus[0]), &cpus[1..]);
    let mut chart = Chart::new("cpu-time", "load, %", "CPU used, %");
    for percent in [1, 10, 50] {
        let work = steady(cpus.len() as f64 * f64::from(percent) / 100.0, generator);
        let name = format!("10 µs requests, {percent}% load");
        let peers = [ARACHNE, GO, TOKIO].map(|it| (it, it));
        let figures = report.comparison(&name, &peers, |&peer| {
            if peer == GO {
                let [.., used, p50] = work.offer_to_go(cpus);
                return [used / cpus.len() as f64, p50];
            }
            let (outcome, used) = Service::start(peer, cpus).offer(work);
            let share = used.div_duration_f64(work.length) / cpus.len() as f64;
            [share, outcome.latency.percentile(50.0)]
        });
        let (cpu, p50) = match percent {
            1 => (Target::AtMost(2.0), Target::None),
            50 => (Target::AtMost(1.15), Target::AtMost(1.0)),
            _ => (Target::None, Target::None),
        };
        report.row(&name, "CPU", &figures, 0, show_share, cpu);
        report.row(&name, "p50", &figures, 1, show_nanos, p50);
        chart.add(percent.into(), figures.scaled(0, 100.0));
    }
    report.save(&chart);
}
