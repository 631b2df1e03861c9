//! Ending a thread's waits early, because it has been cancelled or its deadline has passed.
//!
//! Both unwind the thread, with a payload that says which. A wait checks for them only when it is
//! about to block, after its last poll, so whatever it has been given is returned and not lost.

use std::any::Any;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::Ordering::Relaxed;
use std::thread;

use super::{ambient, timer_clock, wake};
use crate::context::current::{self, Current};
use crate::context::{ContextId, Controls, Inherited};
use crate::error::{Elapsed, Error};
use crate::sys::clock::{NEVER, Nanos, RETRY_PERIOD};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Interrupt {
    Cancelled,
    Elapsed,
}

impl Interrupt {
    /// Unwinds, without the panic hook. Under `panic = "abort"` it returns.
    #[cold]
    pub(crate) fn raise(self) {
        if cfg!(panic = "unwind") {
            if let Some(scheduler) = ambient::scheduler() {
                let is_cancelled = self == Interrupt::Cancelled;
                if is_cancelled { &scheduler.cancellations } else { &scheduler.expired_deadlines }
                    .fetch_add(1, Relaxed);
            }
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
        let Controls { deadline, is_shielded, .. } = current.controls();
        let due = if current.is_cancelled() && !is_shielded {
            Interrupt::Cancelled
        } else if deadline != NEVER && timer_clock::now() >= deadline {
            Interrupt::Elapsed
        } else {
            return Ok(deadline);
        };
        if self.0 || !thread::panicking() {
            Err(due)
        } else {
            Ok(timer_clock::now() + RETRY_PERIOD)
        }
    }
}

/// Unwinds the caller if it has been cancelled, or its deadline has passed.
#[inline]
pub(crate) fn check() {
    MayUnwind::default().check(current::get());
}

pub(crate) fn cancel(thread: ContextId) {
    wake::schedule(thread.cancel());
}

/// Cancels a thread for a runtime that is shutting down.
pub(crate) fn cancel_for_shutdown(thread: ContextId) {
    if !thread.is_cancelled() && !thread.ends_with_lender() {
        cancel(thread);
    }
}

/// What threads that borrow from the caller inherit. Whatever cannot interrupt the caller, in a shield
/// or a destructor, must not interrupt them.
#[inline]
pub(crate) fn inheritance(current: Current) -> Inherited {
    #[cold]
    #[inline(never)]
    fn of(current: Current) -> Inherited {
        let (controls, is_unwinding) = (current.controls(), thread::panicking());
        Inherited {
            deadline: Some(controls.deadline).filter(|&it| it != NEVER && !is_unwinding),
            ends_with_lender: controls.is_shielded
                || is_unwinding
                || current.id().ends_with_lender(),
        }
    }
    if current.may_be_interrupted() { of(current) } else { Inherited::default() }
}

/// Runs `body` with this deadline and shield, and then restores the caller's.
fn limited<R>(deadline: Nanos, is_shielded: bool, body: impl FnOnce() -> R) -> R {
    struct Restore(Nanos, bool);
    impl Drop for Restore {
        fn drop(&mut self) {
            current::get().edit_controls(|it| (it.deadline, it.is_shielded) = (self.0, self.1));
        }
    }
    let outer = current::get().controls();
    let _restore = Restore(outer.deadline, outer.is_shielded);
    current::get().edit_controls(|it| (it.deadline, it.is_shielded) = (deadline, is_shielded));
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
    let run = AssertUnwindSafe(|| limited(deadline, outer.is_shielded, body));
    panic::catch_unwind(run).map_err(|payload| match Interrupt::of(&*payload) {
        Some(Interrupt::Elapsed) if timer_clock::now() >= deadline => Elapsed(()),
        _ => panic::resume_unwind(payload),
    })
}
