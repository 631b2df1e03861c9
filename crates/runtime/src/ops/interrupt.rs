//! Ending a thread's waits early, because it has been cancelled or its deadline has passed.
//!
//! Both unwind the thread, with a payload that says which. A wait checks for them only when it is
//! about to block, after its last poll, so whatever it has been given is returned and not lost.
//!
//! A thread that holds a guard is not unwound. Its I/O fails instead, and it is then *cut short*.

use std::any::Any;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;
use std::{io, thread};

use scopeguard::defer;

use super::{ambient, budget, timer_clock, wake};
use crate::context::current::{self, Current};
use crate::context::{ContextId, Controls, Holder};
use crate::error::{Elapsed, Error};
use crate::sys::atomics::MODELLED;
use crate::sys::clock::{NEVER, Nanos, RETRY_PERIOD};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Interrupt {
    Cancelled,
    Elapsed,
}

impl Interrupt {
    /// The interrupt that has come for the caller, whether or not it can be unwound.
    pub(crate) fn due(current: Current) -> Option<Interrupt> {
        let Controls { deadline, is_shielded, .. } = current.controls();
        if current.is_cancelled() && !is_shielded {
            return Some(Interrupt::Cancelled);
        }
        (deadline != NEVER && timer_clock::now() >= deadline).then_some(Interrupt::Elapsed)
    }

    /// Counts it in the metrics.
    pub(crate) fn count(self) {
        if let Some(scheduler) = ambient::scheduler() {
            let is_cancelled = self == Interrupt::Cancelled;
            if is_cancelled { &scheduler.cancellations } else { &scheduler.expired_deadlines }
                .fetch_add(1, Relaxed);
        }
    }

    /// Unwinds, without the panic hook. Under `panic = "abort"` it returns.
    #[cold]
    pub(crate) fn raise(self) {
        if cfg!(panic = "unwind") {
            self.count();
            panic::resume_unwind(match self {
                Interrupt::Cancelled => Box::new(Error::Cancelled),
                Interrupt::Elapsed => Box::new(Elapsed(())),
            })
        }
    }

    /// The interrupt that unwinds with this payload, if it is not a panic's.
    pub(crate) fn of(payload: &(dyn Any + Send)) -> Option<Interrupt> {
        match payload.downcast_ref() {
            Some(Error::Cancelled) => Some(Interrupt::Cancelled),
            _ => payload.is::<Elapsed>().then_some(Interrupt::Elapsed),
        }
    }
}

/// Whether the call that made this is known not to be in a destructor that unwinding is running. To
/// unwind from there would abort the process.
///
/// std counts panics for each kernel thread, so `panicking` may be true only because of a neighbour.
/// But if it has ever been false during a call, that call is safe for as long as it lasts.
#[derive(Clone, Copy, Default)]
pub(crate) struct MayUnwind(bool);

impl MayUnwind {
    /// For a call that is about to unwind in any case.
    pub(crate) const ANYWAY: MayUnwind = MayUnwind(true);

    #[inline]
    pub(crate) fn now() -> MayUnwind {
        MayUnwind(!thread::panicking())
    }

    #[inline]
    pub(crate) fn update(&mut self) {
        self.0 |= !thread::panicking();
    }

    /// Unwinds the caller if it is due to be.
    #[inline]
    pub(crate) fn check(self, current: Current) {
        #[cold]
        #[inline(never)]
        fn check_slowly(may_unwind: MayUnwind) {
            if let Err(interrupt) = may_unwind.next_check(current::get()) {
                interrupt.raise();
            }
        }
        if current.may_be_interrupted() {
            check_slowly(self);
        }
    }

    /// Call it with the payload that a borrower was unwound with. A borrower is interrupted when its
    /// lender is, perhaps as cancelled for a deadline, and the lender's own interrupt takes its place.
    #[cold]
    pub(crate) fn check_after(self, payload: &(dyn Any + Send)) {
        if Interrupt::of(payload).is_some() {
            self.check(current::get());
        }
    }

    /// The time by which a wait must look again, or else why it must end now.
    pub(crate) fn next_check(self, current: Current) -> Result<Nanos, Interrupt> {
        match Interrupt::due(current) {
            None => Ok(current.controls().deadline),
            Some(_) if current.holds_guards(true) => Ok(NEVER),
            Some(due) if self.0 || !thread::panicking() => Err(due),
            Some(_) => Ok(timer_clock::now() + RETRY_PERIOD),
        }
    }
}

