//! The context of the calling code, and how that code waits.

use std::cell::Cell;
use std::ffi::c_void;
use std::marker::PhantomData;
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::Ordering::Acquire;

use arachne_policy::Class;
use scopeguard::guard;

use super::state::{ABORT, EXTRAS};
use super::{
    Context, ContextId, Controls, Host, SchedFlags, Tagged, Vacant, WakeReasons, WorkerId, locals,
    pool, spans,
};
use crate::stack::{self, StackSize};
use crate::sys::clock::{self, Nanos};
use crate::sys::preemptible::NoPreemption;
use crate::sys::thread_word::ThreadWord;
use crate::sys::{donor, futex, hooks, threads};

thread_local! {
    /// The context that represents this kernel thread when it runs no Arachne thread or task. It is
    /// made on first use.
    static KERNEL_THREAD: Cell<Option<&'static Context>> = const { Cell::new(None) };
    static RELEASE_AT_EXIT: ReleaseAtExit = const { ReleaseAtExit };
}

/// The thread or task that this kernel thread is running, tagged with its [`SchedFlags`].
pub(super) fn running() -> Option<Tagged> {
    NonNull::new(ThreadWord::Context.get::<Context>().cast_mut()).map(Tagged)
}

#[inline(always)]
pub(super) fn set(running: Option<Tagged>) {
    ThreadWord::Context.set(running.map_or(ptr::null(), |tagged| tagged.0.as_ptr().cast_const()));
}

/// Runs `body` with `running` as the current context, marked as a task so that a blocking call
/// panics.
#[inline(always)]
pub(super) fn without_blocking<R>(running: Tagged, body: impl FnOnce() -> R) -> R {
    let _outer = guard(self::running(), set);
    set(Some(running.with_tag_bits(SchedFlags::TASK.0)));
    stack::without_suspending(body)
}

/// Runs `body` in the caller's context, marked as a task so that a blocking call panics. It is
/// marked as bound too, so `body` cannot change the caller's class.
#[inline(always)]
pub(crate) fn as_task<R>(body: impl FnOnce() -> R) -> R {
    without_blocking(get().0.with_tag_bits(SchedFlags::BOUND.0), body)
}

/// Runs `body`, which gives other work a turn on the caller's stack, and then makes the caller current again.
pub(super) fn nested<R>(body: impl FnOnce() -> R) -> R {
    without_blocking(get().0, body)
}

/// Makes the running work wait in the kernel from now on, and never suspend.
pub(crate) fn become_kernel_thread() {
    set(running().map(|running| running.with_tag_bits(SchedFlags::KERNEL.0)));
    stack::forbid_suspending();
}

/// Changes the class of the running work. Its worker picks up the change when the turn ends.
#[inline(always)]
pub(crate) fn set_class(class: Class) {
    set(running().map(|running| running.with_class(class)));
}

/// The flags for the running work's priority. A plain kernel thread's is normal.
pub(crate) fn priority() -> SchedFlags {
    let tag = ThreadWord::Context.get::<Context>().addr() >> Tagged::SHIFT;
    SchedFlags(tag as u16).only(SchedFlags::PRIORITY)
}

/// Whether the caller is a light thread that cannot move.
#[inline(always)]
pub(crate) fn is_bound_thread() -> bool {
    let flags = SchedFlags((ThreadWord::Context.get::<Context>().addr() >> Tagged::SHIFT) as u16);
    flags.only(SchedFlags::LIGHT | SchedFlags::MOVABLE) == SchedFlags::LIGHT && !get().is_task()
}

/// Gives the caller this priority, for what it spawns, until the [`as_task`] that it is in returns.
pub(crate) fn set_priority(priority: SchedFlags) {
    let others = |running: Tagged| SchedFlags(running.tag()).without(SchedFlags::PRIORITY);
    set(running().map(|running| Tagged::new(running.context(), (others(running) | priority).0)));
}

/// A thread that waits for work which another kernel thread may start on its behalf.
#[derive(Clone, Copy)]
pub(crate) struct Parent(Tagged);

impl Parent {
    pub(crate) fn id(self) -> ContextId {
        ContextId::of(self.0.context())
    }

    /// Its class and priority.
    pub(crate) fn flags(self) -> SchedFlags {
        let flags = SchedFlags(self.0.tag());
        SchedFlags::of(flags.class()) | flags.only(SchedFlags::PRIORITY)
    }

    /// # Safety
    /// The thread has not ended.
    pub(crate) unsafe fn stack_size(self) -> Option<StackSize> {
        // SAFETY: C6, by the caller's promise.
        let read = || self.0.context().cold.stack_size.with(|size| unsafe { *size });
        SchedFlags(self.0.tag()).has(SchedFlags::CUSTOM).then(read).flatten()
    }
}

