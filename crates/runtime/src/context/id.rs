//! Naming one generation of a context, and waking it.

use std::ptr::{self, NonNull};
use std::task::Waker;

use super::state::{ABORT, DONE, EXTRAS, State};
use super::{Context, Runnable, SchedFlags, Tagged, WakeReasons, WorkerId, annex, local_task};
use crate::sys::atomics::atomic::Ordering::{Relaxed, Release};
use crate::sys::futex;

pub(super) const NO_ROUTE: u64 = u64::MAX;
/// Set in the route of movable work, which only says where it last parked.
const IS_HINT: u64 = 1 << 15;

pub(super) const ENDS_WITH_LENDER: u8 = 1;
pub(super) const DISMISSED: u8 = 2;

/// Identifies one thread or task by its context and generation. No id is reused, so using one after
/// its work has ended is harmless.
#[derive(Clone, Copy)]
pub(crate) struct ContextId {
    pub(crate) context: &'static Context,
    pub(crate) generation: u32,
}

/// A context that a wake-up has made runnable, and the worker that it parked on.
#[must_use = "the context runs only if it is queued"]
pub(crate) struct Woken {
    pub(crate) runnable: Runnable,
    pub(crate) worker_id: WorkerId,
}

/// The worker that has a waiting context in its cache.
#[derive(Clone, Copy)]
pub(crate) struct WakeRoute {
    pub(crate) worker_id: WorkerId,
    /// The work can run nowhere else.
    pub(crate) is_bound: bool,
}

impl WakeRoute {
    fn unpack(route: u64) -> WakeRoute {
        WakeRoute { worker_id: WorkerId((route % IS_HINT) as u16), is_bound: route & IS_HINT == 0 }
    }
}

impl ContextId {
    #[inline]
    pub(super) fn of(context: &'static Context) -> ContextId {
        ContextId { context, generation: context.state.load().generation() }
    }

    /// Delivers `reason`. If that unparks a thread or task, returns it for the caller to queue. A
    /// kernel thread is woken directly.
    #[inline]
    pub(crate) fn wake(self, reason: WakeReasons) -> Option<Woken> {
        wake(self.context, |generation| generation == self.generation, reason, 0)
    }

    /// Prefetches what the thread is waiting for, if it will write to that on waking. Call it just
    /// before waking the thread.
    #[inline]
    pub(crate) fn prefetch_awaited(self) {
        self.context.prefetch_awaited();
    }

    /// Aborts a task: wakes it, and marks it to be dropped at its next turn.
    pub(crate) fn abort(self) -> Option<Woken> {
        wake(self.context, |generation| generation == self.generation, WakeReasons::WAKE, ABORT)
    }

    /// Marks a thread as cancelled, and ends whatever wait it is in or is entering. Every wait allows for
    /// a spurious wake-up, and checks the mark before it blocks again.
    pub(crate) fn cancel(self) -> Option<Woken> {
        wake(self.context, |generation| generation == self.generation, WakeReasons::ALL, ABORT)
    }

    pub(crate) fn is_cancelled(self) -> bool {
        let state = self.context.state.load();
        state.has(ABORT) && state.generation() == self.generation
    }

    /// Whether shutdown must leave the thread to the one that it borrows from, which cannot end without
    /// it, and which cancels it when it is cancelled itself. Of work that has ended, it says nothing.
    pub(crate) fn ends_with_lender(self) -> bool {
        self.context.cold.marks.load(Relaxed) & ENDS_WITH_LENDER != 0
    }

    /// Records that the thread's result is not wanted. Only the holder of its `Joiner` may call this.
    pub(crate) fn dismiss(self) {
        self.context.cold.marks.fetch_or(DISMISSED, Relaxed);
        self.context.state.set(EXTRAS);
    }

    #[inline]
    pub(crate) fn is_dismissed(self) -> bool {
        self.context.state.load().has(EXTRAS)
            && self.context.cold.marks.load(Relaxed) & DISMISSED != 0
    }

    /// Lends the wakers that a cancellation of this thread wakes. The thread calls it, and then asks whether it is cancelled.
    pub(crate) fn edit_cancel_wakers<R>(self, edit: impl FnOnce(&mut Vec<Waker>) -> R) -> R {
        self.context.state.set(EXTRAS);
        annex::with(self, |it| edit(&mut it.cancel_wakers))
    }

    /// Call it after [`cancel`](Self::cancel).
    pub(crate) fn take_cancel_wakers(self) -> Vec<Waker> {
        let may_have_any = self.context.state.load().has(EXTRAS);
        if may_have_any {
            annex::with(self, |it| std::mem::take(&mut it.cancel_wakers))
        } else {
            Vec::new()
        }
    }

    pub(crate) fn is_finished(self) -> bool {
        let state = self.context.state.load();
        state.has(DONE) || state.generation() != self.generation
    }

