//! Threads that borrow.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

use support::{fixed, message};

#[test]
fn nested_scopes_sum_a_slice() {
    fn sum(numbers: &[u64]) -> u64 {
        let (left, right) = numbers.split_at(numbers.len() / 2);
        if left.is_empty() {
            return right[0];
        }
        arachne::scope(|scope| {
            let left = scope.spawn(|| sum(left));
            sum(right) + left.join().unwrap()
        })
    }
    let numbers: Vec<u64> = (1..=5000).collect();
    assert_eq!(fixed(3).run(|| sum(&numbers)), 5000 * 5001 / 2);
}

#[test]
fn a_scope_waits_for_grandchildren_and_for_the_drop_of_results() {
    struct SlowDrop<'a>(&'a AtomicUsize);
    impl Drop for SlowDrop<'_> {
        fn drop(&mut self) {
            arachne::sleep(Duration::from_millis(2));
            self.0.fetch_add(1, SeqCst);
        }
    }
    let drops = AtomicUsize::new(0);
    let runtime = fixed(2);
    runtime.handle().enter(|| {
        arachne::scope(|scope| {
            scope.spawn(|| {
                scope.spawn(|| SlowDrop(&drops));
                SlowDrop(&drops)
            });
        });
    });
    assert_eq!(drops.load(SeqCst), 2);
}

#[test]
fn a_scope_unwinds_only_after_its_threads_have_ended() {
    let ended = AtomicBool::new(false);
    fixed(1).run(|| {
        let result = catch_unwind(AssertUnwindSafe(|| {
            arachne::scope(|scope| {
                scope.spawn(|| {
                    arachne::shield(|| arachne::sleep(Duration::from_millis(2)));
                    ended.store(true, SeqCst);
                });
                panic!("the parent");
            })
        }));
        assert!(ended.load(SeqCst));
        assert_eq!(message(&*result.unwrap_err()), "the parent");
    });
}

#[test]
fn only_a_panic_that_nobody_joined_reaches_the_scope() {
    fixed(1).run(|| {
        arachne::scope(|scope| assert!(scope.spawn(|| panic!("joined")).join().is_err()));
        let unjoined =
            catch_unwind(|| arachne::scope(|scope| drop(scope.spawn(|| panic!("lost")))));
        assert_eq!(message(&*unjoined.unwrap_err()), "a scoped thread panicked");
    });
}
