//! Spawning a thread with options.

use std::sync::Arc;

use arachne_policy::{Class, InvalidSetting, Priority};

use super::{JoinHandle, RawJoinHandle};
use crate::Error;
use crate::context::{Joiner, MayMove, MayShare, Origin, Runnable, ThreadKind, ThreadOptions};
use crate::ops::spawn;
use crate::ops::spawn::{FailOn, Lease, SpawnOptions, SpawnSlot, StackNeed};
use crate::sched::Scheduler;
use crate::stack::StackSize;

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
    pub(crate) kind: Option<ThreadKind>,
}

impl Builder {
    /// Creates a builder with the options that [`spawn`](crate::spawn) uses.
    pub fn new() -> Builder {
        Builder::default()
    }

    /// Names the thread, for [`Thread::name`](crate::Thread::name) and for dumps and reports.
    pub fn name(self, name: impl Into<String>) -> Builder {
        Builder { name: Some(Arc::new(name.into())), ..self }
    }

    /// Gives the thread a stack of at least `bytes`, which may be from 4 KiB to 1 GiB. The default is 2 MiB.
    /// Only the pages that it touches take memory.
    pub fn stack_size(self, bytes: usize) -> Builder {
        Builder { stack_bytes: Some(bytes), ..self }
    }

    /// Tells the policy what kind of work this is. Work that the thread spawns does not inherit the
    /// class.
    pub fn class(self, class: Class) -> Builder {
        Builder { class, ..self }
    }

    /// Sets which runnable work goes first on the thread's core. Without this, a thread or task has the
    /// priority of whatever spawned it. [`RuntimeBuilder::priority`](crate::RuntimeBuilder::priority) is unrelated: it ranks programs.
    ///
    /// A lower priority that has been passed over 31 times in a row gets the next turn, so a lock's
    /// holder always gets to run. Only [preemption](crate::RuntimeBuilder::preempt_after) cuts a turn short for a higher one.
    pub fn priority(self, priority: Priority) -> Builder {
        Builder { priority: Some(priority), ..self }
    }

    /// Runs the thread on one of the runtime's cores, counted from 0 in the order in which they
    /// were gained. The thread is bound to that core's worker, even if it is
    /// [`movable`](Self::movable).
    pub fn on_core(self, index: usize) -> Builder {
        Builder { core: Some(index), ..self }
    }

    /// Gives the thread thread-locals of its own, as an OS thread has. That is the default, so this only
    /// undoes [`light`](Self::light) or [`light_threads`](crate::RuntimeBuilder::light_threads).
    ///
    /// Such a thread may hold std's and pthread's locks, `errno`, `tracing` spans and thread-local references
    /// across a block. It moves between workers as load requires, so another thread's long turn does not
    /// hold it up. As in any pool, its thread-locals are not reset between threads, and their destructors run
    /// late.
    ///
    /// As in a task of tokio's, what the kernel keeps for each kernel thread is its worker's: the id, the signal
    /// mask, the affinity and the credentials. Pass calls that depend on those, such as the locking of a robust or
    /// priority-inheriting pthread mutex, to [`run_blocking`](crate::run_blocking).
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
    pub fn independent(self) -> Builder {
        Builder { kind: Some(ThreadKind::Independent), ..self }
    }

    /// Has the thread share its worker's thread-locals, and stay on that worker once it has started. It then
    /// switches faster, and takes about a third of the memory. Its stack is 256 KiB by default.
    ///
    /// To std and to every library, the light threads and tasks on a worker are one thread. So a lock of
    /// theirs that is held across a block can deadlock that worker, and `std::thread::panicking` may be true
    /// because of a neighbour.
    ///
    /// # Safety
    /// Other work runs with the same thread-locals whenever the thread blocks or yields. Across such a call,
    /// neither it nor a library that calls it back may:
    ///
    /// - Keep in a thread-local a pointer to its stack, or to anything else that it will free, as `scoped-tls`
    ///   does.
    /// - Hold a lock that lets its owner's thread in again, such as a `ReentrantMutex` or the guard of `stdout`,
    ///   if what that guards could not be shared with a neighbour.
    /// - Be in the destructor of a thread-local, as when `std::process::exit` runs those.
    ///
    /// The same holds for both closures of a [`join`](crate::join) that it calls.
    #[allow(unsafe_code)]
    pub unsafe fn light(self) -> Builder {
        // SAFETY: C11; this function's contract is the promise that `MayShare` requires.
        Builder { kind: Some(ThreadKind::Light(unsafe { MayShare::promise() })), ..self }
    }

    /// Lets a [light](Self::light) thread move to another worker wherever it blocks or yields, as an
    /// independent one does anyway. It can
    /// then be stolen, and is moved as the runtime gains and releases cores. If it blocks or yields
    /// while a panic is unwinding on its worker, it is bound to that worker from then on.
    ///
    /// # Safety
    /// The thread may resume on another kernel thread after any call that can block or yield.
    /// Across such a call, it must hold nothing that is tied to a kernel thread: no `!Send` value,
    /// such as a `std::sync::MutexGuard`, and no reference into a thread-local. The compiler may
    /// keep a thread-local's address across a call, so a function that can block must not use
    /// thread-locals (`errno` is one) on both sides of it, even through inlined callees.
    #[allow(unsafe_code)]
    pub unsafe fn movable(self) -> Builder {
        // SAFETY: S3; this function's contract is the promise that `MayMove` requires.
        Builder { movable: Some(unsafe { MayMove::promise() }), ..self }
    }

    /// Starts the thread on the current runtime.
    ///
    /// # Errors
    /// If an option is invalid, there is no runtime or it has shut down, the kernel refuses its stack or its thread-locals, or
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
        let stack_size = self.stack_bytes.map(checked_stack_size).transpose()?;
        let options = ThreadOptions {
            name: self.name,
            stack_size,
            movable: self.movable,
            kind: self.kind,
            inherited: Default::default(),
        };
        let stack = match (stack_size, self.kind) {
            (None, None) => StackNeed::Usual,
            (size, kind) => StackNeed::Own(size, kind),
        };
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
        spawned.map_err(|(refusal, _)| refusal.into_error())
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
