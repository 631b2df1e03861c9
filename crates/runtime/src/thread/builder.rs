//! Spawning a thread with options.

use std::sync::Arc;

use arachne_policy::{Class, InvalidSetting, Priority};

use super::{JoinHandle, RawJoinHandle};
use crate::Error;
use crate::context::{Joiner, MayMove, Origin, Runnable, ThreadOptions};
use crate::ops::spawn;
use crate::ops::spawn::{FailOn, Lease, Refusal, SpawnOptions, SpawnSlot, StackNeed};
use crate::sched::Scheduler;
use crate::stack::StackSize;
use crate::sys::donor;

/// Options for a new thread.
///
/// ```
/// arachne::run(|| {
///     let parser = arachne::Builder::new().name("parser").stack_size(8 << 20);
///     let name = parser.spawn(|| arachne::current().name().map(str::to_owned))?;
///     assert_eq!(name.join().unwrap().as_deref(), Some("parser"));
///     Ok::<(), arachne::Error>(())
/// })?;
/// # Ok::<(), arachne::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use = "a builder does nothing until it spawns"]
pub struct Builder {
    name: Option<Arc<String>>,
    stack_bytes: Option<usize>,
    class: Class,
    priority: Option<Priority>,
    core: Option<usize>,
    movable: Option<MayMove>,
    is_independent: bool,
}

impl Builder {
    /// Creates a builder with the options that [`spawn`](crate::spawn) uses.
    #[inline]
    pub fn new() -> Builder {
        Builder::default()
    }

    /// Names the thread, for [`Thread::name`](crate::Thread::name) and for dumps and reports.
    pub fn name(self, name: impl Into<String>) -> Builder {
        Builder { name: Some(Arc::new(name.into())), ..self }
    }

    /// Gives the thread a stack of at least `bytes`, which may be from 4 KiB to 1 GiB. Only the
    /// pages that it touches take memory.
    #[inline]
    pub fn stack_size(self, bytes: usize) -> Builder {
        Builder { stack_bytes: Some(bytes), ..self }
    }

    /// Tells the policy what kind of work this is. Work that the thread spawns does not inherit the
    /// class.
    #[inline]
    pub fn class(self, class: Class) -> Builder {
        Builder { class, ..self }
    }

    /// Sets which runnable work goes first on the thread's core. Without this, a thread or task has the
    /// priority of whatever spawned it.
    ///
    /// A lower priority that has been passed over 31 times in a row gets the next turn, so a lock's
    /// holder always gets to run. No turn is cut short for a higher one.
    #[inline]
    pub fn priority(self, priority: Priority) -> Builder {
        Builder { priority: Some(priority), ..self }
    }

    /// Runs the thread on one of the runtime's cores, counted from 0 in the order in which they
    /// were gained. The thread is bound to that core's worker, even if it is
    /// [`movable`](Self::movable).
    #[inline]
    pub fn on_core(self, index: usize) -> Builder {
        Builder { core: Some(index), ..self }
    }

    /// Gives the thread thread-locals of its own, as an OS thread has. It may then hold std's and
    /// pthread's mutexes, `errno`, `tracing` spans and thread-local references across a block. It moves
    /// between workers as load requires, so another thread's long turn does not hold it up.
    ///
    /// The thread-locals belong to a pooled OS thread. So as in any pool, they are not reset between
    /// threads, and their destructors run late. The first such thread turns on the full form of
    /// [takeover](crate::RuntimeBuilder::takeover_after).
    ///
    /// Its kernel thread id and signal mask are still its worker's. So neither it nor a library that it
    /// calls may use a robust or priority-inheriting pthread mutex, which would hang.
    ///
    /// ```
    /// use std::cell::Cell;
    /// thread_local!(static REQUEST: Cell<u32> = const { Cell::new(0) });
    ///
    /// let serve = |id| move || (REQUEST.set(id), arachne::yield_now(), REQUEST.get()).2;
    /// let ids = arachne::run(|| {
    ///     let threads = [1, 2].map(|id| arachne::Builder::new().independent().spawn(serve(id)));
    ///     threads.map(|thread| thread.unwrap().join().unwrap())
    /// });
    /// assert_eq!(ids, [1, 2]);
    /// ```
    #[inline]
    pub fn independent(self) -> Builder {
        Builder { is_independent: true, ..self }
    }

