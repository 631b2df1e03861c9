//! What the benchmarks, examples and end-to-end tests share.

pub mod bench;
pub mod c;
pub mod child;
pub mod cpuset;
pub mod crowd;
pub mod daemon;
pub mod log;
pub mod postgres;
pub mod process;
pub mod random_policy;
pub mod redis;
pub mod seccomp;
pub mod server;
pub mod stall;
pub mod subprocess;
pub mod tools;

use std::time::{Duration, Instant};

use arachne::{Builder, Runtime, RuntimeBuilder};

/// Only a hang takes this long, however busy the machine.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// Settings for between `min` and `max` cores, even on a machine that has fewer. If
/// `ARACHNE_TEST_LIGHT` is set, its threads are light, so that one suite tests both kinds.
pub fn cores(min: usize, max: usize) -> RuntimeBuilder {
    let settings = Runtime::builder().min_cores(min).max_cores(max).oversubscribe(true);
    if std::env::var_os("ARACHNE_TEST_LIGHT").is_some() { light(settings) } else { settings }
}

/// A runtime that runs one job at a time, for a test of the order of turns.
pub fn serial() -> Runtime {
    cores(1, 1).takeover_after(None).build().unwrap()
}

pub fn light(settings: RuntimeBuilder) -> RuntimeBuilder {
    // SAFETY: no test or benchmark that uses this keeps a pointer in a thread-local across a block.
    unsafe { settings.light_threads() }
}

pub fn light_thread() -> Builder {
    // SAFETY: as in `light`.
    unsafe { Builder::new().light() }
}

/// A runtime with exactly `count` cores.
pub fn fixed(count: usize) -> Runtime {
    cores(count, count).build().unwrap()
}

/// Waits for `condition` without ever giving up the caller's worker, as a stuck thread would.
#[track_caller]
pub fn hold_until(what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < PATIENCE, "timed out waiting until {what}");
        std::thread::sleep(Duration::from_micros(100));
    }
}

/// Keeps the CPU busy for `duration`.
#[inline]
pub fn spin_for(duration: Duration) {
    let start = Instant::now();
    while start.elapsed() < duration {}
}

/// Uses `duration` of CPU time. Unlike [`spin_for`], it does not count the time for which the caller
/// is preempted or parked.
pub fn compute_for(duration: Duration) {
    let (mut left, mut last) = (duration, Instant::now());
    while !left.is_zero() {
        let now = Instant::now();
        let step = now - std::mem::replace(&mut last, now);
        left = left.saturating_sub(if step < Duration::from_micros(2) {
            step
        } else {
            Duration::ZERO
        });
    }
}

/// The text of a panic.
pub fn message(payload: &(dyn std::any::Any + Send)) -> String {
    let text = payload.downcast_ref::<String>().map(String::as_str);
    text.or_else(|| payload.downcast_ref::<&str>().copied()).unwrap_or("(no text)").to_owned()
}

/// Compiles and runs the snippets in the manual.
#[cfg(doctest)]
mod manual {
    #[doc = include_str!("../README.md")]
    struct Readme;
    #[doc = include_str!("../docs/guide.md")]
    struct Guide;
    #[doc = include_str!("../docs/inspect.md")]
    struct Inspect;
    #[doc = include_str!("../docs/io.md")]
    struct Io;
    #[doc = include_str!("../docs/policies.md")]
    struct Policies;
    #[doc = include_str!("../docs/requests.md")]
    struct Requests;
    #[doc = include_str!("../docs/stages.md")]
    struct Stages;
    #[doc = include_str!("../docs/delegation.md")]
    struct Delegation;
}
