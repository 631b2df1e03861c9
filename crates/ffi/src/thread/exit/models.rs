//! loom models of waiting for a thread's end. A lost wake-up shows as a deadlock.
//!
//! loom runs all of a model's threads on one kernel thread, so `RawThread::current()` is the same
//! in each, and one word serves them all.

use std::rc::Rc;
use std::task::Waker;

use loom::cell::Cell;
pub(super) use loom::future::block_on;
use loom::sync::atomic::{AtomicBool, AtomicU64};
use loom::sync::{Mutex, MutexGuard};
use loom::thread;

use super::*;

pub(super) const SHARDS: usize = 2;

loom::lazy_static! {
    pub(super) static ref WAITERS: [Mutex<Vec<(RawThread, Waker)>>; SHARDS] = Default::default();
    pub(super) static ref RUNTIME_HAS_STOPPED: AtomicBool = AtomicBool::new(false);
    static ref WORD: AtomicU64 = AtomicU64::new(0);
}

pub(super) fn word_of(_: RawThread) -> &'static AtomicU64 {
    &WORD
}

pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap()
}

fn check(model: fn(RawThread)) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(3);
    builder.check(move || {
        // Initialise the lazy statics now. Doing so in a model thread would synchronise it with the
        // next to use them, and could hide a race.
        let _ = (&*WAITERS, &*RUNTIME_HAS_STOPPED, &*WORD);
        model(RawThread::current());
        assert!(WAITERS.iter().all(|shard| lock(shard).is_empty()));
    });
}

#[test]
fn each_waiter_sees_the_end_and_what_came_before_it() {
    check(|ending| {
        let is_done = Rc::new(Cell::new(false));
        let waiters = [(); 2].map(|()| {
            let is_done = Rc::clone(&is_done);
            thread::spawn(move || assert!(wait(ending) && is_done.get()))
        });
        is_done.set(true);
        mark_ended();
        waiters.into_iter().for_each(|waiter| waiter.join().unwrap());
    });
}

#[test]
fn a_late_waiter_leaves_the_next_generations_flags_alone() {
    check(|ending| {
        let (context, generation) = ending.into_parts();
        // SAFETY: the context came from `into_parts`.
        let next = unsafe { RawThread::from_parts(context, generation + 1) };
        let waiter = thread::spawn(move || assert!(wait(ending)));
        mark_ended();
        assert_eq!(set(next, JOINABLE), Some(0));
        waiter.join().unwrap();
        assert_eq!((flags(ending), flags(next)), (None, Some(JOINABLE)));
    });
}

#[test]
fn a_waiter_gives_up_when_the_runtime_stops() {
    check(|never_ending| {
        let waiter = thread::spawn(move || assert!(!wait(never_ending)));
        fail_all_waiters();
        waiter.join().unwrap();
    });
}
