//! Blocking the calling thread, be it the runtime's or the kernel's.

use std::sync::Arc;
use std::task::{Poll, Waker};

use super::this_worker::with_local;
use super::waker;
use crate::context::Tokens;
use crate::context::current::{self, Current};
use crate::driver::Timer;
use crate::sys::clock::{self, Nanos};

/// A caller that is allowed to block.
#[derive(Clone, Copy)]
pub(crate) struct Blocker(Current);

impl Blocker {
    /// Every call that may block begins here, so that a misuse shows whether or not it would wait.
    ///
    /// # Panics
    /// Inside a task, with a message that names `call` and what to use `instead`.
    #[inline(always)]
    #[track_caller]
    pub(crate) fn enter(call: &'static str, instead: &'static str) -> Blocker {
        let current = current::get();
        if current.is_task() {
            blocked_in_task(call, instead);
        }
        Blocker(current)
    }

    #[inline(always)]
    pub(crate) fn current(self) -> Current {
        self.0
    }

    /// Waits for one token, and consumes it.
    #[inline(always)]
    pub(crate) fn wait_for(self, token: Tokens) {
        if self.0.take(token) == Tokens::NONE {
            self.0.pause(token);
            self.0.take(token);
        }
    }

    /// Waits until `poll` is ready. It is given a waker that ends the wait.
    #[inline(always)]
    pub(crate) fn until_ready<T>(self, mut poll: impl FnMut(&Waker) -> Poll<T>) -> T {
        let waker = waker::for_notify(self.0.id());
        loop {
            match poll(&waker) {
                Poll::Ready(value) => return value,
                Poll::Pending => self.wait_for(Tokens::NOTIFY),
            }
        }
    }

    /// Waits for any of `tokens`, or for the deadline. Returns the tokens, which it consumes.
    pub(crate) fn wait_until(self, tokens: Tokens, deadline: Nanos) -> Tokens {
        // With two bits in the mask, a wake-up leaves its token for `take` to report.
        let waits = tokens | Tokens::NOTIFY;
        let mut timer = None;
        loop {
            let arrived = self.0.take(waits);
            if arrived.has(tokens) {
                return arrived;
            }
            if clock::now() >= deadline {
                return Tokens::NONE;
            }
            if self.0.is_kernel_thread() {
                self.0.sleep_in_kernel(waits, deadline);
            } else {
                timer.get_or_insert_with(|| self.set_timer(deadline));
                self.0.pause(waits);
            }
        }
    }

    fn set_timer(self, deadline: Nanos) -> Timer {
        let timers = with_local(|local| local.map(|local| Arc::clone(&local.worker.timers)));
        timers.expect("a fiber runs on a worker").set(deadline, waker::for_notify(self.0.id()))
    }
}

#[cold]
#[track_caller]
fn blocked_in_task(call: &str, instead: &str) -> ! {
    panic!("`{call}` may block, which a task must not do; use {instead} instead")
}
