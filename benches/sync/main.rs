//! Locks, channels and timers, beside std, parking_lot, tokio and may.

mod channels;
mod locks;
mod timers;

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use support::bench::runtimes::{Kinds, LIGHT};
use support::bench::{Comparison, Notes, Table, on_cpu, two_cpus};
use support::process::confine_to;
use tokio::runtime::Builder;

const ROUNDS: usize = 13;

/// Every runtime, on one core and on two.
pub struct Runtimes {
    pub one_core: Kinds,
    pub two_cores: Kinds,
    pub tokio_local: tokio::runtime::Runtime,
    pub tokio_pair: tokio::runtime::Runtime,
}

impl Runtimes {
    pub fn in_task<T: Send + 'static>(&self, body: impl Future<Output = T> + Send + 'static) -> T {
        arachne::wait(self.one_core.default.spawn_task(body)).unwrap()
    }

    pub fn in_tokio<T: Send + 'static>(&self, body: impl Future<Output = T> + Send + 'static) -> T {
        on_cpu(two_cpus()[0], || self.tokio_local.block_on(self.tokio_local.spawn(body)).unwrap())
    }
}

pub fn spawn_may<T: Send + 'static>(
    body: impl FnOnce() -> T + Send + 'static,
) -> may::coroutine::JoinHandle<T> {
    // SAFETY: the bodies here are shallow, and hold nothing that is tied to a kernel thread.
    unsafe { may::coroutine::spawn(body) }
}

fn main() {
    // Threads inherit this, so every contender has the same two CPUs.
    confine_to(&two_cpus());
    may::config().set_workers(2).set_pool_capacity(2048);
    let started = AtomicUsize::new(0);
    let pin = move || confine_to(&[two_cpus()[started.fetch_add(1, Relaxed) % 2]]);
    let runtimes = Runtimes {
        one_core: Kinds::pinned(1),
        two_cores: Kinds::pinned(2),
        tokio_local: Builder::new_current_thread().enable_time().build().unwrap(),
        tokio_pair: Builder::new_multi_thread()
            .worker_threads(2)
            .on_thread_start(pin)
            .build()
            .unwrap(),
    };
    let mut table =
        Table::new(&["Arachne", LIGHT, "tokio", "Go", "may", "std", "parking_lot", "floor"]);
    let spreads = Notes::new("spread of work", |spread| format!("{spread:.2}"));
    let mut comparison = Comparison::default();
    locks::enter(&mut comparison, &runtimes, &spreads);
    channels::enter(&mut comparison, &runtimes);
    timers::enter(&mut comparison, &runtimes);
    timers::enter_hooks(&mut comparison, &runtimes);
    comparison.run(ROUNDS, &mut table);
    spreads.report(&mut table);
    println!("{table}");
}
