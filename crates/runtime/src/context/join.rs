//! Handing the outcome from work that ends to whoever waits for it.

use std::any::Any;
use std::marker::PhantomData;
use std::mem;
use std::sync::Arc;
use std::task::{Poll, Waker};

use super::job::Payload;
use super::pool;
use super::state::{ABANDONED, ABORT, DONE, EXTRAS, HANDLE, State, WAKER};
use super::{Awaited, Context, ContextId, Failure, Outcome, Vacant, locals};
use crate::sys::arch::prefetch_for_write;
use crate::unwind::contain;

/// What remains to be done after work has stored or dropped its outcome. A thread returns this to
/// its worker instead of doing it, because the step may run code that blocks, which must not happen
/// on a context that is done.
#[derive(Clone, Copy)]
#[repr(u8)]
pub(super) enum Ending {
    /// The `Joiner`, if any, has no waker stored.
    Nothing,
    /// The `Joiner` is waiting, and its waker must be taken and woken.
    WakeJoiner,
    /// There is no `Joiner`, so the context must be reclaimed.
    Vacate,
}

/// What the scheduler must deal with when work has ended: a waker to wake, and a context to reuse.
#[must_use]
#[derive(Default)]
pub(crate) struct Ended {
    pub(crate) joiner: Option<Waker>,
    pub(crate) vacant: Option<Vacant>,
}

impl Ended {
    /// Frees the context and wakes the joiner, for a caller that has no worker's cache.
    pub(crate) fn conclude(self) {
        if let Some(vacant) = self.vacant {
            pool::release(vacant);
        }
        if let Some(joiner) = self.joiner {
            contain(|| joiner.wake());
        }
    }
}

/// Drops the work's locals, then publishes its outcome, or drops that too if there is no `Joiner`.
///
/// # Safety
/// The caller has the rights of C3, the payload is empty, and `T` is the `Joiner`'s.
#[inline(always)]
pub(super) unsafe fn finish<T>(context: &'static Context, outcome: Outcome<T>) -> Ending {
    if context.state.load().has(EXTRAS) {
        // SAFETY: C3; the work has returned, so no local is borrowed.
        unsafe { locals::drop_all(context) };
    }
    context.forget_guards();
    // SAFETY: C3.
    context.with_payload(|payload| unsafe { Payload::put(payload, outcome) });
    match context.state.finish() {
        Ok(before) if before.has(WAKER) => Ending::WakeJoiner,
        Ok(_) => Ending::Nothing,
        Err(state) => {
            if state.has(ABORT) {
                // The outcome's destructor may wait.
                context.state.clear(ABORT);
            }
            // SAFETY: C3 still holds, as `DONE` was not set.
            let outcome = unsafe { take_outcome::<T>(context) };
            contain(|| drop(outcome));
            if context.state.load().has(EXTRAS) {
                // SAFETY: as above. The outcome's destructor may have created new locals.
                unsafe { locals::drop_all(context) };
            }
            Ending::Vacate
        }
    }
}

/// Reports a started thread as cancelled, and leaves all that it owns in place for ever.
///
/// # Safety
/// The caller gives up the rights of C3.
pub(super) unsafe fn abandon(context: &'static Context) -> Ending {
    let before = context.state.set(DONE | ABANDONED);
    if before.has(WAKER) { Ending::WakeJoiner } else { Ending::Nothing }
}

impl Ending {
    #[inline(always)]
    pub(super) fn from_byte(byte: u8) -> Ending {
        match byte {
            1 => Ending::WakeJoiner,
            2 => Ending::Vacate,
            _ => Ending::Nothing,
        }
    }

    /// # Safety
    /// `self` came from finishing or abandoning `context`'s current work, and is completed only
    /// once.
    #[inline(always)]
    pub(super) unsafe fn complete(self, context: &'static Context) -> Ended {
        match self {
            Ending::Nothing => Ended::default(),
            // SAFETY: C7; there was no `Joiner`, and so no waker.
            Ending::Vacate => Ended { joiner: None, vacant: unsafe { Vacant::reclaim(context) } },
            Ending::WakeJoiner => {
                // SAFETY: C5; the caller set `DONE` while `WAKER` was set.
                let joiner = context.cold.joiner.with_mut(|waker| unsafe { (*waker).take() });
                let is_last = !context.state.clear(WAKER).has(HANDLE);
                // SAFETY: C7.
                let vacant = if is_last { unsafe { Vacant::reclaim(context) } } else { None };
                Ended { joiner, vacant }
            }
        }
    }
}

/// # Safety
/// The caller owns the payload (C3 or C4), and it holds an `Outcome<T>`.
#[inline(always)]
unsafe fn take_outcome<T>(context: &Context) -> Outcome<T> {
    // SAFETY: C3 or C4, by the caller's promise.
    context.with_payload(|payload| unsafe { Payload::take(payload) })
}

/// The right to take a context's outcome. It has no destructor, so the context leaks unless
/// [`release`](Self::release) is called.
#[must_use]
pub(crate) struct Joiner<T> {
    context: &'static Context,
    outcome: PhantomData<T>,
}

