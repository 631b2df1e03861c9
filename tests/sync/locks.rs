//! Fairness, cancellation, timeouts and the budget.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::task::Poll;
use std::time::Duration;

use arachne::sync::{Barrier, Condvar, Mutex, OnceCell, RwLock, Semaphore, SpinLock, channel};
use arachne::task;
use support::fixed;

use crate::{poll, start};

const BRIEF: Duration = Duration::from_millis(2);

#[test]
fn a_waiter_that_keeps_losing_the_mutex_is_handed_it() {
    let mutex = Mutex::new(());
    let mut guard = mutex.try_lock();
    let mut waiter = start(mutex.lock_async());
    let overtaken = (0..100).position(|_| {
        drop(guard.take());
        guard = mutex.try_lock();
        poll(&mut waiter).is_ready()
    });
    assert_eq!(overtaken, Some(3));
}

#[test]
fn a_waiter_cancelled_as_it_is_chosen_passes_its_turn_on() {
    let mutex = Mutex::new(());
    let guard = mutex.lock();
    let (first, mut second) = (start(mutex.lock_async()), start(mutex.lock_async()));
    drop((guard, first));
    assert!(poll(&mut second).is_ready());

    let semaphore = Semaphore::new(0);
    let (first, mut second) = (start(semaphore.acquire_async()), start(semaphore.acquire_async()));
    semaphore.add_permits(1);
    drop(first);
    assert!(poll(&mut second).is_ready() && semaphore.available_permits() == 1);

    // The first has had its notification, and is waiting for the mutex, when it is dropped.
    let condvar = Condvar::new();
    let mut first = start(condvar.wait_async(mutex.lock()));
    let mut second = start(condvar.wait_async(mutex.lock()));
    let guard = mutex.lock();
    condvar.notify_one();
    assert!(poll(&mut first).is_pending());
    drop((first, guard));
    assert!(poll(&mut second).is_ready());

    let barrier = Barrier::new(2);
    drop(start(barrier.wait_async()));
    let mut other = start(barrier.wait_async());
    assert!(
        barrier.wait().is_leader()
            && matches!(poll(&mut other), Poll::Ready(result) if !result.is_leader())
    );
}

#[test]
fn a_waiting_writer_holds_up_later_readers_until_it_gives_up() {
    let lock = RwLock::new(1);
    let (reader, writer) = (lock.read(), start(lock.write_async()));
    let mut late = start(lock.read_async());
    assert!(lock.try_read().is_none());
    drop(writer);
    assert!(poll(&mut late).is_ready());
    let mut writer = start(lock.write_async());
    drop(reader);
    assert!(poll(&mut writer).is_ready());
}

#[test]
fn timeouts_expire_and_leave_everything_usable() {
    let check = || {
        let (mutex, lock, semaphore, condvar) =
            (Mutex::new(1), RwLock::new(2), Semaphore::new(0), Condvar::new());
        let guards = (mutex.lock(), lock.write());
        for timeout in [Duration::ZERO, BRIEF] {
            assert!(
                mutex.lock_timeout(timeout).is_none()
                    && semaphore.acquire_timeout(timeout).is_none()
            );
            assert!(lock.read_timeout(timeout).is_none() && lock.write_timeout(timeout).is_none());
        }
        drop(guards);
        assert!(
            condvar.wait_timeout(mutex.lock_timeout(Duration::ZERO).unwrap(), BRIEF).1.timed_out()
        );
        assert_eq!(*lock.write_timeout(Duration::MAX).unwrap(), 2);
    };
    fixed(1).run(check);
    check();
}

#[test]
fn a_once_cell_runs_one_initialiser_at_a_time_until_one_succeeds() {
    let cell = OnceCell::new();
    assert_eq!(cell.get_or_try_init(|| Err("no")), Err("no"));
    let stalled = start(cell.get_or_init_async(std::future::pending));
    let mut next = start(cell.get_or_init_async(|| async { 2 }));
    drop(stalled);
    assert_eq!(poll(&mut next), Poll::Ready(&2));
    assert_eq!((cell.get_or_init(|| 3), cell.set(4)), (&2, Err(4)));
}

