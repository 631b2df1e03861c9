//! Threads that borrow from their parent.

#![allow(unsafe_code)]

mod children;
#[cfg(all(test, loom))]
mod models;
mod state;

use std::marker::PhantomData;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::task::{Poll, Waker};
use std::thread;

use children::Cause;
use state::{ScopeState, Tracked};

use super::builder::with_lease;
use super::join::into_result;
use super::{Builder, RawJoinHandle, Thread};
use crate::Error;
use crate::context::{
    self, Joiner, Origin, Outcome, Runnable, SchedFlags, ThreadOptions, Vacant, current,
};
use crate::ops::interrupt::{self, Interrupt, MayUnwind};
use crate::ops::request::{self, Request};
use crate::ops::spawn::{SpawnOptions, SpawnSlot};
use crate::ops::wait::BlockingScope;
use crate::ops::{ambient, spawn, timer_clock};
use crate::sched::Scheduler;
use crate::sys::atomics::atomic::Ordering::Relaxed;

/// Runs `f` with a [`Scope`], whose threads may borrow from the caller. Returns when all those
/// threads have ended. They are [parts of their spawner's request](crate#parts-of-a-request).
///
/// It never returns with a part missing. If the caller is [cancelled](crate::JoinHandle::cancel) or out of time, or the scope is certain to
/// panic, it cancels the threads, and waits for them before it unwinds.
///
/// ```
/// let mut numbers = vec![1, 2, 3, 4];
/// arachne::run(|| {
///     arachne::scope(|s| {
///         for number in &mut numbers {
///             s.spawn(move || *number *= 10);
///         }
///     });
/// });
/// assert_eq!(numbers, [10, 20, 30, 40]);
/// ```
///
/// # Panics
/// Inside a task, or outside a runtime. Also, once all its threads have ended, if `f` panicked, or shutdown kept a thread from running. And
/// if a thread that was not joined panicked, or was cut short by a deadline that the caller does not have.
#[track_caller]
pub fn scope<'env, F, T>(f: F) -> T
where
    F: for<'scope> FnOnce(&'scope Scope<'scope, 'env>) -> T,
{
    let blocking =
        BlockingScope::enter_or("scope", "a thread that the task awaits with `join_async`");
    let Some(scheduler) = ambient::scheduler() else { spawn::no_runtime() };
    scope_on(scheduler, blocking, f)
}

#[track_caller]
fn scope_on<'env, F, T>(scheduler: Arc<Scheduler>, blocking: BlockingScope, f: F) -> T
where
    F: for<'scope> FnOnce(&'scope Scope<'scope, 'env>) -> T,
{
    let state = ScopeState::new(blocking);
    let scope = Scope { scheduler, state, scope: PhantomData, env: PhantomData };
    let mut may_unwind = MayUnwind::now();
    let result = panic::catch_unwind(AssertUnwindSafe(|| f(&scope)));
    let (state, current) = (&scope.state, blocking.current());
    if let Err(payload) = &result {
        state
            .children
            .cancel(Interrupt::of(&**payload).map_or(Cause::Panic, |_| Cause::ParentInterrupted));
    }
    state.wait(blocking, &mut may_unwind);
    if state.had_failed_call.load(Relaxed) {
        interrupt::cut_short(current);
    }
    match result {
        Err(payload) if Interrupt::of(&*payload).is_none() => panic::resume_unwind(payload),
        _ if state.panicked.load(Relaxed) => panic!("a scoped thread panicked"),
        Err(payload) => panic::resume_unwind(payload),
        Ok(_) if state.never_ran.load(Relaxed) => panic!("{}", Error::ShutDown),
        Ok(_) if state.lacks_part.load(Relaxed) => {
            if let Some(due) = Interrupt::due(current) {
                due.raise();
            }
            panic!("a scoped thread ran out of time or was cancelled, and was not joined")
        }
        Ok(value) => value,
    }
}

/// Runs `f`, which may borrow, as a thread of `scheduler`. Waits for it, and propagates its panic.
#[track_caller]
pub(crate) fn run_on<T: Send>(scheduler: &Arc<Scheduler>, f: impl FnOnce() -> T + Send) -> T {
    let blocking = BlockingScope::enter_or("run", "`spawn(..).join_async().await`");
    let origin = Origin::caller();
    let result = scope_on(Arc::clone(scheduler), blocking, |scope| {
        scope.spawn_from(origin, f).join_or_cancel()
    });
    result.unwrap_or_else(|payload| panic::resume_unwind(payload))
}

