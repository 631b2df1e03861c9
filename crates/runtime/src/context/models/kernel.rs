//! Models of a kernel thread that sleeps on its context's futex. A lost wake-up shows as a
//! deadlock.

use super::*;

/// A wait for two reasons. Unlike a wait for one, it leaves the reason pending after the wake-up.
const EITHER: WakeReasons = WakeReasons(WakeReasons::SIGNAL.0 | WakeReasons::NOTIFY.0);

#[test]
fn a_kernel_thread_wakes_for_each_reason_and_sees_what_came_before_it() {
    bounded(4, || {
        let waiter = as_kernel_thread(current::get);
        let (id, sent) = (waiter.id(), Arc::new(AtomicUsize::new(0)));
        let (reasons, count) = ([WakeReasons::SIGNAL, WakeReasons::NOTIFY], Arc::clone(&sent));
        let waker = thread::spawn(move || {
            for reason in reasons {
                count.fetch_add(1, Relaxed);
                assert!(id.wake(reason).is_none());
            }
        });
        for (earlier, reason) in reasons.into_iter().enumerate() {
            waiter.pause(reason);
            assert!(sent.load(Relaxed) > earlier);
        }
        waker.join().unwrap();
    });
}

#[test]
fn a_wake_up_that_races_a_deadline_is_kept_for_the_next_sleep() {
    loom::model(|| {
        let waiter = as_kernel_thread(current::get);
        let id = waiter.id();
        let waker = thread::spawn(move || assert!(id.wake(WakeReasons::SIGNAL).is_none()));
        waiter.sleep_in_kernel(EITHER, 0);
        assert_eq!(id.context.state.load().waits(), WakeReasons::NONE);
        waiter.pause(EITHER);
        assert_eq!(waiter.take(EITHER), WakeReasons::SIGNAL);
        waker.join().unwrap();
    });
}

#[test]
fn shutdown_does_not_seize_a_kernel_thread() {
    loom::model(|| {
        let waiter = as_kernel_thread(current::get);
        let id = waiter.id();
        let seizer = thread::spawn(move || {
            assert!(pool::seize(id.context, |_, _| true).is_none());
            assert!(id.wake(WakeReasons::SIGNAL).is_none());
        });
        waiter.pause(EITHER);
        assert_eq!(waiter.take(EITHER), WakeReasons::SIGNAL);
        seizer.join().unwrap();
    });
}
