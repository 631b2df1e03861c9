//! Short requests beside others that block in the kernel or compute.

use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use support::bench::go::{self, GO};
use support::bench::{is_selected, on_cpus, scaled, show_nanos, two_cpus};
use support::process::cpu_time;
use support::server::Server;

use crate::arrivals::Delays;
use crate::connections::{self, OFFLOADING};
use crate::report::{Report, Target, round_length, show_share};
use crate::service::{ARACHNE, OS_THREADS, Service, TOKIO};

pub fn run(report: &mut Report) {
    let wanted =
        ["blocked", "computing", "client"].map(|part| is_selected(&format!("stalls {part}")));
    if !wanted.contains(&true) {
        return;
    }
    let peers: Vec<_> = [ARACHNE, TOKIO, GO, OS_THREADS].into_iter().map(|it| (it, it)).collect();
    let [blocked, computing, client] = wanted;
    if blocked {
        beside_blocked_tasks(&peers, report);
    }
    let peers = [&peers[..2], &[(OFFLOADING, OFFLOADING)], &peers[2..]].concat();
    if computing {
        beside_computing_connections(&peers, report);
    }
    if client {
        beside_blocking_clients(&peers, report);
    }
}

fn beside_blocked_tasks(peers: &[(&'static str, &str)], report: &mut Report) {
    let (name, length) =
        ("12 tasks blocked in the kernel", Duration::from_millis(scaled(300) as u64));
    let figures = report.comparison(name, peers, |&peer| {
        on_cpus(&two_cpus(), || match peer {
            GO => go::figures("blocking", &[length.as_nanos() as f64]),
            _ => sleep_and_probe(&Service::start(peer, &two_cpus()), length),
        })
    });
    report.row(
        name,
        "time for all",
        &figures,
        0,
        show_nanos,
        Target::Below(1.3 * length.as_nanos() as f64),
    );
    report.row(name, "p90 of short tasks", &figures, 1, show_nanos, Target::Below(2e6));
    report.row(name, "CPU time", &figures, 2, show_nanos, Target::None);
}

/// The time until the last sleeper has ended, the p90 delay of a task each millisecond, and CPU time.
fn sleep_and_probe(service: &Service, length: Duration) -> [f64; 3] {
    let (began, cpu_before) = (Instant::now(), cpu_time());
    let ((report_end, ends), (report_delay, delays)) = (mpsc::channel(), mpsc::channel());
    for report_end in vec![report_end; 12] {
        service.spawn_task(move || {
            (thread::sleep(length), report_end.send(began.elapsed()).unwrap()).1
        });
    }
    while began.elapsed() < length {
        let (due, report_delay) = (Instant::now(), report_delay.clone());
        service.spawn_task(move || report_delay.send(due.elapsed()).unwrap());
        thread::sleep(Duration::from_millis(1));
    }
    drop(report_delay);
    let (all, mut short) = (ends.iter().max().unwrap(), Delays::default());
    delays.iter().for_each(|delay| short.add(delay));
    [all.as_nanos() as f64, short.percentile(90.0), (cpu_time() - cpu_before).as_nanos() as f64]
}

fn beside_computing_connections(peers: &[(&'static str, &str)], report: &mut Report) {
    let name = "four connections that compute";
    let figures = report.comparison(name, peers, |&peer| {
        on_cpus(&two_cpus(), || connections::beside_computing(&server_of(peer), 3 * round_length()))
    });
    let limit = 2.0 * figures.of(OS_THREADS)[0] + 2e5;
    report.row(name, "p90 of light ones", &figures, 0, show_nanos, Target::Below(limit));
    report.row(name, "p99 of light ones", &figures, 1, show_nanos, Target::None);
    report.row(name, "computing done, in CPUs", &figures, 2, show_share, Target::AtLeast(0.95));
    report.row(name, "server's CPU", &figures, 3, show_share, Target::None);
}

fn beside_blocking_clients(peers: &[(&'static str, &str)], report: &mut Report) {
    let name = "8 of 16 connections block for 20 ms";
    let figures = report.comparison(name, peers, |&peer| {
        on_cpus(&two_cpus(), || connections::beside_blocking(&server_of(peer), 3 * round_length()))
    });
    let show_rate = |rate| format!("{rate:.0}");
    report.row(name, "the others' rate", &figures, 0, show_rate, Target::AtLeast(0.95));
    report.row(name, "their p99", &figures, 1, show_nanos, Target::AtMost(2.0));
}

fn server_of(peer: &str) -> Server {
    match peer {
        GO => Server::start(&mut go::command("serve")),
        _ => connections::start_server(peer),
    }
}
