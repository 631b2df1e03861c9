//! A search front end. It asks every shard within a deadline, asks a second replica of any that is
//! slow, cancels the loser, and refuses queries when it is overloaded.
//!
//! `cargo run --release --example front_end [SECONDS]` offers it a light load, and then far too much.

use std::time::{Duration, Instant};

use arachne::sync::channel;
use arachne::{Builder, Overloaded, Priority, Runtime, scope, with_deadline};
use support::spin_for;

const SHARDS: usize = 4;
const DEADLINE: Duration = Duration::from_millis(20);
const HEDGE_AFTER: Duration = Duration::from_millis(2);
const RANKING: Duration = Duration::from_micros(200);

/// Stands for a call to another server. One in twenty is very slow.
fn ask_replica(shard: usize) -> usize {
    arachne::sleep(Duration::from_micros(if fastrand::u8(..20) == 0 { 500_000 } else { 300 }));
    shard
}

fn ask_shard(shard: usize) -> usize {
    let (answer, answers) = channel::unbounded();
    scope(|scope| {
        let ask = || scope.spawn(|| answer.send(ask_replica(shard)));
        let mut replicas = vec![ask()];
        let first = answers.recv_timeout(HEDGE_AFTER).unwrap_or_else(|_| {
            replicas.push(ask());
            answers.recv().expect("the scope holds a sender")
        });
        replicas.iter().for_each(|replica| replica.cancel());
        first
    })
}

/// Returns what the shards have found by the deadline.
fn search(arrived: Instant) -> Result<Vec<usize>, Overloaded> {
    arachne::admit()?;
    let (found, hits) = channel::unbounded();
    let _ = with_deadline(arrived + DEADLINE, || {
        scope(|scope| {
            for shard in 0..SHARDS {
                let found = &found;
                scope.spawn(move || found.send(ask_shard(shard)));
            }
        });
    });
    spin_for(RANKING);
    Ok(std::iter::from_fn(|| hits.try_recv().ok()).collect())
}

fn offer(runtime: &Runtime, per_second: u32, length: Duration) {
    let (start, mut queries) = (Instant::now(), Vec::new());
    while start.elapsed() < length {
        let due = start + Duration::from_secs(queries.len() as u64) / per_second;
        std::thread::sleep(due.saturating_duration_since(Instant::now()));
        let arrived = Instant::now();
        queries.push(runtime.spawn(move || search(arrived).map(|hits| (arrived.elapsed(), hits))));
    }
    let (asked, check) = (Instant::now(), Builder::new().priority(Priority::High));
    let health = check.spawn_on(&runtime.handle(), move || asked.elapsed()).unwrap();

    let count = queries.len();
    let mut served: Vec<_> = queries.into_iter().flat_map(|query| query.join().unwrap()).collect();
    served.sort();
    println!(
        "{per_second} queries a second: {} served, of which {} in part, and {} refused; \
         p99 {:.1?}; a health check waited {:.1?}",
        served.len(),
        served.iter().filter(|(_, hits)| hits.len() < SHARDS).count(),
        count - served.len(),
        served[served.len() * 99 / 100].0,
        health.join().unwrap(),
    );
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let seconds = std::env::args().nth(1).map_or(Ok(2), |word| word.trim().parse());
    let seconds =
        seconds.ok().filter(|&it| it > 0).ok_or("SECONDS must be a whole number above 0")?;
    let runtime = Runtime::builder().max_cores(1).shed_above(Duration::from_millis(1)).build()?;
    for per_second in [500, 10_000] {
        offer(&runtime, per_second, Duration::from_secs(seconds));
    }
    Ok(())
}
