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
const BLOCKING_ONE_IN: usize = 500;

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
    let length = 5 * round_length();

    let name = "from tokio, saturated";
    let figures = report.comparison(name, &all, |server| {
        let end = Instant::now() + length;
        let dues = iter::repeat(None).take_while(|_| Instant::now() < end);
        let (outcome, cpu) = offer(server, dues, false);
        let count = outcome.latency.count() as f64;
        [count / length.as_secs_f64(), cpu.as_nanos() as f64 / count]
    });
    report.row(
        name,
        "requests a second",
        &figures,
        0,
        |it| format!("{it:.0}"),
        Target::AtLeast(0.95),
    );
    report.row(name, "CPU for each", &figures, 1, show_nanos, Target::AtMost(1.15));

    let peak = figures.of("tokio")[0];
    let at_load = |server: &Server, share: f64, some_block| {
        let (outcome, cpu) = offer(server, poisson(share * peak, length, 1).map(Some), some_block);
        let [p50, p99, lateness] = outcome.figures();
        [p50, p99, lateness, cpu.as_nanos() as f64 / outcome.latency.count() as f64]
    };
    let name = "from tokio, half load";
    let figures = report.comparison(name, &all, |server| at_load(server, 0.5, false));
    report.latency_rows(name, &figures, Target::None, Target::AtMost(1.1));
    report.row(name, "CPU for each", &figures, 3, show_nanos, Target::AtMost(1.15));

    let name = "from tokio, 200 computing tasks";
    let figures = report.comparison(name, &all, |server| {
        let (began, before) = (Instant::now(), cpu_time_of(server.pid()));
        let (path, answer) = ("/primes".to_owned(), "148933\n".to_owned());
        send_all(server.address, 1, iter::once(Request { due: None, path, answer, is_long: true }));
        [(cpu_time_of(server.pid()) - before).div_duration_f64(began.elapsed())]
    });
    report.row(name, "cores used", &figures, 0, |it| format!("{it:.2}"), Target::Above(1.8));

    for (load, share) in [("half load", 0.5), ("a tenth of the load", 0.1)] {
        let name = format!("from tokio, 1 in 500 blocks, {load}");
        let figures =
            report.comparison(&name, &[all[1], all[0], all[2]], |it| at_load(it, share, true));
        report.latency_rows(&name, &figures, Target::None, Target::AtMost(0.2));
    }
}

/// Sends a request at each of `dues`. Also returns the CPU time that the server used.
fn offer(
    server: &Server,
    dues: impl Iterator<Item = Option<Instant>>,
    some_block: bool,
) -> (Outcome, Duration) {
    let request = |(due, number): (_, usize)| {
        let (id, is_long) = (1 + number % 1000, some_block && number % BLOCKING_ONE_IN == 0);
        let (path, answer) = match is_long {
            true => ("/report".to_owned(), String::new()),
            false => (format!("/items/{id}"), format!("item {id}: view")),
        };
        Request { due, path, answer, is_long }
    };
    let before = cpu_time_of(server.pid());
    let outcome = send_all(server.address, CONNECTIONS, dues.zip(1..).map(request));
    (outcome, cpu_time_of(server.pid()) - before)
}