/// The context of the calling thread, task or kernel thread. Use it only within the call that
/// obtained it.
#[derive(Clone, Copy)]
pub(crate) struct Current(Tagged, PhantomData<*const ()>);

#[inline(always)]
pub(crate) fn get() -> Current {
    Current(running().unwrap_or_else(kernel_thread), PhantomData)
}

/// As [`get`], but makes no context for a kernel thread that has none.
#[inline(always)]
pub(crate) fn existing() -> Option<Current> {
    let own = || KERNEL_THREAD.get().map(|context| Tagged::new(context, SchedFlags::KERNEL.0));
    running().or_else(own).map(|tagged| Current(tagged, PhantomData))
}

/// The context of the plain kernel thread that is polling the caller, if the caller is one of its
/// local tasks.
pub(crate) fn hosting_kernel_thread() -> Option<Current> {
    let context = KERNEL_THREAD.get().filter(|_| get().is_task() && Host::current().is_some())?;
    Some(Current(Tagged::new(context, SchedFlags::KERNEL.0), PhantomData))
}

#[cold]
#[inline(never)]
fn kernel_thread() -> Tagged {
    let context = KERNEL_THREAD.get().unwrap_or_else(|| {
        extern "C" fn release_late(_: *mut c_void) {
            drop(ReleaseAtExit);
        }
        // Register the destructor that releases the context. That fails if it has run already, and
        // the caller is the destructor of another thread-local.
        if RELEASE_AT_EXIT.try_with(|_| ()).is_err() {
            threads::call_after_thread_locals(release_late);
        }
        pool::take_vacant().kernel_thread()
    });
    KERNEL_THREAD.set(Some(context));
    Tagged::new(context, SchedFlags::KERNEL.0)
}

/// Returns a kernel thread's own context to the pool when the thread exits.
struct ReleaseAtExit;

impl Drop for ReleaseAtExit {
    fn drop(&mut self) {
        let Some(context) = KERNEL_THREAD.get() else { return };
        // `exit` runs thread-local destructors too, and may be called while a local is borrowed.
        // The borrower never resumes, but it may have lent the reference to another thread, so the
        // locals and the context are leaked.
        // SAFETY: C3; the kernel thread is ending.
        if unsafe { locals::any_borrowed(context) } {
            return;
        }
        // SAFETY: C3, and no local is borrowed.
        unsafe { locals::drop_all(context) };
        KERNEL_THREAD.set(None);
        // SAFETY: C7; it never had a `Joiner`.
        if let Some(vacant) = unsafe { Vacant::reclaim(context) } {
            pool::release(vacant);
        }
    }
}

