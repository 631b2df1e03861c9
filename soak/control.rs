//! Pieces that cancel threads, run out of time, and fork.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Instant;

use arachne::sync::channel;
use arachne::{Builder, Error, Priority};
use fastrand::Rng;

use crate::pieces::{ON_PURPOSE, Work, moment};
use crate::shared::Shared;

/// Uses everything that is shared, for as long as it is allowed to.
fn contend(shared: &Shared, mut random: Rng) {
    loop {
        match random.u8(..8) {
            0 => (*shared.mutex.lock() += 1, shared.increments.fetch_add(1, SeqCst)).0,
            1 => drop((shared.semaphore.acquire_many(2), arachne::yield_now())),
            2 => drop((shared.rwlock.write(), arachne::yield_now())),
            3 => {
                shared.delegates[random.usize(..3)].shard(0).call(|count| *count += 1);
                shared.increments.fetch_add(1, SeqCst);
            }
            4 => arachne::run_blocking(|| arachne::sleep(moment(&mut random))),
            5 => arachne::join(arachne::yield_now, || drop(shared.mutex.lock())).0,
            6 => arachne::scope(|scope| drop(scope.spawn(|| drop(shared.rwlock.read())))),
            _ => arachne::sleep(moment(&mut random)),
        }
    }
}

pub fn cancel(shared: &Arc<Shared>, random: &mut Rng, work: Work) {
    let (inner, deadline) = (random.fork(), Instant::now() + moment(random));
    if random.bool() {
        assert!(arachne::with_deadline(deadline, || contend(shared, inner)).is_err());
        return work();
    }
    arachne::scope(|scope| {
        let thread = scope.spawn(|| contend(shared, inner));
        arachne::sleep(moment(random));
        thread.cancel();
        assert!(matches!(thread.join().unwrap_err().downcast_ref(), Some(Error::Cancelled)));
    });
    work();
}

/// The work is sent as its receiver is cancelled, and must be found on one side or the other.
pub fn cancel_receiver(_: &Arc<Shared>, random: &mut Rng, work: Work) {
    let ((sender, receiver), pause) = (channel::bounded(1), moment(random));
    let received = arachne::scope(|scope| {
        let thread = scope.spawn(|| receiver.recv().unwrap());
        scope.spawn(|| (arachne::sleep(pause), assert!(sender.send(work).is_ok())));
        arachne::sleep(pause);
        thread.cancel();
        thread.join()
    });
    received.unwrap_or_else(|_| receiver.try_recv().unwrap())();
}

pub fn prioritize(_: &Arc<Shared>, random: &mut Rng, work: Work) {
    let priority = [Priority::High, Priority::Normal, Priority::Low][random.usize(..3)];
    Builder::new().priority(priority).spawn(work).unwrap();
}

pub fn join(_: &Arc<Shared>, random: &mut Rng, work: Work) {
    fn leaves(depth: u8, mut random: Rng) -> u32 {
        let (other, Some(below)) = (random.fork(), depth.checked_sub(1)) else {
            (random.u8(..16) == 0).then(arachne::yield_now);
            return 1;
        };
        let (left, right) = arachne::join(|| leaves(below, random), || leaves(below, other));
        left + right
    }
    let depth = random.u8(..7);
    assert_eq!(arachne::join(|| leaves(depth, random.fork()), work).0, 1 << depth);
}

/// Runs `request` until it ends, or a deadline, a cancellation or a panic ends it. Returns its result, if it has one.
fn disturbed<T: Send>(random: &mut Rng, request: impl FnOnce() -> T + Send) -> Option<T> {
    let deadline = Instant::now() + 4 * moment(random);
    arachne::scope(|scope| {
        let thread = scope.spawn(|| arachne::with_deadline(deadline, request));
        if random.bool() {
            arachne::sleep(moment(random));
            thread.cancel();
        }
        thread.join().ok()?.ok()
    })
}

fn wait_or_panic(random: &mut Rng) {
    match random.u8(..32) {
        0 => std::panic::panic_any(ON_PURPOSE),
        1..16 => arachne::sleep(moment(random)),
        _ => arachne::yield_now(),
    }
}

pub fn transfer(shared: &Arc<Shared>, random: &mut Rng, work: Work) {
    let mut inner = random.fork();
    disturbed(random, || {
        for _ in 0..4 {
            let (at, amount) = (inner.usize(1..shared.accounts.len()), inner.i64(-9..9));
            let mut from = shared.accounts[inner.usize(..at)].lock();
            *from -= amount;
            arachne::scope(|scope| _ = scope.spawn(|| arachne::sleep(moment(&mut inner))));
            *shared.accounts[at].lock() += amount;
            drop(from);
            inner.bool().then(|| wait_or_panic(&mut inner));
        }
    });
    work();
}

pub fn fan_out(_: &Arc<Shared>, random: &mut Rng, work: Work) {
    let mut inner = random.fork();
    let parts = disturbed(random, || {
        let mut parts = [[false; 2]; 3];
        arachne::scope(|scope| {
            for [left, right] in &mut parts {
                let (mut first, mut second) = (inner.fork(), inner.fork());
                let fill =
                    |part: &mut bool, random: &mut Rng| *part = (wait_or_panic(random), true).1;
                let spawn = || {
                    _ = scope.spawn(move || {
                        arachne::join(|| fill(left, &mut first), || fill(right, &mut second))
                    })
                };
                let _ = arachne::with_deadline(Instant::now() + 64 * moment(&mut inner), spawn);
            }
        });
        parts
    });
    assert!(parts.is_none_or(|parts| parts == [[true; 2]; 3]), "{parts:?}");
    work();
}
