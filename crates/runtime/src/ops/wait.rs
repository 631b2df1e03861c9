//! Blocking the caller, whether it is an Arachne thread or a plain OS thread.
//!
//! Unless it says otherwise, a wait here unwinds if the caller is [interrupted](super::interrupt).

use std::io;
use std::mem::{self, ManuallyDrop};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::fence;
use std::task::{Poll, Waker};

use super::interrupt::{self, Interrupt, MayUnwind};
use super::wake::ThreadWaker;
use super::{budget, timer_clock, wake};
use crate::context::current::Current;
use crate::context::{Awaited, ContextId, WakeReasons, current};
use crate::driver::{DriverHandle, Reactor, Timer, fallback};
use crate::sys::clock;
use crate::sys::clock::{NEVER, Nanos, RETRY_PERIOD};
use crate::worker::current::{with_runner, worker};

/// Behind a longer queue, a joiner's yield gains nothing.
const MOST_TO_GIVE_WAY_TO: usize = 16;

/// Proof that the caller is not a task, and so may block. It is valid only within the call that
/// made it.
#[derive(Clone, Copy)]
pub(crate) struct BlockingScope(Current);

impl BlockingScope {
    /// Every call that may block begins here, so that a misuse shows whether or not it would wait.
    /// It yields if the caller's budget is spent.
    ///
    /// # Panics
    /// Inside a task, with a message that names `call` and its `_async` form.
    #[inline(always)]
    #[track_caller]
    pub(crate) fn enter(call: &'static str) -> BlockingScope {
        let blocking = BlockingScope::enter_without_budget(call, None);
        blocking.consume_budget();
        blocking
    }

    /// As [`enter`](Self::enter), for a call that has no such form. The message says what to use `instead`.
    #[inline(always)]
    #[track_caller]
    pub(crate) fn enter_or(call: &'static str, instead: &'static str) -> BlockingScope {
        let blocking = BlockingScope::enter_without_budget(call, Some(instead));
        blocking.consume_budget();
        blocking
    }

    /// For a call that is not ready to yield yet, or yields anyway. With no `instead`, the message names its `_async` form.
    #[inline(always)]
    #[track_caller]
    pub(crate) fn enter_without_budget(
        call: &'static str,
        instead: Option<&'static str>,
    ) -> BlockingScope {
        let current = current::get();
        if current.is_task() {
            blocked_in_task(call, instead);
        }
        BlockingScope(current)
    }

    /// Counts a call, and yields if the budget is spent. That counts as a wait, so it may unwind. So may the first call
    /// after a critical section, or a loop that waits only inside those could never be cancelled.
    #[inline(always)]
    pub(crate) fn consume_budget(self) {
        #[cold]
        #[inline(never)]
        fn end_turn(is_spent: bool) {
            let may_unwind = MayUnwind::now();
            if is_spent && !budget::renew_for_thread() && budget::may_force_yield() {
                current::yield_fiber();
            }
            current::get().clear_overdue();
            may_unwind.check(current::get());
        }
        let is_spent = budget::count_call();
        if is_spent || self.0.is_overdue() {
            end_turn(is_spent);
        }
    }

    /// See [`interrupt::io_call`].
    #[inline(always)]
    pub(crate) fn io_call<T>(self, call: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        interrupt::io_call(self.0, call)
    }

    pub(crate) fn current(self) -> Current {
        self.0
    }

    /// The waker that ends a wait in [`until_ready`](Self::until_ready) and the like. It owns
    /// nothing, so it is never dropped, which saves an indirect call.
    #[inline(always)]
    pub(crate) fn waker(self) -> ManuallyDrop<Waker> {
        ManuallyDrop::new(wake::notify_waker(self.0.id()))
    }

    /// As [`waker`](Self::waker), packed into one word so that it fits in an atomic.
    #[inline(always)]
    pub(crate) fn thread_waker(self) -> ThreadWaker {
        ThreadWaker::of(self.0.id())
    }

