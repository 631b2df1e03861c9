//! The private interface that the C library builds on. It may change in any release, so that
//! library depends on an exact version of this crate.

#![allow(unsafe_code)]

mod credentials;

use std::ffi::c_void;
use std::ops::Range;
use std::ptr::{self, NonNull};
use std::sync::atomic::AtomicU64;
use std::time::Duration;

pub use credentials::Credentials;

pub use crate::context::CFunction;
use crate::context::{Awaited, ContextId, Joiner, Origin, Runnable, ThreadOptions, current};
use crate::ops::spawn::{FailOn, Refusal, SpawnOptions, SpawnSlot};
use crate::ops::{ambient, interrupt, spawn, wake};
use crate::sync::{Condvar, Mutex, MutexGuard};
pub use crate::sys::arch::{FloatMode, system_call};
pub use crate::sys::fork::PerProcess;
pub use crate::sys::hooks::{Hooks, around_independent_switch};
pub use crate::sys::pin_mark::MARK as PIN_MARK;
use crate::sys::{donor, pin_mark};
use crate::thread::{RawJoinHandle, with_lease};
use crate::{Builder, Class, Error, Handle, JoinHandle, RuntimeBuilder, stack};

/// A thread's identity as plain data. It is still safe to use after the thread has ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct RawThread(ContextId);

impl RawThread {
    #[inline(always)]
    pub fn current() -> RawThread {
        RawThread(current::get().id())
    }

    pub fn into_parts(self) -> (NonNull<()>, u32) {
        (NonNull::from(self.0.context).cast(), self.0.generation)
    }

    /// # Safety
    /// `context` must have come from [`into_parts`](Self::into_parts).
    pub unsafe fn from_parts(context: NonNull<()>, generation: u32) -> RawThread {
        // SAFETY: C1; the pointer is to a context, and contexts are never freed.
        RawThread(ContextId { context: unsafe { context.cast().as_ref() }, generation })
    }

    /// An index below `count`, for sharding a table by thread. It is the same for all threads that
    /// reuse one context.
    pub fn shard(self, count: usize) -> usize {
        ptr::from_ref(self.0.context).addr() / 128 % count
    }

    /// A word in the thread's context that is reserved for the C library. It starts as zero, and
    /// keeps its value when another thread reuses the context.
    pub fn word(self) -> &'static AtomicU64 {
        self.0.embedders_word()
    }

    #[inline(always)]
    pub fn signal(self) {
        wake::signal(self.0);
    }

    pub fn cancel(self) {
        interrupt::cancel(self.0);
    }

    /// Whether it is a thread of a process from which this one was forked.
    #[inline(always)]
    pub fn is_inherited(self) -> bool {
        self.0.context.is_inherited()
    }

    /// Records, for dumps, that the caller's pending future is waiting for this thread to end.
    pub fn note_awaited(self) {
        Awaited::Join.note(ptr::from_ref(self.0.context).addr());
    }

    /// # Safety
    /// The thread's original `JoinHandle<T>` must have been forgotten, and only one handle may be
    /// made to replace it.
    pub unsafe fn into_join_handle<T>(self) -> JoinHandle<T> {
        // SAFETY: C4; the caller promises that this is the thread's only `Joiner`, and that `T` is
        // its result type.
        JoinHandle(RawJoinHandle::new(unsafe { Joiner::new(self.0.context) }))
    }
}

/// The C library's callbacks for the start and end of one of its threads.
pub struct SpawnHooks<A, E> {
    /// The C start routine, which the thread's closure is given. A dump shows it in place of a spawn site.
    pub routine: CFunction,
    /// Is given the new thread's identity before the thread can start. It must not call the
    /// runtime.
    pub announce: A,
    /// Runs on the thread after its closure, and after any dedicated core has been released.
    pub at_end: E,
}

impl<A: FnOnce(RawThread), E: FnOnce() + Send + 'static> SpawnHooks<A, E> {
    #[inline(always)]
    fn fill<T: Send + 'static>(
        self,
        f: impl FnOnce(CFunction) -> T + Send + 'static,
        SpawnSlot { vacant, flags, lease }: SpawnSlot,
        options: ThreadOptions,
    ) -> (Runnable, Joiner<T>) {
        let SpawnHooks { routine, announce, at_end } = self;
        announce(RawThread(vacant.next_id()));
        match lease {
            None => vacant.routine_thread(flags, options, routine, |it| (f(it), at_end()).0),
            Some(lease) => vacant.routine_thread(flags, options, routine, |it| {
                (with_lease(lease, || f(it))(), at_end()).0
            }),
        }
    }
}

/// As [`Builder::spawn_on`].
#[inline(always)]
pub fn spawn<T: Send + 'static>(
    handle: &Handle,
    builder: Builder,
    f: impl FnOnce(CFunction) -> T + Send + 'static,
    hooks: SpawnHooks<impl FnOnce(RawThread), impl FnOnce() + Send + 'static>,
) -> Result<JoinHandle<T>, Error> {
    let origin = Origin::routine(hooks.routine as *const c_void);
    let fill = |f, slot, options| hooks.fill(f, slot, options);
    Ok(JoinHandle(RawJoinHandle::new(builder.launch(Some(&handle.scheduler), origin, f, fill)?)))
}

