//! Deadlines nest, and pass to the threads that borrow from their caller.

use std::panic;
use std::time::{Duration, Instant};

use arachne::sync::channel;
use arachne::{block, entry, scope, shield, sleep, spawn, time_left, with_deadline};
use support::{PATIENCE, fixed, hold_until, message};

use crate::cancel::{OnDrop, is_cancellation};

pub fn soon() -> Instant {
    Instant::now() + Duration::from_millis(2)
}

pub fn late() -> Instant {
    Instant::now() + PATIENCE
}

#[test]
fn the_earliest_holds_and_only_its_own_call_reports_it() {
    fixed(1).run(|| {
        assert!(with_deadline(late(), || with_deadline(soon(), block)).unwrap().is_err());
        assert!(with_deadline(soon(), || with_deadline(late(), block)).is_err());
        assert_eq!(time_left(), None);
        sleep(Duration::from_millis(3));
    });
}

#[test]
fn a_result_that_is_there_is_returned_after_the_deadline() {
    let check = || {
        let (sender, receiver) = channel::unbounded();
        sender.send(7).unwrap();
        let outcome = with_deadline(Instant::now(), || (receiver.recv(), time_left()));
        assert_eq!(outcome, Ok((Ok(7), Some(Duration::ZERO))));
    };
    // On an OS thread and in a simulation, a slow machine cannot make the call yield first.
    check();
    entry::simulate(entry::builder(false), false, None, check);
}

#[test]
fn a_call_that_yields_in_a_long_turn_meets_the_deadline_and_takes_nothing() {
    let (sender, receiver) = channel::unbounded();
    let (mut sent, mut received) = (0, 0);
    let outcome = fixed(1).run(|| {
        with_deadline(Instant::now(), || {
            hold_until("a call is unwound", || {
                sent += 1;
                sender.send(sent).unwrap();
                received = receiver.recv().unwrap();
                false
            })
        })
    });
    assert!(outcome.is_err());
    assert_eq!((received + 1, receiver.try_recv()), (sent, Ok(sent)));
}

#[test]
fn borrowers_inherit_it_and_other_threads_do_not() {
    let has_one = || time_left().is_some_and(|left| left <= PATIENCE);
    let check = || {
        assert!(
            scope(|outer| outer.spawn(|| scope(|s| s.spawn(has_one).join())).join())
                .unwrap()
                .unwrap()
        );
        assert!(arachne::join(|| sleep(Duration::from_millis(1)), has_one).1);
        assert!(arachne::run_blocking(has_one));
        assert!(!spawn(has_one).join().unwrap() && !shield(has_one));
    };
    fixed(2).run(|| with_deadline(late(), check)).unwrap();
}

#[test]
fn a_shield_holds_back_an_outer_deadline_but_not_an_inner_one() {
    fixed(1).run(|| {
        let mut inner = None;
        let outer = with_deadline(Instant::now(), || {
            shield(|| {
                sleep(Duration::from_millis(1));
                inner = Some(with_deadline(soon(), block));
            });
            block();
        });
        assert!(outer.is_err() && inner.unwrap().is_err());
    });
}

#[test]
fn a_panic_and_a_cancellation_pass_through_it() {
    fixed(1).run(|| {
        let panic = panic::catch_unwind(|| with_deadline(Instant::now(), || panic!("frayed")));
        assert_eq!(message(&*panic.unwrap_err()), "frayed");
        let thread = spawn(|| with_deadline(late(), block));
        thread.cancel();
        assert!(is_cancellation(thread.join()));
    });
}

#[test]
fn it_works_on_an_os_thread() {
    let (_sender, receiver) = channel::unbounded::<()>();
    assert!(with_deadline(soon(), || receiver.recv()).is_err());
    let runtime = fixed(1);
    assert!(with_deadline(soon(), || runtime.run(block)).is_err());
}

/// The lender cancels its borrower when the deadline passes. A neighbour that is blocked while it
/// unwinds must not make it pass that cancellation off as its own.
#[test]
fn a_borrower_that_is_cancelled_for_the_deadline_reports_the_deadline() {
    type Lend = fn(&(dyn Fn() + Sync));
    let lenders: [Lend; 3] = [
        |borrower| arachne::run_blocking(borrower),
        |borrower| arachne::join(arachne::yield_now, borrower).1,
        |borrower| scope(|scope| drop(scope.spawn(borrower))),
    ];
    for lend in lenders {
        fixed(1).run(|| {
            let (release, released) = channel::unbounded();
            let (has_begun, begun) = channel::unbounded();
            let neighbour = spawn(move || {
                (OnDrop(|| (has_begun.send(()).unwrap(), released.recv().unwrap()).1), block()).1
            });
            arachne::yield_now();
            let outcome = with_deadline(soon(), || {
                lend(&|| {
                    shield(|| {
                        while !arachne::is_cancelled() {
                            sleep(Duration::from_micros(200));
                        }
                        neighbour.cancel();
                        begun.recv().unwrap();
                    });
                    panic::resume_unwind(Box::new(arachne::Error::Cancelled));
                });
            });
            // On a slow machine the deadline passes before the borrower starts.
            neighbour.cancel();
            release.send(()).unwrap();
            assert!(outcome.is_err() && is_cancellation(neighbour.join()));
        });
    }
}