    /// Blocks until the caller is woken for `reason`, unless it has been already, and consumes that.
    /// Returns whether it blocked. It may return spuriously.
    #[inline(always)]
    pub(crate) fn wait_for(self, reason: WakeReasons, may_unwind: &mut MayUnwind) -> bool {
        let blocks = self.0.take(reason) == WakeReasons::NONE;
        if blocks {
            may_unwind.update();
            if !self.0.may_be_interrupted() || !self.pause_or_unwind(reason, NEVER, *may_unwind) {
                self.0.pause(reason);
            }
            self.0.take(reason);
        }
        blocks
    }

    /// As [`wait_for`](Self::wait_for) with `NOTIFY`, but it never unwinds.
    #[inline(always)]
    fn wait_for_notify(self) {
        if self.0.take(WakeReasons::NOTIFY) == WakeReasons::NONE {
            self.0.pause(WakeReasons::NOTIFY);
            self.0.take(WakeReasons::NOTIFY);
        }
    }

    #[cold]
    #[inline(never)]
    fn pause_or_unwind(self, reasons: WakeReasons, deadline: Nanos, may_unwind: MayUnwind) -> bool {
        self.pause_until_next_check(reasons, deadline, may_unwind).unwrap_or_else(|interrupt| {
            interrupt.raise();
            false
        })
    }

    /// If the caller must check for an interrupt before the wait's own `deadline`, pauses until then at
    /// most, and returns true.
    fn pause_until_next_check(
        self,
        reasons: WakeReasons,
        deadline: Nanos,
        may_unwind: MayUnwind,
    ) -> Result<bool, Interrupt> {
        let next_check = may_unwind.next_check(self.0)?;
        if next_check < deadline {
            self.pause_until(reasons | WakeReasons::NOTIFY, next_check, &mut None);
            self.0.take(WakeReasons::NOTIFY);
        }
        Ok(next_check < deadline)
    }

    /// Spins for up to about a microsecond, if the worker has nothing else to run, and returns
    /// whether `is_ready` became true. Each check takes a cache line away from the core that is
    /// producing, so it checks only twice, and lets several items build up in between.
    #[inline]
    pub(crate) fn linger(self, is_ready: impl Fn() -> bool) -> bool {
        /// Few, since each takes the producer's cache line.
        const LOOKS: usize = 2;
        const PAUSES_BEFORE_LOOK: usize = 24;
        can_spare_core()
            && (0..LOOKS).any(|_| {
                (0..PAUSES_BEFORE_LOOK).for_each(|_| std::hint::spin_loop());
                is_ready()
            })
    }

    /// Yields if `work` has just been spawned onto this same worker. Short work ends before the
    /// caller's next turn, which saves a joiner the four atomic instructions of blocking.
    #[inline(always)]
    pub(crate) fn give_way_to(self, work: ContextId) {
        // Behind a long queue, the caller would only hide from the worker that it is a joiner.
        if worker().is_some_and(|mut it| {
            it.last_kept.take() == Some(work) && it.ready.len() <= MOST_TO_GIVE_WAY_TO
        }) {
            current::yield_fiber();
        }
    }

    /// Whether the caller should spin for a reply from another core, instead of blocking. While it
    /// spins, this worker reads no lanes, so replies for its other threads would wait. It therefore
    /// spins only if no other thread here has asked for a reply since the caller last did.
    #[inline(always)]
    pub(crate) fn may_spin_for_reply(self) -> bool {
        let caller = Some(self.0.id());
        worker().is_some_and(|mut it| mem::replace(&mut it.last_to_ask, caller) == caller)
            && can_spare_core()
    }

    /// Waits until `poll` is ready. It is given a waker that ends the wait.
    #[inline(always)]
    pub(crate) fn until_ready<T>(self, mut poll: impl FnMut(&Waker) -> Poll<T>) -> T {
        let (waker, mut may_unwind) = (self.waker(), MayUnwind::default());
        loop {
            match poll(&waker) {
                Poll::Ready(value) => return value,
                Poll::Pending => _ = self.wait_for(WakeReasons::NOTIFY, &mut may_unwind),
            }
        }
    }