/// As `spawn`, with back-pressure and no options but a class and a core. The error is `None` if the core is
/// full.
#[inline(always)]
pub fn try_spawn<T: Send + 'static>(
    handle: &Handle,
    (class, core): (Class, Option<usize>),
    f: impl FnOnce(CFunction) -> T + Send + 'static,
    hooks: SpawnHooks<impl FnOnce(RawThread), impl FnOnce() + Send + 'static>,
) -> Result<JoinHandle<T>, Option<Error>> {
    let spawned = spawn::spawn(
        Some(&handle.scheduler),
        SpawnOptions { class, core, fail_on: FailOn::Backlog, ..SpawnOptions::default() },
        Origin::routine(hooks.routine as *const c_void),
        f,
        #[inline(always)]
        move |f, slot| hooks.fill(f, slot, ThreadOptions::default()),
    );
    match spawned {
        Ok(joiner) => Ok(JoinHandle(RawJoinHandle::new(joiner))),
        Err((Refusal::Full, _)) => Err(None),
        Err((Refusal::Error(error), _)) => Err(Some(error)),
    }
}

/// Whether `payload` is that of a cancellation or a deadline, and not of a panic.
pub fn is_interrupt(payload: &(dyn std::any::Any + Send)) -> bool {
    interrupt::Interrupt::of(payload).is_some()
}

/// As [`JoinHandle::join`], but if the caller is unwound, the handle can still be joined.
#[inline(always)]
pub fn join_in_place<T>(handle: &mut JoinHandle<T>) -> std::thread::Result<T> {
    handle.join_in_place()
}

/// Makes a runtime suit C programs, and those written for the original Arachne:
///
/// - With light threads, takeover is off, unless it is asked for or an independent thread starts.
/// - An independent thread suspends through [`around_independent_switch`].
/// - An exclusive thread borrows a general worker if it can.
/// - A minimum of more cores than there are is lowered.
/// - The guards between stacks are large.
pub fn for_c(mut builder: RuntimeBuilder) -> RuntimeBuilder {
    builder.is_for_c = true;
    builder
}

/// The least and the most cores that the runtime holds, and the size of its stacks.
pub fn limits(handle: &Handle) -> (usize, usize, usize) {
    let layout = handle.scheduler.layout();
    (layout.min_cores, layout.max_cores, handle.scheduler.settings.stack_sizes.light.bytes())
}

/// The addresses of the caller's stack, if it is an Arachne thread.
pub fn current_stack() -> Option<Range<usize>> {
    stack::current_stack()
}

/// Waits on `condvar` for a lock of the caller's own, which `unlock` releases. Nothing switches threads
/// before that. Returns false if `timeout` passes first.
pub fn wait_unlocking(condvar: &Condvar, timeout: Duration, unlock: impl FnOnce()) -> bool {
    condvar.wait_unlocking(timeout, unlock)
}

/// Does what `notify_one` would, if the waiter is alone. It does not touch `condvar` once the waiter can run.
#[inline(always)]
pub fn notify_lone_waiter(condvar: &Condvar) -> bool {
    condvar.notify_lone_waiter()
}

/// Does a yield's work without a switch, if nothing else could run. C has more to save around a switch than Rust has.
#[inline(always)]
pub fn yield_in_place() -> bool {
    current::is_bound_thread()
        && !current::get().may_be_interrupted()
        && crate::worker::current::worker().is_some_and(|mut it| it.renew_turn())
}

/// Forgets `guard`, in such a way that its holder can still be cancelled.
#[inline(always)]
pub fn keep_locked(guard: MutexGuard<'_, ()>) {
    std::mem::forget(MutexGuard::uncounted(guard));
}

/// # Safety
/// Each call undoes one of [`keep_locked`] on this mutex.
pub unsafe fn take_guard(mutex: &Mutex<()>) -> MutexGuard<'_, ()> {
    // SAFETY: L1, by the caller's promise.
    unsafe { mutex.remake_guard() }
}

/// The number of the caller's kernel thread, among those that run this runtime's work.
#[inline]
pub fn runner_number() -> Option<usize> {
    ambient::runner_number()
}

/// Whether the caller may have [`local!`](crate::local) values. False means that it has none.
#[inline(always)]
pub fn may_have_locals() -> bool {
    current::get().may_have_locals()
}

/// The caller's class, which is its stage while it is in one.
pub fn current_class() -> Class {
    current::get().class()
}

/// Keeps the calling thread from being preempted, for the rest of its life.
pub fn end_preemption() {
    crate::sys::preemptible::set(false);
}

/// Whether the caller is an independent thread.
pub fn is_independent() -> bool {
    donor::is_borrower()
}

/// Whether `builder` starts an independent thread on this runtime.
pub fn starts_independent(handle: &Handle, builder: Option<&Builder>) -> bool {
    !builder.and_then(|it| it.kind).unwrap_or(handle.scheduler.settings.thread_kind).is_light()
}

/// The signals that this runtime's workers block.
pub fn worker_signal_mask(handle: &Handle) -> libc::sigset_t {
    let mask = handle.scheduler.settings.threads.signal_mask();
    *if handle.scheduler.may_pin() { pin_mark::with(mask) } else { mask }.as_ref()
}
