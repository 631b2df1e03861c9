//! Mixes every primitive with aborts, panics, changes of cores and a daemon that keeps dying. It
//! checks that each piece of work ran exactly once, and that nothing leaks.
//!
//! ```text
//! soak [--seconds N] [--operations N] [--seed N] [--workers N] [--all-on]
//! ```
//!
//! It runs until it has reached both numbers. An operation is a spawn, or a turn of a thread or task. Each runtime
//! has a random part of the features, unless `--all-on` gives it takeover, preemption, independent threads and the daemon.
//!
//! The seed fixes the work and the settings, though not how the kernel interleaves them.

mod chaos;
mod control;
mod levels;
mod pieces;
mod shared;
mod sockets;
mod waits;

use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering::SeqCst};
use std::time::{Duration, Instant};
use std::{env, panic, process};

use arachne::policy::StagePolicy;
use arachne::stage::Stage;
use arachne::{Runtime, UseArbiter};
use fastrand::Rng;
use levels::Levels;
use shared::Shared;
use support::daemon::Daemon;
use support::random_policy::RandomPolicy;
use support::{cores, hold_until, message, process::allowed_cpus};

const PIECES_AT_ONCE: usize = 64;
/// A run builds this many runtimes, or one for each `LONGEST_LIFE` if that is more.
const RUNTIMES: u32 = 6;
const LONGEST_LIFE: Duration = Duration::from_secs(20);

struct Settings {
    length: Duration,
    seed: u64,
    workers: usize,
    operations: u64,
    is_all_on: bool,
}

fn main() {
    support::subprocess::play();
    let settings = Settings::parse().unwrap_or_else(|complaint| {
        eprintln!("{complaint}\nusage: soak [--seconds N] [--operations N] [--seed N] [--workers N] [--all-on]");
        process::exit(2)
    });
    println!("seed {}, {} workers", settings.seed, settings.workers);
    fail_on_unexpected_panics();
    let mut daemon = chaos::start_daemon();
    let (mut random, began) = (Rng::with_seed(settings.seed), Instant::now());
    levels::fill_the_pool_of_contexts();
    let (mut first, mut pieces, mut kills, mut operations) = (None::<Levels>, 0, 0, 0);
    for number in 0.. {
        let (runtime, stage) = build(number, &settings, &daemon, &mut random);
        let life = (settings.length / RUNTIMES).min(LONGEST_LIFE);
        let (handle, seed) = (runtime.handle(), random.u64(..));
        kills += chaos::during(&mut daemon, &handle, seed, || {
            pieces += exercise(&runtime, stage, life, &mut random);
        });
        let metrics = runtime.metrics();
        operations += metrics.spawned() + metrics.workers().iter().map(|it| it.turns).sum::<u64>();
        drop((runtime, handle, metrics));
        let start = *first.get_or_insert_with(Levels::when_settled);
        let now = start.await_return();
        println!(
            "{:6.1?}: {pieces} pieces, {operations} operations, {kills} daemons killed; {now}",
            began.elapsed()
        );
        if number + 1 >= RUNTIMES
            && began.elapsed() >= settings.length
            && operations >= settings.operations
        {
            return println!("passed");
        }
    }
}

impl Settings {
    fn parse() -> Result<Settings, String> {
        let mut settings = Settings {
            length: Duration::from_secs(10),
            seed: 1,
            workers: allowed_cpus().len(),
            operations: 0,
            is_all_on: false,
        };
        let mut arguments = env::args().skip(1);
        while let Some(flag) = arguments.next() {
            if flag == "--all-on" {
                settings.is_all_on = true;
                continue;
            }
            let number = arguments.next().and_then(|text| text.parse::<u32>().ok());
            match (flag.as_str(), number) {
                ("--seconds", Some(count)) => settings.length = Duration::from_secs(count.into()),
                ("--operations", Some(count)) => settings.operations = count.into(),
                ("--seed", Some(seed)) => settings.seed = seed.into(),
                ("--workers", Some(count @ 1..)) => settings.workers = count as usize,
                _ => return Err(format!("{flag} is unknown, or its number is missing or wrong")),
            }
        }
        Ok(settings)
    }
}

/// A failed check on a detached thread must end the run too.
fn fail_on_unexpected_panics() {
    let usual = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        let text = message(panic.payload());
        if text != pieces::ON_PURPOSE && !text.starts_with("a scoped thread") {
            usual(panic);
            eprint!("{}", arachne::inspect::dump());
            chaos::dismiss_daemon();
            process::exit(1);
        }
    }));
}

/// Six runtimes in a row have each policy, with the arbiter and without.
fn build(
    number: u32,
    settings: &Settings,
    daemon: &Daemon,
    random: &mut Rng,
) -> (Runtime, Option<Stage>) {
    let mut builder = cores(0, settings.workers).pin(random.bool()).carry_spans(random.bool());
    if !settings.is_all_on && random.u8(..3) == 0 {
        builder = support::light(builder);
    }
    let takeover = random.u8(settings.is_all_on.into()..3);
    builder = match takeover {
        0 => builder.takeover_after(None),
        1 => builder.takeover_after(Some(Duration::from_micros(random.u64(20..500)))),
        _ => builder,
    };
    if takeover > 0 && (settings.is_all_on || random.bool()) {
        builder = builder.preempt_after(Duration::from_micros(random.u64(50..200)));
    }
    if number.is_multiple_of(2) || settings.is_all_on {
        builder = builder.arbiter(UseArbiter::Required).socket(daemon.socket());
    }
    let mut stage = None;
    match number % 3 {
        0 => {}
        1 => builder = builder.policy(RandomPolicy::new(random.u64(..))),
        _ => {
            let mut policy = StagePolicy::default();
            stage = Some(Stage::add(&mut policy, "soak").unwrap());
            builder = builder.policy(policy);
        }
    }
    (builder.build().unwrap(), stage)
}

/// Runs rounds of pieces for `life`, and returns how many there were.
fn exercise(runtime: &Runtime, stage: Option<Stage>, life: Duration, random: &mut Rng) -> usize {
    let (began, mut rounds) = (Instant::now(), 0);
    let shared = Arc::new(runtime.run(|| Shared::new(stage)));
    let heap_at_first = levels::heap();
    while rounds == 0 || began.elapsed() < life {
        let runs: Arc<[AtomicU8]> = (0..PIECES_AT_ONCE).map(|_| AtomicU8::new(0)).collect();
        for index in 0..PIECES_AT_ONCE {
            let (runs, shared, random) = (Arc::clone(&runs), Arc::clone(&shared), random.fork());
            runtime.spawn(move || {
                pieces::run_one(
                    shared,
                    random,
                    Box::new(move || _ = runs[index].fetch_add(1, SeqCst)),
                );
            });
        }
        hold_until("the round has ended", || {
            Arc::strong_count(&runs) == 1 && Arc::strong_count(&shared) == 1
        });
        assert!(runs.iter().all(|count| count.load(SeqCst) == 1), "runs of each piece: {runs:?}");
        rounds += 1;
        // Long enough for the cores to go back, and for the monitor to sleep.
        if random.u8(..32) == 0 {
            std::thread::sleep(Duration::from_millis(random.u64(..40)));
        }
    }
    levels::check_growth_within_a_runtime(heap_at_first);
    Arc::into_inner(shared).unwrap().check_totals();
    hold_until("all work has ended", || {
        let metrics = runtime.metrics();
        metrics.spawned() == metrics.finished()
    });
    rounds * PIECES_AT_ONCE
}