/// Counts a guard as its taker's, until this is dropped.
pub(crate) struct CriticalSection(Option<ContextId>);

impl CriticalSection {
    /// For a guard that does not count.
    pub(crate) const NONE: CriticalSection = CriticalSection(None);

    #[inline(always)]
    pub(crate) fn begin(holder: &Holder) -> CriticalSection {
        if MODELLED {
            return CriticalSection::NONE;
        }
        let current = current::get();
        holder.set(Some(current.id()));
        CriticalSection(current.count_guard())
    }
}

impl Drop for CriticalSection {
    #[inline(always)]
    fn drop(&mut self) {
        if let Some(woken) = self.0.and_then(ContextId::uncount_guard) {
            wake::schedule(Some(woken));
        }
    }
}

/// Makes a call that waits for the world outside, and so may never finish. If the caller's guards keep an interrupt from unwinding it,
/// the call alone is unwound, and fails.
#[inline(always)]
pub(crate) fn io_call<T>(current: Current, call: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    #[cold]
    fn fail(payload: Box<dyn Any + Send>) -> io::Error {
        if Interrupt::of(&*payload).is_none() || !current::get().holds_guards(true) {
            panic::resume_unwind(payload);
        }
        cut_short(current::get());
        io::Error::from_raw_os_error(libc::ECANCELED)
    }
    panic::catch_unwind(AssertUnwindSafe(|| current.without_guards(call)))
        .unwrap_or_else(|payload| Err(fail(payload)))
}

/// Records that an interrupt has made a call of the caller's fail, or of a thread that worked for it.
#[cold]
pub(crate) fn cut_short(current: Current) {
    if Interrupt::due(current).is_some() {
        current.edit_controls(|it| it.is_cut_short = true);
    }
}

/// Unwinds the caller if it has been cancelled, or its deadline has passed.
#[inline]
pub(crate) fn check() {
    MayUnwind::default().check(current::get());
}

pub(crate) fn cancel(thread: ContextId) {
    wake::schedule(thread.cancel());
    thread.take_cancel_wakers().into_iter().for_each(Waker::wake);
}

/// Cancels a thread for a runtime that is shutting down.
pub(crate) fn cancel_for_shutdown(thread: ContextId) {
    if !thread.is_cancelled() && !thread.ends_with_lender() {
        cancel(thread);
    }
}

/// Runs `body` with this deadline and shield, and then restores the caller's.
pub(super) fn limited<R>(deadline: Nanos, is_shielded: bool, body: impl FnOnce() -> R) -> R {
    let outer = current::get().controls();
    let set = |limits| current::get().edit_controls(|it| (it.deadline, it.is_shielded) = limits);
    defer!(set((outer.deadline, outer.is_shielded)));
    set((deadline, is_shielded));
    body()
}

pub(crate) fn shield<R>(body: impl FnOnce() -> R) -> R {
    limited(NEVER, true, body)
}

pub(crate) fn with_deadline<R>(deadline: Nanos, body: impl FnOnce() -> R) -> Result<R, Elapsed> {
    let outer = current::get().controls();
    if outer.deadline < deadline {
        // The outer deadline comes first, and its unwinding must not stop here.
        return Ok(body());
    }
    current::get().edit_controls(|it| it.is_cut_short = false);
    budget::renew_off_runner();
    let ended =
        panic::catch_unwind(AssertUnwindSafe(|| limited(deadline, outer.is_shielded, body)));
    let (current, has_passed) = (current::get(), || timer_clock::now() >= deadline);
    let is_cut_short = current.controls().is_cut_short;
    current.edit_controls(|it| it.is_cut_short = outer.is_cut_short);
    if is_cut_short {
        cut_short(current);
    }
    match ended {
        Ok(_) if is_cut_short && has_passed() => Err(Elapsed(())),
        Ok(value) => Ok(value),
        Err(payload) if Interrupt::of(&*payload) == Some(Interrupt::Elapsed) && has_passed() => {
            Err(Elapsed(()))
        }
        Err(payload) => panic::resume_unwind(payload),
    }
}
