//! Arachne as the benchmarks set it up.

use arachne::{Builder, Runtime};

/// Default settings, except that it has exactly `cores`, pinned.
pub fn pinned(cores: usize) -> Runtime {
    Runtime::builder().min_cores(cores).max_cores(cores).pin(true).build().unwrap()
}

/// Runs `body` as a thread on the runtime's first core.
pub fn on_first_core<T: Send>(runtime: &Runtime, body: impl FnOnce() -> T + Send) -> T {
    let run =
        || arachne::scope(|s| Builder::new().on_core(0).spawn_scoped(s, body).unwrap().join());
    runtime.handle().enter(run).unwrap()
}
