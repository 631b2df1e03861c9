//! The cooperative budget, as in tokio. Work whose locks, channels or sockets are always ready never
//! has to wait, so it is made to yield to the other work on its worker.
//!
//! A task's budget is spent after [`CALLS_PER_TURN`] calls that could have waited. It is also spent
//! when the monitor finds that the turn has run long, which bounds a turn in time without a clock
//! reading in each call. It stays spent until the turn ends, because a `select!` that gets `Pending`
//! from one branch just polls the next.
//!
//! A thread's is renewed instead, until its turn has been long. It may hold a lock of std's, and whoever
//! wanted that after a switch would block its worker.
//!
//! An OS thread has no neighbours, but in `wait` its future may be racing a timeout. So each poll
//! there has a budget too, which is measured by the clock.
//!
//! Once time has run out, a future's next call still goes ahead. Otherwise one that computes before
//! its call in every poll would be refused in every poll.

use std::cell::Cell;
use std::pin::Pin;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, Waker};

use scopeguard::guard;

#[cfg(feature = "tokio")]
pub(crate) use super::tokio_budget::with_tokios_budget;
use super::wake;
use crate::context::{ContextId, current};
use crate::sched::LONG_TURN;
use crate::sys::atomics::MODELLED;
use crate::sys::clock::{self, MICROSECOND, Nanos};
use crate::sys::donor;
use crate::worker::Runner;
use crate::worker::current::{with_runner, worker};

/// How many calls that could have waited a turn may make before one of them yields.
const CALLS_PER_TURN: usize = 128;
/// What the monitor sets the count of calls to, in a turn that has run long. Calls alone never reach it.
const OUT_OF_TIME: usize = 1 << 20;
/// A `checkpoint` yields in a turn that has lasted this long.
const CHECKPOINT_AFTER: Nanos = 20 * MICROSECOND;
const CHECKPOINTS_PER_READING: u8 = 16;
const TIME_PER_POLL: Nanos = 100 * MICROSECOND;

/// A caller that ignores this many `Pending`s gets a new budget, since it will never end its turn.
/// The number is large enough for a `select` over any likely number of futures.
const MAX_REFUSALS: usize = 1 << 16;
/// The same, for a waker that is not the runtime's. It probably belongs to an executor that is
/// nested inside the turn, and polls again at once.
const MAX_FOREIGN_REFUSALS: usize = 64;

#[derive(Clone, Copy)]
struct PollBudget {
    spent_at: Nanos,
    late_calls: usize,
}

thread_local! {
    static CALLS_OFF_RUNNER: Cell<usize> = const { Cell::new(0) };
    /// The budget of an OS thread that is polling a future in `wait`.
    static POLL_BUDGET: Cell<Option<PollBudget>> = const { Cell::new(None) };
}

#[inline]
fn calls() -> Option<usize> {
    with_runner(|runner| runner.calls.load(Relaxed))
}

/// Changes the turn's count of calls, and returns the new one. Off a runner there is none.
#[inline]
fn update_calls(update: impl FnOnce(usize) -> usize) -> Option<usize> {
    with_runner(|runner| {
        let count = update(runner.calls.load(Relaxed));
        runner.calls.store(count, Relaxed);
        count
    })
}

/// Makes another runner's present turn yield at a call that could wait.
pub(crate) fn spend(runner: &Runner) {
    let spend = |calls| (calls < CALLS_PER_TURN).then_some(OUT_OF_TIME);
    _ = runner.calls.fetch_update(Relaxed, Relaxed, spend);
}

/// Counts a call, and returns whether the budget is spent. An OS thread has nothing to yield to, but must look for an interrupt.
#[inline]
pub(crate) fn count_call() -> bool {
    #[inline(never)]
    fn count_off_runner() -> usize {
        CALLS_OFF_RUNNER.replace((CALLS_OFF_RUNNER.get() + 1) % CALLS_PER_TURN) + 1
    }
    // A model's executions must repeat exactly, and the count would carry over between them.
    !MODELLED && update_calls(|calls| calls + 1).unwrap_or_else(count_off_runner) >= CALLS_PER_TURN
}

