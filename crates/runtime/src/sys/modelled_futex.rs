//! A stand-in for the kernel's futex, for loom. As in the kernel, a waiter checks the word and goes
//! to sleep under one lock, so no wake-up can fall between the two.

use std::ops::Deref;
use std::time::Duration;

use loom::sync::atomic::{AtomicU32, Ordering::Relaxed};
use loom::sync::{Condvar, Mutex};

pub(crate) struct Word {
    value: AtomicU32,
    lock: Mutex<()>,
    waiters: Condvar,
}

impl Word {
    pub(crate) fn new(value: u32) -> Word {
        Word { value: AtomicU32::new(value), lock: Mutex::new(()), waiters: Condvar::new() }
    }
}

impl Deref for Word {
    type Target = AtomicU32;

    fn deref(&self) -> &AtomicU32 {
        &self.value
    }
}

pub(crate) fn wait(word: &Word, seen: u32, timeout: Option<Duration>) {
    assert!(timeout.is_none(), "a model has no clock: its deadlines have passed or never come");
    let guard = word.lock.lock().unwrap();
    if word.load(Relaxed) == seen {
        drop(word.waiters.wait(guard));
    }
}

pub(crate) fn wake(word: &Word) {
    let _guard = word.lock.lock().unwrap();
    word.waiters.notify_all();
}
