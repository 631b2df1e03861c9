//! From one core to all that the machine has, beside tokio and Go.

use std::time::{Duration, Instant};

use arachne::Runtime;
use support::bench::go::{self, GO};
use support::bench::runtimes::LIGHT;
use support::bench::{Figure, is_selected, on_cpus, scaled, show_nanos};
use support::process::{allowed_cpus, cpu_time, raise_descriptor_limit};
use support::server::Server;
use support::spin_for;

use crate::chart::Chart;
use crate::connections;
use crate::fan_out::{PART, requests, with_tasks};
use crate::report::{Report, Target, round_length};
use crate::service::{ARACHNE, OS_THREADS, TOKIO};

const BATCH: usize = 64;
const PARTS_FOR_EACH_CORE: usize = 4;
/// Each step's load, as a share of the machine.
const STEPS: [f64; 9] = [0.05, 0.2, 0.4, 0.6, 0.8, 0.6, 0.4, 0.2, 0.05];
/// Requests grow with the machine, so that one thread can send enough of them.
const REQUEST_FOR_EACH_CORE: Duration = Duration::from_micros(50);

pub fn run(report: &mut Report) {
    if !is_selected("scaling") {
        return;
    }
    raise_descriptor_limit();
    let cpus = allowed_cpus();
    let mut charts = [
        Chart::new("scaling-spawns", "cores", "spawns and joins, thousands a second"),
        Chart::new("scaling-fan-out", "cores", "p50 of a fan-out, µs"),
        Chart::new("scaling-skew", "cores", "computing done, % of one core"),
    ];
    let sizes = (0..).map(|power| 1 << power).take_while(|&size| size < cpus.len());
    for cores in sizes.chain([cpus.len()]) {
        let (cpus, x) = (&cpus[..cores], cores as f64);
        let name = format!("scaling, {cores} of the cores");
        let peers = contenders(&[ARACHNE, LIGHT, GO, TOKIO]);
        let figures = report.comparison(&name, &peers, |peer| {
            on_cpus(cpus, || [spawn_rate(peer, cores), Figure::of(fan_outs(peer, cpus)).p50])
        });
        report.row(&name, "spawns a second", &figures, 0, |it| format!("{it:.0}"), Target::None);
        report.row(&name, "fan-out", &figures, 1, show_nanos, Target::None);
        charts[0].add(x, figures.scaled(0, 1e-3));
        charts[1].add(x, figures.scaled(1, 1e-3));

        let figures =
            report.comparison(&name, &contenders(&[ARACHNE, OS_THREADS, GO, TOKIO]), |&peer| {
                let start = || {
                    if peer == GO {
                        Server::start(&mut go::command("serve"))
                    } else {
                        connections::start_server(peer)
                    }
                };
                connections::under_skew(&on_cpus(cpus, start), round_length(), cores as u64)
            });
        report.row(&name, "under skew, cores of computing", &figures, 0, show_cores, Target::None);
        report.row(&name, "under skew, p99", &figures, 1, show_nanos, Target::None);
        charts[2].add(x, figures.scaled(0, 100.0));
    }
    charts.iter().for_each(|chart| report.save(chart));
    follow_load(cpus.len(), report);
}

