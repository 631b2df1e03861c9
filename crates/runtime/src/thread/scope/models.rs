//! loom models of a scope's tally. A lost wake-up shows as a deadlock, and a scope that ends too
//! soon trips loom's cells.

use std::rc::Rc;

use loom::cell::Cell;
use loom::thread::spawn;

use super::*;
use crate::context::models::{as_kernel_thread, bounded};

fn parent() -> BlockingScope {
    as_kernel_thread(|| BlockingScope::enter("scope", ""))
}

/// Stands for a borrow of the parent's, which its destructor still uses.
struct Loan(Rc<Cell<bool>>);

impl Drop for Loan {
    fn drop(&mut self) {
        self.0.set(true);
    }
}

fn lend() -> (Loan, Rc<Cell<bool>>) {
    let is_returned = Rc::new(Cell::new(false));
    (Loan(Rc::clone(&is_returned)), is_returned)
}

#[test]
fn a_scope_outlasts_a_result_and_a_cancelled_closure() {
    bounded(3, || {
        let (parent, (first, in_result), (second, in_closure)) = (parent(), lend(), lend());
        let tally = Tally::new(parent);
        let finished = tally.cover(move || first);
        let finishing = spawn(move || drop(finished()));
        let cancelled = tally.cover(move || second);
        let cancelling = spawn(move || drop(cancelled));
        tally.wait(parent);
        assert!(in_result.get() && in_closure.get());
        assert!(tally.cancelled.load(Relaxed) && !tally.panicked.load(Relaxed));
        [finishing, cancelling].into_iter().for_each(|thread| thread.join().unwrap());
    });
}

#[test]
fn a_scope_waits_for_a_thread_that_its_thread_starts() {
    bounded(3, || {
        let (parent, (loan, is_returned)) = (parent(), lend());
        let tally = Rc::new(Tally::new(parent));
        let shared = Rc::clone(&tally);
        let child = tally.cover(move || {
            let grandchild = shared.cover(move || drop(loan));
            spawn(move || drop(grandchild()));
        });
        spawn(move || drop(child()));
        tally.wait(parent);
        assert!(is_returned.get());
    });
}
