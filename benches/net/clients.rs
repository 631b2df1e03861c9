//! The load, from the first CPU.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::Command;
use std::time::{Duration, Instant};

use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;
use support::bench::clock::{nanos, ticks};
use support::bench::{on_cpu, scaled, two_cpus};
use support::process::{cpu_time_of, memory_of};
use support::server::Server;
use support::spin_for;

use crate::servers::{self, REPLY};

/// Returns the samples, and the share of a CPU that the server used. The client blocks for each
/// reply.
pub fn echo_round_trips(server: &str) -> (Vec<f64>, f64) {
    let server = servers::start(server);
    on_cpu(two_cpus()[0], || {
        let (mut stream, mut message) = (TcpStream::connect(server.address).unwrap(), [7; 64]);
        stream.set_nodelay(true).unwrap();
        let mut round_trip = |_| {
            spin_for(Duration::from_micros(20));
            let start = ticks();
            stream.write_all(&message).and_then(|()| stream.read_exact(&mut message)).unwrap();
            nanos(ticks() - start)
        };
        (0..scaled(500)).for_each(|number| _ = round_trip(number));
        let (start, used) = (Instant::now(), cpu_time_of(server.pid()));
        let samples = (0..scaled(5000)).map(round_trip).collect();
        (samples, (cpu_time_of(server.pid()) - used).div_duration_f64(start.elapsed()))
    })
}

pub fn has_wrk() -> bool {
    Command::new("wrk").arg("--version").output().is_ok()
}

/// Keeps `depth` requests under way on each connection. Returns the requests a second, and the shares of a
/// CPU that the server and the client used.
pub fn wrk(server: &Server, connections: usize, depth: usize) -> [f64; 3] {
    let of_children = || {
        let usage = getrusage(UsageWho::RUSAGE_CHILDREN).unwrap();
        Duration::from_micros((usage.user_time() + usage.system_time()).num_microseconds() as u64)
    };
    let (began, used, clients) = (Instant::now(), cpu_time_of(server.pid()), of_children());
    let seconds = 1 + connections / 5000;
    let mut wrk = Command::new("wrk");
    wrk.args(["-t1", "--timeout=30s", &format!("-c{connections}"), &format!("-d{seconds}s")]);
    wrk.args(["--script", concat!(env!("CARGO_MANIFEST_DIR"), "/benches/net/pipeline.lua")]);
    wrk.args([format!("http://{}/", server.address), depth.to_string()]);
    let report = String::from_utf8(on_cpu(two_cpus()[0], || wrk.output().unwrap().stdout)).unwrap();
    assert!(!report.contains("errors") && !report.contains("Non-2xx"), "{report}");
    let number = |label: &str, word: usize| -> f64 {
        let line = report.lines().find(|line| line.contains(label)).expect(&report);
        line.split_whitespace().nth(word).unwrap().parse().unwrap()
    };
    let share = |time: Duration| time.div_duration_f64(began.elapsed());
    [
        number("Requests/sec", 1),
        share(cpu_time_of(server.pid()) - used),
        share(of_children() - clients),
    ]
}

/// The server's growth in bytes, once each connection has had a request answered.
pub fn memory_for_each_connection(server: &str, connections: usize) -> u64 {
    let server = servers::start(server);
    let connect = |_| {
        let mut stream = TcpStream::connect(server.address).unwrap();
        stream.write_all(b"GET / HTTP/1.1\r\n\r\n").unwrap();
        stream.read_exact(&mut [0; REPLY.len()]).map(|()| stream).unwrap()
    };
    let _warm_up = connect(0);
    let before = memory_of(server.pid());
    let _idle: Vec<_> = (0..connections).map(connect).collect();
    (memory_of(server.pid()) - before) / connections as u64
}
