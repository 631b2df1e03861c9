//! Rows in which everything happens on one core.

use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use arachne::{Runtime, task};
use support::bench::clock::{nanos, ticks};
use support::bench::go::{self, GO};
use support::bench::runtimes::Kinds;
use support::bench::{Comparison, Goal, on_cpu, scaled, two_cpus};
use support::laps;

use crate::peers::{Peers, in_may, spawn_may};

static STOP: AtomicBool = AtomicBool::new(false);

/// Two threads yield to each other, so each of the timed one's yields is two switches.
macro_rules! thread_yields {
    ($batch:expr, $spawn:path, $yield_now:path) => {{
        STOP.store(false, Relaxed);
        let partner = $spawn(|| {
            while !STOP.load(Relaxed) {
                $yield_now();
            }
        });
        let samples = laps!(100, $batch, 2, $yield_now());
        STOP.store(true, Relaxed);
        partner.join().unwrap();
        samples
    }};
}

fn yields_in(runtime: &Runtime) -> Vec<f64> {
    runtime.run(|| thread_yields!(500, arachne::spawn, arachne::yield_now))
}

macro_rules! task_yields {
    ($spawn:path, $yield_now:path) => {
        async {
            STOP.store(false, Relaxed);
            let partner = $spawn(async {
                while !STOP.load(Relaxed) {
                    $yield_now().await;
                }
            });
            let samples = laps!(100, 500, 2, $yield_now().await);
            STOP.store(true, Relaxed);
            partner.await.unwrap();
            samples
        }
    };
}

fn yields_in_tokio(tokio: &tokio::runtime::Runtime) -> Vec<f64> {
    in_tokio(tokio, task_yields!(tokio::spawn, tokio::task::yield_now))
}

fn pairs_in(runtime: &Runtime) -> Vec<f64> {
    runtime.run(|| laps!(100, 200, 1, arachne::spawn(|| ()).join().unwrap()))
}

fn pairs_in_tokio(tokio: &tokio::runtime::Runtime) -> Vec<f64> {
    in_tokio(tokio, async { laps!(100, 200, 1, tokio::spawn(async {}).await.unwrap()) })
}

pub fn enter<'a>(comparison: &mut Comparison<'a>, kinds: &'a Kinds, peers: &'a Peers) {
    let (ours, tokio) = (&kinds.default, &peers.tokio_local);
    let tokio_yields = || yields_in_tokio(tokio);
    let tokio_null_yields =
        || in_tokio(tokio, async { laps!(100, 500, 1, tokio::task::yield_now().await) });
    let tokio_pairs = || pairs_in_tokio(tokio);
    let tokio_exits = || {
        in_tokio(tokio, async {
            futures::future::join_all(relay(|| tokio::spawn(async { leg() }))).await;
            relay_gaps()
        })
    };

    (comparison.local("yield", Goal::BestPeer(None)))
        .with_kinds(kinds, yields_in)
        .with("tokio", tokio_yields)
        .with(GO, || go::samples("yield", &two_cpus()[..1], 100))
        .with("may", || in_may(|| thread_yields!(500, spawn_may, may::coroutine::yield_now)))
        .with("std", || {
            on_one_cpu(|| thread_yields!(20, std::thread::spawn, std::thread::yield_now))
        });
    (comparison.local("yield, while tracing", Goal::Row("yield", None))).with("Arachne", || {
        let _recording = ours.handle().trace();
        yields_in(ours)
    });
    (comparison.local("yield, task", Goal::Peer("tokio", None)))
        .with("Arachne", || in_task(ours, task_yields!(task::spawn, task::yield_now)))
        .with("tokio", tokio_yields);
    (comparison.local("null yield", Goal::BestPeer(None)))
        .with_kinds(kinds, |ours| ours.run(|| laps!(100, 500, 1, arachne::yield_now())))
        .with("may", || in_may(|| laps!(100, 500, 1, may::coroutine::yield_now())))
        .with("std", || on_one_cpu(|| laps!(100, 20, 1, std::thread::yield_now())));
    (comparison.local("null yield, task", Goal::Peer("tokio", None)))
        .with("Arachne", || in_task(ours, async { laps!(100, 500, 1, task::yield_now().await) }))
        .with("tokio", tokio_null_yields);
    (comparison.local("local spawn+join", Goal::BestPeer(Some(0.45))))
        .with_kinds(kinds, pairs_in)
        .with("tokio", tokio_pairs)
        .with(GO, || go::samples("spawn and join", &two_cpus()[..1], 100))
        .with("may", || in_may(|| laps!(100, 20, 1, spawn_may(|| ()).join().unwrap())))
        .with("std", || on_one_cpu(|| laps!(100, 2, 1, std::thread::spawn(|| ()).join().unwrap())));
    (comparison.local("local spawn+join, task", Goal::Peer("tokio", Some(0.4))))
        .with("Arachne", || {
            in_task(ours, async { laps!(100, 200, 1, task::spawn(async {}).await.unwrap()) })
        })
        .with("tokio", tokio_pairs);
    (comparison.local("exit turnaround", Goal::BestPeer(None)))
        .with_kinds(kinds, |ours| {
            ours.run(|| {
                relay(|| arachne::spawn(leg)).into_iter().for_each(|leg| leg.join().unwrap())
            });
            relay_gaps()
        })
        .with("may", || {
            in_may(|| relay(|| spawn_may(leg)).into_iter().for_each(|leg| leg.join().unwrap()));
            relay_gaps()
        });
    (comparison.local("exit turnaround, task", Goal::Peer("tokio", None)))
        .with("Arachne", || {
            in_task(ours, async {
                futures::future::join_all(relay(|| task::spawn(async { leg() }))).await;
                relay_gaps()
            })
        })
        .with("tokio", tokio_exits);
}

fn on_one_cpu(body: impl FnOnce() -> Vec<f64> + Send) -> Vec<f64> {
    on_cpu(two_cpus()[0], body)
}

fn in_task(runtime: &Runtime, body: impl Future<Output = Vec<f64>> + Send + 'static) -> Vec<f64> {
    runtime.block_on(runtime.spawn_task(body)).unwrap()
}

/// As a task, which tokio runs faster than the future given to `block_on`.
fn in_tokio(
    runtime: &tokio::runtime::Runtime,
    body: impl Future<Output = Vec<f64>> + Send + 'static,
) -> Vec<f64> {
    on_one_cpu(|| runtime.block_on(runtime.spawn(body)).unwrap())
}

static LAST_EXIT: AtomicU64 = AtomicU64::new(0);
static GAPS: Mutex<Vec<u64>> = Mutex::new(Vec::new());

/// Queues threads that then run back to back.
fn relay<H>(spawn: impl Fn() -> H) -> Vec<H> {
    (0..scaled(2000)).map(|_| spawn()).collect()
}

/// Records the time from the last instruction of the thread before to its own first.
fn leg() {
    let gap = ticks() - LAST_EXIT.load(Relaxed);
    GAPS.lock().unwrap().push(gap);
    LAST_EXIT.store(ticks(), Relaxed);
}

fn relay_gaps() -> Vec<f64> {
    GAPS.lock().unwrap().drain(..).skip(1).map(nanos).collect()
}
