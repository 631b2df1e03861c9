//! Cancelling a thread loses nothing.

use std::io::{Read, Write};
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use arachne::delegate::Delegate;
use arachne::net::UnixStream;
use arachne::policy::StagePolicy;
use arachne::stage::Stage;
use arachne::sync::{Barrier, Condvar, Mutex, OnceCell, Semaphore, channel};
use arachne::{
    Builder, Error, JoinErrorExt, scope, shield, sleep, spawn, with_deadline, yield_now,
};
use support::child::isolated;
use support::{cores, fixed, hold_until, serial, spin_for};

use crate::every_wait::ENDLESS;

pub const FOR_EVER: Duration = Duration::MAX;

pub fn is_cancellation<T>(outcome: thread::Result<T>) -> bool {
    outcome.is_err_and(|cause| cause.is_cancelled())
}

pub struct OnDrop<F: FnMut()>(pub F);

impl<F: FnMut()> Drop for OnDrop<F> {
    fn drop(&mut self) {
        self.0();
    }
}

#[test]
fn a_thread_that_never_waits_again_or_has_ended_gives_its_result() {
    serial().run(|| {
        let unstarted = spawn(arachne::is_cancelled);
        unstarted.cancel();
        assert!(unstarted.join().unwrap());
        let ended = spawn(|| 7);
        repeat_until(|| ended.is_finished());
        ended.cancel();
        assert_eq!(ended.join().unwrap(), 7);
        // The next thread reuses that context.
        assert!(!spawn(|| (yield_now(), arachne::is_cancelled()).1).join().unwrap());
    });
}

pub fn repeat_until(condition: impl Fn() -> bool) {
    while !condition() {
        yield_now();
    }
}

#[test]
fn it_is_silent_and_recurs_when_caught() {
    isolated(&[], || {
        static HOOK_CALLS: AtomicUsize = AtomicUsize::new(0);
        panic::set_hook(Box::new(|_| _ = HOOK_CALLS.fetch_add(1, SeqCst)));
        let runtime = serial();
        let stubborn = runtime.spawn(|| [(); 3].map(|()| panic::catch_unwind(arachne::block)));
        stubborn.cancel();
        assert!(stubborn.join().unwrap().into_iter().all(is_cancellation));
        assert_eq!(HOOK_CALLS.load(SeqCst), 0);
    });
}

#[test]
fn a_shield_and_a_destructor_finish_their_waits() {
    serial().run(|| {
        let (sender, receiver) = channel::bounded(0);
        let thread = spawn(move || {
            let _last = OnDrop(|| sender.send("destructor").unwrap());
            shield(|| {
                (shield(yield_now), sleep(Duration::from_millis(1)), sender.send("shield")).2
            })
            .unwrap();
            _ = sender.send("unshielded");
        });
        thread.cancel();
        assert_eq!(receiver.recv(), Ok("shield"));
        sleep(Duration::from_millis(2));
        assert_eq!((receiver.recv(), receiver.recv().ok()), (Ok("destructor"), None));
        assert!(is_cancellation(thread.join()));
    });
}

#[test]
fn a_neighbour_that_is_blocked_while_it_unwinds_only_delays_it() {
    serial().run(|| {
        let (release, released) = channel::bounded(0);
        let unwinding = spawn(move || (OnDrop(|| released.recv().unwrap()), arachne::block()).1);
        let earlier = spawn(arachne::block);
        yield_now();
        unwinding.cancel();
        yield_now();
        let later = spawn(|| sleep(FOR_EVER));
        [&earlier, &later].into_iter().for_each(|thread| thread.cancel());
        assert!(is_cancellation(earlier.join()));
        release.send(()).unwrap();
        assert!(is_cancellation(later.join()) && is_cancellation(unwinding.join()));
    });
}

#[test]
fn a_loop_that_never_blocks_still_yields_to_a_neighbour_that_is_unwinding() {
    let calls: [fn(); 2] = [arachne::checkpoint, || arachne::block_timeout(Duration::ZERO)];
    for call in calls {
        serial().run(|| {
            let (has_begun, has_ended) = (AtomicBool::new(false), AtomicBool::new(false));
            let linger =
                || (has_begun.store(true, SeqCst), yield_now(), has_ended.store(true, SeqCst)).0;
            scope(|scope| {
                scope.spawn(|| (OnDrop(linger), arachne::block()).1).cancel();
                repeat_until(|| has_begun.load(SeqCst));
                while !has_ended.load(SeqCst) {
                    call();
                }
            });
        });
    }
}