/// Runs `f`, which may borrow, on the blocking pool. Waits for it, and propagates its panic.
/// Returns `None` if the pool could not run the job.
pub(super) fn run_on_pool<T: Send>(
    scheduler: Arc<Scheduler>,
    blocking: BlockingScope,
    origin: Origin,
    f: impl FnOnce() -> T + Send,
) -> Option<T> {
    // The pool's threads know nothing of a paused clock.
    let real_time =
        request::inheritance(blocking.current()).deadline.and_then(timer_clock::in_real_time);
    let real_deadline = real_time.as_ref().map(|(_clock, deadline)| *deadline);
    let result = scope_on(scheduler, blocking, |scope| {
        let job = || {
            if let Some(deadline) = real_deadline {
                current::get().edit_controls(|it| it.deadline = deadline);
            }
            ambient::enter(&scope.scheduler, f)
        };
        let (flags, options) = (current::priority(), ThreadOptions::default());
        let (runnable, joiner) = scope.fill(context::take_vacant(), flags, options, job);
        scope.scheduler.blocking_pool.submit(runnable, origin);
        let result = ScopedJoinHandle::new(joiner).join_or_cancel();
        (!scope.state.never_ran.swap(false, Relaxed)).then_some(result)
    });
    result.map(|result| result.unwrap_or_else(|payload| panic::resume_unwind(payload)))
}

/// Spawns the threads of a [`scope`].
pub struct Scope<'scope, 'env: 'scope> {
    scheduler: Arc<Scheduler>,
    state: ScopeState,
    /// Both lifetimes are invariant, so that the compiler cannot shorten either to admit a borrow
    /// that ends before the scope does.
    scope: PhantomData<&'scope mut &'scope ()>,
    env: PhantomData<&'env mut &'env ()>,
}

impl<'scope> Scope<'scope, '_> {
    /// Starts a thread that may borrow whatever outlives the scope.
    #[inline]
    #[track_caller]
    pub fn spawn<F, T>(&'scope self, f: F) -> ScopedJoinHandle<'scope, T>
    where
        F: FnOnce() -> T + Send + 'scope,
        T: Send + 'scope,
    {
        self.adopt(self.spawn_from(Origin::caller(), f))
    }

    #[inline(always)]
    fn adopt<T>(&self, thread: ScopedJoinHandle<'scope, T>) -> ScopedJoinHandle<'scope, T> {
        if let Some(joiner) = thread.raw.joiner() {
            self.state.adopt(joiner.id());
        }
        thread
    }

    #[inline(always)]
    fn spawn_from<F, T>(&'scope self, origin: Origin, f: F) -> ScopedJoinHandle<'scope, T>
    where
        F: FnOnce() -> T + Send + 'scope,
        T: Send + 'scope,
    {
        let (runtime, options) = (Some(&self.scheduler), SpawnOptions::default());
        ScopedJoinHandle::new(if const { spawn::is_bulky::<F>() } {
            spawn::spawn_plain(runtime, options, origin, Box::new(f), |f, slot| {
                self.fill(slot.vacant, slot.flags, ThreadOptions::default(), f)
            })
        } else {
            spawn::spawn_plain(runtime, options, origin, f, |f, slot| {
                self.fill(slot.vacant, slot.flags, ThreadOptions::default(), f)
            })
        })
    }

    #[inline(always)]
    fn fill<F, T>(
        &'scope self,
        vacant: Vacant,
        flags: SchedFlags,
        options: ThreadOptions,
        f: F,
    ) -> (Runnable, Joiner<Tracked<thread::Result<T>>>)
    where
        F: FnOnce() -> T + Send + 'scope,
        T: Send + 'scope,
    {
        let options = ThreadOptions { inherited: request::inheritance(current::get()), ..options };
        // SAFETY: C8; the scope waits for the thread's `ScopeRef`, which is dropped after the
        // closure and the result.
        unsafe {
            match Request::of(current::get()) {
                Some(request) => {
                    vacant.borrowing_thread(flags, options, self.state.track(request.carry(f)))
                }
                None => vacant.borrowing_thread(flags, options, self.state.track(f)),
            }
        }
    }
}

impl Builder {
    /// Starts the thread in a [`scope`].
    ///
    /// # Errors
    /// As [`spawn`](Self::spawn).
    #[track_caller]
    pub fn spawn_scoped<'scope, F, T>(
        self,
        scope: &'scope Scope<'scope, '_>,
        f: F,
    ) -> Result<ScopedJoinHandle<'scope, T>, Error>
    where
        F: FnOnce() -> T + Send + 'scope,
        T: Send + 'scope,
    {
        self.launch_scoped(scope, Origin::caller(), f).map(|thread| scope.adopt(thread))
    }

    pub(crate) fn launch_scoped<'scope, T: Send + 'scope>(
        self,
        scope: &'scope Scope<'scope, '_>,
        origin: Origin,
        f: impl FnOnce() -> T + Send + 'scope,
    ) -> Result<ScopedJoinHandle<'scope, T>, Error> {
        let fill = |f, SpawnSlot { vacant, flags, lease }, options| match lease {
            None => scope.fill(vacant, flags, options, f),
            Some(lease) => scope.fill(vacant, flags, options, with_lease(lease, f)),
        };
        self.launch(Some(&scope.scheduler), origin, f, fill).map(ScopedJoinHandle::new)
    }
}

