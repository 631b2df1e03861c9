//! Mutexes and the condition variable.

use std::hint::black_box;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};
use std::time::Instant;

use support::bench::clock::{arrive, prepared_hand_offs};
use support::bench::runtimes::{FAST, on_first_core, second_core};
use support::bench::{Comparison, Goal, Line, Notes, on_cpu, scaled, two_cpus};
use support::laps;

use crate::{Runtimes, spawn_may};

const THREADS: usize = 1024;
const LOCKS: usize = 32;

static STOP: Line<AtomicBool> = Line(AtomicBool::new(false));

/// A chain of multiplications, so that preemption does not count as work.
#[inline(always)]
fn work(steps: u64) {
    black_box(
        (0..black_box(steps))
            .fold(1u64, |value, step| (value ^ step).wrapping_mul(0x9E37_79B9_7F4A_7C15)),
    );
}

fn steps_for(nanos: u64) -> u64 {
    static PER_MILLISECOND: LazyLock<f64> = LazyLock::new(|| {
        let start = Instant::now();
        work(10_000_000);
        1e4 / start.elapsed().as_secs_f64()
    });
    (nanos as f64 * *PER_MILLISECOND / 1e6) as u64
}

/// One of the 1,024: private work, a random lock, and as much work again while holding it. It
/// begins when it can take the starting gate.
macro_rules! lock_loop {
    ($locks:ident, $steps:ident, $seed:ident, |$lock:ident| $take:expr) => {{
        let (mut random, mut count) = (fastrand::Rng::with_seed($seed as u64), 0u64);
        let $lock = &$locks[LOCKS].0;
        drop($take);
        while !STOP.0.load(Relaxed) {
            work($steps);
            let $lock = &$locks[random.usize(..LOCKS)].0;
            let _guard = $take;
            work($steps);
            // A pass that ends after the clock has stopped does not count.
            count += u64::from(!STOP.0.load(Relaxed));
        }
        count
    }};
}

/// Evaluates to each thread's count and the nanoseconds taken.
macro_rules! run_loops {
    ($mutex:ty, $gate:ident, |$locks:ident, $seed:ident| $spawn:expr, |$handle:ident| $join:expr) => {{
        let all: Arc<Vec<Line<$mutex>>> =
            Arc::new((0..=LOCKS).map(|_| Line(<$mutex>::new(()))).collect());
        STOP.0.store(false, Relaxed);
        let gate = all[LOCKS].0.$gate();
        let spawn = |$seed: usize| {
            let $locks = Arc::clone(&all);
            $spawn
        };
        let handles: Vec<_> = (0..THREADS).map(spawn).collect();
        let start = Instant::now();
        drop(gate);
        std::thread::sleep(std::time::Duration::from_millis(scaled(100) as u64));
        STOP.0.store(true, Relaxed);
        let nanos = start.elapsed().as_nanos() as f64;
        (handles.into_iter().map(|$handle| $join.unwrap()).collect::<Vec<u64>>(), nanos)
    }};
}

