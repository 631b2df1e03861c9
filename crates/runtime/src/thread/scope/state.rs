//! Keeps a scope from returning while any closure or result may still borrow from it (C8).

use std::mem::MaybeUninit;
use std::panic::{self, AssertUnwindSafe};
use std::ptr::NonNull;
use std::task::Poll;
use std::thread;

use super::children::{Cause, Children};
use crate::Error;
use crate::context::{Awaited, ContextId, WakeReasons, current};
use crate::ops::interrupt::{self, Interrupt, MayUnwind};
use crate::ops::wait::BlockingScope;
use crate::ops::{nesting, wake};
use crate::sys::atomics::MODELLED;
use crate::sys::atomics::atomic::Ordering::{Acquire, Relaxed, Release};
use crate::sys::atomics::atomic::{AtomicBool, AtomicUsize};
use crate::sys::fork::Process;
use crate::unwind::{contain, explain};

/// What a scope shares with its threads. It lives on the parent's stack.
pub(super) struct ScopeState {
    /// The number of live [`ScopeRef`]s.
    pub(super) outstanding: AtomicUsize,
    /// Whether a thread panicked, and its result was dropped without a join.
    pub(super) panicked: AtomicBool,
    /// Whether a thread's closure was dropped without having run.
    pub(super) never_ran: AtomicBool,
    /// As `panicked`, for a thread whose result is [partial](Tracked::set_partial).
    pub(super) lacks_part: AtomicBool,
    /// Whether an interrupt made a thread's call fail, joined or not.
    pub(super) had_failed_call: AtomicBool,
    pub(super) children: Children,
    parent: ContextId,
    process: Process,
}

impl ScopeState {
    #[inline(always)]
    pub(super) fn new(parent: BlockingScope) -> ScopeState {
        ScopeState {
            outstanding: AtomicUsize::new(0),
            panicked: AtomicBool::new(false),
            never_ran: AtomicBool::new(false),
            lacks_part: AtomicBool::new(false),
            had_failed_call: AtomicBool::new(false),
            children: Children::default(),
            parent: parent.current().id(),
            process: Process::current(),
        }
    }

    /// Wraps `f` so that the scope stays open until `f` and its result have been dropped or taken.
    /// `self` must not move until [`wait`](Self::wait) has returned.
    #[inline(always)]
    pub(super) fn track<F, T>(
        &self,
        f: F,
    ) -> impl FnOnce() -> Tracked<thread::Result<T>> + use<F, T>
    where
        F: FnOnce() -> T,
    {
        self.outstanding.fetch_add(1, Relaxed);
        let mut closure = Tracked::new(Closure(f), Some(ScopeRef(NonNull::from(self))));
        move || {
            let Closure(f) = closure.take().expect("a thread runs once");
            let result = panic::catch_unwind(AssertUnwindSafe(f)).map_err(explain);
            let is_unwound = result.as_ref().is_err_and(|it| Interrupt::of(&**it).is_some());
            let mut result = Tracked::new(result, closure.scope_ref.take());
            if !MODELLED && (is_unwound || current::get().may_have_locals()) {
                result.note_interrupts(is_unwound);
            }
            result
        }
    }

    /// Has a thread that the caller has just started cancelled along with the scope.
    #[inline(always)]
    pub(super) fn adopt(&self, thread: ContextId) {
        let caller = current::get();
        match caller.holds_guards(false) {
            false => self.children.add(thread),
            true if caller.id() == self.parent => {
                self.children.add_guarded(thread, Cause::ParentInterrupted)
            }
            true => self.children.add_guarded(thread, Cause::Panic),
        }
    }

    /// The scope is now certain to unwind, and its other threads may be waiting for the one that has failed.
    #[cold]
    fn fail(&self, flag: &AtomicBool, cause: Cause) {
        flag.store(true, Relaxed);
        self.children.cancel(cause);
    }

    /// Blocks the parent until every [`ScopeRef`] has been dropped. If it is interrupted, it cancels
    /// the threads.
    #[inline(always)]
    pub(super) fn wait(&self, parent: BlockingScope, may_unwind: &mut MayUnwind) {
        let all_ended = || self.outstanding.load(Acquire) == 0;
        let mut joining = None;
        let poll = || {
            if all_ended() {
                return Poll::Ready(());
            }
            // Unwinding keeps to C8: the threads of the parent process never run in this one.
            assert!(!self.process.is_ancestor(), "{}", Error::Forked);
            joining.get_or_insert_with(nesting::begin_join);
            Awaited::Scope.pending(self)
        };
        parent.until_borrowers_end(
            may_unwind,
            || self.children.cancel(Cause::ParentInterrupted),
            poll,
        );
    }
}

