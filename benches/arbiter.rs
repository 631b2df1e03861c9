//! How fast the arbiter moves a core, and what using it costs.

use std::sync::mpsc;
use std::time::{Duration, Instant};
use std::{env, thread};

use arachne_arbiter::internal::Topology;
use arachne_arbiter::internal::allocate::{Allocator, Demand};
use arachne_arbiter::{CpuList, Priority};
use support::bench::clock::{Laps, nanos, ticks};
use support::bench::runtimes::{named_spawns, pinned, signals};
use support::bench::{Comparison, Goal, Table, floor, is_selected, on_cpu, scaled, two_cpus};
use support::daemon::Daemon;
use support::{hold_until, process, subprocess};

const ROUNDS: usize = 15;
const LARGE: &str = "allocation, 256 cores and 64 clients";

fn main() {
    subprocess::play();
    let cpus = CpuList::from_iter(two_cpus()).to_string();
    let start = |unmanaged| {
        Daemon::start(env::current_exe().unwrap(), &["--cpus", &cpus, "--unmanaged", unmanaged])
    };
    let mut table = Table::new(&["arbiter", "embedded", "wake floor", "floor"]);
    let (one_managed, both_managed) = (start("1"), start("0"));
    {
        let embedded = pinned(2);
        let arbitrated = both_managed.runtime().min_cores(2).max_cores(2).build().unwrap();
        assert_eq!(arbitrated.metrics().cores(), 2);
        let mean = |samples: Vec<f64>| vec![samples.iter().sum::<f64>() / samples.len() as f64];
        let wakes = |limit| Goal::Peer("wake floor", Some(limit));

        let mut comparison = Comparison::default();
        (comparison.local("request until running on a free core", wakes(2.5)))
            .with("arbiter", || grants(&one_managed, || ()))
            .with("wake floor", floor::wake);
        (comparison.local("request until running on another process's core", wakes(3.5)))
            .with("arbiter", || grants_from_a_holder(&one_managed))
            .with("wake floor", floor::wake);
        comparison
            .local(LARGE, wakes(3.0))
            .with("arbiter", || allocations(256, 64))
            .with("wake floor", floor::wake);
        for (name, cores, clients) in [
            ("allocation, 64 cores and 16 clients", 64, 16),
            ("allocation, 64 cores and 64 clients", 64, 64),
            ("allocation, 256 cores and 16 clients", 256, 16),
            ("allocation, 256 cores and 256 clients", 256, 256),
        ] {
            comparison
                .local(name, Goal::Row(LARGE, None))
                .with("arbiter", move || allocations(cores, clients));
        }
        (comparison.remote("remote spawn, mean", Goal::Peer("embedded", Some(1.05))))
            .with("arbiter", || mean(named_spawns(&arbitrated)))
            .with("embedded", || mean(named_spawns(&embedded)));
        (comparison.remote("remote signal, mean", Goal::Peer("embedded", Some(1.05))))
            .with("arbiter", || mean(signals(&arbitrated)))
            .with("embedded", || mean(signals(&embedded)));
        comparison.run(ROUNDS, &mut table);

        if is_selected("idle daemon") {
            thread::sleep(Duration::from_millis(100));
            let before = process::sleeps_of(both_managed.process.pid());
            thread::sleep(Duration::from_millis(scaled(3000) as u64));
            let wakes = process::sleeps_of(both_managed.process.pid()) - before;
            let cells = [("arbiter", format!("{wakes} wake-ups"))];
            table.row(
                "idle daemon, with a client",
                &cells,
                String::new(),
                Some(("none".to_owned(), wakes == 0)),
            );
        }
    }
    println!("{table}");
}

/// Times from one thread's request until another, which was asleep, runs on the core. The
/// requester shares the daemon's CPU, and sleeps meanwhile.
fn grants(daemon: &Daemon, prepare: impl Fn() + Send) -> Vec<f64> {
    let (client, count, [shared, managed]) = (&daemon.connect(), scaled(300), two_cpus());
    let (report, reports) = mpsc::channel();
    thread::scope(|scope| {
        scope.spawn(move || {
            let mut thread = client.enroll_current_thread().unwrap();
            for _ in 0..count {
                let core = thread.wait_for_core().unwrap();
                let running_at = ticks();
                assert_eq!((core.cpu(), nix::sched::sched_getcpu()), (managed, Ok(managed)));
                client.request(0, Priority::HIGHEST);
                drop(core);
                report.send(running_at).unwrap();
            }
        });
        on_cpu(shared, move || {
            let sample = |_| {
                prepare();
                // Long enough for the daemon and the waiting thread to be asleep again, and, as for
                // the floor, too short for the host to put the idle CPU into a deep sleep.
                let settling = Instant::now();
                while settling.elapsed() < Duration::from_micros(80) {
                    thread::yield_now();
                }
                let requested_at = ticks();
                client.request(1, Priority::HIGHEST);
                nanos(reports.recv().unwrap() - requested_at)
            };
            (0..count).map(sample).collect()
        })
    })
}

/// The core belongs to a spinning process of lower priority, which gets it back after each sample.
fn grants_from_a_holder(daemon: &Daemon) -> Vec<f64> {
    let holder = daemon.cast(&["holder", "7", "polite"]);
    hold_until("the holder has the core", || !daemon.cpus_of(holder.pid()).is_empty());
    let spinner =
        std::fs::read_dir(format!("/proc/{}/task", holder.pid())).unwrap().last().unwrap();
    let spinner = spinner.unwrap().file_name().to_str().unwrap().parse().unwrap();
    let has_core = || process::cpus_allowed_for(spinner) == CpuList::from_iter([two_cpus()[1]]);
    grants(daemon, || hold_until("the holder has the core again", has_core))
}

/// Clients of different users ask for half as much again as there is. A quarter will not share
/// hypertwins and a quarter want one node. One client changes its request before each allocation.
fn allocations(cores: usize, clients: usize) -> Vec<f64> {
    let (allocator, mut random) =
        (Allocator::new(&Topology::uniform(2, cores / 4, 2)), fastrand::Rng::with_seed(1));
    let mut demand = |user: usize, current| {
        let mut demand = Demand::new(
            user as u32,
            random.usize(..=3 * cores / clients),
            Priority::new(user as u8 % 3).unwrap(),
        );
        (demand.no_shared_hypertwins, demand.one_numa_node, demand.current) =
            (user % 4 == 1, user % 4 == 2, current);
        demand
    };
    let mut demands: Vec<_> = (0..clients).map(|user| demand(user, CpuList::EMPTY)).collect();
    let (mut laps, mut turn) = (Laps::new(300), 0);
    while laps.is_running() {
        let grants = allocator.allocate(&demands);
        demands.iter_mut().zip(grants).for_each(|(demand, grant)| demand.current = grant);
        turn = (turn + 1) % clients;
        demands[turn] = demand(turn, demands[turn].current);
        laps.lap(1);
    }
    laps.finish()
}
