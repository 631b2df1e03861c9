//! A request that fans out into microsecond parts on two cores, joins them and replies.

use std::time::{Duration, Instant};

use support::bench::go::{self, GO};
use support::bench::{Figure, is_selected, on_cpus, scaled, show_nanos, two_cpus};
use support::spin_for;

use crate::report::{Report, Target};
use crate::service::{ARACHNE, TOKIO};

const NAME: &str = "fan-out to 8 parts of 5 µs";
const TASKS: &str = "Arachne's tasks";
const PARTS: usize = 8;
pub const PART: Duration = Duration::from_micros(5);
/// What the requester does between requests.
pub const GAP: Duration = Duration::from_micros(20);
const REQUESTS: usize = 5000;

/// It is a macro so that the request may await.
macro_rules! requests {
    ($count:expr, $request:expr) => {{
        let mut samples = Vec::with_capacity(2 * $count);
        for _ in 0..scaled($count) + scaled($count) / 10 {
            spin_for($crate::fan_out::GAP);
            let began = Instant::now();
            $request;
            samples.push(began.elapsed().as_nanos() as f64);
        }
        samples.split_off(scaled($count) / 10)
    }};
}

macro_rules! with_tasks {
    ($count:expr, $parts:expr, $spawn:path) => {
        async move {
            requests!(
                $count,
                for part in Vec::from_iter((0..$parts).map(|_| $spawn(async { spin_for(PART) }))) {
                    part.await.unwrap();
                }
            )
        }
    };
}

pub(crate) use {requests, with_tasks};

pub fn run(report: &mut Report) {
    if !is_selected(NAME) {
        return;
    }
    let peers = [ARACHNE, TASKS, TOKIO, GO, "rayon"].map(|it| (it, it));
    let figures = report.comparison(NAME, &peers, |peer| {
        let Figure { p50, p99 } = Figure::of(on_cpus(&two_cpus(), || samples(peer)));
        [p50, p99]
    });
    let ideal = (PART * PARTS as u32 / 2).as_nanos() as f64;
    let best = |at: usize| {
        let peers = [TOKIO, GO, "rayon"].into_iter();
        figures
            .against(peers.min_by(|a, b| figures.of(a)[at].total_cmp(&figures.of(b)[at])).unwrap())
    };
    for target in [Target::Below(1.15 * ideal), Target::AtMost(1.0)] {
        report.row(NAME, "p50", &best(0), 0, show_nanos, target);
    }
    report.row(NAME, "p99", &best(1), 1, show_nanos, Target::None);
}

fn samples(peer: &str) -> Vec<f64> {
    let ours = || arachne::Runtime::new().unwrap();
    match peer {
        ARACHNE => ours().run(|| {
            requests!(
                REQUESTS,
                arachne::scope(|s| (0..PARTS).for_each(|_| drop(s.spawn(|| spin_for(PART)))))
            )
        }),
        TASKS => {
            let runtime = ours();
            arachne::wait(runtime.spawn_task(with_tasks!(REQUESTS, PARTS, arachne::task::spawn)))
                .unwrap()
        }
        TOKIO => {
            let runtime = tokio::runtime::Builder::new_multi_thread().build().unwrap();
            runtime.block_on(runtime.spawn(with_tasks!(REQUESTS, PARTS, tokio::spawn))).unwrap()
        }
        GO => go::samples("fan-out", &two_cpus(), REQUESTS),
        _ => rayon::ThreadPoolBuilder::new().build().unwrap().install(|| {
            requests!(
                REQUESTS,
                rayon::scope(|s| (0..PARTS).for_each(|_| s.spawn(|_| spin_for(PART))))
            )
        }),
    }
}
