//! The experiments that need no sockets: long requests among short ones, CPU time, and a batch job.

use std::env;
use std::process::Command;
use std::time::{Duration, Instant};

use support::bench::{is_selected, on_cpus, show_nanos};
use support::daemon::Actor;
use support::process::{allowed_cpus, cpu_time_of};
use support::subprocess::{FLAG, answer_lines};

use crate::arrivals::Outcome;
use crate::batch::Batch;
use crate::chart::Chart;
use crate::report::{Report, Target, round_length, show_share};
use crate::service::{ARACHNE, Generator, Service, TOKIO, Work};

const PEERS: [(&str, &str); 2] = [(ARACHNE, ARACHNE), (TOKIO, TOKIO)];
const ALONE: &str = "alone";
const UNMANAGED: &str = "no arbiter";
const ISOLATED: &str = "isolated";

pub fn run(report: &mut Report) {
    let cpus = allowed_cpus();
    if is_selected("long requests") {
        long_requests(&cpus, report);
    }
    if is_selected("CPU time") {
        cpu_time(&cpus, report);
    }
    if is_selected("batch job") {
        batch_job(&cpus, report);
    }
}

fn steady(busy_cores: f64, generator: Generator) -> Work {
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
        let figures = report.comparison(&name, &PEERS, |peer| {
            let (outcome, used) = Service::start(peer, cpus).offer(work);
            let share = used.div_duration_f64(work.length) / cpus.len() as f64;
            [share, outcome.latency.percentile(50.0)]
        });
        let target = if percent == 1 { Target::AtMost(2.0) } else { Target::None };
        report.row(&name, "CPU", &figures, 0, show_share, target);
        report.row(&name, "p50", &figures, 1, show_nanos, Target::None);
        chart.add(percent.into(), figures.scaled(0, 100.0));
    }
    report.save(&chart);
}

fn batch_job(cpus: &[usize], report: &mut Report) {
    if !Batch::can_isolate(cpus) {
        return eprintln!("Skipped the batch job: it needs root and a writable cpuset hierarchy.");
    }
    let (name, ways) = ("beside a batch job", [ISOLATED, UNMANAGED, ALONE].map(|way| (way, way)));
    let figures = report.comparison(name, &ways, |&way| {
        let batch = match way {
            ISOLATED => Batch::start_isolated(cpus),
            UNMANAGED => Some(Batch::start(cpus)),
            _ => None,
        };
        serve_beside(batch.as_ref(), cpus)
    });
    report.latency_rows(name, &figures, Target::None, Target::AtMost(1.5));
    report.row(name, "its share of the CPU left", &figures, 3, show_share, Target::Above(0.8));
}

/// The service's figures, and the batch job's share of the CPU time that the service left.
fn serve_beside(batch: Option<&Batch>, cpus: &[usize]) -> [f64; 4] {
    let mut command = Command::new(env::current_exe().unwrap());
    command.args([FLAG, "service"]).args(env::args().skip(1));
    command.envs(batch.and_then(Batch::arbiter).map(|socket| ("ARACHNE_SOCKET", socket)));
    let mut service = on_cpus(cpus, || Actor::start(&mut command));
    let pid = service.pid() as u32;
    let clocks = || (cpu_time_of(pid), batch.map_or(Duration::ZERO, Batch::cpu_time));
    let (began, before) = (Instant::now(), clocks());
    let answer = service.ask("go");
    let (all, after) = (began.elapsed() * cpus.len() as u32, clocks());
    let share = (after.1 - before.1).div_duration_f64(all.saturating_sub(after.0 - before.0));
    let figures: Vec<f64> = answer.split(' ').map(|word| word.parse().unwrap()).collect();
    [figures[0], figures[1], figures[2], share]
}

/// If this process was started to be the service beside a batch job, does that and exits.
pub fn play_service() {
    if !env::args().skip(1).take(2).eq([FLAG, "service"]) {
        return;
    }
    let cpus = allowed_cpus();
    let service = Service::start(ARACHNE, &cpus);
    let work = steady(0.15 * cpus.len() as f64, Generator::Among(&cpus));
    let work = Work { length: 2 * work.length, spell: work.length / 4, ..work };
    answer_lines(|_| service.offer(work).0.figures().map(|it| it.to_string()).join(" "))
}
