//! Setting aside rounds in which the host took time from this virtual machine.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

/// A round is spoiled if more than this share of it was stolen, since that much decides a p99.
const SPOILED_ABOVE: f64 = 0.01;
const MOST_TRIES: usize = 4;

static SET_ASIDE: AtomicUsize = AtomicUsize::new(0);
static KEPT_SPOILED: AtomicUsize = AtomicUsize::new(0);

/// Measures a round again while it is spoiled, up to a limit.
pub fn unspoiled<T>(mut measure: impl FnMut() -> T) -> T {
    let mut tries = 1;
    loop {
        let (began, before, result) = (Instant::now(), stolen(), measure());
        if (stolen() - before).div_duration_f64(began.elapsed()) <= SPOILED_ABOVE {
            return result;
        } else if tries == MOST_TRIES || super::is_quick() {
            KEPT_SPOILED.fetch_add(1, Relaxed);
            return result;
        }
        SET_ASIDE.fetch_add(1, Relaxed);
        tries += 1;
    }
}

pub fn summary() -> String {
    let [set_aside, kept] = [&SET_ASIDE, &KEPT_SPOILED].map(|count| count.load(Relaxed));
    format!("Rounds that steal time spoiled: {set_aside} set aside, and {kept} kept as a last try.")
}

fn stolen() -> Duration {
    machine_time(MachineTime::Stolen)
}

/// Columns of `/proc/stat`.
#[derive(Clone, Copy)]
pub enum MachineTime {
    Idle = 4,
    Stolen = 8,
}

/// The total over all CPUs, in steps of 10 ms.
pub fn machine_time(kind: MachineTime) -> Duration {
    let stat = std::fs::read_to_string("/proc/stat").unwrap();
    Duration::from_millis(10) * stat.split_whitespace().nth(kind as usize).unwrap().parse().unwrap()
}