#[test]
fn a_call_that_has_lent_a_borrow_outlasts_the_borrower() {
    type Lend = fn(Stage, &(dyn Fn() + Sync));
    let lenders: [Lend; 6] = [
        |_, borrower| scope(|scope| drop(scope.spawn(borrower))),
        |_, borrower| scope(|scope| (drop(scope.spawn(borrower)), arachne::block()).1),
        |_, borrower| arachne::join(arachne::block, borrower).1,
        |_, borrower| arachne::run_blocking(borrower),
        |stage, borrower| stage.run(borrower),
        |_, borrower| Delegate::designated(1, ()).unwrap().call(|()| borrower()),
    ];
    let mut policy = StagePolicy::default();
    let stage = Stage::add(&mut policy, "stage").unwrap();
    let runtime = cores(2, 2).policy(policy).build().unwrap();
    for lend in lenders {
        let (began, has_begun) = mpsc::channel();
        let thread = runtime.spawn(move || {
            let has_ended = AtomicBool::new(false);
            let _check = OnDrop(|| began.send(has_ended.load(SeqCst)).unwrap());
            lend(stage, &|| {
                began.send(false).unwrap();
                thread::sleep(Duration::from_millis(10));
                has_ended.store(true, SeqCst);
            });
            arachne::block();
        });
        has_begun.recv().unwrap();
        thread.cancel();
        assert!(is_cancellation(thread.join()) && has_begun.recv().unwrap());
    }
}

/// Cancels a thread in `take` at about the moment that `give` lets it succeed. Then, if it did not,
/// another thread that waits behind it must.
fn race(give: impl Fn() + Sync, take: impl Fn() + Sync) {
    fixed(2).run(|| {
        let mut random = fastrand::Rng::with_seed(17);
        for _ in 0..1000 {
            scope(|scope| {
                let [first, second] = [(); 2].map(|()| scope.spawn(&take));
                random.bool().then(yield_now);
                spin_for(Duration::from_nanos(random.u64(..20_000)));
                let mut steps: [&dyn Fn(); 2] = [&give, &|| first.cancel()];
                random.shuffle(&mut steps);
                steps.into_iter().for_each(|step| step());
                first.join().is_ok().then(&give);
                second.join().unwrap();
            });
        }
    });
}

#[test]
fn a_message_permit_byte_or_notification_that_races_a_cancellation_is_not_lost() {
    for (sender, receiver) in [channel::unbounded(), channel::bounded(1)] {
        race(|| sender.send(()).unwrap(), || receiver.recv().unwrap());
        assert!(receiver.try_recv().is_err());
    }
    let (sender, receiver) = channel::bounded(0);
    race(|| receiver.recv().unwrap(), || sender.send(()).unwrap());

    let semaphore = Semaphore::new(0);
    race(|| semaphore.add_permits(1), || semaphore.acquire().forget());
    assert_eq!(semaphore.available_permits(), 0);

    let (near, far) = UnixStream::pair().unwrap();
    race(|| (&far).write_all(&[1]).unwrap(), || (&near).read_exact(&mut [0]).unwrap());

    let (count, raised) = (Mutex::new(0), Condvar::new());
    let give = || (*count.lock() += 1, raised.notify_one()).1;
    race(give, || *raised.wait_while(count.lock(), |count| *count == 0) -= 1);
    assert_eq!(*count.lock(), 0);
}

#[test]
fn a_cancelled_party_leaves_a_barrier_and_a_once_cell_usable() {
    serial().run(|| {
        let (barrier, once) = (Barrier::new(2), OnceCell::new());
        scope(|scope| {
            let party = scope.spawn(|| barrier.wait());
            let initializer = scope.spawn(|| *once.get_or_init(|| (arachne::block(), 1).1));
            let next = scope.spawn(|| *once.get_or_init(|| 2));
            yield_now();
            party.cancel();
            initializer.cancel();
            assert!(is_cancellation(party.join()) && is_cancellation(initializer.join()));
            assert_eq!(next.join().unwrap(), 2);
            let other = scope.spawn(|| barrier.wait().is_leader());
            assert_ne!(barrier.wait().is_leader(), other.join().unwrap());
        });
    });
}

#[test]
fn it_poisons_a_std_mutex_that_the_thread_holds() {
    let (runtime, mutex) = (serial(), Arc::new(std::sync::Mutex::new(())));
    let held = Arc::clone(&mutex);
    let thread = runtime.spawn(move || drop((held.lock(), arachne::block())));
    thread.cancel();
    assert!(is_cancellation(thread.join()) && mutex.is_poisoned());
}

