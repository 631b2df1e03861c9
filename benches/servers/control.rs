//! How soon a cancelled thread ends, and how soon a high-priority one starts.

use std::sync::mpsc;
use std::time::{Duration, Instant};

use arachne::{Builder, Priority};
use support::bench::runtimes::{on_first_core, pinned, second_core};
use support::bench::{Figure, floor, is_selected, on_cpu, scaled, show_nanos, two_cpus};
use support::spin_for;

use crate::report::{Report, Target};
use crate::service::{ARACHNE, Service, TOKIO};

const JOB: Duration = Duration::from_micros(50);
const BACKLOG: Duration = Duration::from_millis(200);
const NORMAL: &str = "normal priority";

pub fn run(report: &mut Report) {
    if is_selected("cancel") {
        let name = "from cancel until the joiner runs";
        let ways = [(ARACHNE, cancellations as fn() -> _), ("wake floor", floor::wake)];
        let figures = report.comparison(name, &ways, |measure| [Figure::of(measure()).p50]);
        report.row(name, "p50", &figures, 0, show_nanos, Target::AtMost(10.0));
    }
    if is_selected("priority") {
        let name = "wait behind 200 ms of 50 µs jobs";
        let peers = [ARACHNE, NORMAL, TOKIO].map(|peer| (peer, peer));
        let figures = report.comparison(name, &peers, |peer| {
            let waits = Figure::of((0..scaled(5)).map(|_| wait_behind_backlog(peer)).collect());
            [waits.p50]
        });
        report.row(
            name,
            "p50",
            &figures,
            0,
            show_nanos,
            Target::Below(2.0 * JOB.as_nanos() as f64),
        );
    }
}

/// The thread is blocked on another core, whose worker has gone to sleep.
fn cancellations() -> Vec<f64> {
    let sample = |_| {
        let thread = second_core().spawn(arachne::block).unwrap();
        spin_for(Duration::from_micros(200));
        let start = Instant::now();
        thread.cancel();
        thread.join().unwrap_err();
        start.elapsed().as_nanos() as f64
    };
    on_first_core(&pinned(2), || (0..scaled(500)).map(sample).collect())
}

/// One core has the backlog, and the urgent job comes from a thread on the other.
fn wait_behind_backlog(peer: &str) -> f64 {
    let [outside, core] = two_cpus();
    let service = Service::start(peer, &[core]);
    on_cpu(outside, || {
        let (started, has_started) = mpsc::channel();
        for _ in 0..scaled(BACKLOG.div_duration_f64(JOB) as usize + 100) {
            service.spawn(|| spin_for(JOB));
        }
        spin_for(JOB.mul_f64(20.0 + fastrand::f64()));
        let sent = Instant::now();
        let urgent = move || started.send(sent.elapsed()).unwrap();
        match &service {
            Service::Arachne(runtime) if peer == ARACHNE => {
                Builder::new()
                    .priority(Priority::High)
                    .spawn_on(&runtime.handle(), urgent)
                    .unwrap();
            }
            _ => service.spawn(urgent),
        }
        has_started.recv().unwrap().as_nanos() as f64
    })
}