// SAFETY: C4; the outcome is reached only by value.
unsafe impl<T: Send> Sync for Joiner<T> {}
impl<T> Unpin for Joiner<T> {}

impl<T> Joiner<T> {
    /// # Safety
    /// `HANDLE` was just set, and the context's outcome will be a `T` (C4).
    #[inline(always)]
    pub(crate) unsafe fn new(context: &'static Context) -> Joiner<T> {
        Joiner { context, outcome: PhantomData }
    }

    #[inline(always)]
    pub(crate) fn id(&self) -> ContextId {
        ContextId::of(self.context)
    }

    pub(crate) fn name(&self) -> Option<Arc<String>> {
        // SAFETY: C7; `HANDLE` is set.
        unsafe { self.context.name() }
    }

    #[inline(always)]
    pub(crate) fn is_finished(&self) -> bool {
        self.context.state.load().has(DONE)
    }

    /// Whether the work belongs to the process that this one was forked from.
    #[inline(always)]
    pub(crate) fn is_inherited(&self) -> bool {
        self.context.is_inherited()
    }

    /// Ready once the work has ended. Until then, stores `waker` in place of any earlier one.
    #[inline]
    pub(crate) fn poll_finished(&mut self, waker: &Waker) -> Poll<()> {
        if self.withdraw_waker().is_err() {
            return Poll::Ready(());
        }
        let (slot, waker) = (&self.context.cold.joiner, waker.clone());
        // SAFETY: C5; `WAKER` is clear.
        slot.with_mut(|slot| unsafe { slot.write(Some(waker)) });
        if self.context.state.toggle_unless_done(WAKER).is_ok() {
            return Awaited::Join.pending(self.context);
        }
        // SAFETY: C5; `WAKER` is still clear.
        drop(slot.with_mut(|slot| unsafe { (*slot).take() }));
        Poll::Ready(())
    }

    /// Takes back and drops the stored waker, if there is one. Fails, with the state, if the work
    /// has ended, because the waker then belongs to whoever ended it (C5).
    #[inline(always)]
    fn withdraw_waker(&mut self) -> Result<(), State> {
        let state = self.context.state.load();
        if state.has(DONE) {
            return Err(state);
        }
        if state.has(WAKER) {
            self.context.state.toggle_unless_done(WAKER)?;
            // SAFETY: C5; `WAKER` is now clear.
            drop(self.context.cold.joiner.with_mut(|slot| unsafe { (*slot).take() }));
        }
        Ok(())
    }

    /// Gives up the right to the outcome. Returns the outcome if the work has ended, and the vacant
    /// context if the caller is the one to reclaim it (C7).
    #[inline]
    pub(crate) fn release(mut self) -> (Option<Outcome<T>>, Option<Vacant>) {
        let context = self.context;
        let detached =
            self.withdraw_waker().and_then(|()| context.state.toggle_unless_done(HANDLE));
        let Err(done) = detached else { return (None, None) };
        if done.has(ABANDONED) {
            return (Some(Err(Failure::Cancelled)), None);
        }
        // SAFETY: C4.
        let outcome = unsafe { take_outcome(context) };
        let is_last = !done.has(WAKER) || !context.state.clear(HANDLE).has(WAKER);
        // SAFETY: C7.
        (Some(outcome), if is_last { unsafe { Vacant::reclaim(context) } } else { None })
    }

    /// Erases the outcome's type, so that the release can be done later, in a batch. Fails if `T`
    /// has a destructor, because the user could observe that it ran late.
    #[inline(always)]
    pub(crate) fn defer(self) -> Result<Detached, Joiner<T>> {
        unsafe fn release<T>(context: &'static Context) -> Released {
            // SAFETY: C4; this is the `Joiner` that `defer` took apart. Only a scope's outcome can
            // borrow, and that has a destructor.
            let (outcome, vacant) = unsafe { Joiner::<T>::new(context) }.release();
            match outcome {
                Some(Err(Failure::Panicked(payload))) => (vacant, Some(payload)),
                _ => (vacant, None),
            }
        }
        if mem::needs_drop::<T>() {
            return Err(self);
        }
        Ok(Detached { context: self.context, release: release::<T> })
    }
}

/// What releasing a [`Detached`] leaves to the caller: the context, if it became vacant, and the
/// payload of any panic, whose destructor is user code.
type Released = (Option<Vacant>, Option<Box<dyn Any + Send>>);

/// A type-erased [`Joiner`] whose handle has been dropped, and which has yet to be released.
pub(crate) struct Detached {
    context: &'static Context,
    release: unsafe fn(&'static Context) -> Released,
}

impl Detached {
    pub(crate) fn prefetch(&self) {
        prefetch_for_write(self.context);
    }

    #[inline]
    pub(crate) fn release(self) -> Released {
        // SAFETY: C4; `Joiner::defer` chose the function for this context's outcome type.
        unsafe { (self.release)(self.context) }
    }
}
