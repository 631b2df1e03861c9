//! The cache server beside stock memcached. Half of the CPUs serve, and the rest make the load.

use std::fmt::Debug;
use std::ops::RangeInclusive;
use std::str::FromStr;
use std::time::Duration;

use support::bench::{is_selected, scaled};
use support::process::{allowed_cpus, raise_descriptor_limit};

use crate::batch::Batch;
use crate::caches::{self, ALL, Cache, PER_REQUEST, STOCK};
use crate::chart::Chart;
use crate::generator::{Load, Pace, filled, offer};
use crate::report::{Report, Target, round_length, show_share};

const FEW: usize = 100;
const MOST: usize = 15_000;

struct Rig {
    generators: Vec<usize>,
    servers: Vec<usize>,
    /// For the open-loop experiments.
    connections: usize,
    skew: f64,
}

/// The value of `--name=VALUE` on the command line. A bad one ends the run.
fn option<T: FromStr + PartialOrd + Debug>(name: &str, range: RangeInclusive<T>) -> Option<T> {
    let prefix = format!("--{name}=");
    let word = std::env::args().find(|word| word.starts_with(&prefix))?;
    word[prefix.len()..].parse().ok().filter(|value| range.contains(value)).or_else(|| {
        eprintln!("{word}: the value must be a number in {range:?}");
        std::process::exit(2)
    })
}

pub fn run(report: &mut Report) {
    if !is_selected("cache") {
        return;
    } else if !caches::has_stock() {
        return eprintln!("Skipped the cache: it needs memcached (`apt install memcached`).");
    } else if raise_descriptor_limit() < scaled(MOST) + 1100 {
        return eprintln!("Skipped the cache: it needs a limit on descriptors above 16,100.");
    }
    let mut generators = allowed_cpus();
    let rig = Rig {
        servers: generators.split_off(generators.len() / 2),
        generators,
        connections: option("connections", 1..=MOST).unwrap_or(FEW),
        skew: option("skew", 0.0..=1.0).unwrap_or(0.0),
    };
    let caches = ALL.map(|name| {
        (name, filled(Cache::start(name, &rig.servers, scaled(MOST).max(rig.connections), None)))
    });
    let peak = rig.connections(&caches, report);
    rig.latency(&caches, peak, report);
    drop(caches);

    // With one server CPU there is nothing to balance or isolate, so these only show that they run.
    if rig.servers.len() > 1 {
        rig.skew(peak, report);
        rig.colocation(peak, report);
    } else {
        let (rig, mut unreported) = (Rig { servers: allowed_cpus(), ..rig }, Report::discarded());
        rig.skew(peak, &mut unreported);
        rig.colocation(peak, &mut unreported);
        eprintln!("Skew and colocation over sockets ran, but need more CPUs to mean anything.");
    }
}

impl Rig {
    /// Returns stock memcached's peak, in requests a second.
    fn connections(&self, caches: &[(&'static str, Cache)], report: &mut Report) -> f64 {
        let mut chart = Chart::new("connections", "connections", "thousands of requests a second");
        let mut peak = 0.0_f64;
        for connections in [FEW, 1000, MOST] {
            let name = format!("{connections} connections");
            let figures =
                report.comparison(&name, caches, |cache| self.saturate(cache, connections));
            let rate = |rate| format!("{rate:.0}");
            report.row(&name, "requests a second", &figures, 0, rate, Target::AtLeast(1.0));
            report.row(&name, "server's CPU", &figures, 1, show_share, Target::None);
            report.row(&name, "client's time not idle", &figures, 2, show_share, Target::None);
            peak = peak.max(figures.of(STOCK)[0]);
            chart.add(connections as f64, figures.scaled(0, 1e-3));
        }
        report.save(&chart.log_x());
        peak
    }

    fn saturate(&self, cache: &Cache, connections: usize) -> [f64; 3] {
        let (connections, length) = (scaled(connections), round_length());
        let load = Load { connections, pace: Pace::Closed, length };
        let outcome = offer(cache, &self.generators, load);
        let share = |time: Duration, cpus: &[usize]| {
            time.div_duration_f64(outcome.took) / cpus.len() as f64
        };
        [
            outcome.latency.count() as f64 / length.as_secs_f64(),
            share(outcome.servers_cpu, &self.servers),
            1.0 - share(outcome.generators_idle, &self.generators),
        ]
    }

    fn at_rate(&self, cache: &Cache, per_second: f64, skew: f64, length: Duration) -> [f64; 3] {
        let load =
            Load { connections: self.connections, pace: Pace::Open { per_second, skew }, length };
        offer(cache, &self.generators, load).figures()
    }

    fn latency(&self, caches: &[(&'static str, Cache)], peak: f64, report: &mut Report) {
        let offered = "thousands of requests offered a second";
        let mut charts = [("latency-p50", "p50 latency, µs"), ("latency-p99", "p99 latency, µs")]
            .map(|(name, y)| Chart::new(name, offered, y).log_y());
        for percent in [10, 30, 50, 70, 90] {
            let (name, rate) = (format!("{percent}% of peak"), peak * f64::from(percent) / 100.0);
            let figures = report.comparison(&name, caches, |cache| {
                self.at_rate(cache, rate, self.skew, round_length())
            });
            (0..2).for_each(|at| charts[at].add(rate / 1e3, figures.scaled(at, 1e-3)));
            if percent == 50 {
                report.latency_rows(&name, &figures, Target::None, Target::AtMost(0.7));
            }
        }
        charts.iter().for_each(|chart| report.save(chart));
    }

    fn skew(&self, peak: f64, report: &mut Report) {
        let caches = ALL
            .map(|name| (name, filled(Cache::start(name, &self.servers, self.connections, None))));
        let mut chart = Chart::new("skew", "% of load on hot connections", "p99 latency, µs");
        for percent in [0, 40, 80] {
            let (name, skew) = (format!("{percent}% skew"), f64::from(percent) / 100.0);
            let length = report.round_length();
            let figures = report
                .comparison(&name, &caches, |cache| self.at_rate(cache, peak / 2.0, skew, length));
            report.latency_rows(&name, &figures, Target::None, Target::None);
            chart.add(percent.into(), figures.scaled(1, 1e-3));
        }
        report.save(&chart.log_y());
    }

    fn colocation(&self, peak: f64, report: &mut Report) {
        if !Batch::can_isolate(&self.servers) {
            return eprintln!("Skipped colocation over sockets: it needs root and cpusets.");
        }
        let (name, length) = ("cache beside a batch job", report.round_length());
        let figures =
            report.comparison(name, &[PER_REQUEST, STOCK].map(|it| (it, it)), |&server| {
                let batch = match server {
                    STOCK => Batch::start(&self.servers),
                    _ => Batch::start_isolated(&self.servers).unwrap(),
                };
                let cache = filled(Cache::start(
                    server,
                    &self.servers,
                    self.connections,
                    batch.arbiter().as_deref(),
                ));
                self.at_rate(&cache, peak / 4.0, self.skew, length)
            });
        report.latency_rows(name, &figures, Target::None, Target::None);
    }
}