/// Gives an OS thread a whole budget.
pub(super) fn renew_off_runner() {
    if calls().is_none() {
        CALLS_OFF_RUNNER.set(0);
    }
}

/// Whether the turn has lasted for `length`, in which case an upkeep follows it. One that has no worker counts as long. So does
/// any in a simulation, whose order must not depend on the time.
fn has_lasted(length: Nanos) -> bool {
    let Some(worker) = worker() else { return true };
    let is_long = worker.shared.status.is_busy_for(length, clock::now())
        || worker.scheduler.settings.simulation.is_some();
    if is_long {
        worker.shared.request_upkeep();
    }
    is_long
}

/// Counts a `checkpoint`, and returns whether the turn has been long. The clock is read at every few, at the
/// next after one that has yielded, and as soon as the monitor has spent the budget.
#[inline]
pub(crate) fn has_turn_run_long() -> bool {
    #[cold]
    fn read_clock(runner: &Runner) -> bool {
        let is_long = has_lasted(CHECKPOINT_AFTER);
        runner.unchecked.store(if is_long { 0 } else { CHECKPOINTS_PER_READING }, Relaxed);
        is_long
    }
    with_runner(|runner| {
        let unchecked = runner.unchecked.load(Relaxed);
        runner.unchecked.store(unchecked.wrapping_sub(1), Relaxed);
        (unchecked == 0 || runner.calls.load(Relaxed) >= OUT_OF_TIME) && read_clock(runner)
    }) == Some(true)
}

/// Gives a thread whose calls have run out as many again, unless its turn has been long. Returns whether it did.
#[cold]
pub(crate) fn renew_for_thread() -> bool {
    let renews = calls().is_none_or(|calls| !has_lasted(LONG_TURN) && calls < OUT_OF_TIME);
    if renews {
        update_calls(|_| 0);
    }
    renews
}

/// Whether a thread whose budget is spent may be made to yield.
///
/// It may be in a panic hook. If a neighbour then panicked, std would take that for a panic inside
/// the hook, and abort. But `panicking` is also true while a neighbour is suspended as it unwinds,
/// which may last until this thread yields. So it is spared only for more calls than a hook makes.
pub(crate) fn may_force_yield() -> bool {
    const MOST_CALLS_IN_A_HOOK: usize = 1024;
    thread_local! {
        static SPARED: Cell<Option<(ContextId, usize)>> = const { Cell::new(None) };
    }
    if !std::thread::panicking() {
        return true;
    }
    let caller = current::get().id();
    let calls = SPARED.get().filter(|(thread, _)| *thread == caller).map_or(0, |(_, calls)| calls);
    let is_spared = calls < MOST_CALLS_IN_A_HOOK;
    SPARED.set(is_spared.then_some((caller, calls + 1)));
    !is_spared
}

/// Gives back a call that found nothing to do.
#[inline]
pub(crate) fn refund() {
    update_calls(|calls| calls.saturating_sub(1));
}

/// Counts a call that a future makes. If the budget is spent, wakes `waker` and is pending.
#[inline]
pub(crate) fn poll_proceed(waker: &Waker) -> Poll<()> {
    if !MODELLED
        && update_calls(|calls| calls + 1).is_none_or(|calls| calls >= CALLS_PER_TURN)
        && must_refuse(waker)
    {
        waker.wake_by_ref();
        return Poll::Pending;
    }
    Poll::Ready(())
}

