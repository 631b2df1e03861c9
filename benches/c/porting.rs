//! The porting example's requests a second, at each step.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, Instant};

use support::bench::{Figure, Table, is_quick, is_selected, scaled};
use support::redis::Redis;
use support::server::Server;

const CONNECTIONS: usize = 32;
const STEPS: [(&str, &str, &[&str]); 3] = [
    ("pthreads", "step0_pthreads", &[]),
    ("first step", "step1_independent", &["--enableArbiter=0", "--independentThreads"]),
    ("second step", "step2_light", &["--enableArbiter=0"]),
];
/// Each has the period at which a request goes to Redis.
const MIXES: [(&str, usize); 3] = [
    ("server, all from the cache", usize::MAX),
    ("server, 1 in 10 from Redis", 10),
    ("server, all from Redis", 1),
];

pub fn compare(build: impl Fn(&str) -> PathBuf) {
    let redis = Redis::start();
    redis.set("hot", "silk");
    let servers = STEPS.map(|(_, step, options)| {
        Server::start(Command::new(build(step)).args(options).args(["0", &redis.port.to_string()]))
    });
    let mut table = Table::of_medians(&STEPS.map(|(name, ..)| name));
    for (name, period) in MIXES.into_iter().filter(|(name, _)| is_selected(name)) {
        let round = |_| servers.each_ref().map(|server| requests_a_second(server, period));
        let rounds: Vec<_> = (0..if is_quick() { 1 } else { 9 }).map(round).collect();
        let rates =
            [0, 1, 2].map(|step| Figure::of(rounds.iter().map(|it| it[step]).collect()).p50);
        let cells = [0, 1, 2].map(|step| (STEPS[step].0, format!("{:.0}/s", rates[step])));
        let ratio = rates[1] / rates[0];
        table.row(
            name,
            &cells,
            format!("{ratio:.2} × pthreads"),
            Some(("≥ 1.5".to_owned(), ratio >= 1.5)),
        );
    }
    println!("{table}");
}

/// Keeps one request under way on each connection.
fn requests_a_second(server: &Server, period: usize) -> f64 {
    let connect = |_| (BufReader::new(TcpStream::connect(server.address).unwrap()), None);
    let mut clients: Vec<_> = (0..CONNECTIONS).map(connect).collect();
    let (start, length) = (Instant::now(), Duration::from_millis(scaled(700) as u64));
    let (mut sent, mut line) = (0, String::new());
    while start.elapsed() < length {
        for (client, expected) in &mut clients {
            if let Some(expected) = *expected {
                line.clear();
                client.read_line(&mut line).unwrap();
                assert_eq!(line, expected);
            }
            sent += 1;
            // A missing key is never cached.
            let (key, reply) =
                if sent % period == 0 { ("cold\n", "(nil)\n") } else { ("hot\n", "silk\n") };
            client.get_mut().write_all(key.as_bytes()).unwrap();
            *expected = Some(reply);
        }
    }
    (sent - CONNECTIONS) as f64 / start.elapsed().as_secs_f64()
}
