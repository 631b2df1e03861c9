//! Arachne as the benchmarks set it up.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};

use arachne::{Builder, Runtime, RuntimeBuilder, UseArbiter};

use super::Line;
use super::clock::{arrive, hand_offs};

/// Samples in a round, for hand-offs that take under a microsecond.
pub const FAST: usize = 3000;

pub static STOP: Line<AtomicBool> = Line(AtomicBool::new(false));

/// The column for light threads.
pub const LIGHT: &str = "light";

/// Default settings, except that it has exactly `cores`, pinned.
pub fn pinned(cores: usize) -> Runtime {
    pinned_settings(cores).build().unwrap()
}

pub fn pinned_light(cores: usize) -> Runtime {
    crate::light(pinned_settings(cores)).build().unwrap()
}

fn pinned_settings(cores: usize) -> RuntimeBuilder {
    Runtime::builder().arbiter(UseArbiter::Never).min_cores(cores).max_cores(cores).pin(true)
}

/// A runtime for each kind of thread.
pub struct Kinds {
    pub default: Runtime,
    pub light: Runtime,
}

impl Kinds {
    pub fn pinned(cores: usize) -> Kinds {
        Kinds { default: pinned(cores), light: pinned_light(cores) }
    }
}

/// Runs `body` as a thread on the runtime's first core.
pub fn on_first_core<T: Send>(runtime: &Runtime, body: impl FnOnce() -> T + Send) -> T {
    let run =
        || arachne::scope(|s| Builder::new().on_core(0).spawn_scoped(s, body).unwrap().join());
    runtime.handle().enter(run).unwrap()
}

#[inline(always)]
pub fn second_core() -> Builder {
    Builder::new().on_core(1)
}

pub fn named_spawns(runtime: &Runtime) -> Vec<f64> {
    on_first_core(runtime, || hand_offs(FAST, || second_core().spawn(arrive).unwrap()))
}

#[inline(always)]
pub fn await_signals(block: impl Fn()) {
    while !STOP.0.load(Acquire) {
        block();
        arrive();
    }
}

#[inline(always)]
pub fn send_signals(count: usize, signal: impl Fn(), join: impl FnOnce()) -> Vec<f64> {
    let samples = hand_offs(count, &signal);
    STOP.0.store(true, Release);
    signal();
    join();
    STOP.0.store(false, Release);
    samples
}

pub fn signals(runtime: &Runtime) -> Vec<f64> {
    on_first_core(runtime, || {
        let waiter = second_core().spawn(|| await_signals(arachne::block)).unwrap();
        let thread = waiter.thread();
        send_signals(FAST, || thread.signal(), || waiter.join().unwrap())
    })
}