fn contenders(names: &[&'static str]) -> Vec<(&'static str, &'static str)> {
    names.iter().filter(|&&name| name != GO || go::is_available()).map(|&it| (it, it)).collect()
}

fn show_cores(cores: f64) -> String {
    format!("{cores:.2}")
}

/// It has a core for each CPU that the caller may use.
fn ours(peer: &str) -> Runtime {
    if peer == LIGHT { support::light(Runtime::builder()) } else { Runtime::builder() }
        .build()
        .unwrap()
}

/// A spawner for each core starts batches of empty threads, and joins them.
fn spawn_rate(peer: &str, cores: usize) -> f64 {
    macro_rules! batches {
        ($spawn:expr, |$handle:ident| $join:expr) => {{
            let (began, mut count) = (Instant::now(), 0);
            while began.elapsed() < round_length() / 2 {
                for $handle in [(); BATCH].map(|()| $spawn) {
                    $join.unwrap();
                }
                count += BATCH;
            }
            count
        }};
    }
    let rate = |began: Instant, count: usize| count as f64 / began.elapsed().as_secs_f64();
    match peer {
        GO => go::figures::<1>("spawn rate", &[(round_length() / 2).as_nanos() as f64])[0],
        TOKIO => {
            let (runtime, began) = (tokio::runtime::Runtime::new().unwrap(), Instant::now());
            let start =
                |_| runtime.spawn(async { batches!(tokio::spawn(async {}), |it| it.await) });
            rate(
                began,
                Vec::from_iter((0..cores).map(start))
                    .into_iter()
                    .map(|it| runtime.block_on(it).unwrap())
                    .sum(),
            )
        }
        _ => {
            let (runtime, began) = (ours(peer), Instant::now());
            let start = |_| runtime.spawn(|| batches!(arachne::spawn(|| ()), |it| it.join()));
            rate(
                began,
                Vec::from_iter((0..cores).map(start))
                    .into_iter()
                    .map(|it| it.join().unwrap())
                    .sum(),
            )
        }
    }
}

/// The ideal is 20 µs on any number of cores.
fn fan_outs(peer: &str, cpus: &[usize]) -> Vec<f64> {
    let parts = PARTS_FOR_EACH_CORE * cpus.len();
    match peer {
        GO => go::samples("fan-out", cpus, 1000),
        TOKIO => {
            let runtime = tokio::runtime::Runtime::new().unwrap();
            runtime.block_on(runtime.spawn(with_tasks!(1000, parts, tokio::spawn))).unwrap()
        }
        _ => ours(peer).run(|| {
            requests!(
                1000,
                arachne::scope(|s| (0..parts).for_each(|_| drop(s.spawn(|| spin_for(PART)))))
            )
        }),
    }
}

/// Load rises and falls. Each millisecond brings a share of it.
fn follow_load(cores: usize, report: &mut Report) {
    const HELD: &str = "Arachne, cores held";
    let (name, length) =
        ("scaling, load that rises and falls", Duration::from_millis(scaled(300) as u64));
    let figures = report.comparison(
        name,
        &contenders(&[HELD, ARACHNE, GO, TOKIO]),
        |&peer| -> [f64; STEPS.len()] {
            let request = move || support::compute_for(REQUEST_FOR_EACH_CORE * cores as u32);
            match peer {
                GO => go::figures("steps", &[&[length.as_nanos() as f64], &STEPS[..]].concat()),
                TOKIO => {
                    let runtime = tokio::runtime::Runtime::new().unwrap();
                    STEPS.map(|share| {
                        offer(share, length, cpu_time, || {
                            drop(runtime.spawn(async move { request() }))
                        })
                    })
                }
                _ => {
                    let runtime = ours(peer);
                    let held = || runtime.metrics().workers().iter().map(|it| it.core_time).sum();
                    let used = || if peer == HELD { held() } else { cpu_time() };
                    STEPS.map(|share| offer(share, length, used, || drop(runtime.spawn(request))))
                }
            }
        },
    );
    let mut chart = Chart::new("scaling-load", "time, ms", "CPU used or held, % of the machine");
    for (step, share) in STEPS.into_iter().enumerate() {
        report.row(
            name,
            &format!("cores at {:.0}%", 100.0 * share),
            &figures,
            step,
            show_cores,
            Target::None,
        );
        let points =
            figures.scaled(step, 100.0 / cores as f64).chain([("load".to_owned(), 100.0 * share)]);
        chart.add((step + 1) as f64 * length.as_millis() as f64, points);
    }
    report.save(&chart);
}

/// Keeps this share of the cores busy for a while. Returns how fast `used` grew.
fn offer(share: f64, length: Duration, used: impl Fn() -> Duration, spawn: impl Fn()) -> f64 {
    let (began, before, mut sent) = (Instant::now(), used(), 0);
    while began.elapsed() < length {
        let due = (share * began.elapsed().div_duration_f64(REQUEST_FOR_EACH_CORE)) as u64;
        (sent..due).for_each(|_| spawn());
        sent = due;
        std::thread::sleep(Duration::from_millis(1));
    }
    used().saturating_sub(before).div_duration_f64(began.elapsed())
}
