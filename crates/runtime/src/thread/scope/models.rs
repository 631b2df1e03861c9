//! loom models of [`ScopeState`]. A lost wake-up shows as a deadlock, and a scope that returns too
//! soon shows as a race on one of loom's cells.

use std::rc::Rc;

use loom::cell::Cell;
use loom::thread::spawn;

use super::*;
use crate::context::models::{as_kernel_thread, bounded};

fn parent() -> BlockingScope {
    as_kernel_thread(|| BlockingScope::enter("scope"))
}

/// Stands for a value that borrows from the parent, and uses that borrow in its destructor.
struct Borrowed(Rc<Cell<bool>>);

impl Drop for Borrowed {
    fn drop(&mut self) {
        self.0.set(true);
    }
}

fn lend() -> (Borrowed, Rc<Cell<bool>>) {
    let is_returned = Rc::new(Cell::new(false));
    (Borrowed(Rc::clone(&is_returned)), is_returned)
}

#[test]
fn a_scope_outlasts_a_result_and_a_cancelled_closure() {
    bounded(3, || {
        let (parent, (first, in_result), (second, in_closure)) = (parent(), lend(), lend());
        let state = ScopeState::new(parent);
        let finished = state.track(move || first);
        let finishing = spawn(move || drop(finished()));
        let cancelled = state.track(move || second);
        let cancelling = spawn(move || drop(cancelled));
        state.wait(parent, &mut Default::default());
        assert!(in_result.get() && in_closure.get());
        assert!(state.never_ran.load(Relaxed) && !state.panicked.load(Relaxed));
        [finishing, cancelling].into_iter().for_each(|thread| thread.join().unwrap());
    });
}

#[test]
fn a_scope_waits_for_a_thread_that_its_thread_starts() {
    bounded(3, || {
        let (parent, (borrowed, is_returned)) = (parent(), lend());
        let state = Rc::new(ScopeState::new(parent));
        let shared = Rc::clone(&state);
        let child = state.track(move || {
            let grandchild = shared.track(move || drop(borrowed));
            spawn(move || drop(grandchild()));
        });
        spawn(move || drop(child()));
        state.wait(parent, &mut Default::default());
        assert!(is_returned.get());
    });
}