impl Current {
    pub(super) fn context(self) -> &'static Context {
        self.0.context()
    }

    #[inline(always)]
    pub(crate) fn id(self) -> ContextId {
        ContextId::of(self.context())
    }

    pub(crate) fn is_task(self) -> bool {
        SchedFlags(self.0.tag()).is_task()
    }

    /// Whether the caller is inside [`as_task`], or is a task that cannot move.
    pub(crate) fn is_bound_task(self) -> bool {
        self.is_task() && SchedFlags(self.0.tag()).has(SchedFlags::BOUND)
    }

    pub(crate) fn is_kernel_thread(self) -> bool {
        SchedFlags(self.0.tag()).has(SchedFlags::KERNEL)
    }

    pub(crate) fn class(self) -> Class {
        SchedFlags(self.0.tag()).class()
    }

    pub(crate) fn may_move(self) -> bool {
        !SchedFlags(self.0.tag()).has(SchedFlags::BOUND | SchedFlags::KERNEL)
    }

    pub(crate) fn name(self) -> Option<Arc<String>> {
        // SAFETY: C3; it is running.
        unsafe { self.context().name() }
    }

    /// Returns false only if the context has no locals. It does not read the cold cache line.
    #[inline(always)]
    pub(crate) fn may_have_locals(self) -> bool {
        self.context().state.load().has(EXTRAS)
    }

    /// Returns false only if the work has neither been cancelled nor has a deadline.
    #[inline(always)]
    pub(crate) fn may_be_interrupted(self) -> bool {
        self.context().state.load().has(ABORT | EXTRAS)
    }

    #[inline(always)]
    pub(crate) fn is_cancelled(self) -> bool {
        self.context().state.load().has(ABORT)
    }

    #[inline(always)]
    pub(crate) fn controls(self) -> Controls {
        // SAFETY: C3; the caller is the code that this context is running.
        unsafe { locals::controls(self.context()) }
    }

    pub(crate) fn edit_controls(self, edit: impl FnOnce(&mut Controls)) {
        let mut controls = self.controls();
        edit(&mut controls);
        // SAFETY: C3, as above.
        unsafe { locals::set_controls(self.context(), controls) };
    }

    pub(crate) fn as_parent(self) -> Parent {
        Parent(self.0)
    }

    /// Whether the caller is in the child of a fork that it has made.
    pub(crate) fn is_inherited(self) -> bool {
        self.context().is_inherited()
    }

    /// Lends this context's value for `key`, which `init` makes on first use.
    pub(crate) fn with_local<T: Send + 'static, R>(
        self,
        key: usize,
        init: fn() -> T,
        borrower: impl FnOnce(&T) -> R,
    ) -> R {
        // SAFETY: C3; the caller is the code that this context is running.
        unsafe { locals::with(self.context(), key, init, borrower) }
    }

    /// Clears the record of what is [`Awaited`](super::Awaited). Call it before polling a future,
    /// which may wait for something that records nothing, so that dumps do not show the last wait.
    #[inline(always)]
    pub(crate) fn forget_wait(self) {
        self.context().forget_wait();
    }

    /// Whether any of `wanted` has arrived.
    pub(super) fn is_woken(self, wanted: WakeReasons) -> bool {
        self.context().state.load().pending().has(wanted)
    }

    /// Consumes whichever of `wanted` have arrived, and returns them.
    #[inline(always)]
    pub(crate) fn take(self, wanted: WakeReasons) -> WakeReasons {
        self.context().state.take(wanted)
    }

    /// Blocks until one of `waits` has arrived: a fiber suspends, and a kernel thread sleeps. If
    /// `waits` is a single reason, the wake-up may consume it, so that [`take`](Self::take) does
    /// not see it.
    #[inline(always)]
    pub(crate) fn pause(self, waits: WakeReasons) {
        if self.is_kernel_thread() {
            self.sleep_in_kernel(waits, clock::NEVER);
        } else if spans::may_have_spans() {
            spans::publish_during(|| _ = suspend(waits));
        } else {
            suspend(waits);
        }
    }

    /// As [`pause`](Self::pause), for a kernel thread, and with a deadline.
    #[inline(never)]
    pub(crate) fn sleep_in_kernel(self, waits: WakeReasons, deadline: Nanos) {
        match Host::current() {
            Some(host) => host.pause(waits, |waits| self.sleep_on_futex(waits, deadline)),
            None => self.sleep_on_futex(waits, deadline),
        }
    }

    fn sleep_on_futex(self, waits: WakeReasons, deadline: Nanos) {
        let Context { state, cold, .. } = self.context();
        if waits == WakeReasons::NONE || !state.park(waits, SchedFlags::KERNEL, WorkerId(0)) {
            return;
        }
        loop {
            let wake_ups = cold.futex.load(Acquire);
            if state.load().waits() == WakeReasons::NONE {
                return;
            }
            match clock::until(deadline) {
                Some(left) if left.is_zero() => drop(state.seize(|_| true)),
                left => futex::wait(&cold.futex, wake_ups, left),
            }
        }
    }
}

/// Lets other work on this worker run. Returns false, at once, if the caller is not on a fiber.
#[inline(always)]
pub(crate) fn yield_fiber() -> bool {
    suspend(WakeReasons::NONE)
}

/// For the handler that preempts a thread. No local task or hook runs, since the thread may be in the middle of anything.
pub(crate) fn suspend_preempted() {
    stack::suspend_from_slow_path(WakeReasons::PREEMPTED.0);
}

#[inline(always)]
fn suspend(waits: WakeReasons) -> bool {
    stack::suspend(waits.0) || suspend_slowly(waits)
}

/// For a caller that has something to do around the switch, or is not on a fiber.
#[cold]
#[inline(never)]
fn suspend_slowly(waits: WakeReasons) -> bool {
    if !stack::uses_slow_path() {
        // A kernel thread has nothing to yield to but its local tasks.
        if let Some(host) = Host::current() {
            host.pause(WakeReasons::NONE, drop);
        }
        return false;
    } else if !donor::is_borrower() {
        spans::suspend_outside_spans(waits.0);
        return true;
    }
    let switch = |waits: WakeReasons| {
        let _switching = NoPreemption::begin();
        hooks::switch_independent(&mut || stack::suspend_from_slow_path(waits.0));
    };
    match Host::current() {
        Some(host) => host.pause(waits, switch),
        None => switch(waits),
    }
    true
}