#[test]
fn work_that_is_always_ready_lets_its_neighbours_run() {
    let neighbour = || {
        let has_run = Arc::new(AtomicBool::new(false));
        let flag = Arc::clone(&has_run);
        arachne::spawn(move || flag.store(true, SeqCst));
        move || has_run.load(SeqCst)
    };
    let spin_async = move || async move {
        let (mutex, has_run) = (Mutex::new(()), neighbour());
        while !has_run() {
            drop(mutex.lock_async().await);
        }
        has_run()
    };
    support::serial().run(|| {
        let ((sender, receiver), mutex, spin, has_run) =
            (channel::unbounded(), Mutex::new(()), SpinLock::new(()), neighbour());
        (0..1000).for_each(|number| drop((sender.send(number), mutex.try_lock(), spin.lock())));
        assert!(!has_run(), "a call that cannot block switched");
        assert!(receiver.iter().any(|number| (sender.send(number), has_run()).1));
        let has_run = neighbour();
        assert!((0..u64::MAX).any(|_| (mutex.lock(), has_run()).1));
        assert!(arachne::wait(spin_async()) && arachne::wait(task::spawn(spin_async())).unwrap());
    });
}

#[test]
fn blocking_forms_panic_in_a_task_even_when_ready() {
    let calls: [fn(); 9] = [
        || drop(Mutex::new(()).lock()),
        || drop(RwLock::new(()).read()),
        || drop(RwLock::new(()).write_timeout(BRIEF)),
        || drop(Semaphore::new(1).acquire()),
        || _ = Barrier::new(1).wait(),
        || _ = OnceCell::new().get_or_init(|| ()),
        || drop(Condvar::new().wait(Mutex::new(()).try_lock().unwrap())),
        || _ = channel::bounded(1).0.send(()),
        || _ = channel::unbounded::<()>().1.recv(),
    ];
    let runtime = fixed(1);
    for call in calls {
        let text =
            runtime.block_on(runtime.spawn_task(async move { call() })).unwrap_err().to_string();
        assert!(text.contains("_async"), "{text}");
    }
    assert!(
        runtime.block_on(runtime.spawn_task(async { channel::unbounded().0.send(()) })).is_ok()
    );
}

#[test]
fn a_notification_survives_a_waker_that_blocks_inside_the_wait() {
    struct Notifier(Condvar);
    impl std::task::Wake for Notifier {
        fn wake(self: std::sync::Arc<Self>) {
            self.0.notify_one();
            arachne::sleep(Duration::from_millis(1));
        }
    }
    let runtime = fixed(1);
    let waiter = runtime.spawn(|| {
        let (mutex, notifier) = (Mutex::new(()), std::sync::Arc::new(Notifier(Condvar::new())));
        let (guard, waker) = (mutex.lock(), std::task::Waker::from(notifier.clone()));
        let mut rival = std::pin::pin!(mutex.lock_async());
        assert!(rival.as_mut().poll(&mut std::task::Context::from_waker(&waker)).is_pending());
        drop(notifier.0.wait(guard));
    });
    support::hold_until("the wait has ended", || waiter.is_finished());
    waiter.join().unwrap();
}

#[test]
fn owned_guards_and_permits_hold_their_lock_in_another_thread() {
    use arachne::sync::{Mutex, RwLock, Semaphore};
    use std::sync::Arc;

    support::fixed(2).run(|| {
        let (mutex, lock, permits) =
            (Arc::new(Mutex::new(0)), Arc::new(RwLock::new(0)), Arc::new(Semaphore::new(3)));
        let (mut first, mut second) =
            (mutex.clone().lock_owned(), arachne::wait(lock.clone().write_owned_async()));
        let two = arachne::wait(permits.clone().acquire_many_owned_async(2));
        permits.clone().acquire_owned().forget();
        assert!(
            mutex.clone().try_lock_owned().is_none() && lock.clone().try_read_owned().is_none()
        );
        assert!(permits.clone().try_acquire_owned().is_none());
        arachne::spawn(move || (*first, *second, _) = (1, 2, drop(two)));
        let reader = lock.clone().read_owned();
        assert_eq!((*arachne::wait(mutex.lock_owned_async()), *reader, *lock.read()), (1, 2, 2));
        assert!(lock.clone().try_write_owned().is_none());
        assert!((drop(reader), lock.try_write()).1.is_some());
        assert_eq!(permits.available_permits(), 2);
    });
}