    /// Lets the thread move to another worker wherever it blocks or yields, as a task may. It can
    /// then be stolen, and is moved as the runtime gains and releases cores. If it blocks or yields
    /// while a panic is unwinding on its worker, it is bound to that worker from then on.
    ///
    /// # Safety
    /// The thread may resume on another kernel thread after any call that can block or yield.
    /// Across such a call, it must hold nothing that is tied to a kernel thread: no `!Send` value,
    /// such as a `std::sync::MutexGuard`, and no reference into a thread-local. The compiler may
    /// keep a thread-local's address across a call, so a function that can block must not use
    /// thread-locals (`errno` is one) on both sides of it, even through inlined callees.
    #[inline]
    #[allow(unsafe_code)]
    pub unsafe fn movable(self) -> Builder {
        // SAFETY: S3; this function's contract is the promise that `MayMove` requires.
        Builder { movable: Some(unsafe { MayMove::promise() }), ..self }
    }

    /// Starts the thread on the current runtime.
    ///
    /// # Errors
    /// If an option is invalid, there is no runtime or it has shut down, no stack can be mapped, or
    /// the class needs a core of its own and none is available.
    #[inline(always)]
    #[track_caller]
    pub fn spawn<F, T>(self, f: F) -> Result<JoinHandle<T>, Error>
    where
        F: FnOnce() -> T + Send + 'static,
        T: Send + 'static,
    {
        self.spawn_with(None, f)
    }

    #[inline(always)]
    #[track_caller]
    pub(crate) fn spawn_with<F, T>(
        self,
        runtime: Option<&Arc<Scheduler>>,
        f: F,
    ) -> Result<JoinHandle<T>, Error>
    where
        F: FnOnce() -> T + Send + 'static,
        T: Send + 'static,
    {
        let joiner = if const { spawn::is_bulky::<F>() } {
            self.launch(runtime, Origin::caller(), Box::new(f), fill_owned)
        } else {
            self.launch(runtime, Origin::caller(), f, fill_owned)
        };
        Ok(JoinHandle(RawJoinHandle::new(joiner?)))
    }

    /// Checks the options and spawns `f`. `fill` moves it into the spawn slot, and may wrap it.
    #[inline(always)]
    pub(crate) fn launch<F, T>(
        self,
        runtime: Option<&Arc<Scheduler>>,
        origin: Origin,
        f: F,
        fill: impl FnOnce(F, SpawnSlot, ThreadOptions) -> (Runnable, Joiner<T>),
    ) -> Result<Joiner<T>, Error> {
        if self.is_independent {
            check_independent("independent")?;
        }
        let stack_size = self.stack_bytes.map(checked_stack_size).transpose()?;
        let options = ThreadOptions {
            name: self.name,
            stack_size,
            movable: self.movable,
            is_independent: self.is_independent,
            inherited: Default::default(),
        };
        let stack = stack_size.map_or(StackNeed::Usual, StackNeed::Sized);
        let placement = SpawnOptions {
            class: self.class,
            core: self.core,
            priority: self.priority,
            fail_on: FailOn::Unavailable,
            stack,
            is_continuation: false,
        };
        let spawned = spawn::spawn(
            runtime,
            placement,
            origin,
            f,
            #[inline(always)]
            |f, slot| fill(f, slot, options),
        );
        match spawned {
            Ok(joiner) => Ok(joiner),
            Err((Refusal::Error(error), _)) => Err(error),
            Err((Refusal::Full, _)) => unreachable!("a builder does not ask for back-pressure"),
        }
    }
}

#[inline(always)]
fn fill_owned<T: Send + 'static>(
    f: impl FnOnce() -> T + Send + 'static,
    SpawnSlot { vacant, flags, lease }: SpawnSlot,
    options: ThreadOptions,
) -> (Runnable, Joiner<T>) {
    match lease {
        None => vacant.thread(flags, options, f),
        Some(lease) => vacant.thread(flags, options, with_lease(lease, f)),
    }
}

/// Wraps `f` so that its dedicated core is released as soon as it ends. That is before a join
/// returns, so the joiner can ask for the core again.
pub(crate) fn with_lease<T>(lease: Lease, f: impl FnOnce() -> T) -> impl FnOnce() -> T {
    move || {
        let _lease = lease;
        f()
    }
}

pub(crate) fn checked_stack_size(bytes: usize) -> Result<StackSize, InvalidSetting> {
    StackSize::at_least(bytes).ok_or_else(|| {
        let (least, most) = StackSize::ACCEPTED.into_inner();
        InvalidSetting::new("stack_size", bytes, format!("it must be from {least} to {most} bytes"))
    })
}

#[inline]
pub(crate) fn check_independent(setting: &str) -> Result<(), InvalidSetting> {
    donor::check_support().map_err(|reason| InvalidSetting::new(setting, true, reason))
}