debug_as!(Scope<'_, '_>, |it| outstanding = it.state.outstanding);

/// A handle with which to wait for a scoped thread's result.
pub struct ScopedJoinHandle<'scope, T> {
    raw: RawJoinHandle<Tracked<thread::Result<T>>>,
    scope: PhantomData<&'scope ()>,
}

impl<T> ScopedJoinHandle<'_, T> {
    fn new(joiner: Joiner<Tracked<thread::Result<T>>>) -> Self {
        ScopedJoinHandle { raw: RawJoinHandle::new(joiner), scope: PhantomData }
    }

    /// As [`JoinHandle::join`](crate::JoinHandle::join). A panic that is returned here does not
    /// make the scope panic.
    ///
    /// # Errors
    /// If the thread panicked or was cancelled. If it ran past a deadline that the caller does not have,
    /// the box holds [`Elapsed`](crate::time::Elapsed).
    #[inline]
    #[track_caller]
    pub fn join(mut self) -> thread::Result<T> {
        let blocking = BlockingScope::enter_or("join", "an unscoped thread and `join_async`");
        let may_unwind = MayUnwind::now();
        Self::unpack(self.raw.wait(blocking), may_unwind)
    }

    /// For a thread that does its joiner's work. An interrupt is passed on to it, so that any result that
    /// it has by then is still returned. The caller must propagate an error.
    pub(crate) fn join_or_cancel(mut self) -> thread::Result<T> {
        let blocking = BlockingScope::enter_without_budget("join", None);
        Self::unpack(self.raw.wait_or_cancel(blocking), MayUnwind::ANYWAY)
    }

    #[inline(always)]
    fn unpack(
        outcome: Outcome<Tracked<thread::Result<T>>>,
        may_unwind: MayUnwind,
    ) -> thread::Result<T> {
        let result = into_result(outcome)?.take().expect("a result is taken once");
        result.inspect_err(|payload| may_unwind.check_after(&**payload))
    }

    /// As [`JoinHandle::cancel`](crate::JoinHandle::cancel). The scope can then return without this thread's result.
    pub fn cancel(&self) {
        if let Some(joiner) = self.raw.joiner() {
            joiner.id().dismiss();
        }
        self.raw.cancel();
    }

    /// A handle by which to signal the thread.
    pub fn thread(&self) -> Thread {
        self.raw.thread()
    }

    /// Whether [`join`](Self::join) would return at once.
    pub fn is_finished(&self) -> bool {
        self.raw.is_finished()
    }
}

impl<T> Drop for ScopedJoinHandle<'_, T> {
    #[inline]
    fn drop(&mut self) {
        // The thread may have ended before it was cancelled.
        if self.raw.joiner().is_some_and(|it| it.is_finished() && it.id().is_dismissed())
            && let Poll::Ready(Ok(mut result)) = self.raw.poll(Waker::noop())
        {
            result.set_partial(false);
        }
    }
}

debug_as!([T] ScopedJoinHandle<'_, T>, |it| finished = it.is_finished());
