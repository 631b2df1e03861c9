//! The other runtimes, each in its best configuration for the rows that use it.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use support::bench::two_cpus;
use support::process::confine_to;
use tokio::runtime::{Builder, Runtime};

pub struct Peers {
    /// One worker, pinned to the second CPU. Its senders are plain threads on the first.
    pub tokio_remote: Runtime,
    /// A worker on each CPU, of which one sends.
    pub tokio_pair: Runtime,
    pub tokio_local: Runtime,
}

impl Peers {
    /// may is global. It gets one worker, on the second CPU.
    pub fn start() -> Peers {
        let pin = || confine_to(&two_cpus()[1..]);
        may::config().set_workers(1).set_pool_capacity(20_000).set_worker_pin(false);
        in_may(pin);
        let started = AtomicUsize::new(0);
        let pin_each = move || confine_to(&[two_cpus()[started.fetch_add(1, Relaxed) % 2]]);
        Peers {
            tokio_pair: Builder::new_multi_thread()
                .worker_threads(2)
                .on_thread_start(pin_each)
                .build()
                .unwrap(),
            tokio_remote: Builder::new_multi_thread()
                .worker_threads(1)
                .on_thread_start(pin)
                .build()
                .unwrap(),
            tokio_local: Builder::new_current_thread().build().unwrap(),
        }
    }
}

pub fn spawn_may<T: Send + 'static>(
    body: impl FnOnce() -> T + Send + 'static,
) -> may::coroutine::JoinHandle<T> {
    // SAFETY: the bodies here are shallow, and may's one worker means that they never move.
    unsafe { may::coroutine::spawn(body) }
}

pub fn in_may<T: Send + 'static>(body: impl FnOnce() -> T + Send + 'static) -> T {
    spawn_may(body).join().unwrap()
}
