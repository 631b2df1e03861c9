//! The pieces of work, and those of them that start, end and place threads and tasks.

use std::cell::RefCell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use arachne::{Builder, Class, Error, task, time};
use fastrand::Rng;

use crate::shared::Shared;
use crate::{control, sockets, waits};

pub const ON_PURPOSE: &str = "on purpose";

/// What each piece must call exactly once. It may run another piece, so it may block.
pub type Work = Box<dyn FnOnce() + Send>;

type Piece = fn(&Arc<Shared>, &mut Rng, Work);

const PIECES: &[Piece] = &[
    spawn,
    spawn,
    signal,
    abort,
    panic,
    place,
    delegate,
    hog,
    control::cancel,
    control::cancel_receiver,
    control::prioritize,
    control::join,
    control::transfer,
    control::fan_out,
    waits::mutex,
    waits::rwlock,
    waits::semaphore,
    waits::condvar,
    waits::barrier,
    waits::channel,
    waits::timers,
    sockets::stream,
    sockets::requests,
    sockets::datagram,
];

pub fn run_one(shared: Arc<Shared>, mut random: Rng, mut work: Work) {
    if random.bool() {
        let (shared, random, inner) = (Arc::clone(&shared), random.fork(), work);
        work = Box::new(move || run_one(shared, random, inner));
    }
    let piece = random.usize(..PIECES.len());
    let run = AssertUnwindSafe(|| PIECES[piece](&shared, &mut random, work));
    // A stray cancellation unwinds without the panic hook.
    assert!(catch_unwind(run).is_ok(), "piece {piece} was cancelled or ran out of time");
}

pub fn moment(random: &mut Rng) -> Duration {
    Duration::from_nanos(random.u64(..2000) << random.u8(..8))
}

fn spawn(_: &Arc<Shared>, random: &mut Rng, work: Work) {
    arachne::local!(static KEPT: RefCell<Option<Work>> = RefCell::new(None));
    match random.u8(..8) {
        0 => drop(arachne::spawn(work)),
        1 => arachne::spawn(work).join().unwrap(),
        2 => arachne::scope(|scope| drop(scope.spawn(work))),
        3 => arachne::wait(task::spawn(async { arachne::spawn(work).await })).unwrap().unwrap(),
        4 => drop(arachne::spawn_blocking(|| arachne::spawn(work))),
        5 => arachne::run_blocking(|| work)(),
        6 => drop(arachne::try_spawn(work).map_err(|full| full.into_inner()())),
        _ => {
            KEPT.with(|kept| kept.replace(Some(work)));
            arachne::yield_now();
            KEPT.with(RefCell::take).unwrap()();
        }
    }
}

fn signal(_: &Arc<Shared>, random: &mut Rng, work: Work) {
    let (is_set, pause) = (AtomicBool::new(false), random.bool().then(|| moment(random)));
    arachne::scope(|scope| {
        let waiter = scope.spawn(|| {
            while !is_set.load(SeqCst) {
                pause.map_or_else(arachne::block, arachne::block_timeout);
            }
            work();
        });
        arachne::sleep(moment(random));
        is_set.store(true, SeqCst);
        waiter.thread().signal();
    });
}

/// The task's future is dropped exactly once, wherever the abort finds it.
fn abort(shared: &Arc<Shared>, random: &mut Rng, work: Work) {
    struct SpawnOnDrop(Option<Work>);
    impl Drop for SpawnOnDrop {
        fn drop(&mut self) {
            arachne::spawn(self.0.take().unwrap());
        }
    }
    let (guard, shared, pause) = (SpawnOnDrop(Some(work)), Arc::clone(shared), moment(random));
    let task = task::spawn(async move {
        let _guard = guard;
        drop(shared.semaphore.acquire_many_async(2).await);
        drop(shared.rwlock.write_async().await);
        let _held = shared.mutex.lock_async().await;
        time::sleep(pause).await;
    });
    arachne::sleep(moment(random));
    task.abort();
    assert!(arachne::wait(task).err().is_none_or(|error| error.is_cancelled()));
}

fn panic(shared: &Arc<Shared>, random: &mut Rng, work: Work) {
    struct YieldOnDrop;
    impl Drop for YieldOnDrop {
        fn drop(&mut self) {
            arachne::yield_now();
        }
    }
    fn fail() {
        std::panic::panic_any(ON_PURPOSE)
    }
    let has_failed = match random.u8(..4) {
        0 => arachne::wait(task::spawn(async { fail() })).is_err_and(|error| error.is_panic()),
        1 => arachne::scope(|s| s.spawn(|| (shared.mutex.lock(), fail()).1).join().is_err()),
        2 => arachne::scope(|s| s.spawn(|| shared.delegates[0].call(|_| fail())).join().is_err()),
        _ => arachne::spawn(|| (YieldOnDrop, fail()).1).join().is_err(),
    };
    assert!(has_failed);
    work();
}

fn place(shared: &Arc<Shared>, random: &mut Rng, work: Work) {
    let (stage, pause) = (shared.stage, moment(random));
    let wander = move || {
        let _in_stage = stage.and_then(|stage| stage.enter().ok());
        arachne::sleep(pause);
        arachne::yield_now();
    };
    let placed = match random.u8(..16) {
        0 => Builder::new().class(Class::EXCLUSIVE).spawn(move || arachne::sleep(pause)),
        1..4 => Builder::new().class(Class::BACKGROUND).spawn(arachne::yield_now),
        4..8 => Builder::new().name("placed").on_core(random.usize(..3)).spawn(wander),
        8..10 => Builder::new().stack_size(64 << 10 << random.u8(..6)).spawn(wander),
        10..12 => Builder::new().independent().spawn(wander),
        12..14 => support::light_thread().spawn(wander),
        // SAFETY: `wander` holds only `Send` values, and uses no thread-local.
        _ => unsafe { Builder::new().light().movable() }.spawn(wander),
    };
    match placed {
        Ok(thread) => thread.join().unwrap(),
        Err(Error::NoSuchCore { .. } | Error::CoreNotOpen(_)) => {}
        Err(Error::NoCoreAvailable(_) | Error::UnknownClass(_)) => {}
        Err(error) => panic!("{error}"),
    }
    match stage {
        Some(stage) => stage.run(work),
        None => work(),
    }
}

fn delegate(shared: &Arc<Shared>, random: &mut Rng, work: Work) {
    let shard = shared.delegates[random.usize(..3)].shard(random.usize(..));
    shared.increments.fetch_add(3, SeqCst);
    shard.send(|count| *count += 1);
    let pending = shard.call_async(|count| (*count += 1, work).1);
    shard.call(|count| *count += 1);
    arachne::wait(pending)();
}

fn compute_with_checkpoints(length: Duration) {
    let start = Instant::now();
    while start.elapsed() < length {
        arachne::checkpoint();
    }
}

/// Computes or blocks in the kernel. Now and then that is long enough for a takeover or a preemption.
fn hog(_: &Arc<Shared>, random: &mut Rng, work: Work) {
    let behind = arachne::spawn(work);
    let length = moment(random) * if random.u8(..32) == 0 { 32 } else { 1 };
    let stall =
        [support::spin_for, std::thread::sleep, compute_with_checkpoints][random.usize(..3)];
    match random.u8(..4) {
        0 => arachne::wait(task::spawn(async move { std::thread::sleep(length) })).unwrap(),
        1 => arachne::wait(task::spawn(async move { support::spin_for(length) })).unwrap(),
        _ => stall(length),
    }
    behind.join().unwrap();
}
