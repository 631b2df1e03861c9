//! The example service over PostgreSQL and Redis, on tokio and on Arachne. The service, the databases
//! and the clients share all the CPUs, so nothing here spins.

use std::iter;
use std::process::Command;
use std::time::{Duration, Instant};

use support::bench::{is_selected, show_nanos};
use support::postgres::Postgres;
use support::process::cpu_time_of;
use support::redis::Redis;
use support::server::Server;

use crate::arrivals::{Outcome, poisson};
use crate::http_clients::{Request, send_all};
use crate::report::{Report, Target, round_length};

const CONNECTIONS: usize = 64;
/// The requests that compute bring it to about two thirds of the CPUs.
const SHARE_BESIDE_STALLS: f64 = 0.25;

/// What the request with this number asks for, if not an item, and whether its latency is kept apart.
type Mix = fn(usize) -> Option<(String, bool)>;

const ONLY_ITEMS: Mix = |_| None;

pub fn run(report: &mut Report) {
    if !is_selected("from tokio") {
        return;
    }
    let folder = crate::build(&["--package", "arachne-service"]);
    let (postgres, redis) = (Postgres::start(), Redis::start());
    let start = |program| {
        let mut command = Command::new(folder.join(program));
        Server::start(command.args(["127.0.0.1:0", &postgres.url(), &redis.url()]))
    };
    let programs = ["on-arachne", "on-arachne-serve", "on-tokio"].map(start);
    let [attribute, serve, tokio] = programs.each_ref();
    let all = [("attribute", attribute), ("with serve", serve), ("tokio", tokio)];
    // These tails vary more than most.
    let (length, usual_rounds) = (4 * round_length(), std::mem::replace(&mut report.rounds, 9));

    let saturate = |server: &Server, mix| {
        let end = Instant::now() + length;
        let (outcome, cpu) =
            offer(server, iter::repeat(None).take_while(|_| Instant::now() < end), mix);
        let count = outcome.latency.count() as f64;
        [
            count / length.as_secs_f64(),
            cpu.as_nanos() as f64 / count,
            outcome.latency.percentile(99.0),
        ]
    };
    let name = "from tokio, saturated";
    let figures = report.comparison(name, &all, |server| saturate(server, ONLY_ITEMS));
    report.row(
        name,
        "requests a second",
        &figures,
        0,
        |it| format!("{it:.0}"),
        Target::AtLeast(0.97),
    );
    report.row(name, "CPU for each", &figures, 1, show_nanos, Target::AtMost(1.1));

    let peak = figures.of("tokio")[0];
    let at_load = |server: &Server, share: f64, mix| {
        let (outcome, cpu) = offer(server, poisson(share * peak, length, 1).map(Some), mix);
        [outcome.latency.percentile(99.0), cpu.as_nanos() as f64 / outcome.latency.count() as f64]
    };
    let name = "from tokio, half load";
    let figures = report.comparison(name, &all, |server| at_load(server, 0.5, ONLY_ITEMS));
    report.row_with_range(name, "p99", &figures, 0, Target::AtMost(1.1));
    report.row(name, "CPU for each", &figures, 1, show_nanos, Target::AtMost(1.1));

    let name = "from tokio, saturated with handlers of 100 µs";
    let figures =
        report.comparison(name, &all, |it| saturate(it, |_| Some(("/compute/100".into(), false))));
    report.row_with_range(name, "p99", &figures, 2, Target::AtMost(1.2));

    let stalls: [(_, Mix, _); 3] = [
        (
            "1 in 500 blocks for 10 ms",
            |at| (at % 500 == 0).then(|| ("/block/10000".into(), true)),
            Target::AtMost(0.25),
        ),
        (
            "1 in 100 computes for 1 to 10 ms",
            |at| {
                (at % 100 == 0)
                    .then(|| (format!("/compute/{}", 1000 + at / 100 * 7919 % 9000), true))
            },
            Target::AtMost(0.4),
        ),
        (
            "12 block for 300 ms",
            |at| (100..112).contains(&at).then(|| ("/block/300000".into(), true)),
            Target::Below(3e6),
        ),
    ];
    for (name, mix, target) in stalls {
        let name = format!("from tokio, {name}");
        let figures =
            report.comparison(&name, &all, |server| at_load(server, SHARE_BESIDE_STALLS, mix));
        report.row_with_range(&name, "p99 of the rest", &figures, 0, target);
    }

    let name = "from tokio, 200 computing tasks";
    let figures = report.comparison(name, &all, |server| {
        let (began, before) = (Instant::now(), cpu_time_of(server.pid()));
        let (path, answer) = ("/primes".to_owned(), "148933\n".to_owned());
        send_all(server.address, 1, iter::once(Request { due: None, path, answer, is_long: true }));
        [(cpu_time_of(server.pid()) - before).div_duration_f64(began.elapsed())]
    });
    report.row(name, "cores used", &figures, 0, |it| format!("{it:.2}"), Target::Above(1.8));
    report.rounds = usual_rounds;
}

/// Sends a request at each of `dues`. Also returns the CPU time that the server used.
fn offer(
    server: &Server,
    dues: impl Iterator<Item = Option<Instant>>,
    mix: Mix,
) -> (Outcome, Duration) {
    let request = |(due, number): (_, usize)| {
        let id = 1 + number % 1000;
        let (path, answer, is_long) = match mix(number) {
            Some((path, is_long)) => (path, String::new(), is_long),
            None => (format!("/items/{id}"), format!("item {id}: view"), false),
        };
        Request { due, path, answer, is_long }
    };
    let before = cpu_time_of(server.pid());
    let outcome = send_all(server.address, CONNECTIONS, dues.zip(1..).map(request));
    (outcome, cpu_time_of(server.pid()) - before)
}
