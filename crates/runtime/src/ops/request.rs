//! What a request passes on to its parts: its `tracing` span, `task_local!` values, priority and deadline.
//!
//! A part is work that its caller waits for. It gets all four. A thread is given its priority by every spawn, and its deadline by
//! [`inheritance`], and [`Request`] has the rest.

use std::thread;

use tracing::Span;

use super::interrupt;
use super::scoped::{self, Bindings};
use crate::context::current::{self, Current};
use crate::context::{self, ContextId, Inherited, SchedFlags};
use crate::sys::clock::{NEVER, Nanos};

/// What threads that borrow from the caller inherit. Whatever cannot interrupt the caller, in a shield, a critical section
/// or a destructor, must not interrupt them.
#[inline]
pub(crate) fn inheritance(current: Current) -> Inherited {
    #[cold]
    #[inline(never)]
    fn of(current: Current) -> Inherited {
        let (controls, is_held) =
            (current.controls(), thread::panicking() || current.holds_guards(false));
        Inherited {
            deadline: Some(controls.deadline).filter(|&it| it != NEVER && !is_held),
            ends_with_lender: controls.is_shielded || is_held || current.id().ends_with_lender(),
        }
    }
    if current.may_be_interrupted() || current.may_hold_guards() {
        of(current)
    } else {
        Inherited::default()
    }
}

/// A caller's span and values.
pub(crate) struct Request {
    caller: ContextId,
    span: Span,
    values: Bindings,
}

impl Request {
    /// `None` if the caller has neither.
    #[inline(always)]
    pub(crate) fn of(caller: Current) -> Option<Box<Request>> {
        #[inline(never)]
        fn read(caller: ContextId) -> Option<Box<Request>> {
            let (span, values) = (Span::current(), scoped::all());
            (!span.is_disabled() || !values.is_empty())
                .then(|| Box::new(Request { caller, span, values }))
        }
        (scoped::may_have_values(caller) || context::may_have_spans()).then(|| read(caller.id()))?
    }

    fn enter<T>(self, part: impl FnOnce() -> T) -> T {
        let Request { span, values, .. } = self;
        context::in_span(
            span,
            || if values.is_empty() { part() } else { scoped::bind(values, part) },
        )
    }

    /// Wraps the closure of a thread, or one that the caller may run in place.
    pub(crate) fn carry<T, F: FnOnce() -> T>(
        self: Box<Self>,
        part: F,
    ) -> impl FnOnce() -> T + use<T, F> {
        move || if current::get().id() == self.caller { part() } else { self.enter(part) }
    }
}

/// As [`Request::carry`], for work that is slow to start in any case.
pub(crate) fn carry<T, F: FnOnce() -> T>(part: F) -> impl FnOnce() -> T + use<T, F> {
    let request = Request::of(current::get());
    move || match request {
        Some(request) => request.enter(part),
        None => part(),
    }
}

/// False means that the caller has none of the four.
#[inline(always)]
fn may_be_in_one(caller: Current) -> bool {
    caller.may_have_locals() || current::priority() != SchedFlags::NONE || context::may_have_spans()
}

/// All four, for a closure that a delegate's server runs, and that so has no thread of its own.
pub(crate) struct Delegated {
    request: Option<Box<Request>>,
    priority: SchedFlags,
    deadline: Option<Nanos>,
}

impl Delegated {
    #[inline(always)]
    pub(crate) fn of(caller: Current) -> Option<Delegated> {
        may_be_in_one(caller).then(|| Delegated {
            request: Request::of(caller),
            priority: current::priority(),
            deadline: inheritance(caller).deadline,
        })
    }

    pub(crate) fn enter<T>(self, part: impl FnOnce() -> T) -> T {
        let part = || match self.deadline {
            Some(deadline) => interrupt::limited(deadline, true, part),
            None => part(),
        };
        current::as_task(|| {
            current::set_priority(self.priority);
            match self.request {
                Some(request) => request.enter(part),
                None => part(),
            }
        })
    }
}

/// Runs `body`, which may belong to other requests, as a task that has none of the caller's.
#[inline(always)]
pub(crate) fn leave<R>(body: impl FnOnce() -> R) -> R {
    #[inline(never)]
    fn hide<R>(body: impl FnOnce() -> R) -> R {
        current::set_priority(SchedFlags::NONE);
        let body = || {
            if current::get().controls().deadline == NEVER {
                body()
            } else {
                interrupt::shield(body)
            }
        };
        scoped::hide(
            || if context::may_have_spans() { context::outside_spans(body) } else { body() },
        )
    }
    current::as_task(|| if may_be_in_one(current::get()) { hide(body) } else { body() })
}