/// A spread is the standard deviation of the threads' counts, over their mean.
pub fn enter<'a>(comparison: &mut Comparison<'a>, runtimes: &'a Runtimes, spreads: &'a Notes) {
    macro_rules! uncontended {
        ($mutex:ty, |$lock:ident| $take:expr) => {{
            let $lock = <$mutex>::new(0u64);
            black_box(&$lock);
            laps!(100, 2000, 1, *$take += 1)
        }};
    }
    let here = |body: fn() -> Vec<f64>| on_cpu(two_cpus()[0], body);
    (comparison.local("uncontended lock and unlock", Goal::Peer("std", Some(1.3))))
        .with_kinds(&runtimes.one_core, |ours| {
            ours.run(|| uncontended!(arachne::sync::Mutex<u64>, |it| it.lock()))
        })
        .with("std", move || here(|| uncontended!(std::sync::Mutex<u64>, |it| it.lock().unwrap())))
        .with("tokio", || {
            runtimes.in_tokio(async { uncontended!(tokio::sync::Mutex<u64>, |it| it.lock().await) })
        })
        .with("may", || {
            spawn_may(|| uncontended!(may::sync::Mutex<u64>, |it| it.lock().unwrap()))
                .join()
                .unwrap()
        })
        .with("parking_lot", move || {
            here(|| uncontended!(parking_lot::Mutex<u64>, |it| it.lock()))
        });

    (comparison.remote("condition variable, notify until running", Goal::LineFloor(Some(2.2))))
        .with_kinds(&runtimes.two_cores, |ours| on_first_core(ours, notifications))
        .with("std", std_notifications);

    for (row, nanos) in [("lock loop, 200 ns sections", 200), ("lock loop, 20 µs sections", 20_000)]
    {
        let steps = steps_for(nanos);
        let summarize = move |column, (counts, nanos): (Vec<u64>, f64)| {
            let mean = counts.iter().sum::<u64>() as f64 / THREADS as f64;
            let variance = counts.iter().map(|&count| (count as f64 - mean).powi(2)).sum::<f64>()
                / THREADS as f64;
            spreads.add(row, column, variance.sqrt() / mean);
            vec![nanos / (mean * THREADS as f64)]
        };
        let (ours, tokio) = (&runtimes.two_cores.default, &runtimes.tokio_pair);
        (comparison.local(row, Goal::BestPeer(Some(1.0))))
            .with("Arachne", move || {
                summarize(
                    "Arachne",
                    run_loops!(
                        arachne::sync::Mutex<()>,
                        lock,
                        |locks, seed| ours
                            .spawn(move || lock_loop!(locks, steps, seed, |it| it.lock())),
                        |it| it.join()
                    ),
                )
            })
            .with("tokio", move || {
                summarize(
                    "tokio",
                    run_loops!(
                        tokio::sync::Mutex<()>,
                        blocking_lock,
                        |locks, seed| tokio.spawn(async move {
                            lock_loop!(locks, steps, seed, |it| it.lock().await)
                        }),
                        |it| tokio.block_on(it)
                    ),
                )
            })
            .with("may", move || {
                summarize(
                    "may",
                    run_loops!(
                        may::sync::Mutex<()>,
                        lock,
                        |locks, seed| spawn_may(move || lock_loop!(locks, steps, seed, |it| it
                            .lock()
                            .unwrap())),
                        |it| it.join()
                    ),
                )
            })
            .with("std", move || {
                summarize(
                    "std",
                    run_loops!(
                        std::sync::Mutex<()>,
                        lock,
                        |locks, seed| std::thread::spawn(move || lock_loop!(
                            locks,
                            steps,
                            seed,
                            |it| it.lock().unwrap()
                        )),
                        |it| it.join()
                    ),
                )
            })
            .with("parking_lot", move || {
                summarize(
                    "parking_lot",
                    run_loops!(
                        parking_lot::Mutex<()>,
                        lock,
                        |locks, seed| std::thread::spawn(move || lock_loop!(
                            locks,
                            steps,
                            seed,
                            |it| it.lock()
                        )),
                        |it| it.join()
                    ),
                )
            });
    }
}

/// The waiter holds the mutex again when it arrives. Before each sample, the notifier locks it to
/// set the condition, which also shows that the waiter is waiting.
macro_rules! notifications {
    ($count:expr, $module:ident, $spawn:expr $(, $unwrap:ident)?) => {{
        #[derive(PartialEq)]
        enum State { Waiting, Go, Stop }
        let pair = Arc::new(($module::sync::Mutex::new(State::Go), $module::sync::Condvar::new()));
        let theirs = Arc::clone(&pair);
        let waiter = $spawn(move || {
            let mut state = theirs.0.lock()$(.$unwrap())?;
            while *state != State::Stop {
                *state = State::Waiting;
                state = theirs.1.wait(state)$(.$unwrap())?;
                arrive();
            }
        });
        let set = |new| loop {
            let mut state = pair.0.lock()$(.$unwrap())?;
            if *state == State::Waiting {
                break *state = new;
            }
        };
        let samples = prepared_hand_offs($count, 1000..3000, || set(State::Go), |_| pair.1.notify_one());
        set(State::Stop);
        pair.1.notify_one();
        waiter.join().unwrap();
        samples
    }};
}

fn notifications() -> Vec<f64> {
    notifications!(FAST, arachne, |body| second_core().spawn(body).unwrap())
}

fn std_notifications() -> Vec<f64> {
    let spawn = |body| std::thread::spawn(move || on_cpu(two_cpus()[1], body));
    on_cpu(two_cpus()[0], || notifications!(300, std, spawn, unwrap))
}