#[test]
fn a_panic_in_a_cancelled_scope_is_still_reported() {
    serial().run(|| {
        let (start, started) = channel::oneshot();
        let fail = || {
            start.send(()).unwrap();
            panic::catch_unwind(arachne::block).map_err(|_| -> () { panic!("frayed") })
        };
        let thread = spawn(move || scope(|scope| drop(scope.spawn(AssertUnwindSafe(fail)))));
        // A thread may have to wait for a donor, and one that is cancelled before it starts never runs.
        started.recv().unwrap();
        thread.cancel();
        let cause = thread.join().unwrap_err();
        assert!(!cause.is::<Error>(), "{:?}", cause.downcast_ref::<Error>());
    });
}

#[test]
fn shutdown_can_cancel_the_threads_that_remain() {
    let runtime = cores(2, 2).cancel_at_shutdown(true).build().unwrap();
    let [started, unwound] = [(); 2].map(|()| Arc::new(AtomicUsize::new(0)));
    for &(_, wait) in ENDLESS.iter().filter(|(name, _)| !name.starts_with("repeat")) {
        let (started, unwound) = (Arc::clone(&started), Arc::clone(&unwound));
        runtime.spawn(move || {
            started.fetch_add(1, SeqCst);
            let _count = OnDrop(|| _ = unwound.fetch_add(1, SeqCst));
            wait();
        });
    }
    hold_until("all have started", || started.load(SeqCst) == ENDLESS.len() - 3);
    runtime.shutdown_timeout(Duration::from_secs(4));
    assert_eq!(unwound.load(SeqCst), started.load(SeqCst));
}

#[test]
fn shutdown_spares_the_borrowers_of_a_shielded_thread() {
    type Lend = fn(&(dyn Fn() + Sync));
    let lenders: [Lend; 3] = [
        |borrower| scope(|scope| drop(scope.spawn(borrower))),
        |borrower| arachne::join(yield_now, borrower).1,
        |borrower| arachne::join(yield_now, || scope(|scope| drop(scope.spawn(borrower)))).1,
    ];
    let runtime = cores(1, 1).cancel_at_shutdown(true).build().unwrap();
    let [started, committed] = [(); 2].map(|()| Arc::new(AtomicUsize::new(0)));
    let witness = Arc::new(runtime.spawn(|| sleep(FOR_EVER)));
    for lend in lenders {
        let (started, committed, witness) = (started.clone(), committed.clone(), witness.clone());
        let commit = move || {
            started.fetch_add(1, SeqCst);
            repeat_until(|| witness.is_finished());
            sleep(Duration::from_millis(5));
            committed.fetch_add(1, SeqCst);
        };
        runtime.spawn(move || shield(|| lend(&commit)));
    }
    hold_until("all have started", || started.load(SeqCst) == lenders.len());
    runtime.shutdown_timeout(Duration::from_secs(4));
    assert_eq!(committed.load(SeqCst), lenders.len());
}

#[test]
fn shutdown_cancels_a_background_thread_that_never_blocks() {
    let runtime = cores(1, 1).cancel_at_shutdown(true).build().unwrap();
    let (started, has_started) = channel::oneshot();
    let background = Builder::new().class(arachne::Class::BACKGROUND);
    let body = || (started.send(()), repeat_until(|| false)).1;
    let thread = runtime.run(|| background.spawn(body).unwrap());
    has_started.recv().unwrap();
    runtime.shutdown_timeout(Duration::from_secs(4));
    assert!(is_cancellation(thread.join()));
}

#[test]
fn what_a_cancelled_call_drops_unused_finishes_its_destructor() {
    let flushed = AtomicUsize::new(0);
    let flush = || OnDrop(|| (sleep(Duration::from_micros(50)), flushed.fetch_add(1, SeqCst)).0);
    serial().run(|| {
        let (for_half, for_scope) = (flush(), flush());
        let elapsed = with_deadline(Instant::now(), arachne::block).unwrap_err();
        let unwind = || panic::resume_unwind(Box::new(elapsed));
        assert!(
            with_deadline(Instant::now(), || arachne::join(unwind, || drop(for_half))).is_err()
        );
        assert_eq!(flushed.load(SeqCst), 1);
        let _ = with_deadline(Instant::now(), || {
            scope(|scope| {
                let thread = scope.spawn(|| for_scope);
                shield(|| repeat_until(|| thread.is_finished()));
            })
        });
    });
    assert_eq!(flushed.into_inner(), 2);
}
