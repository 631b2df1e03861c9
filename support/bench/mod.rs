//! The method that all benchmarks share: alternating rounds, floors, and one table of results.

pub mod bursts;
pub mod clock;
mod compare;
mod figure;
pub mod floor;
pub mod go;
mod notes;
pub mod runtimes;
pub mod steal;
mod table;
pub mod wrk;

use std::sync::{LazyLock, OnceLock};

pub use compare::{Comparison, Goal};
pub use figure::{Figure, show_nanos};
pub use notes::Notes;
pub use table::Table;

use crate::process;

static IS_QUICK: OnceLock<bool> = OnceLock::new();
static IS_EXAMPLE: OnceLock<()> = OnceLock::new();

/// Whether this run only checks that the benchmark works. Its figures then mean nothing.
pub fn is_quick() -> bool {
    let has = |flag| std::env::args().any(|argument| argument == flag);
    *IS_QUICK.get_or_init(|| IS_EXAMPLE.get().is_none() && (has("--quick") || !has("--bench")))
}

/// An example calls this first. It has a command line of its own, and always measures every row.
pub fn measure_in_full() {
    IS_EXAMPLE.get_or_init(|| ());
}

/// `count`, or a small part of it in a quick run.
pub fn scaled(count: usize) -> usize {
    if is_quick() { count.div_ceil(20) } else { count }
}

/// Whether the command line selects this row: it names part of it, or names nothing.
pub fn is_selected(row: &str) -> bool {
    let filters: Vec<_> = std::env::args().skip(1).filter(|word| !word.starts_with('-')).collect();
    IS_EXAMPLE.get().is_some()
        || filters.is_empty()
        || filters.iter().any(|filter| row.contains(filter))
}

/// The two CPUs that the benchmarks use. The first call must precede any pinning.
pub fn two_cpus() -> [usize; 2] {
    static CPUS: LazyLock<[usize; 2]> = LazyLock::new(|| match process::allowed_cpus()[..] {
        [first, second, ..] => [first, second],
        _ => {
            eprintln!("This benchmark needs two CPUs.");
            std::process::exit(if is_quick() { 0 } else { 1 })
        }
    });
    *CPUS
}

/// Runs `body` on a new OS thread that is pinned to `cpu`.
pub fn on_cpu<T: Send>(cpu: usize, body: impl FnOnce() -> T + Send) -> T {
    on_cpus(&[cpu], body)
}

/// The same, for a set. Threads and processes that it starts inherit the set.
pub fn on_cpus<T: Send>(cpus: &[usize], body: impl FnOnce() -> T + Send) -> T {
    std::thread::scope(|scope| {
        let pinned = scope.spawn(|| {
            process::confine_to(cpus);
            body()
        });
        pinned.join().unwrap()
    })
}

/// Gives a value a cache line, and that line's neighbour, to itself.
#[derive(Default)]
#[repr(align(128))]
pub struct Line<T>(pub T);
