//! Starts an arbiter and two programs whose loads alternate, and shows which holds each core.
//!
//! `cargo run --release --example share [SECONDS]`

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};
use std::{env, thread};

use arachne::{Runtime, UseArbiter};
use support::daemon::Daemon;
use support::{spin_for, subprocess};

const JOB: Duration = Duration::from_micros(50);
const LINES_PER_PHASE: u32 = 4;
/// Whether the urgent program and the batch program have load.
const PHASES: [[bool; 2]; 7] = [
    [false, false],
    [false, true],
    [true, true],
    [false, true],
    [true, false],
    [false, true],
    [false, false],
];

fn main() {
    subprocess::play();
    let arguments: Vec<_> = env::args().skip(1).collect();
    let seconds = match &arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        [subprocess::FLAG, "service", priority] => service(priority.parse().unwrap()),
        [] => Some(10.0),
        [seconds] => seconds.trim().parse().ok(),
        _ => None,
    };
    match seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()) {
        Some(length) => demonstrate(length),
        None => {
            eprintln!("usage: share [SECONDS]");
            std::process::exit(2);
        }
    }
}

fn demonstrate(length: Duration) {
    // On a small machine every CPU is needed for the show.
    let unmanaged = if support::process::allowed_cpus().len() > 2 { "1" } else { "0" };
    let daemon = Daemon::start(env::current_exe().unwrap(), &["--unmanaged", unmanaged]);
    let mut programs = ["1", "6"].map(|priority| daemon.cast(&["service", priority]));
    let pids = programs.each_ref().map(|program| program.pid());
    println!("U is an urgent program, at priority 1, and b a batch program, at priority 6.");
    println!("Each asks for cores as its own load requires. A dot is a shared CPU.\n");
    println!("  time   U's load   jobs/s   b's load   jobs/s   holder of each CPU");

    let (start, pause) = (Instant::now(), length / PHASES.len() as u32 / LINES_PER_PHASE);
    for loads in PHASES.into_iter().flat_map(|phase| [phase; LINES_PER_PHASE as usize]) {
        let words = loads.map(|is_on| if is_on { "on" } else { "off" });
        let mut count_jobs =
            || [0, 1].map(|which| programs[which].ask(words[which]).parse::<f64>().unwrap());
        let (before, began) = (count_jobs(), Instant::now());
        thread::sleep(pause);
        let (after, elapsed) = (count_jobs(), began.elapsed().as_secs_f64());
        let [urgent, batch] = [0, 1].map(|which| {
            format!("{:<8} {:8.0}", words[which], (after[which] - before[which]) / elapsed)
        });
        let status = daemon.status();
        let holder = |cpu: &serde_json::Value| {
            pids.iter().position(|&pid| cpu["pid"] == pid).map_or(". ", |which| ["U ", "b "][which])
        };
        let map: String = status["cpus"].as_array().unwrap().iter().map(holder).collect();
        println!("{:5.1}s   {urgent}   {batch}   {map}", start.elapsed().as_secs_f64());
    }
    println!(
        "\nWithout isolation, a program that is granted no core still runs on the shared CPUs."
    );
}

/// Runs batches of jobs while its load is on. Each line sets the load, and is answered with a count.
fn service(priority: u8) -> ! {
    static IS_ON: AtomicBool = AtomicBool::new(false);
    static JOBS: AtomicUsize = AtomicUsize::new(0);
    let runtime =
        Runtime::builder().arbiter(UseArbiter::Required).priority(priority).build().unwrap();
    let batch = 64 * runtime.metrics().workers().len();
    let job = || (spin_for(JOB), JOBS.fetch_add(1, Relaxed));
    let generator = runtime.spawn(move || {
        loop {
            while !IS_ON.load(Relaxed) {
                arachne::block();
            }
            arachne::scope(|scope| (0..batch).for_each(|_| drop(scope.spawn(job))));
        }
    });
    subprocess::answer_lines(|line| {
        if IS_ON.swap(line == "on", Relaxed) != (line == "on") {
            generator.thread().signal();
        }
        JOBS.load(Relaxed).to_string()
    })
}
