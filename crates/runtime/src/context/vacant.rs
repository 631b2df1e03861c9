//! An unused context, and giving it work.

use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::id::ENDS_WITH_LENDER;
use super::job::{CFunction, Entry, Job, Payload, Routine};
use super::local_task::LocalFuture;
use super::state::{ABANDONED, EXTRAS, HANDLE};
use super::{Context, ContextId, Controls, Host, Joiner, Runnable, SchedFlags, locals};
use crate::stack::StackSize;
use crate::sys::arch::prefetch_for_write;
use crate::sys::clock::Nanos;

/// Exclusive ownership of an unused context (C2).
pub(crate) struct Vacant(&'static Context);

impl Vacant {
    /// # Safety
    /// The context is vacant, and this is its only `Vacant`.
    pub(super) unsafe fn new(context: &'static Context) -> Vacant {
        Vacant(context)
    }

    /// Ends a context's generation, and takes ownership of it. Returns `None` if it must never be
    /// reused, because it was abandoned, was inherited, or has run out of generations.
    ///
    /// # Safety
    /// C7.
    #[inline(always)]
    pub(super) unsafe fn reclaim(context: &'static Context) -> Option<Vacant> {
        let last = context.state.load();
        if last.has(ABANDONED) || context.is_inherited() {
            return None;
        }
        if last.has(EXTRAS) {
            // SAFETY: C2.
            unsafe { context.rename(None) };
            context.cold.marks.store(0, Relaxed);
        }
        if last.generation() as u16 == u16::MAX {
            context.forget_route();
        }
        context.state.vacate(last).then_some(Vacant(context))
    }

    /// The id that the next work in this context will have.
    #[inline(always)]
    pub(crate) fn next_id(&self) -> ContextId {
        ContextId::of(self.0)
    }

    pub(super) fn address(&self) -> usize {
        ptr::from_ref(self.0).addr()
    }

    pub(super) fn prefetch(&self) {
        prefetch_for_write(self.0);
    }

    #[inline(always)]
    pub(crate) fn thread<F, T>(
        self,
        flags: SchedFlags,
        options: ThreadOptions,
        closure: F,
    ) -> (Runnable, Joiner<T>)
    where
        F: FnOnce() -> T + Send + 'static,
        T: Send + 'static,
    {
        // SAFETY: C8; nothing is borrowed.
        unsafe { self.borrowing_thread(flags, options, closure) }
    }

    /// As [`thread`](Self::thread), for a closure that may borrow.
    ///
    /// # Safety
    /// C8.
    #[inline(always)]
    pub(crate) unsafe fn borrowing_thread<F, T>(
        self,
        flags: SchedFlags,
        options: ThreadOptions,
        closure: F,
    ) -> (Runnable, Joiner<T>)
    where
        F: FnOnce() -> T + Send,
        T: Send,
    {
        let flags = self.apply(flags, options);
        // SAFETY: C3; the entry takes an `F` and leaves a `T`.
        unsafe { self.occupy(flags, Entry::of_thread::<F, T>(), closure) }
    }

    /// As [`thread`](Self::thread), for a closure that is given `function`, and calls it. The
    /// thread's [entry point](super::Unstarted::entry_point) is that function.
    #[inline(always)]
    pub(crate) fn routine_thread<F, T>(
        self,
        flags: SchedFlags,
        options: ThreadOptions,
        function: CFunction,
        closure: F,
    ) -> (Runnable, Joiner<T>)
    where
        F: FnOnce(CFunction) -> T + Send + 'static,
        T: Send + 'static,
    {
        let flags = self.apply(flags, options);
        // SAFETY: C3; the entry takes a `Routine<F>` and leaves a `T`.
        unsafe { self.occupy(flags, Entry::of_routine::<F, T>(), Routine { function, closure }) }
    }

    /// Stores `options`, and returns `flags` with theirs added.
    #[inline(always)]
    fn apply(&self, mut flags: SchedFlags, options: ThreadOptions) -> SchedFlags {
        let ThreadOptions { name, stack_size, movable, kind, inherited } = options;
        if let Some(deadline) = inherited.deadline {
            // SAFETY: C2.
            unsafe { locals::set_controls(self.0, Controls { deadline, ..Controls::default() }) };
        }
        if inherited.ends_with_lender {
            self.0.cold.marks.store(ENDS_WITH_LENDER, Relaxed);
            self.0.state.set(EXTRAS);
        }
        flags = match kind {
            Some(ThreadKind::Light(_)) => flags | SchedFlags::LIGHT,
            Some(ThreadKind::Independent) => flags.without(SchedFlags::LIGHT),
            None => flags,
        };
        if movable.is_some() && !flags.has(SchedFlags::BOUND) {
            flags = flags | SchedFlags::MOVABLE;
        }
        if name.is_some() || stack_size.is_some() {
            flags = flags | SchedFlags::CUSTOM;
            // SAFETY: C2.
            unsafe { self.0.rename(name) };
            // SAFETY: C2.
            self.0.cold.stack_size.with_mut(|slot| unsafe { *slot = stack_size });
        }
        flags
    }

    /// Names the task that is to come, and returns the flags that it must then have.
    pub(crate) fn name_task(&self, flags: SchedFlags, name: Option<Arc<String>>) -> SchedFlags {
        self.apply(flags, ThreadOptions { name, ..ThreadOptions::default() })
    }

    #[inline(always)]
    pub(crate) fn task<F>(self, flags: SchedFlags, future: F) -> (Runnable, Joiner<F::Output>)
    where
        F: Future<Output: Send> + Send + 'static,
    {
        // SAFETY: C3; the entry polls an `F` and leaves its output.
        unsafe { self.occupy(flags | SchedFlags::TASK, Entry::of_task::<F>(), future) }
    }

    /// As [`task`](Self::task), for a future that stays with its `host`, or else on the caller's runner.
    ///
    /// # Safety
    /// C10.
    pub(crate) unsafe fn local_task<F: Future + 'static>(
        self,
        flags: SchedFlags,
        host: Option<&Host>,
        future: F,
    ) -> (Runnable, Joiner<F::Output>) {
        let light = if host.is_none() { SchedFlags::LIGHT } else { SchedFlags::NONE };
        let flags = flags | light | SchedFlags::TASK | SchedFlags::BOUND;
        // SAFETY: C3, as in `task`. `LocalFuture` keeps the rest of C10.
        unsafe {
            self.occupy(flags, Entry::of_task::<LocalFuture<F>>(), LocalFuture::new(host, future))
        }
    }

    /// Makes the context of a kernel thread that the runtime did not start.
    pub(super) fn kernel_thread(self) -> &'static Context {
        self.0.cold.origin.store(ptr::null_mut(), Relaxed);
        // SAFETY: C2. This clears any count of guards.
        self.0.job.with_mut(|job| unsafe { job.write(Job::EMPTY) });
        self.0.state.occupy(0);
        self.0
    }

    #[inline(always)]
    unsafe fn occupy<F, T>(
        self,
        flags: SchedFlags,
        entry: &'static Entry,
        work: F,
    ) -> (Runnable, Joiner<T>) {
        let context = self.0;
        context.state.occupy(if flags.has(SchedFlags::CUSTOM) { HANDLE | EXTRAS } else { HANDLE });
        // SAFETY: C2; the `Vacant` is exchanged for the `Runnable` of C3 and the `Joiner` of C4.
        unsafe {
            context.job.with_mut(|job| {
                (*job).entry = entry;
                Payload::put(&raw mut (*job).payload, work);
            });
            (Runnable::new(context, flags), Joiner::new(context))
        }
    }
}