    /// As [`until_ready`](Self::until_ready), for a caller that has lent a borrow, and so must not unwind.
    /// If it is interrupted, it calls `cancel_borrowers` instead, and goes on waiting.
    #[inline(always)]
    pub(crate) fn until_borrowers_end<T>(
        self,
        may_unwind: &mut MayUnwind,
        cancel_borrowers: impl FnOnce(),
        mut poll: impl FnMut() -> Poll<T>,
    ) -> T {
        let mut cancel_borrowers = Some(cancel_borrowers);
        loop {
            if let Poll::Ready(value) = poll() {
                return value;
            } else if self.0.take(WakeReasons::NOTIFY) != WakeReasons::NONE {
                continue;
            }
            may_unwind.update();
            let paused = match cancel_borrowers.is_some() && self.0.may_be_interrupted() {
                true => self.pause_until_next_check(WakeReasons::NOTIFY, NEVER, *may_unwind),
                false => Ok(false),
            };
            match paused {
                Ok(true) => {}
                Ok(false) => {
                    self.0.pause(WakeReasons::NOTIFY);
                    self.0.take(WakeReasons::NOTIFY);
                }
                Err(_) => cancel_borrowers.take().expect("it was checked above")(),
            }
        }
    }

    /// As [`until_ready`](Self::until_ready), for a caller that has registered its waker already.
    /// It blocks before the first poll, and never unwinds.
    #[inline(always)]
    pub(crate) fn wait_until_ready<T>(self, mut poll: impl FnMut(&Waker) -> Poll<T>) -> T {
        let waker = self.waker();
        loop {
            self.wait_for_notify();
            if let Poll::Ready(value) = poll(&waker) {
                return value;
            }
        }
    }

    /// Blocks until the caller is woken for any of `reasons`, or until `deadline`. Consumes and
    /// returns the reasons that arrived.
    pub(crate) fn wait_until(self, reasons: WakeReasons, deadline: Nanos) -> WakeReasons {
        // The timer wakes with `NOTIFY`. And when a thread waits for more than one reason, a wake-up
        // leaves its reason set, so `take` can tell which one came.
        let waits = reasons | WakeReasons::NOTIFY;
        let (mut timer, mut may_unwind) = (None, MayUnwind::now());
        may_unwind.check(self.0);
        loop {
            let arrived = self.0.take(waits);
            if arrived.has(reasons) {
                // A cancellation sends every reason.
                may_unwind.check(self.0);
                return arrived;
            }
            if timer_clock::now() >= deadline {
                return WakeReasons::NONE;
            }
            Awaited::Timer.note(0);
            self.pause_by(waits, deadline, &mut timer, &mut may_unwind);
        }
    }

    /// As [`until_ready`](Self::until_ready), up to `deadline`. It polls once more after the
    /// deadline, so a result that came just in time is not lost.
    pub(crate) fn until_ready_by<T>(
        self,
        deadline: Nanos,
        mut poll: impl FnMut(&Waker) -> Poll<T>,
    ) -> Option<T> {
        let waker = self.waker();
        let (mut timer, mut may_unwind) = (None, MayUnwind::default());
        loop {
            if let Poll::Ready(value) = poll(&waker) {
                return Some(value);
            } else if deadline == NEVER {
                self.wait_for(WakeReasons::NOTIFY, &mut may_unwind);
            } else if timer_clock::now() >= deadline {
                return None;
            } else {
                self.pause_by(WakeReasons::NOTIFY, deadline, &mut timer, &mut may_unwind);
                self.0.take(WakeReasons::NOTIFY);
            }
        }
    }

