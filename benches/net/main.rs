//! Sockets, beside tokio and Go. Each server is a process on one CPU, and its client has the other.

mod clients;
mod servers;

use std::io::Read;
use std::time::{Duration, Instant};

use arachne::net::{UnixDatagram, UnixStream};
use clients::{echo_round_trips, memory_for_each_connection};
use support::bench::go::GO;
use support::bench::runtimes::{named_spawns, pinned};
use support::bench::wrk::{has_wrk, wrk};
use support::bench::{
    Comparison, Figure, Goal, Notes, Table, is_selected, scaled, steal, two_cpus,
};
use support::process::{confine_to, raise_descriptor_limit};

const ROUNDS: usize = 7;
const MANY: usize = 10_000;
const QUIET: &str = "remote spawn, no sockets";

fn main() {
    let descriptors = raise_descriptor_limit();
    if servers::serve_as_child() {
        return;
    }
    confine_to(&two_cpus());
    let mut table = Table::new(&["Arachne", "tokio", GO, "bare epoll", "floor"]);
    round_trips(&mut table);
    events_among_waiters(&mut table);
    if descriptors > scaled(MANY) + 100 {
        throughput(&mut table);
        memory(&mut table);
        spawns_beside_sockets(&mut table);
    } else {
        eprintln!(
            "Skipped all but the round trips: they need a limit on descriptors above {MANY}."
        );
    }
    println!("{table}\n{}", steal::summary());
}

fn round_trips(table: &mut Table) {
    let cpu = Notes::new("server's CPU", |share| format!("{:.0}%", 100.0 * share));
    let mut comparison = Comparison::default();
    let servers = [
        ("Arachne", "echo threads"),
        ("tokio", "echo tokio"),
        (GO, "Go echo"),
        ("bare epoll", "echo bare"),
    ];
    let row = comparison.local("echo round trip", Goal::Peer("tokio", Some(0.8)));
    for (column, server) in servers {
        let cpu = &cpu;
        row.with(column, move || {
            let (samples, share) = echo_round_trips(server);
            cpu.add("echo round trip", column, share);
            samples
        });
    }
    let row = comparison.local("echo round trip, p99", Goal::Peer("tokio", Some(0.9)));
    for (column, server) in servers {
        row.with(column, move || vec![Figure::of(echo_round_trips(server).0).p99]);
    }
    comparison.run(2 * ROUNDS + 1, table);
    cpu.report(table);
}

/// A figure is the time for each request, so a lower one is more requests a second.
fn throughput(table: &mut Table) {
    if !has_wrk() {
        return eprintln!("Skipped the HTTP rows: they need wrk (`apt install wrk`).");
    }
    let rate = Notes::new("requests a second", |rate| format!("{rate:.0}"));
    let show_share = |share| format!("{:.0}%", 100.0 * share);
    let notes =
        [rate, Notes::new("server's CPU", show_share), Notes::new("client's CPU", show_share)];
    let hyper = &[("Arachne", "hyper tasks"), ("tokio", "hyper tokio"), (GO, "Go net/http")][..];
    let plain = &[("Arachne", "http threads"), ("tokio", "http tokio"), (GO, "Go http")][..];
    // With one request at a time, the client has as much to do as the server, and is as much the limit.
    for (name, connections, depth, servers) in [
        ("hyper, 64 connections, pipelined", 64, 16, hyper),
        ("hyper, 10,000 connections", MANY, 1, hyper),
        ("thread per connection, 64, pipelined", 64, 16, plain),
        ("thread per connection, 10,000", MANY, 1, plain),
    ] {
        let mut comparison = Comparison::default();
        let row = comparison.local(name, Goal::BestPeer((depth > 1).then_some(0.869)));
        for &(column, server) in servers {
            // It lasts for all rounds, so that only the first pays for its memory and descriptor
            // table.
            let (server, notes) = (servers::start(server), &notes);
            row.with(column, move || {
                let figures = steal::unspoiled(|| wrk(&server, scaled(connections), depth));
                notes
                    .iter()
                    .zip(figures)
                    .for_each(|(notes, figure)| notes.add(name, column, figure));
                vec![1e9 / figures[0]]
            });
        }
        comparison.run(if connections == MANY { 5 } else { ROUNDS }, table);
    }
    notes.iter().for_each(|notes| notes.report(table));
}

fn memory(table: &mut Table) {
    let bytes = |server| memory_for_each_connection(server, scaled(MANY));
    for (name, server, limit) in [
        ("memory for an idle connection, as a thread", "http threads", 8),
        ("memory for an idle connection, with the helper", "http requests", 1),
    ] {
        if is_selected(name) {
            let [ours, tokio] = [server, "http tokio"].map(bytes);
            let cells = [("Arachne", format!("{ours} B")), ("tokio", format!("{tokio} B"))];
            table.row(
                name,
                &cells,
                String::new(),
                Some((format!("≤ {limit} KiB"), ours <= limit << 10)),
            );
        }
    }
}

fn spawns_beside_sockets(table: &mut Table) {
    let (quiet, crowded) = (pinned(2), pinned(2));
    let await_one = |number: usize| {
        let (peer, mut socket) = UnixStream::pair().unwrap();
        let on_core = arachne::Builder::new().on_core(number % 2);
        (peer, on_core.spawn_on(&crowded.handle(), move || socket.read(&mut [0])).unwrap())
    };
    let waiters: Vec<_> = (0..1000).map(await_one).collect();
    std::thread::sleep(Duration::from_millis(50));
    let mut comparison = Comparison::default();
    comparison.remote(QUIET, Goal::LineFloor(None)).with("Arachne", || named_spawns(&quiet));
    (comparison.remote("remote spawn, 1,000 sockets awaited", Goal::Row(QUIET, Some(1.2))))
        .with("Arachne", || named_spawns(&crowded));
    comparison.run(3 * ROUNDS, table);
    for (peer, waiter) in waiters {
        assert!(!waiter.is_finished());
        drop(peer);
        waiter.join().unwrap().unwrap();
    }
}

/// From a send to a socket until one of the threads that wait for it has the datagram, and the
/// worker has nothing left to do.
fn events_among_waiters(table: &mut Table) {
    const FEW: &str = "one event, 10 waiters";
    let runtime = pinned(1);
    let events = |waiters: usize| {
        let (sender, receiver) = UnixDatagram::pair().unwrap();
        let (done, received) = arachne::sync::channel::unbounded();
        let serve = || {
            while receiver.recv(&mut [0]).unwrap() > 0 {
                done.try_send(()).unwrap();
            }
        };
        let time_one = |_| {
            let start = Instant::now();
            sender.send(&[0]).unwrap();
            received.recv().unwrap();
            arachne::yield_now();
            start.elapsed().as_nanos() as f64
        };
        runtime.run(|| {
            arachne::scope(|scope| {
                (0..waiters).for_each(|_| drop(scope.spawn(serve)));
                arachne::yield_now();
                let samples = (0..scaled(2000)).map(time_one).collect();
                receiver.shutdown(std::net::Shutdown::Read).unwrap();
                samples
            })
        })
    };
    let mut comparison = Comparison::default();
    comparison.local(FEW, Goal::LineFloor(None)).with("Arachne", || events(10));
    (comparison.local("one event, 10,000 waiters", Goal::Row(FEW, Some(2.0))))
        .with("Arachne", || events(scaled(MANY)));
    comparison.run(ROUNDS, table);
}
