//! Rows in which work crosses from one core to another.

use std::future::poll_fn;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::mpsc;
use std::task::{Poll, Waker};
use std::time::Instant;

use arachne::{Runtime, task};
use support::bench::clock::{Laps, arrive, hand_offs};
use support::bench::go::{self, GO};
use support::bench::runtimes::{
    FAST, Kinds, STOP, await_signals, named_spawns, on_first_core, second_core, send_signals,
    signals,
};
use support::bench::{Comparison, Goal, Line, Table, is_selected, on_cpu, scaled, two_cpus};
use support::process;

use crate::peers::{Peers, spawn_may};

pub const FROM_OUTSIDE: &str = "tokio, from outside";
const SLOW: usize = 300;
const NAMED: &str = "remote spawn, named core";
const SIGNAL: &str = "remote signal";
const CPU: &str = "receiver's CPU during remote spawns";

static FINISHED: Line<AtomicUsize> = Line(AtomicUsize::new(0));

/// A runtime whose second core has 100,000 blocked threads.
pub struct Crowd {
    runtime: Runtime,
    threads: Vec<arachne::JoinHandle<()>>,
}

impl Crowd {
    pub fn gather(runtime: Runtime) -> Crowd {
        let spawn = |body: fn()| second_core().spawn_on(&runtime.handle(), body).unwrap();
        let threads = (0..scaled(100_000)).map(|_| spawn(arachne::block)).collect();
        spawn(|| ()).join().unwrap();
        Crowd { runtime, threads }
    }
}

impl Drop for Crowd {
    fn drop(&mut self) {
        assert!(self.threads.iter().all(|thread| !thread.is_finished()));
        self.threads.iter().for_each(|thread| thread.thread().signal());
        self.threads.drain(..).for_each(|thread| thread.join().unwrap());
    }
}

pub fn enter<'a>(
    comparison: &mut Comparison<'a>,
    kinds: &'a Kinds,
    crowd: Option<&'a Crowd>,
    peers: &'a Peers,
) {
    let (ours, tokio) = (&kinds.default, &peers.tokio_remote);
    let in_worker = |send: fn() -> Vec<f64>| {
        arachne::wait(peers.tokio_pair.spawn(async move { send() })).unwrap()
    };
    let worker_spawn = move || {
        in_worker(|| hand_offs(SLOW, || (tokio::spawn(async { arrive() }), let_it_be_stolen())))
    };
    let worker_wake =
        move || in_worker(|| wakes(SLOW, |waiter| drop(tokio::spawn(waiter)), let_it_be_stolen));
    let worker_dispatch =
        move || in_worker(|| dispatch(2000, || tokio::spawn(async { finish() }), let_it_be_stolen));
    let tokio_spawn = || from_first_cpu(|| hand_offs(SLOW, || tokio.spawn(async { arrive() })));
    let tokio_wake = || from_first_cpu(|| wakes(SLOW, |waiter| drop(tokio.spawn(waiter)), || ()));
    let tokio_dispatch =
        || from_first_cpu(|| dispatch(2000, || tokio.spawn(async { finish() }), || ()));

    (comparison.remote(NAMED, Goal::LineFloor(Some(1.45))))
        .with_kinds(kinds, named_spawns)
        .with("tokio", worker_spawn)
        .with(FROM_OUTSIDE, tokio_spawn)
        .with(GO, || go::samples("remote spawn", &two_cpus(), SLOW))
        .with("may", || from_first_cpu(|| hand_offs(SLOW, || spawn_may(arrive))))
        .with("std", std_spawns);
    (comparison.remote("remote spawn, placed by policy", Goal::LineFloor(Some(1.6))))
        .with_kinds(kinds, |ours| {
            on_first_core(ours, || hand_offs(FAST, || arachne::spawn(arrive)))
        });
    (comparison.remote(SIGNAL, Goal::LineFloor(Some(1.45))))
        .with_kinds(kinds, signals)
        .with("tokio", worker_wake)
        .with(FROM_OUTSIDE, tokio_wake)
        .with(GO, || go::samples("remote signal", &two_cpus(), SLOW))
        .with("may", may_signals)
        .with("std", std_signals);
    if let Some(crowd) = crowd {
        (comparison.remote("remote spawn, 100,000 blocked on target", Goal::Row(NAMED, Some(1.1))))
            .with("Arachne", || named_spawns(&crowd.runtime));
        (comparison
            .remote("remote signal, 100,000 blocked on target", Goal::Row(SIGNAL, Some(1.1))))
        .with("Arachne", || signals(&crowd.runtime));
    }
    (comparison.remote("remote spawn, task", Goal::LineFloor(Some(1.4))))
        .with("Arachne", || {
            on_first_core(ours, || hand_offs(FAST, || task::spawn(async { arrive() })))
        })
        .with("tokio", worker_spawn)
        .with(FROM_OUTSIDE, tokio_spawn);
    (comparison.remote("remote wake, task", Goal::LineFloor(Some(1.5))))
        .with("Arachne", || {
            on_first_core(ours, || wakes(FAST, |waiter| drop(task::spawn(waiter)), || ()))
        })
        .with("tokio", worker_wake)
        .with(FROM_OUTSIDE, tokio_wake);
    (comparison.remote("dispatch", Goal::BestPeer(Some(1.0))))
        .with_kinds(kinds, |ours| {
            on_first_core(ours, || dispatch(2000, || second_core().spawn(finish).unwrap(), || ()))
        })
        .with("tokio", worker_dispatch)
        .with(FROM_OUTSIDE, tokio_dispatch)
        .with(GO, || go::samples("dispatch", &two_cpus(), 20))
        .with("may", || from_first_cpu(|| dispatch(200, || spawn_may(finish), || ())));
    (comparison.remote("dispatch, task placed by policy", Goal::BestPeer(None)))
        .with("Arachne", || {
            on_first_core(ours, || dispatch(2000, || task::spawn(async { finish() }), || ()))
        })
        .with("tokio", worker_dispatch)
        .with(FROM_OUTSIDE, tokio_dispatch);
}

