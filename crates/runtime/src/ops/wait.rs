//! Blocking the calling thread, be it the runtime's or the kernel's.

use std::io;
use std::mem::{self, ManuallyDrop};
use std::sync::Arc;
use std::task::{Poll, Waker};

use super::this_worker::with_local;
use super::wake::ThreadWaker;
use super::{budget, wake};
use crate::context::current::Current;
use crate::context::{Awaited, ContextId, WakeReasons, current};
use crate::driver::{Reactor, Timer, fallback};
use crate::sys::clock;
use crate::sys::clock::{NEVER, Nanos};

/// A caller that is allowed to block.
#[derive(Clone, Copy)]
pub(crate) struct BlockingScope(Current);

impl BlockingScope {
    /// Every call that may block begins here, so that a misuse shows whether or not it would wait.
    ///
    /// # Panics
    /// Inside a task, with a message that names `call` and what to use `instead`.
    #[inline(always)]
    #[track_caller]
    pub(crate) fn enter(call: &'static str, instead: &'static str) -> BlockingScope {
        let current = current::get();
        if current.is_task() {
            blocked_in_task(call, instead);
        }
        BlockingScope(current)
    }

    /// As [`enter`](Self::enter), for a call that is often ready. It yields if the budget is spent.
    #[inline(always)]
    #[track_caller]
    pub(crate) fn enter_budgeted(call: &'static str, instead: &'static str) -> BlockingScope {
        let blocking = BlockingScope::enter(call, instead);
        blocking.consume_budget();
        blocking
    }

    /// Counts a call, and yields if the budget is spent.
    #[inline(always)]
    pub(crate) fn consume_budget(self) {
        #[cold]
        #[inline(never)]
        fn yield_turn() {
            current::yield_fiber();
        }
        if budget::is_spent() {
            yield_turn();
        }
    }

    #[inline(always)]
    pub(crate) fn current(self) -> Current {
        self.0
    }

    /// The waker that [`until_ready`](Self::until_ready) and its like hand out. It owns nothing, so
    /// it is spared the indirect call of a drop.
    #[inline(always)]
    pub(crate) fn waker(self) -> ManuallyDrop<Waker> {
        ManuallyDrop::new(wake::notify_waker(self.0.id()))
    }

    /// The same, in one word.
    #[inline(always)]
    pub(crate) fn thread_waker(self) -> ThreadWaker {
        ThreadWaker::of(self.0.id())
    }

    /// Waits for one token, and consumes it.
    #[inline(always)]
    pub(crate) fn wait_for(self, reason: WakeReasons) {
        if self.0.take(reason) == WakeReasons::NONE {
            self.0.pause(reason);
            self.0.take(reason);
        }
    }

    /// If the worker has nothing else to run, spins for about a microsecond or until `is_ready`,
    /// and returns whether it is. It looks rarely, so that what another core is producing builds up
    /// and their shared lines change hands once for many items.
    #[inline]
    pub(crate) fn linger(self, is_ready: impl Fn() -> bool) -> bool {
        const LOOKS: usize = 2;
        const PAUSES_BEFORE_LOOK: usize = 24;
        can_spare_core()
            && (0..LOOKS).any(|_| {
                (0..PAUSES_BEFORE_LOOK).for_each(|_| std::hint::spin_loop());
                is_ready()
            })
    }

    /// Yields if `work` has just been queued on this worker. It has usually ended by the caller's
    /// next turn, and a joiner is then spared the four atomic instructions of a wait.
    #[inline(always)]
    pub(crate) fn give_way_to(self, work: ContextId) {
        if with_local(|local| local.is_some_and(|it| it.last_kept.take() == Some(work))) {
            current::yield_fiber();
        }
    }

    /// Whether to spin for an answer from another core. It would keep the answers for other threads
    /// waiting in their lane, so the caller must have been the last on this worker to ask.
    #[inline(always)]
    pub(crate) fn may_spin_for_reply(self) -> bool {
        let caller = Some(self.thread_waker());
        with_local(|local| {
            local.is_some_and(|it| mem::replace(&mut it.last_to_ask, caller) == caller)
        }) && can_spare_core()
    }

