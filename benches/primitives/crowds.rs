//! What a crowd of independent threads costs while it is blocked, and after it has gone. Each figure
//! is measured in a new process.

use std::env;
use std::hint::black_box;
use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, Instant};

use arachne::sync::Barrier;
use support::bench::bursts::used;
use support::bench::{Table, is_quick, is_selected, scaled, show_nanos};
use support::process;

use crate::memory::available_kib;

const REQUEST: &str = "PRIMITIVES_CROWD";
/// Cost for each is linear if ten times as many cost at most this much more each.
const LINEAR: f64 = 1.25;
const DEEP: usize = 32 << 10;
/// An idle donor keeps this much at the top of its stack until it retires.
const SHALLOW: usize = 8 << 10;

pub fn report(table: &mut Table) {
    let [few, many] = [100_000, 1_000_000].map(scaled);
    let mut row = |name: String, cell: String, target: &str, is_met| {
        table.row(&name, &[("Arachne", cell)], String::new(), Some((target.to_owned(), is_met)));
    };
    if is_selected("crowd of independent threads, blocked") {
        let name =
            |what, count| format!("crowd of independent threads, blocked: {what} of {count}");
        let [bytes, nanos, kernel_threads] = measure("blocked", few);
        let [std_nanos, ..] = measure("std", scaled(20_000));
        let cell = format!("{bytes:.0} B, {kernel_threads} kernel threads in all");
        let is_met = bytes <= 16_000.0 && kernel_threads <= 1200.0;
        row(name("memory for each", few), cell, "≤ 16 KB, ≤ 1,200", is_met);
        let cell = format!("{}, std {}", show_nanos(nanos), show_nanos(std_nanos));
        row(name("start of each", few), cell, "≤ 1.5 × std", nanos <= 1.5 * std_nanos);
        if 1024.0 * available_kib().unwrap() as f64 > 1.1 * bytes * many as f64 {
            let [large_bytes, large_nanos, _] = measure("blocked", many);
            let cell = format!("{large_bytes:.0} B, made in {}", show_nanos(large_nanos));
            let is_met = large_bytes <= LINEAR * bytes && large_nanos <= LINEAR * nanos;
            row(name("each", many), cell, "linear", is_met);
        } else {
            eprintln!("Skipped the crowd of {many}: too little memory is free.");
        }
    }
    let name = format!("crowd of independent threads, gone: memory kept of {few}");
    if is_selected(&name) {
        let [taken, soon, late] = measure("gone", few).map(|bytes| bytes / 1e6);
        let cell = format!("of {taken:.0} MB, {soon:.0} after 1 s and {late:.0} after 15 s");
        let is_met =
            soon <= taken - (few * (DEEP - SHALLOW)) as f64 * 0.99 / 1e6 && late <= 0.1 * taken;
        row(name, cell, "deep pages, then ≤ 0.1", is_met);
    }
}

fn measure(kind: &str, count: usize) -> [f64; 3] {
    let mut child = Command::new(env::current_exe().unwrap());
    let output = child.args(env::args().skip(1)).env(REQUEST, format!("{kind} {count}")).output();
    let text = String::from_utf8(output.unwrap().stdout).unwrap();
    let figures: Vec<_> = text.split_whitespace().map(|word| word.parse().unwrap()).collect();
    figures.try_into().unwrap_or_else(|_| panic!("measuring {count} threads failed"))
}

/// Returns whether this process was started by [`measure`].
pub fn serve_as_child() -> bool {
    let Ok(request) = env::var(REQUEST) else { return false };
    let (kind, count) = request.split_once(' ').unwrap();
    let count: usize = count.parse().unwrap();
    let (runtime, before, start) = (arachne::Runtime::new().unwrap(), used(), Instant::now());
    let (grown, each) = (|| used().saturating_sub(before), |total| total / count as u64);
    let nanos = || start.elapsed().as_nanos() as u64;
    let [first, second, third] = match kind {
        "blocked" => runtime.run(|| {
            gather::<0, _>(count, || {
                let (nanos, kernel_threads) = (nanos(), process::kernel_threads().len());
                println!("{} {} {kernel_threads}", each(grown()), each(nanos));
                std::process::exit(0)
            })
        }),
        "gone" => {
            let taken = runtime.run(|| gather::<DEEP, _>(count, grown));
            let after = |seconds| (sleep(Duration::from_secs(seconds)), grown()).1;
            [taken, after(1), after(if is_quick() { 0 } else { 14 })]
        }
        _ => {
            (0..count).for_each(|_| std::thread::spawn(|| ()).join().unwrap());
            [each(nanos()), 0, 0]
        }
    };
    println!("{first} {second} {third}");
    true
}

/// Calls `at_peak` while `count` threads are blocked, each of which has used that much of its stack.
fn gather<const TOUCHED: usize, R>(count: usize, at_peak: impl FnOnce() -> R) -> R {
    let all = Barrier::new(count + 1);
    arachne::scope(|scope| {
        for _ in 0..count {
            scope.spawn(|| (black_box(&mut [1u8; TOUCHED]), all.wait(), all.wait()).1);
        }
        (all.wait(), at_peak(), all.wait()).1
    })
}
