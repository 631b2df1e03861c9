//! A request pipeline whose stages each fill most of an L2 cache, with and without stages.
//!
//! `cargo run --release --example stages [ROUNDS]`

use std::sync::Arc;
use std::time::Instant;

use arachne::policy::StagePolicy;
use arachne::stage::Stage;
use arachne::{Builder, Runtime, UseArbiter, task};
use support::bench::clock::Laps;
use support::bench::{Comparison, Goal, Table, measure_in_full, two_cpus};

const CLIENTS: usize = 32;
const REQUESTS: usize = 200;
const LOOKUPS: usize = 500;
const HOPS: usize = 200;

/// One stage's data: a random cycle through cache lines, so that each lookup waits for the last.
struct Index(Vec<[u32; 16]>);

impl Index {
    fn new(bytes: usize, seed: u64) -> Index {
        let mut order: Vec<u32> = (0..(bytes / 64) as u32).collect();
        fastrand::Rng::with_seed(seed).shuffle(&mut order);
        let mut lines = vec![[0; 16]; order.len()];
        (0..order.len())
            .for_each(|at| lines[order[at] as usize][0] = order[(at + 1) % order.len()]);
        Index(lines)
    }

    fn look_up(&self, key: u32) -> u32 {
        let first = key.wrapping_mul(0x9E37_79B9) % self.0.len() as u32;
        (0..LOOKUPS).fold(first, |at, _| self.0[at as usize][0])
    }
}

fn main() {
    let rounds =
        std::env::args().nth(1).map_or(15, |text| text.parse().expect("ROUNDS is a number"));
    measure_in_full();
    support::process::confine_to(&two_cpus());
    let mut policy = StagePolicy::default();
    let stages = ["parse", "execute"].map(|name| Stage::add(&mut policy, name).unwrap());
    let builder =
        || Runtime::builder().arbiter(UseArbiter::Never).min_cores(2).max_cores(2).pin(true);
    let (staged, plain) = (builder().policy(policy).build().unwrap(), builder().build().unwrap());
    let bytes = l2_bytes() * 3 / 4;
    let indexes = Arc::new([1, 2].map(|seed| Index::new(bytes, seed)));
    assert_eq!(serve(&staged, Some(stages), &indexes).1, serve(&plain, None, &indexes).1);

    let (mut comparison, mut table) =
        (Comparison::default(), Table::new(&["staged", "unstaged", "floor"]));
    (comparison.remote("hop of a task", Goal::LineFloor(Some(3.0))))
        .with("staged", || task_hops(&staged, stages));
    (comparison.remote("hop of a movable thread", Goal::LineFloor(Some(3.0))))
        .with("staged", || thread_hops(&staged, stages));
    (comparison.remote("time for each request", Goal::Peer("unstaged", Some(0.833))))
        .with("staged", || vec![serve(&staged, Some(stages), &indexes).0])
        .with("unstaged", || vec![serve(&plain, None, &indexes).0]);
    comparison.run(rounds, &mut table);
    println!("Two stages of {} KiB, on two cores.\n\n{table}", bytes >> 10);
}

/// Returns the nanoseconds for each request, and a checksum of the replies.
fn serve(runtime: &Runtime, stages: Option<[Stage; 2]>, indexes: &Arc<[Index; 2]>) -> (f64, u64) {
    let client = |number: usize| {
        let indexes = Arc::clone(indexes);
        task::spawn(async move {
            let mut sum = 0;
            for request in 0..REQUESTS {
                let mut key = (number * REQUESTS + request) as u32;
                for (step, index) in indexes.iter().enumerate() {
                    let _guard = match stages {
                        Some(stages) => Some(stages[step].enter_async().await),
                        None => None,
                    };
                    key = index.look_up(key);
                }
                sum += u64::from(key);
            }
            sum
        })
    };
    runtime.run(|| {
        let (start, clients) = (Instant::now(), (0..CLIENTS).map(client).collect::<Vec<_>>());
        let sum = clients.into_iter().map(|client| arachne::wait(client).unwrap()).sum();
        (start.elapsed().as_nanos() as f64 / (CLIENTS * REQUESTS) as f64, sum)
    })
}

macro_rules! hops {
    ($stages:ident, |$stage:ident| $enter:expr) => {{
        let (mut laps, mut cores) = (Laps::new(60), [None; 2]);
        while laps.is_running() {
            for hop in 0..HOPS {
                let $stage = $stages[hop % 2];
                let _guard = $enter;
                if hop < 2 {
                    cores[hop] = arachne::current_core();
                }
            }
            laps.lap(HOPS);
        }
        assert!(cores[0] != cores[1] || has_hypertwins(), "the stages share a core");
        laps.finish()
    }};
}

fn task_hops(runtime: &Runtime, stages: [Stage; 2]) -> Vec<f64> {
    arachne::wait(
        runtime.spawn_task(async move { hops!(stages, |stage| stage.enter_async().await) }),
    )
    .unwrap()
}

fn thread_hops(runtime: &Runtime, stages: [Stage; 2]) -> Vec<f64> {
    // SAFETY: the thread holds only numbers and guards, and uses no thread-local.
    let movable = unsafe { Builder::new().light().movable() };
    let thread =
        movable.spawn_on(&runtime.handle(), move || hops!(stages, |stage| stage.enter().unwrap()));
    thread.unwrap().join().unwrap()
}

fn has_hypertwins() -> bool {
    let [first, second] = two_cpus();
    arachne_arbiter::internal::Topology::of_this_machine([first, second].into_iter().collect())
        .twins_of(first)
        .contains(second)
}

fn l2_bytes() -> usize {
    let text = std::fs::read_to_string("/sys/devices/system/cpu/cpu0/cache/index2/size")
        .unwrap_or_default();
    text.trim().trim_end_matches('K').parse::<usize>().unwrap_or(512) << 10
}
