//! One driver's timers. They are behind a lock, because any thread may cancel one, or fire those of
//! a worker that is stuck.

mod wheel;

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::task::Waker;

pub(crate) use wheel::TIMER_RESOLUTION;
use wheel::{Key, Wheel};

use crate::sys::atomics::lock;
use crate::sys::clock::{NEVER, Nanos};
use crate::sys::fork::Process;

pub(crate) struct Timers {
    wheel: Mutex<Wheel<Waker>>,
    /// A copy of the wheel's next deadline, which the worker can check without the lock.
    next_deadline: AtomicU64,
    process: Process,
}

impl Timers {
    pub(crate) fn new() -> Arc<Timers> {
        Arc::new(Timers {
            wheel: Mutex::new(Wheel::new()),
            next_deadline: AtomicU64::new(NEVER),
            process: Process::current(),
        })
    }

    pub(crate) fn set(self: Arc<Self>, deadline: Nanos, waker: Waker) -> Timer {
        let key = self.change(|wheel| wheel.insert(deadline, waker));
        Timer { timers: self, key: Some(key) }
    }

    /// As [`set`](Self::set), for a timer that cannot be cancelled.
    pub(crate) fn set_detached(&self, deadline: Nanos, waker: Waker) {
        self.change(|wheel| {
            let key = wheel.insert(deadline, waker);
            wheel.detach(key);
        });
    }

    #[inline]
    pub(crate) fn next_deadline(&self) -> Nanos {
        self.next_deadline.load(Relaxed)
    }

    /// Appends the wakers of the timers that are due to `wakers`.
    #[inline]
    pub(crate) fn expire(&self, now: Nanos, wakers: &mut Vec<Waker>) {
        if self.next_deadline() <= now {
            self.change(|wheel| wheel.expire(now, wakers));
        }
    }

    fn change<R>(&self, change: impl FnOnce(&mut Wheel<Waker>) -> R) -> R {
        let mut wheel = lock(&self.wheel);
        let result = change(&mut wheel);
        self.next_deadline.store(wheel.next_deadline(), Relaxed);
        result
    }
}

/// A pending wake-up, which is cancelled on drop.
pub(crate) struct Timer {
    timers: Arc<Timers>,
    key: Option<Key>,
}

impl Timer {
    /// Replaces the timer's waker. Returns false if the timer has fired, or never will because it
    /// was inherited through a fork.
    pub(crate) fn redirect(&self, waker: &Waker) -> bool {
        if self.timers.process.is_ancestor() {
            return false;
        }
        let mut wheel = lock(&self.timers.wheel);
        let Some(old) = self.key.as_ref().and_then(|key| wheel.get_mut(key)) else { return false };
        let _replaced = (!old.will_wake(waker)).then(|| std::mem::replace(old, waker.clone()));
        drop(wheel);
        true
    }
}

impl Drop for Timer {
    fn drop(&mut self) {
        if self.timers.process.is_ancestor() {
            return;
        }
        // The waker's destructor is user code, so it runs after the lock is released.
        let _waker = self.key.take().and_then(|key| self.timers.change(|wheel| wheel.remove(key)));
    }
}