#[inline(never)]
fn must_refuse(waker: &Waker) -> bool {
    // A caller such as `now_or_never` will not poll again, so it must get the true answer.
    if wake::is_noop(waker) {
        return false;
    }
    let limit = if wake::is_future_waker(waker) { MAX_REFUSALS } else { MAX_FOREIGN_REFUSALS };
    if let Some(count) = calls() {
        if !current::get().is_task() && renew_for_thread() {
            return false;
        }
        let refuses = count < CALLS_PER_TURN + limit;
        if !refuses {
            update_calls(|_| if count >= OUT_OF_TIME { CALLS_PER_TURN } else { 0 });
        }
        return refuses;
    }
    let Some(spent) = POLL_BUDGET.get() else { return has_spent_tokios_budget(waker) };
    if clock::now() < spent.spent_at {
        return false;
    }
    let counted = PollBudget { late_calls: spent.late_calls + 1, ..spent };
    POLL_BUDGET.set(Some(if spent.late_calls <= limit { counted } else { PollBudget::new() }));
    (1..=limit).contains(&spent.late_calls)
}

/// In a task of tokio's, the call counts against that task's budget.
#[cfg(feature = "tokio")]
fn has_spent_tokios_budget(waker: &Waker) -> bool {
    let proceeds = tokio::task::coop::poll_proceed(&mut Context::from_waker(waker));
    proceeds.map(|call| call.made_progress()).is_pending()
}

#[cfg(not(feature = "tokio"))]
fn has_spent_tokios_budget(_: &Waker) -> bool {
    false
}

/// As [`with_tokios_budget`], for a future that the caller will block on.
#[inline]
pub(crate) fn wait_with_tokios_budget<T>(waker: &Waker, poll: impl FnOnce() -> Poll<T>) -> Poll<T> {
    // The future may block, and a light thread's neighbours would then find its budget in their thread-locals.
    if !cfg!(feature = "tokio") || !(donor::is_borrower() || current::get().is_kernel_thread()) {
        return poll();
    }
    let (polled, is_spent) = with_tokios_budget(|| (poll(), is_tokios_budget_spent()));
    if is_spent {
        // On one of its own workers, tokio would put this off until the caller had returned.
        waker.wake_by_ref();
    }
    polled
}

fn is_tokios_budget_spent() -> bool {
    #[cfg(feature = "tokio")]
    return !tokio::task::coop::has_budget_remaining();
    #[cfg(not(feature = "tokio"))]
    false
}

#[cfg(not(feature = "tokio"))]
#[inline(always)]
pub(crate) fn with_tokios_budget<T>(poll: impl FnOnce() -> T) -> T {
    poll()
}

impl PollBudget {
    fn new() -> PollBudget {
        PollBudget { spent_at: clock::now() + TIME_PER_POLL, late_calls: 0 }
    }
}

/// Runs `poll` with a new budget for an OS thread, and then restores the one before.
#[inline(never)]
pub(crate) fn with_poll_budget<R>(poll: impl FnOnce() -> R) -> R {
    let _outer = guard(POLL_BUDGET.replace(Some(PollBudget::new())), |it| POLL_BUDGET.set(it));
    poll()
}

/// Runs `poll` with a whole budget, and then charges its calls to the caller's.
pub(crate) fn with_extra_budget<R>(poll: impl FnOnce() -> R) -> R {
    let Some(before) = calls() else { return with_poll_budget(poll) };
    update_calls(|_| 0);
    let polled = poll();
    update_calls(|calls| calls + before);
    polled
}

/// Counts a call that a future makes, and is pending once if the budget is spent.
pub(crate) fn consume() -> ConsumeBudget {
    ConsumeBudget { has_yielded: false }
}

/// It may be polled again after it completes, and then counts another call.
#[derive(Debug)]
pub(crate) struct ConsumeBudget {
    has_yielded: bool,
}

impl ConsumeBudget {
    #[inline]
    pub(crate) fn poll_with(&mut self, waker: &Waker) -> Poll<()> {
        self.has_yielded = !self.has_yielded && poll_proceed(waker).is_pending();
        if self.has_yielded { Poll::Pending } else { Poll::Ready(()) }
    }
}

impl Future for ConsumeBudget {
    type Output = ();

    #[inline]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        self.poll_with(cx.waker())
    }
}
