//! What the C++ side measures, through the Rust interface.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};

use arachne::Runtime;
use arachne::sync::{Condvar, Mutex};
use support::bench::Line;
use support::bench::clock::{arrive, nanos, prepared_hand_offs, ticks};
use support::bench::runtimes::{FAST, on_first_core, second_core};

pub fn notices(runtime: &Runtime) -> Vec<f64> {
    let (is_stopped, condition) = (Mutex::new(false), Condvar::new());
    let is_waiting = AtomicBool::new(false);
    let await_notices = || {
        let mut held = is_stopped.lock();
        while !*held {
            is_waiting.store(true, SeqCst);
            held = condition.wait(held);
            arrive();
        }
    };
    let await_waiter = || {
        while !is_waiting.swap(false, SeqCst) {}
        while is_stopped.try_lock().is_none() {}
    };
    on_first_core(runtime, || {
        arachne::scope(|scope| {
            second_core().spawn_scoped(scope, await_notices).unwrap();
            let samples =
                prepared_hand_offs(FAST, 1000..3000, await_waiter, |_| condition.notify_one());
            await_waiter();
            *is_stopped.lock() = true;
            condition.notify_one();
            samples
        })
    })
}

/// The times from the last instruction of one thread to the first of the next.
pub fn exits(runtime: &Runtime, count: usize) -> Vec<f64> {
    static LAST_EXIT: Line<AtomicU64> = Line(AtomicU64::new(0));
    static GAPS: std::sync::Mutex<Vec<u64>> = std::sync::Mutex::new(Vec::new());
    let leg = || {
        let gap = ticks() - LAST_EXIT.0.load(Relaxed);
        GAPS.lock().unwrap().push(gap);
        LAST_EXIT.0.store(ticks(), Relaxed);
    };
    runtime.run(|| {
        (0..=count).for_each(|_| drop(arachne::spawn(leg)));
        while GAPS.lock().unwrap().len() <= count {
            arachne::yield_now();
        }
    });
    GAPS.lock().unwrap().drain(..).skip(1).map(nanos).collect()
}
