//! Resident memory for each blocked light thread and idle task, and after a burst. Each is measured in a
//! new process.

use std::process::Command;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};
use std::{env, fs, future};

use support::bench::bursts::{self, used};
use support::bench::runtimes::LIGHT;
use support::bench::{Table, is_selected, scaled, show_nanos};
use support::hold_until;

const REQUEST: &str = "PRIMITIVES_MEMORY";
/// Cost for each is linear if ten times as many cost at most this much more each.
const LINEAR: f64 = 1.1;

static WAITING: AtomicUsize = AtomicUsize::new(0);

pub fn report(table: &mut Table) {
    let [few, many] = [100_000, 1_000_000].map(scaled);
    let show = |(bytes, nanos): (f64, f64)| format!("{bytes:.0} B, made in {}", show_nanos(nanos));
    if is_selected("memory for each blocked thread") {
        match [few, many].map(|count| measure("threads", count)) {
            [Some(small), Some(large)] => {
                table.row(
                    &format!("memory for each blocked thread of {few}"),
                    &[(LIGHT, show(small))],
                    String::new(),
                    None,
                );
                let target = (
                    "≤ 6 KiB, linear".to_owned(),
                    large.0 <= 6144.0 && large.0 <= LINEAR * small.0,
                );
                table.row(
                    &format!("memory for each blocked thread of {many}"),
                    &[(LIGHT, show(large))],
                    String::new(),
                    Some(target),
                );
            }
            _ => eprintln!(
                "Skipped the blocked threads: they need 6 GiB, and Linux 6.13 or a higher vm.max_map_count."
            ),
        }
    }
    if is_selected("memory for each idle task") {
        let mut smallest = f64::MAX;
        for count in [few, many] {
            let [ours, tokio] = ["tasks", "tokio"].map(|kind| measure(kind, count).unwrap());
            smallest = smallest.min(ours.0);
            let target =
                ("≤ 1, linear".to_owned(), ours.0 <= tokio.0 && ours.0 <= LINEAR * smallest);
            let (cells, ratio) =
                ([("Arachne", show(ours)), ("tokio", show(tokio))], ours.0 / tokio.0);
            table.row(
                &format!("memory for each idle task of {count}"),
                &cells,
                format!("{ratio:.3} × tokio"),
                Some(target),
            );
        }
    }
}

pub fn report_bursts(table: &mut Table) {
    for (index, (what, _)) in bursts::ALL.iter().enumerate() {
        let name = format!("memory kept 1 s after a burst: {what}");
        if is_selected(&name) {
            let (taken, kept) = measure("burst", index).unwrap();
            let cell = ("Arachne", format!("{:.1} of {:.0} MB", kept / 1e6, taken / 1e6));
            let target = ("≤ 0.1".to_owned(), kept <= 0.1 * taken);
            table.row(&name, &[cell], format!("{:.3} × taken", kept / taken), Some(target));
        }
    }
}

pub fn available_kib() -> Option<usize> {
    let meminfo = fs::read_to_string("/proc/meminfo").ok()?;
    meminfo.split("MemAvailable:").nth(1)?.split_whitespace().next()?.parse().ok()
}

/// Bytes and nanoseconds for each. For a burst, `count` is its index, and the result is the bytes
/// that it took and those that are kept.
fn measure(kind: &str, count: usize) -> Option<(f64, f64)> {
    let available = available_kib()?;
    if kind == "threads" && available < 6 * count {
        return None;
    }
    let mut child = Command::new(env::current_exe().unwrap());
    let output = child.env(REQUEST, format!("{kind} {count}")).output().unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    let (bytes, nanos) = text.trim().split_once(' ')?;
    Some((bytes.parse().ok()?, nanos.parse().ok()?))
}

/// Returns whether this process was started by [`measure`].
pub fn serve_as_child() -> bool {
    let Ok(request) = env::var(REQUEST) else { return false };
    let (kind, count) = request.split_once(' ').unwrap();
    let count = count.parse().unwrap();
    let idle = || async {
        WAITING.fetch_add(1, Relaxed);
        future::pending::<()>().await;
    };
    let blocked = || {
        WAITING.fetch_add(1, Relaxed);
        arachne::block();
    };
    match kind {
        "threads" => {
            let runtime = support::light(arachne::Runtime::builder()).build().unwrap();
            runtime.run(|| weigh(count, || arachne::Builder::new().spawn(blocked).unwrap()))
        }
        "tasks" => arachne::run(|| weigh(count, || arachne::task::spawn(idle()))),
        "burst" => {
            let runtime = support::light(arachne::Runtime::builder()).build().unwrap();
            let before = used();
            let taken = runtime.run(bursts::ALL[count].1) - before;
            std::thread::sleep(Duration::from_secs(1));
            println!("{taken} {}", used().saturating_sub(before));
        }
        _ => {
            let runtime = tokio::runtime::Runtime::new().unwrap();
            weigh(count, || runtime.spawn(idle()));
        }
    }
    true
}

/// Counts the join handles, and the kernel's page tables too.
fn weigh<H>(count: usize, spawn: impl Fn() -> H) {
    let (before, start) = (used(), Instant::now());
    let _handles: Vec<H> = (0..count).map(|_| spawn()).collect();
    hold_until("all are waiting", || {
        arachne::yield_now();
        WAITING.load(Relaxed) == count
    });
    let (bytes, nanos) = (used() - before, start.elapsed().as_nanos());
    println!("{} {}", bytes as f64 / count as f64, nanos as f64 / count as f64);
    std::process::exit(0);
}
