//! Bursts of work that each take a lot of one kind of memory, and have ended when they return.

use std::hint::black_box;
use std::pin::Pin;
use std::task::{Context, Waker};
use std::time::Duration;

use arachne::Builder;
use arachne::delegate::Delegate;
use arachne::sync::{Barrier, channel};

use crate::process;

/// It runs in an Arachne thread, and returns the result of [`used`] at its peak.
pub type Burst = fn() -> u64;

pub const ALL: [(&str, Burst); 5] = [
    ("many stacks", || stacks::<{ 32 << 10 }>(10_000, 256 << 10)),
    ("large stacks", || stacks::<{ 16 << 20 }>(8, 64 << 20)),
    ("timers", timers),
    ("a channel", messages),
    ("delegated sends", delegated_sends),
];

/// Resident memory and page tables, in bytes.
pub fn used() -> u64 {
    process::memory("VmRSS") + process::memory("VmPTE")
}

fn stacks<const TOUCHED: usize>(threads: usize, size: usize) -> u64 {
    let barrier = Barrier::new(threads + 1);
    let thread = || (black_box(&mut [1u8; TOUCHED]), barrier.wait(), barrier.wait()).1;
    arachne::scope(|scope| {
        for _ in 0..threads {
            Builder::new().stack_size(size).spawn_scoped(scope, thread).unwrap();
        }
        (barrier.wait(), used(), barrier.wait()).1
    })
}

fn timers() -> u64 {
    let mut timers: Vec<_> =
        (0..500_000).map(|_| arachne::time::sleep(Duration::from_secs(3600))).collect();
    let mut cx = Context::from_waker(Waker::noop());
    timers.iter_mut().for_each(|timer| assert!(Pin::new(timer).poll(&mut cx).is_pending()));
    used()
}

fn messages() -> u64 {
    let (sender, receiver) = channel::unbounded();
    (0..1_000_000).for_each(|number| sender.try_send([number; 16]).unwrap());
    let peak = used();
    while receiver.try_recv().is_ok() {}
    // The memory must come back although the channel lives on.
    std::mem::forget((sender, receiver));
    peak
}

fn delegated_sends() -> u64 {
    let delegate = Delegate::designated(0, ()).unwrap();
    let inside = delegate.clone();
    let peak = delegate.call(|()| ((0..1_000_000).for_each(|_| inside.send(|()| ())), used()).1);
    delegate.call(|()| ());
    std::mem::forget(delegate);
    peak
}
