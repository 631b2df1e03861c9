//! Recursive parallel code on two cores, beside rayon. Each round has a process to itself, so that its
//! peak memory can be read.

use std::env;
use std::process::Command;
use std::time::Instant;

use support::bench::{Figure, is_selected, on_cpus, scaled, show_nanos, two_cpus};
use support::daemon::Actor;
use support::process::memory;
use support::subprocess::{FLAG, answer_lines};

use crate::report::{Report, Target};
use crate::service::ARACHNE;

const ROLE: &str = "fork-join";
const FIB: &str = "fib(26) by join";
const SORT: &str = "quicksort of a million by join";

pub fn run(report: &mut Report) {
    for name in [FIB, SORT].into_iter().filter(|name| is_selected(name)) {
        let figures = report.comparison(name, &[ARACHNE, "rayon"].map(|it| (it, it)), |peer| {
            let mut command = Command::new(env::current_exe().unwrap());
            command.args([FLAG, ROLE, peer, &scaled(21).to_string()]);
            let answer = on_cpus(&two_cpus(), || Actor::start(&mut command)).ask(name);
            let (time, peak) = answer.split_once(' ').unwrap();
            [time, peak].map(|figure| figure.parse().unwrap())
        });
        let show_bytes = |bytes| format!("{:.1} MB", bytes / 1e6);
        report.row(name, "time", &figures, 0, show_nanos, Target::AtMost(1.1));
        report.row(name, "peak memory", &figures, 1, show_bytes, Target::Below(30e6));
    }
}

/// If this process was started to run a round, does that and exits.
pub fn play() {
    let arguments: Vec<_> = env::args().skip(1).collect();
    let [FLAG, ROLE, peer, runs] = arguments.iter().map(String::as_str).collect::<Vec<_>>()[..]
    else {
        return;
    };
    let runs = runs.parse().unwrap();
    if peer == ARACHNE {
        let runtime = arachne::Runtime::new().unwrap();
        answer_lines(|name| runtime.run(|| with_arachne::measure(name, runs)))
    }
    answer_lines(|name| rayon::scope(|_| with_rayon::measure(name, runs)))
}

fn median_time(runs: usize, mut run: impl FnMut() -> Instant) -> String {
    let times = (0..runs).map(|_| run().elapsed().as_nanos() as f64).collect();
    format!("{} {}", Figure::of(times).p50, memory("VmHWM"))
}

macro_rules! programs {
    ($module:ident, $join:path) => {
        mod $module {
            use super::*;

            fn fib(n: u32) -> u64 {
                if n < 2 {
                    return n.into();
                }
                let (a, b) = $join(|| fib(n - 1), || fib(n - 2));
                a + b
            }

            fn quicksort(numbers: &mut [u32]) {
                let Some((&mut pivot, rest)) = numbers.split_last_mut() else { return };
                let mut smaller = 0;
                for at in 0..rest.len() {
                    let is_smaller = rest[at] < pivot;
                    rest.swap(at, smaller);
                    smaller += usize::from(is_smaller);
                }
                numbers.swap(smaller, numbers.len() - 1);
                let (left, right) = numbers.split_at_mut(smaller);
                $join(|| quicksort(left), || quicksort(&mut right[1..]));
            }

            pub fn measure(name: &str, runs: usize) -> String {
                let mut random = fastrand::Rng::with_seed(1);
                let mut numbers = vec![0; if name == SORT { 1_000_000 } else { 0 }];
                let figures =
                    median_time(if name == SORT { runs.div_ceil(4) } else { runs }, || {
                        numbers.fill_with(|| random.u32(..));
                        let start = Instant::now();
                        match name {
                            FIB => assert_eq!(fib(std::hint::black_box(26)), 121_393),
                            _ => quicksort(&mut numbers),
                        }
                        start
                    });
                assert!(numbers.is_sorted());
                figures
            }
        }
    };
}

programs!(with_arachne, arachne::join);
programs!(with_rayon, rayon::join);