/// The spawn options that apply to threads and not to tasks.
#[derive(Clone, Debug, Default)]
pub(crate) struct ThreadOptions {
    pub(crate) name: Option<Arc<String>>,
    pub(crate) stack_size: Option<StackSize>,
    pub(crate) movable: Option<MayMove>,
    /// `None` is the runtime's default, which the flags of the spawn give.
    pub(crate) kind: Option<ThreadKind>,
    pub(crate) inherited: Inherited,
}

/// What a thread takes from the one that it borrows from.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Inherited {
    pub(crate) deadline: Option<Nanos>,
    /// See [`ContextId::ends_with_lender`](super::ContextId::ends_with_lender).
    pub(crate) ends_with_lender: bool,
}

/// Proof that a thread's author has made the promise of S3.
#[derive(Clone, Copy, Debug)]
pub(crate) struct MayMove(());

impl MayMove {
    /// # Safety
    /// As for the public `Builder::movable`.
    pub(crate) unsafe fn promise() -> MayMove {
        MayMove(())
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) enum ThreadKind {
    #[default]
    Independent,
    Light(MayShare),
}

impl ThreadKind {
    pub(crate) fn is_light(self) -> bool {
        matches!(self, ThreadKind::Light(_))
    }

    /// What a spawn's flags have for this kind.
    pub(crate) fn flags(self) -> SchedFlags {
        if self.is_light() { SchedFlags::LIGHT } else { SchedFlags::NONE }
    }
}

/// Proof that a thread's author has made the promise of C11.
#[derive(Clone, Copy, Debug)]
pub(crate) struct MayShare(());

impl MayShare {
    /// # Safety
    /// As for the public `Builder::light`.
    pub(crate) unsafe fn promise() -> MayShare {
        MayShare(())
    }
}
