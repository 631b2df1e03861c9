//! What the machine itself needs to pass news from one CPU to another.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::thread;

use nix::sys::eventfd::EventFd;

use super::clock::{arrive, stamped_hand_offs};
use super::{Line, on_cpu, two_cpus};

const STOP: u64 = u64::MAX;

fn between_cpus(receive: impl FnOnce() + Send, send: impl FnOnce() -> Vec<f64> + Send) -> Vec<f64> {
    let [sender, receiver] = two_cpus();
    thread::scope(|scope| {
        scope.spawn(|| on_cpu(receiver, receive));
        on_cpu(sender, send)
    })
}

/// One pinned thread stores a timestamp to a line on which another is spinning.
pub fn line() -> Vec<f64> {
    let word = &Line(AtomicU64::new(0)).0;
    let receive = || {
        let mut seen = 0;
        while seen != STOP {
            let value = word.load(Acquire);
            if value != seen {
                arrive();
                seen = value;
            }
        }
    };
    between_cpus(receive, || {
        let samples = stamped_hand_offs(1000, 1000..3000, |now| word.store(now, Release));
        word.store(STOP, Release);
        samples
    })
}

/// The same, with the second thread asleep in `read` on an eventfd.
pub fn wake() -> Vec<f64> {
    let event = EventFd::new().unwrap();
    let receive = || {
        while event.read().unwrap() == 1 {
            arrive();
        }
    };
    between_cpus(receive, || {
        // Long enough for the reader to be fully asleep again.
        let samples = stamped_hand_offs(300, 10_000..20_000, |_| event.write(1).unwrap());
        event.write(2).unwrap();
        samples
    })
}

/// Whether two readings of the line floor are close enough to come from the same state.
pub(super) fn is_steady(before: f64, after: f64) -> bool {
    before.max(after) <= 1.15 * before.min(after)
}

/// Whether a reading of the line floor comes from the far state, given the lowest of its run.
pub(super) fn is_far(floor: f64, lowest: f64) -> bool {
    floor > 1.8 * lowest
}
