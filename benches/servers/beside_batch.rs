//! A service that shares the machine with a batch job, under each way of protecting it.

use std::env;
use std::process::Command;
use std::time::{Duration, Instant};

use support::bench::steal::{MachineTime, machine_time};
use support::bench::{is_selected, on_cpus, show_nanos};
use support::daemon::Actor;
use support::process::{allowed_cpus, cpu_time_of};
use support::subprocess::{FLAG, answer_lines};

use crate::batch::Batch;
use crate::caches::{self, Cache, STOCK, WRAPPED};
use crate::generator::{Load, Pace, filled, offer};
use crate::in_process::steady;
use crate::report::{Report, Target, round_length, show_share};
use crate::service::{Generator, NO_SPIN, Service, Work};

const BOOSTED: &str = "boosted";
const ISOLATED: &str = "isolated";
const IDLE_CLASS: &str = "chrt --idle";
const UNMANAGED: &str = "no arbiter";
const ALONE: &str = "alone";

pub fn run(report: &mut Report) {
    let cpus = allowed_cpus();
    if !is_selected("service beside a batch job") && !is_selected("memcached beside a batch job") {
        return;
    } else if !Batch::can_boost() {
        return eprintln!("Skipped the batch job: it needs the right to a real-time class.");
    }
    if is_selected("service beside a batch job") {
        own_service(&cpus, report);
    }
    if is_selected("memcached beside a batch job") && caches::has_stock() {
        memcached(&cpus, report);
    }
}

fn start_batch(way: &str, cpus: &[usize]) -> Option<Batch> {
    match way {
        BOOSTED => Some(Batch::start_beside_boosts(cpus)),
        ISOLATED => Batch::start_isolated(cpus),
        IDLE_CLASS => Some(Batch::start_idle(cpus)),
        UNMANAGED => Some(Batch::start(cpus)),
        _ => None,
    }
}

fn own_service(cpus: &[usize], report: &mut Report) {
    let mut ways = [BOOSTED, ISOLATED, IDLE_CLASS, UNMANAGED, ALONE].map(|it| (it, it)).to_vec();
    ways.retain(|&(way, _)| way != ISOLATED || Batch::can_isolate(cpus));
    let name = "beside a batch job";
    let figures =
        report.comparison(name, &ways, |way| serve_beside(start_batch(way, cpus).as_ref(), cpus));
    let baseline = figures.against(IDLE_CLASS);
    report.latency_rows(name, &figures, Target::None, Target::AtMost(1.2));
    report.row(name, "p99", &baseline, 1, show_nanos, Target::AtMost(1.0));
    for target in [Target::Above(0.85), Target::AtLeast(1.0)] {
        report.row(name, "its share of the CPU left", &baseline, 3, show_share, target);
    }
    report.row(name, "the share left idle", &baseline, 4, show_share, Target::None);
}

/// The service's figures, and the shares of the CPU time that it left which the batch job had, and nobody.
fn serve_beside(batch: Option<&Batch>, cpus: &[usize]) -> [f64; 5] {
    let mut command = Command::new(env::current_exe().unwrap());
    command.args([FLAG, "service"]).args(env::args().skip(1));
    command.envs(batch.and_then(Batch::arbiter).map(|socket| ("ARACHNE_SOCKET", socket)));
    let mut service = on_cpus(cpus, || Actor::start(&mut command));
    let pid = service.pid() as u32;
    let of_batch = || batch.map_or(Duration::ZERO, Batch::cpu_time);
    let clocks = || [cpu_time_of(pid), of_batch(), machine_time(MachineTime::Idle)];
    let (began, before) = (Instant::now(), clocks());
    let answer = service.ask("go");
    let (all, after) = (began.elapsed() * cpus.len() as u32, clocks());
    let left = all.saturating_sub(after[0] - before[0]);
    let share = |at: usize| (after[at] - before[at]).div_duration_f64(left);
    let figures: Vec<f64> = answer.split(' ').map(|word| word.parse().unwrap()).collect();
    [figures[0], figures[1], figures[2], share(1), share(2)]
}

/// If this process was started to be the service beside a batch job, does that and exits.
pub fn play_service() {
    if !env::args().skip(1).take(2).eq([FLAG, "service"]) {
        return;
    }
    let cpus = allowed_cpus();
    let service = Service::start(NO_SPIN, &cpus);
    let work = steady(0.15 * cpus.len() as f64, Generator::Among(&cpus));
    let work = Work { length: 2 * work.length, spell: work.length / 4, ..work };
    answer_lines(|_| service.offer(work).0.figures().map(|it| it.to_string()).join(" "))
}

/// The generator has the first CPU, which it shares with the daemon and the wrapper.
fn memcached(cpus: &[usize], report: &mut Report) {
    let (name, (generators, servers)) = ("memcached beside a batch job", cpus.split_at(1));
    let pace = Pace::Open { per_second: 20_000.0 * servers.len() as f64, skew: 0.0 };
    let load = Load { connections: 100, pace, length: 4 * round_length() };
    let ways = [BOOSTED, IDLE_CLASS, UNMANAGED, ALONE].map(|way| (way, way));
    let figures = report.comparison(name, &ways, |&way| {
        let batch = start_batch(way, servers);
        let (server, arbiter) =
            (if way == BOOSTED { WRAPPED } else { STOCK }, batch.as_ref().and_then(Batch::arbiter));
        let cache = filled(Cache::start(server, servers, load.connections, arbiter.as_deref()));
        let helper = cache.helper();
        let wrapper = || helper.map_or(Duration::ZERO, cpu_time_of);
        let (began, before) = (Instant::now(), wrapper());
        let [p50, p99, lateness] = offer(&cache, generators, load).figures();
        [p50, p99, lateness, (wrapper() - before).div_duration_f64(began.elapsed())]
    });
    report.latency_rows(name, &figures, Target::None, Target::AtMost(1.3));
    report.row(name, "the helper's CPU", &figures, 3, show_share, Target::Below(0.003));
}