    fn pause_by(
        self,
        reasons: WakeReasons,
        deadline: Nanos,
        timer: &mut Option<Timer>,
        may_unwind: &mut MayUnwind,
    ) {
        may_unwind.update();
        if !self.0.may_be_interrupted() || !self.pause_or_unwind(reasons, deadline, *may_unwind) {
            self.pause_until(reasons, deadline, timer);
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

/// Whether the caller may spin for a moment: its worker has a core and nothing else to run, and there
/// is another core to wait for.
#[inline(always)]
pub(crate) fn can_spare_core() -> bool {
    worker()
        .is_some_and(|it| it.ready.is_empty() && it.layout.has_core && it.layout.cores.len() > 1)
}

/// Makes sure that `timer` is pending and will wake `waker`. If it is unset or has fired, a new one
/// is set for `deadline`, on the caller's worker or else on the fallback driver. Timers fire early
/// when their worker stops, and this is how they then move to a live driver.
#[inline]
pub(crate) fn keep_timer(timer: &mut Option<Timer>, deadline: Nanos, waker: &Waker) {
    if timer.as_ref().is_some_and(|timer| timer.redirect(waker)) {
        return;
    }
    // Cloning a waker is user code, so it comes before the worker's state is borrowed.
    let clone = waker.clone();
    *timer = match timer_clock::simulation() {
        Some(simulation) => Some(simulation.set_timer(deadline, clone)),
        None => with_driver(deadline, |driver| driver.set_timer(deadline, clone)).ok(),
    };
    if timer.is_none() {
        sleep_and_wake(deadline, waker);
    }
}

/// Sets a timer that fires even while the caller's worker is stuck. If there is no thread for that, it is left to the worker.
pub(crate) fn timer_off_worker(deadline: Nanos, waker: &Waker) -> Option<Timer> {
    let set = |driver: &DriverHandle| driver.set_timer(deadline, waker.clone());
    match timer_clock::simulation() {
        Some(simulation) => Some(simulation.set_timer(deadline, waker.clone())),
        None => fallback::set_timer(deadline, set).or_else(|_| with_driver(deadline, set)).ok(),
    }
}

/// Has `waker` woken at `deadline`, or earlier if the caller's worker stops. Fails if the caller is
/// not on a worker, and the fallback driver's thread cannot be started.
pub(crate) fn wake_at(deadline: Nanos, waker: Waker) -> io::Result<()> {
    with_driver(deadline, |driver| driver.wake_at(deadline, waker))
}

/// Has `waker` woken soon, for a wait that lacks the resources to be told when it can go on.
#[cold]
pub(crate) fn retry_soon(waker: &Waker) {
    if wake_at(clock::now() + RETRY_PERIOD, waker.clone()).is_err() {
        sleep_and_wake(NEVER, waker);
    }
}

/// The last resort when there is no driver. It holds up the caller's executor, but only briefly.
#[cold]
fn sleep_and_wake(deadline: Nanos, waker: &Waker) {
    let until = deadline.min(clock::now() + RETRY_PERIOD);
    std::thread::sleep(clock::until(until).unwrap_or_default());
    waker.wake_by_ref();
}

/// Lends `set` the driver for a timer at `deadline`. A worker that has stopped fires no more timers.
#[inline]
fn with_driver<R>(deadline: Nanos, set: impl FnOnce(&DriverHandle) -> R) -> io::Result<R> {
    if let Some(worker) = worker().filter(|worker| !worker.has_stopped) {
        return Ok(set(&worker.shared.driver));
    }
    let shared = with_runner(|runner| Arc::clone(&runner.shared));
    let Some(shared) = shared.filter(|shared| !shared.mailbox.sleep.has_stopped()) else {
        return fallback::set_timer(deadline, set);
    };
    // Another runner has the worker, and may be asleep until a later timer, or may just have stopped.
    let timer = set(&shared.driver);
    fence(SeqCst);
    if shared.mailbox.sleep.has_stopped() {
        shared.driver.evict_timers();
    } else if shared.driver.next_deadline() >= deadline {
        shared.mailbox.wake();
    }
    Ok(timer)
}

/// The reactor that should watch a descriptor for the caller: its worker's, or else the fallback
/// driver's. Returns `None` if the `current` one is the worker's already.
#[inline]
pub(crate) fn nearer_reactor(current: Option<&Arc<Reactor>>) -> io::Result<Option<Arc<Reactor>>> {
    let if_other = |own: &Arc<Reactor>| {
        current.is_none_or(|current| !Arc::ptr_eq(current, own)).then(|| Arc::clone(own))
    };
    match with_runner(|runner| if_other(runner.shared.driver.reactor())) {
        Some(nearer) => Ok(nearer),
        None => fallback::reactor().map(Some),
    }
}

#[cold]
#[track_caller]
fn blocked_in_task(call: &str, instead: Option<&str>) -> ! {
    let instead = match (instead, call.strip_suffix("_timeout")) {
        (Some(instead), _) => instead,
        (None, Some(plain)) => &format!("`time::timeout(.., {plain}_async(..))`"),
        (None, None) => &format!("`{call}_async(..).await`"),
    };
    panic!("`{call}` may block, which a task must not do; use {instead} instead")
}