    /// Waits until `poll` is ready. It is given a waker that ends the wait.
    #[inline(always)]
    pub(crate) fn until_ready<T>(self, mut poll: impl FnMut(&Waker) -> Poll<T>) -> T {
        let waker = self.waker();
        loop {
            match poll(&waker) {
                Poll::Ready(value) => return value,
                Poll::Pending => self.wait_for(WakeReasons::NOTIFY),
            }
        }
    }

    /// As [`until_ready`](Self::until_ready), for a caller that has left its waker already.
    #[inline(always)]
    pub(crate) fn wait_until_ready<T>(self, mut poll: impl FnMut(&Waker) -> Poll<T>) -> T {
        let waker = self.waker();
        loop {
            self.wait_for(WakeReasons::NOTIFY);
            if let Poll::Ready(value) = poll(&waker) {
                return value;
            }
        }
    }

    /// Waits for any of `reasons`, or for the deadline. Returns the tokens, which it consumes.
    pub(crate) fn wait_until(self, reasons: WakeReasons, deadline: Nanos) -> WakeReasons {
        // With two bits in the mask, a wake-up leaves its token for `take` to report.
        let waits = reasons | WakeReasons::NOTIFY;
        let mut timer = None;
        loop {
            let arrived = self.0.take(waits);
            if arrived.has(reasons) {
                return arrived;
            }
            if clock::now() >= deadline {
                return WakeReasons::NONE;
            }
            Awaited::Timer.note(0);
            self.pause_until(waits, deadline, &mut timer);
        }
    }

    /// As [`until_ready`](Self::until_ready), up to `deadline`. It polls once more after that.
    pub(crate) fn until_ready_by<T>(
        self,
        deadline: Nanos,
        mut poll: impl FnMut(&Waker) -> Poll<T>,
    ) -> Option<T> {
        let waker = self.waker();
        let mut timer = None;
        loop {
            if let Poll::Ready(value) = poll(&waker) {
                return Some(value);
            } else if deadline == NEVER {
                self.wait_for(WakeReasons::NOTIFY);
            } else if clock::now() >= deadline {
                return None;
            } else {
                self.pause_until(WakeReasons::NOTIFY, deadline, &mut timer);
                self.0.take(WakeReasons::NOTIFY);
            }
        }
    }

    fn pause_until(self, reasons: WakeReasons, deadline: Nanos, timer: &mut Option<Timer>) {
        if self.0.is_kernel_thread() {
            return self.0.sleep_in_kernel(reasons, deadline);
        }
        keep_timer(timer, deadline, &self.waker());
        self.0.pause(reasons);
    }
}

/// Whether the caller may spin for a moment: its worker has nothing else to run, and there is
/// another core to wait for.
#[inline(always)]
pub(crate) fn can_spare_core() -> bool {
    with_local(|local| local.is_some_and(|it| it.normal.is_empty() && it.layout.cores.len() > 1))
}

/// Makes `timer` wake `waker` at `deadline`. A new one is set on the caller's worker, which drives
/// it with a core or without. A worker that stops fires its timers early, so that they come here
/// again.
#[inline]
pub(crate) fn keep_timer(timer: &mut Option<Timer>, deadline: Nanos, waker: &Waker) {
    if timer.as_ref().is_some_and(|timer| timer.redirect(waker)) {
        return;
    }
    *timer = Some(match with_local(|local| local.map(|local| Arc::clone(&local.worker.timers))) {
        Some(timers) => timers.set(deadline, waker.clone()),
        None => fallback::set_timer(deadline, waker.clone()),
    });
}

/// The reactor of the caller's worker, unless that is the `current` one.
#[inline]
pub(crate) fn nearer_reactor(current: Option<&Arc<Reactor>>) -> io::Result<Option<Arc<Reactor>>> {
    let if_other = |own: &Arc<Reactor>| {
        current.is_none_or(|current| !Arc::ptr_eq(current, own)).then(|| Arc::clone(own))
    };
    match with_local(|local| local.map(|local| if_other(&local.worker.reactor))) {
        Some(nearer) => Ok(nearer),
        None => fallback::reactor().map(Some),
    }
}

#[cold]
#[track_caller]
fn blocked_in_task(call: &str, instead: &str) -> ! {
    panic!("`{call}` may block, which a task must not do; use {instead} instead")
}
