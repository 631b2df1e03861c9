//! Keeps a scope from returning while any closure or result may still borrow from it (C8).

use std::mem::MaybeUninit;
use std::panic::{self, AssertUnwindSafe};
use std::ptr::NonNull;
use std::task::Poll;
use std::thread;

use super::children::Children;
use crate::Error;
use crate::context::{Awaited, ContextId, WakeReasons, current};
use crate::ops::interrupt::{self, Interrupt, MayUnwind};
use crate::ops::wait::BlockingScope;
use crate::ops::{nesting, wake};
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
    /// As `panicked`, for a thread that was cancelled or ran out of time.
    pub(super) interrupted: AtomicBool,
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
            interrupted: AtomicBool::new(false),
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
            Tracked::new(result, closure.scope_ref.take())
        }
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
        parent.until_borrowers_end(may_unwind, || self.children.cancel(), poll);
    }
}

/// A counted reference to a [`ScopeState`], which keeps the scope from returning (C8). It passes
/// from a thread's closure to its result, and is dropped after them.
struct ScopeRef(NonNull<ScopeState>);

// SAFETY: C8; a `ScopeRef` acts as a `&ScopeState`, and is valid until it is dropped.
unsafe impl Send for ScopeRef {}

impl ScopeRef {
    fn state(&self) -> &ScopeState {
        // SAFETY: C8; the scope cannot return while this reference exists.
        unsafe { self.0.as_ref() }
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
        match self.as_ref().map_err(|payload| Interrupt::of(&**payload)) {
            Ok(_) => {}
            Err(Some(_)) => state.interrupted.store(true, Relaxed),
            Err(None) => state.panicked.store(true, Relaxed),
        }
    }
}

impl<V: ReportUnused> Tracked<V> {
    #[inline(always)]
    fn new(value: V, scope_ref: Option<ScopeRef>) -> Tracked<V> {
        Tracked { value: MaybeUninit::new(Some(value)), scope_ref }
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
            value.report(scope_ref.state());
            // An interrupt would be caught here, with the destructor left half done.
            if current::existing().is_some_and(|it| it.may_be_interrupted()) {
                return interrupt::shield(|| contain(|| drop(value)));
            }
            contain(|| drop(value));
        }
    }
}
