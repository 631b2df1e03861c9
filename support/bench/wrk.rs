//! HTTP load from wrk, on the first CPU.

use std::process::Command;
use std::time::{Duration, Instant};

use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;

use super::{on_cpu, two_cpus};
use crate::process::cpu_time_of;
use crate::server::Server;

pub fn has_wrk() -> bool {
    Command::new("wrk").arg("--version").output().is_ok()
}

/// Keeps `depth` requests under way on each connection. Returns the requests a second, the shares of a
/// CPU that the server and the client used, and the p99 in nanoseconds.
pub fn wrk(server: &Server, connections: usize, depth: usize) -> [f64; 4] {
    let of_children = || {
        let usage = getrusage(UsageWho::RUSAGE_CHILDREN).unwrap();
        Duration::from_micros((usage.user_time() + usage.system_time()).num_microseconds() as u64)
    };
    let (began, used, clients) = (Instant::now(), cpu_time_of(server.pid()), of_children());
    let seconds = 1 + connections / 5000;
    let mut wrk = Command::new("wrk");
    wrk.args([
        "-t1",
        "--timeout=30s",
        "--latency",
        &format!("-c{connections}"),
        &format!("-d{seconds}s"),
    ]);
    wrk.args(["--script", concat!(env!("CARGO_MANIFEST_DIR"), "/support/bench/pipeline.lua")]);
    wrk.args([format!("http://{}/", server.address), depth.to_string()]);
    let report = String::from_utf8(on_cpu(two_cpus()[0], || wrk.output().unwrap().stdout)).unwrap();
    assert!(!report.contains("errors") && !report.contains("Non-2xx"), "{report}");
    let number = |label: &str, word: usize| -> f64 {
        let line = report.lines().find(|line| line.contains(label)).expect(&report);
        line.split_whitespace().nth(word).unwrap().parse().unwrap()
    };
    let p99 = report.split_whitespace().skip_while(|&word| word != "99%").nth(1).expect(&report);
    let p99 = p99.split_at(p99.find(char::is_alphabetic).unwrap());
    let share = |time: Duration| time.div_duration_f64(began.elapsed());
    [
        number("Requests/sec", 1),
        share(cpu_time_of(server.pid()) - used),
        share(of_children() - clients),
        p99.0.parse::<f64>().unwrap()
            * [("us", 1e3), ("ms", 1e6), ("s", 1e9)].iter().find(|it| it.0 == p99.1).unwrap().1,
    ]
}
