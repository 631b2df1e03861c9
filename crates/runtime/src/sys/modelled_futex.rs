//! The kernel's side of a futex, for loom. As there, one lock covers a sleeper's look at the word
//! and its falling asleep.

use std::ops::Deref;
use std::time::Duration;

use loom::sync::atomic::{AtomicU32, Ordering::Relaxed};
use loom::sync::{Condvar, Mutex};

pub(crate) struct Word {
    value: AtomicU32,
    lock: Mutex<()>,
    sleepers: Condvar,
}

impl Word {
    pub(crate) fn new(value: u32) -> Word {
        Word { value: AtomicU32::new(value), lock: Mutex::new(()), sleepers: Condvar::new() }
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
        drop(word.sleepers.wait(guard));
    }
}

pub(crate) fn wake(word: &Word) {
    let _guard = word.lock.lock().unwrap();
    word.sleepers.notify_all();
}