    pub(crate) fn embedders_word(self) -> &'static std::sync::atomic::AtomicU64 {
        &self.context.cold.embedder
    }

    /// Where the work last parked. Another worker can send a wake-up there by lane, instead of fetching the hot
    /// cache line. Any worker may deliver it, so a stale route costs only time.
    #[inline]
    pub(crate) fn route(self) -> Option<WakeRoute> {
        let route = self.context.cold.route.load(Relaxed);
        (route >> 16 == u64::from(self.generation)).then(|| WakeRoute::unpack(route))
    }

    /// It writes only on a change, so that a repeated waker finds the route in its own cache.
    #[inline]
    pub(super) fn set_route(self, WakeRoute { worker_id, is_bound }: WakeRoute) {
        let hint = if is_bound { 0 } else { IS_HINT };
        let route = u64::from(self.generation) << 16 | hint | u64::from(worker_id.0);
        if self.context.cold.route.load(Relaxed) != route {
            self.context.cold.route.store(route, Relaxed);
        }
    }

    /// Whether this is the work that is running on the caller's kernel thread.
    pub(crate) fn is_caller(self) -> bool {
        super::current::running().is_some_and(|it| ptr::eq(it.context(), self.context))
    }

    /// Packs the id into one word, for a `Waker`. Only 16 bits of the generation fit, so one in
    /// 65,536 stale wake-ups reaches a later thread or task, as a spurious wake-up.
    #[inline]
    pub(crate) fn to_word(self) -> *const () {
        Tagged::new(self.context, self.generation as u16).0.as_ptr().cast()
    }

    /// The full id and the route of the work that `word` names, if it has a route.
    ///
    /// # Safety
    /// `word` came from [`to_word`](Self::to_word).
    #[inline]
    pub(crate) unsafe fn route_of_word(word: *const ()) -> Option<(ContextId, WakeRoute)> {
        // SAFETY: C1; the word is a `Tagged`.
        let tagged = Tagged(unsafe { NonNull::new_unchecked(word.cast_mut().cast()) });
        let (context, route) = (tagged.context(), tagged.context().cold.route.load(Relaxed));
        let generation =
            u32::try_from(route >> 16).ok().filter(|&full| full as u16 == tagged.tag())?;
        Some((ContextId { context, generation }, WakeRoute::unpack(route)))
    }

    /// As [`wake`](Self::wake), for an id that is packed in a word.
    ///
    /// # Safety
    /// `word` came from [`to_word`](Self::to_word).
    #[inline]
    pub(crate) unsafe fn wake_word(word: *const (), reason: WakeReasons) -> Option<Woken> {
        // SAFETY: C1; the word is a `Tagged`.
        let tagged = Tagged(unsafe { NonNull::new_unchecked(word.cast_mut().cast()) });
        wake(tagged.context(), |generation| generation as u16 == tagged.tag(), reason, 0)
    }
}

impl Context {
    /// Clears the route. This must happen each time the low 16 bits of the generation wrap.
    /// A `Waker` has only those bits, so it could otherwise match a route from 65,536 generations
    /// ago, and its wake-up would be sent with that old generation and dropped as stale.
    #[cold]
    pub(super) fn forget_route(&self) {
        self.cold.route.store(NO_ROUTE, Relaxed);
    }
}

#[inline]
fn wake(
    context: &'static Context,
    is_target: impl Fn(u32) -> bool,
    reason: WakeReasons,
    status: u64,
) -> Option<Woken> {
    let parked = context.state.wake(is_target, reason, status)?;
    // SAFETY: C3; this call cleared the wait bits.
    unsafe { unpark(context, parked) }
}

/// Returns the work that a worker must now run, if any.
///
/// # Safety
/// The caller has cleared the wait bits of `context`, whose state was `parked`.
#[inline]
pub(super) unsafe fn unpark(context: &'static Context, parked: State) -> Option<Woken> {
    let (flags, worker_id) = (parked.flags(), parked.parked_on());
    // SAFETY: C3, by the caller's promise.
    let woken = |flags| Woken { runnable: unsafe { Runnable::new(context, flags) }, worker_id };
    if !flags.has(SchedFlags::KERNEL) {
        Some(woken(flags))
    } else if flags.is_task() {
        // SAFETY: C3; only `park_hosted` sets both flags.
        unsafe { local_task::wake_hosted(woken(flags.without(SchedFlags::KERNEL))) }
    } else {
        context.cold.futex.fetch_add(1, Release);
        futex::wake(&context.cold.futex);
        None
    }
}

impl PartialEq for ContextId {
    fn eq(&self, other: &ContextId) -> bool {
        ptr::eq(self.context, other.context) && self.generation == other.generation
    }
}

impl Eq for ContextId {}

impl std::fmt::Debug for ContextId {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:p}.{}", self.context, self.generation)
    }
}

// Every change to a context is one atomic step, so a panic cannot leave a change half made.
impl std::panic::RefUnwindSafe for Context {}
