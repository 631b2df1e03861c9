//! Whole services under load, beside stock memcached, tokio and Go. Data and plots go to
//! `target/servers`.

mod arrivals;
mod batch;
mod beside_batch;
mod caches;
mod chart;
mod connections;
mod control;
mod fan_out;
mod files;
mod fork_join;
mod from_tokio;
mod generator;
mod handlers;
mod http_clients;
mod in_process;
mod long_requests;
mod over_sockets;
mod overload;
mod report;
mod scaling;
mod scans;
mod service;
mod stalls;

use std::path::PathBuf;
use std::process::Command;

use report::Report;
use support::bench::{is_quick, is_selected, two_cpus};

fn main() {
    support::subprocess::play();
    beside_batch::play_service();
    connections::play_server();
    scans::play_server();
    handlers::play_server();
    fork_join::play();
    two_cpus();
    let mut report = Report::new(profile_directory().with_file_name("servers"));
    over_sockets::run(&mut report);
    in_process::run(&mut report);
    beside_batch::run(&mut report);
    stalls::run(&mut report);
    long_requests::run(&mut report);
    scans::run(&mut report);
    control::run(&mut report);
    overload::run(&mut report);
    fan_out::run(&mut report);
    files::run(&mut report);
    fork_join::run(&mut report);
    handlers::run(&mut report);
    from_tokio::run(&mut report);
    scaling::run(&mut report);
    println!("{report}");
    if is_selected("nested waits") {
        let rounds = if is_quick() { "1" } else { "9" };
        assert!(Command::new(example("replicated")).arg(rounds).status().unwrap().success());
    }
}

/// Such as `target/release`.
fn profile_directory() -> PathBuf {
    std::env::current_exe().unwrap().ancestors().nth(2).unwrap().to_owned()
}

/// Builds an example, and returns its path.
fn example(name: &str) -> PathBuf {
    build(&["--example", name]).join("examples").join(name)
}

/// Builds what these flags of Cargo's select, and returns the profile's folder.
fn build(selection: &[&str]) -> PathBuf {
    let target = profile_directory().with_file_name("");
    let mut build = Command::new(env!("CARGO"));
    build.args(["build", "--quiet", "--release", "--target-dir"]).arg(&target).args(selection);
    assert!(build.status().unwrap().success(), "could not build {selection:?}");
    target.join("release")
}