/// What the low latencies cost: the CPU that the receiving side uses while spawns arrive.
pub fn report_cpu(table: &mut Table, ours: &Runtime, peers: &Peers) {
    let share = |spawns: &dyn Fn() -> Vec<f64>| format!("{:.0}%", receivers_cpu(spawns));
    if is_selected(CPU) {
        let tokio =
            || from_first_cpu(|| hand_offs(SLOW, || peers.tokio_remote.spawn(async { arrive() })));
        let may = || from_first_cpu(|| hand_offs(SLOW, || spawn_may(arrive)));
        let cells = [
            ("Arachne", share(&|| named_spawns(ours))),
            (FROM_OUTSIDE, share(&tokio)),
            ("may", share(&may)),
        ];
        table.row(CPU, &cells, String::new(), None);
    }
}

/// As a percentage of one CPU. The sender never rests, so its whole CPU is subtracted.
fn receivers_cpu(spawns: &dyn Fn() -> Vec<f64>) -> f64 {
    let (start, used) = (Instant::now(), process::cpu_time());
    (0..scaled(20)).for_each(|_| drop(spawns()));
    let cpus = (process::cpu_time() - used).div_duration_f64(start.elapsed());
    (cpus - 1.0).max(0.0) * 100.0
}

/// A tokio worker keeps its newest task from the others, until there is a newer one.
fn let_it_be_stolen() {
    tokio::spawn(async {});
}

fn from_first_cpu(send: impl FnOnce() -> Vec<f64> + Send) -> Vec<f64> {
    on_cpu(two_cpus()[0], send)
}

/// The sender is not pinned, or its threads would inherit its CPU.
fn std_spawns() -> Vec<f64> {
    hand_offs(SLOW / 3, || std::thread::spawn(arrive))
}

fn may_signals() -> Vec<f64> {
    let waiter = spawn_may(|| await_signals(may::coroutine::park));
    let coroutine = waiter.coroutine().clone();
    from_first_cpu(|| send_signals(SLOW, || coroutine.unpark(), || waiter.join().unwrap()))
}

fn std_signals() -> Vec<f64> {
    let waiter = std::thread::spawn(|| {
        process::confine_to(&two_cpus()[1..]);
        await_signals(std::thread::park);
    });
    let thread = waiter.thread().clone();
    from_first_cpu(|| send_signals(SLOW, || thread.unpark(), || waiter.join().unwrap()))
}

type Waiter = std::pin::Pin<Box<dyn Future<Output = ()> + Send>>;

/// Wakes a task through its bare `Waker`, which is the least that any primitive needs.
fn wakes(count: usize, spawn: impl FnOnce(Waiter), after_each: impl Fn()) -> Vec<f64> {
    let (report, reports) = mpsc::channel::<Waker>();
    let mut is_known = false;
    spawn(Box::pin(poll_fn(move |cx| {
        arrive();
        if !std::mem::replace(&mut is_known, true) {
            report.send(cx.waker().clone()).unwrap();
        }
        if STOP.0.load(Acquire) { Poll::Ready(()) } else { Poll::Pending }
    })));
    after_each();
    let waker = reports.recv().unwrap();
    send_signals(
        count,
        || (waker.wake_by_ref(), after_each()).0,
        || assert!(reports.recv().is_err()),
    )
}

/// A spare may run some of a batch, so the count can have two writers.
#[inline(always)]
fn finish() {
    FINISHED.0.fetch_add(1, Release);
}

/// Each batch is timed until its last thread has run.
#[inline(always)]
fn dispatch<T>(batch: usize, spawn: impl Fn() -> T, after_batch: impl Fn()) -> Vec<f64> {
    let mut laps = Laps::new(20);
    while laps.is_running() {
        FINISHED.0.store(0, Release);
        (0..batch).for_each(|_| drop(spawn()));
        after_batch();
        while FINISHED.0.load(Acquire) < batch {}
        laps.lap(batch);
    }
    laps.finish()
}