/// A counted reference to a [`ScopeState`], which keeps the scope from returning (C8). It passes
/// from a thread's closure to its result, and is dropped after them.
struct ScopeRef(NonNull<ScopeState>);

/// Set in the address of a partial result's [`ScopeRef`]. A field would make more results too large to be stored inline.
const PARTIAL: usize = 1;

// SAFETY: C8; a `ScopeRef` acts as a `&ScopeState`, and is valid until it is dropped.
unsafe impl Send for ScopeRef {}

impl ScopeRef {
    fn state(&self) -> &ScopeState {
        // SAFETY: C8; the scope cannot return while this reference exists.
        unsafe { &*self.0.as_ptr().map_addr(|address| address & !PARTIAL) }
    }
}

impl Drop for ScopeRef {
    fn drop(&mut self) {
        // Read this first: after the decrement, the scope may return and free its state.
        let parent = self.state().parent;
        if self.state().outstanding.fetch_sub(1, Release) == 1 {
            wake::schedule(parent.wake(WakeReasons::NOTIFY));
        }
    }
}

/// A closure or result that may borrow, and the reference that keeps its scope open.
///
/// The scope can return while functions that were passed this by value are still running. The
/// compiler may assume that an argument's references stay valid for the whole call, so the value is
/// kept in a `MaybeUninit`, which hides them.
pub(super) struct Tracked<V: ReportUnused> {
    value: MaybeUninit<Option<V>>,
    scope_ref: Option<ScopeRef>,
}

/// Tells the scope about a value that is being dropped without having been taken: a closure that
/// never ran, or a result that nobody joined.
pub(super) trait ReportUnused {
    fn report(&self, state: &ScopeState);
}

struct Closure<F>(F);

impl<F> ReportUnused for Closure<F> {
    fn report(&self, state: &ScopeState) {
        state.never_ran.store(true, Relaxed);
    }
}

impl<T> ReportUnused for thread::Result<T> {
    fn report(&self, state: &ScopeState) {
        if self.as_ref().is_err_and(|payload| Interrupt::of(&**payload).is_none()) {
            state.fail(&state.panicked, Cause::Panic);
        }
    }
}

impl<V: ReportUnused> Tracked<V> {
    #[inline(always)]
    fn new(value: V, scope_ref: Option<ScopeRef>) -> Tracked<V> {
        Tracked { value: MaybeUninit::new(Some(value)), scope_ref }
    }

    /// The thread calls this as it ends.
    #[cold]
    fn note_interrupts(&mut self, is_unwound: bool) {
        let (thread, Some(scope_ref)) = (current::get(), &self.scope_ref) else { return };
        let has_failed_call = thread.controls().is_cut_short;
        if (is_unwound || has_failed_call) && !thread.id().is_dismissed() {
            scope_ref.state().had_failed_call.fetch_or(has_failed_call, Relaxed);
            self.set_partial(true);
        }
    }

    /// A result is partial if its thread was interrupted, and not through its own handle.
    pub(super) fn set_partial(&mut self, is_partial: bool) {
        if let Some(ScopeRef(state)) = &mut self.scope_ref {
            let marked =
                state.as_ptr().map_addr(|address| address & !PARTIAL | usize::from(is_partial));
            *state = NonNull::new(marked).expect("only its lowest bit has changed");
        }
    }

    #[inline(always)]
    pub(super) fn take(&mut self) -> Option<V> {
        // SAFETY: C8; `new` initialised the value, and `scope_ref` keeps its borrows alive.
        unsafe { self.value.assume_init_mut() }.take()
    }
}

impl<V: ReportUnused> Drop for Tracked<V> {
    #[inline]
    fn drop(&mut self) {
        if let (Some(value), Some(scope_ref)) = (self.take(), &self.scope_ref) {
            let state = scope_ref.state();
            value.report(state);
            if scope_ref.0.addr().get() & PARTIAL != 0 {
                state.fail(&state.lacks_part, Cause::MissingPart);
            }
            // An interrupt would be caught here, with the destructor left half done.
            if current::existing().is_some_and(|it| it.may_be_interrupted()) {
                return interrupt::shield(|| contain(|| drop(value)));
            }
            contain(|| drop(value));
        }
    }
}
