//! A discrete-event simulation of programs that share a machine, with the real policies and the
//! real allocator.
//!
//! `cargo run --release --example simulate -- [CORES [PROGRAMS [SEED]]]`

mod load;
mod machine;
mod program;

use std::process::ExitCode;
use std::time::Duration;

use arachne::policy::{DefaultPolicy, Estimator, FixedPolicy, Policy};
use load::Pattern;
use machine::{Outcome, Setup, simulate};

type Maker = fn() -> Box<dyn Policy>;

const POLICIES: [(&str, Maker); 3] = [
    ("default", || Box::new(DefaultPolicy::default())),
    ("utilization 0.7", || Box::new(DefaultPolicy::new(Estimator::new().max_utilization(0.7)))),
    ("delay 100 µs", || Box::new(DefaultPolicy::with_delay_target(Duration::from_micros(100)))),
];

fn main() -> ExitCode {
    let Some(setup) = parse() else {
        eprintln!(
            "usage: simulate [CORES [PROGRAMS [SEED]]], with up to 1,024 cores and at least one for each program"
        );
        return ExitCode::from(2);
    };
    println!(
        "Simulated, not measured: {} cores, {} programs, seed {}.\n",
        setup.cores, setup.programs, setup.seed
    );
    println!(
        "| load | policy | mean delay | p99 delay | p99 ÷ fixed | mean cores | core time ÷ fixed | changes a second for each program |"
    );
    println!("|{}", " --- |".repeat(8));
    for pattern in Pattern::ALL {
        let fixed = simulate(
            &setup,
            pattern,
            || Box::new(FixedPolicy::new()),
            setup.cores / setup.programs,
        );
        report(pattern, "fixed at the peak", &fixed, &fixed);
        for (name, policy) in POLICIES {
            report(pattern, name, &simulate(&setup, pattern, policy, setup.cores), &fixed);
        }
    }
    ExitCode::SUCCESS
}

fn parse() -> Option<Setup> {
    let numbers: Vec<usize> =
        std::env::args().skip(1).map(|word| word.parse().ok()).collect::<Option<_>>()?;
    let cores = numbers.first().copied().unwrap_or(256);
    let programs = numbers.get(1).copied().unwrap_or(cores.div_ceil(8));
    let seed = numbers.get(2).copied().unwrap_or(1) as u64;
    (numbers.len() <= 3 && cores <= 1024 && (1..=cores).contains(&programs)).then_some(Setup {
        cores,
        programs,
        seed,
    })
}

fn report(pattern: Pattern, policy: &str, outcome: &Outcome, fixed: &Outcome) {
    let p99 = |outcome: &Outcome| outcome.delays.value_at_quantile(0.99) as f64 / 1e3;
    println!(
        "| {pattern} | {policy} | {:.0} µs | {:.0} µs | {:.2} | {:.1} | {:.0}% | {:.1} |",
        outcome.delays.mean() / 1e3,
        p99(outcome),
        p99(outcome) / p99(fixed),
        outcome.mean_cores,
        100.0 * outcome.mean_cores / fixed.mean_cores,
        outcome.changes_per_second,
    );
}
