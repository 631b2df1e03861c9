//! Seeded mixtures of everything, while a policy gives and takes cores at random.

use std::sync::Arc;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use arachne::{Builder, Class, task};
use support::random_policy::RandomPolicy;
use support::{cores, hold_until};

const NODES: usize = 4000;

/// Runs the subtree of a binary heap of nodes, each in a way that `seed` picks.
fn visit(node: usize, seed: u64, visits: Arc<[AtomicU8]>) {
    if node >= NODES {
        return;
    }
    visits[node].fetch_add(1, SeqCst);
    let mut random = fastrand::Rng::with_seed(seed * NODES as u64 + node as u64);
    for child in [2 * node + 1, 2 * node + 2] {
        let visits = Arc::clone(&visits);
        let work = move || visit(child, seed, visits);
        match random.u8(..9) {
            0 => drop(arachne::spawn(work)),
            1 => arachne::spawn(work).join().unwrap(),
            2 => arachne::scope(|scope| drop(scope.spawn(work))),
            3 => arachne::wait(task::spawn(async { arachne::spawn(work).await })).unwrap().unwrap(),
            4 => {
                // SAFETY: `visit` holds only `Send` values, and uses no thread-local.
                drop(unsafe { Builder::new().light().movable() }.spawn(work).unwrap());
                arachne::yield_now();
            }
            5 => {
                let blocked = arachne::spawn(|| (arachne::block(), work()));
                arachne::sleep(Duration::from_micros(random.u64(..200)));
                blocked.thread().signal();
            }
            6 => drop(Builder::new().class(Class::BACKGROUND).spawn(work).unwrap()),
            7 => drop(arachne::spawn_blocking(|| arachne::spawn(work))),
            _ => {
                task::spawn(std::future::pending::<()>()).abort();
                arachne::try_spawn(work).map_err(|full| arachne::spawn(full.0)).ok();
            }
        }
    }
}

#[test]
fn every_piece_of_work_runs_exactly_once() {
    for seed in 0..12 {
        let runtime =
            cores(0, 1 + seed as usize % 6).policy(RandomPolicy::new(seed)).build().unwrap();
        let visits: Arc<[AtomicU8]> = (0..NODES).map(|_| AtomicU8::new(0)).collect();
        runtime.run(|| visit(0, seed, Arc::clone(&visits)));
        hold_until("all work has ended", || {
            let metrics = runtime.metrics();
            Arc::strong_count(&visits) == 1 && metrics.spawned() == metrics.finished()
        });
        assert!(visits.iter().all(|count| count.load(SeqCst) == 1), "seed {seed}");
    }
}
