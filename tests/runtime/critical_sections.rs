//! A thread that holds a guard is not unwound.

use std::sync::Arc;
use std::time::{Duration, Instant};

use arachne::sync::{Condvar, Mutex, MutexGuard, RwLock, channel};
use arachne::{block, scope, shield, sleep, spawn, time_left, with_deadline, yield_now};
use support::fixed;

use crate::cancel::is_cancellation;
use crate::deadlines::soon;
use crate::every_wait::ENDLESS_IO;

const MOMENT: Duration = Duration::from_micros(300);

/// In a long turn even a free lock yields, and a deadline would then keep the caller out of its section.
fn lock_in_any_case<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    shield(|| mutex.lock())
}

#[test]
fn a_loop_of_transfers_is_ended_and_never_torn() {
    let waits: [fn(); 6] = [
        || (),
        yield_now,
        || sleep(MOMENT),
        || arachne::run_blocking(|| sleep(MOMENT)),
        || arachne::join(|| sleep(MOMENT), || sleep(MOMENT)).0,
        || {
            scope(|scope| {
                scope.spawn(|| (sleep(MOMENT), assert_eq!(time_left(), None)).0).join().unwrap()
            })
        },
    ];
    let (runtime, from, to) = (fixed(2), Mutex::new(0i64), RwLock::new(0i64));
    for wait in waits {
        let transfers = || loop {
            let mut from = from.lock();
            *from -= 1;
            wait();
            let mut to = to.write();
            drop(from);
            wait();
            *to += 1;
        };
        assert!(runtime.run(|| with_deadline(soon(), transfers)).is_err());
        assert!(runtime.handle().enter(|| with_deadline(soon(), transfers)).is_err());
        runtime.run(|| {
            scope(|scope| {
                let thread = scope.spawn(transfers);
                sleep(MOMENT);
                thread.cancel();
                assert!(is_cancellation(thread.join()));
            });
        });
        assert_eq!(*from.lock() + *to.read(), 0);
    }
}

#[test]
fn its_io_fails_and_the_deadline_says_so() {
    let (runtime, mutex) = (fixed(1), Mutex::new(None));
    for (name, call) in ENDLESS_IO {
        let section = || {
            let mut error = lock_in_any_case(&mutex);
            *error = call().unwrap_err().raw_os_error();
        };
        assert!(runtime.run(|| with_deadline(soon(), section)).is_err(), "{name}");
        assert_eq!(mutex.lock().take(), Some(libc::ECANCELED), "{name}");
    }
}

#[test]
fn one_that_finishes_late_gives_its_result() {
    let (runtime, entries) = (fixed(1), Mutex::new(0));
    let section = || {
        let mut entries = lock_in_any_case(&entries);
        *entries += 1;
        sleep(MOMENT);
        *entries
    };
    assert_eq!(runtime.run(|| with_deadline(Instant::now(), section)), Ok(1));
}

#[test]
fn a_guard_counts_until_it_is_dropped_on_any_thread() {
    let mutex = Mutex::new(());
    fixed(2).run(|| {
        scope(|scope| {
            let (sender, guards) = channel::unbounded();
            let mutex = &mutex;
            let taker =
                scope.spawn(move || (sender.send(mutex.lock()).unwrap(), sleep(Duration::MAX)));
            let guard = guards.recv().unwrap();
            taker.cancel();
            sleep(10 * MOMENT);
            assert!(!taker.is_finished());
            drop(guard);
            assert!(is_cancellation(taker.join()));
        });
    });
}

#[test]
fn a_guard_that_outlives_its_taker_counts_for_nobody() {
    static MUTEX: Mutex<()> = Mutex::new(());
    fixed(1).run(|| {
        let guard = spawn(|| MUTEX.lock()).join().unwrap();
        assert!(spawn(|| with_deadline(soon(), block)).join().unwrap().is_err());
        drop(guard);
        assert!(with_deadline(soon(), block).is_err());
    });
}

#[test]
fn owned_guards_read_guards_and_a_condition_variables_do_not_count() {
    let (mutex, rwlock) = (Arc::new(Mutex::new(())), Arc::new(RwLock::new(())));
    fixed(1).run(|| {
        assert!(
            with_deadline(soon(), || drop((
                mutex.clone().lock_owned(),
                rwlock.clone().write_owned(),
                block()
            )))
            .is_err()
        );
        assert!(
            with_deadline(soon(), || drop((rwlock.read(), Condvar::new().wait(mutex.lock()))))
                .is_err()
        );
    });
}

#[test]
fn a_thread_that_is_given_a_guard_outlasts_its_scopes_interrupt_and_its_siblings() {
    let pair = Mutex::new((0, 0));
    let update = |mut pair: MutexGuard<'_, (u32, u32)>| {
        pair.0 += 1;
        sleep(Duration::from_millis(30));
        pair.1 += 1;
    };
    let soon = || Instant::now() + 16 * MOMENT;
    fixed(1).run(|| {
        // The deadline may pass before the child has started.
        while pair.lock().0 == 0 {
            let started_by_a_child = with_deadline(soon(), || {
                scope(|scope| {
                    scope.spawn(|| {
                        let guard = pair.lock();
                        scope.spawn(move || update(guard));
                    });
                    sleep(Duration::MAX);
                })
            });
            assert!(started_by_a_child.is_err());
        }
        let beside_a_late_sibling = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            scope(|scope| {
                let _ = with_deadline(soon(), || _ = scope.spawn(|| sleep(Duration::MAX)));
                let guard = pair.lock();
                scope.spawn(move || update(guard));
            })
        }));
        assert!(beside_a_late_sibling.is_err());
    });
    assert_eq!(*pair.lock(), (2, 2));
}
