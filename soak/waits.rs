//! Pieces that use locks, channels and timers, with waits that are often given up.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Instant;

use arachne::sync::channel::{self, RecvTimeoutError};
use arachne::sync::{Barrier, Condvar, Mutex, OnceCell};
use arachne::{task, time};
use fastrand::Rng;

use crate::pieces::{Work, moment};
use crate::shared::{PERMITS, Shared};

/// Makes `attempt` with ever longer limits, until it succeeds.
fn persist<T>(random: &mut Rng, mut attempt: impl FnMut(std::time::Duration) -> Option<T>) -> T {
    (1..).find_map(|tries| attempt(moment(random) * tries)).unwrap()
}

pub fn mutex(shared: &Arc<Shared>, random: &mut Rng, work: Work) {
    let mutex = &shared.mutex;
    let mut count = match random.u8(..3) {
        0 => mutex.lock(),
        1 => persist(random, |limit| mutex.lock_timeout(limit)),
        _ => persist(random, |limit| arachne::wait(time::timeout(limit, mutex.lock_async())).ok()),
    };
    let before = *count;
    arachne::yield_now();
    *count = before + 1;
    shared.increments.fetch_add(1, SeqCst);
    drop(count);
    work();
}

pub fn rwlock(shared: &Arc<Shared>, random: &mut Rng, work: Work) {
    let lock = &shared.rwlock;
    if random.bool() {
        let pair = persist(random, |limit| lock.read_timeout(limit));
        assert_eq!(pair.0, pair.1);
    } else {
        let mut pair = lock.write();
        pair.0 += 1;
        arachne::yield_now();
        pair.1 += 1;
        shared.increments.fetch_add(1, SeqCst);
    }
    work();
}

pub fn semaphore(shared: &Arc<Shared>, random: &mut Rng, work: Work) {
    let count = random.usize(1..=PERMITS);
    let permits = match count {
        1 => persist(random, |limit| shared.semaphore.acquire_timeout(limit)),
        _ => shared.semaphore.acquire_many(count),
    };
    assert!(shared.permits_held.fetch_add(count, SeqCst) + count <= PERMITS);
    arachne::yield_now();
    shared.permits_held.fetch_sub(count, SeqCst);
    drop(permits);
    work();
}

pub fn condvar(_: &Arc<Shared>, random: &mut Rng, work: Work) {
    let (slot, filled) = (Mutex::new(None::<Work>), Condvar::new());
    let (form, limit) = (random.u8(..3), moment(random));
    arachne::scope(|scope| {
        scope.spawn(|| {
            let mut guard = slot.lock();
            while guard.is_none() {
                guard = match form {
                    0 => filled.wait(guard),
                    1 => filled.wait_timeout(guard, limit).0,
                    _ => arachne::wait(filled.wait_async(guard)),
                };
            }
            let work = guard.take().unwrap();
            drop(guard);
            work();
        });
        arachne::sleep(moment(random));
        *slot.lock() = Some(work);
        filled.notify_one();
    });
}

pub fn barrier(_: &Arc<Shared>, random: &mut Rng, work: Work) {
    let parties = random.usize(1..6);
    let (barrier, once, work) = (Barrier::new(parties), OnceCell::new(), Mutex::new(Some(work)));
    arachne::scope(|scope| {
        for _ in 0..parties {
            scope.spawn(|| {
                if barrier.wait().is_leader() {
                    arachne::yield_now();
                }
                let take = || work.lock().take().unwrap();
                once.get_or_init(|| take()());
            });
        }
    });
}

pub fn channel(_: &Arc<Shared>, random: &mut Rng, work: Work) {
    let (sender, receiver) = match random.usize(..5) {
        4 => channel::unbounded(),
        capacity => channel::bounded(capacity),
    };
    let (messages, other_sender, other_receiver) =
        (random.u64(1..40), sender.clone(), receiver.clone());
    let (reply, replied) = channel::oneshot();
    arachne::spawn(move || (1..=messages).for_each(|number| sender.send(number).unwrap()));
    task::spawn(async move {
        for number in 1..=messages {
            other_sender.send_async(number).await.unwrap();
        }
    });
    task::spawn(async move {
        let mut sum = 0;
        while let Ok(number) = other_receiver.recv_async().await {
            sum += number;
        }
        assert!(reply.send((sum, work)).is_ok());
    });
    let mut sum = 0;
    loop {
        match receiver.recv_timeout(moment(random)) {
            Ok(number) => sum += number,
            Err(RecvTimeoutError::Timeout) => {}
            Err(_) => break,
        }
    }
    let (others_sum, work) = replied.recv().unwrap();
    assert_eq!(sum + others_sum, messages * (messages + 1));
    work();
}

pub fn timers(_: &Arc<Shared>, random: &mut Rng, work: Work) {
    let (began, first, second) = (Instant::now(), moment(random), moment(random));
    arachne::sleep(first);
    let slept = task::spawn(time::timeout(second, std::future::pending::<()>()));
    assert!(arachne::wait(slept).unwrap().is_err() && began.elapsed() >= first + second);
    work();
}
