//! Shows a thread's `tracing` span to dumps, and keeps it with the light thread that entered it.
//!
//! A subscriber keeps its stack of entered spans in a thread-local, which nobody else can read. So a thread publishes
//! the span that it starts in, and the one that it waits in.
//!
//! All the light threads on a worker share that stack. So each exits its spans before it suspends, and enters them again when it
//! resumes, as an instrumented future does around each poll.

use scopeguard::guard;
use tracing::Span;
use tracing::level_filters::LevelFilter;

use super::{ContextId, annex, current};
use crate::stack;
use crate::sys::{donor, hooks};
use crate::unwind::contain;

/// The most spans to exit. Without a limit, the loop would never end under a subscriber whose
/// current span does not change on exit.
const DEEPEST: usize = 1024;

/// Whether there is a subscriber.
#[inline(always)]
pub(crate) fn may_have_spans() -> bool {
    LevelFilter::current() != LevelFilter::OFF
}

/// Shows a span as the caller's, until it is dropped. It holds the one that was shown before.
struct Published(ContextId, Option<Span>);

impl Published {
    fn new(span: Span) -> Published {
        let thread = current::get().id();
        Published(thread, annex::with(thread, |it| it.span.replace(span)))
    }
}

impl Drop for Published {
    fn drop(&mut self) {
        annex::with(self.0, |it| std::mem::swap(&mut it.span, &mut self.1));
    }
}

/// Runs `body` in `span`, where dumps and stall reports can see that.
pub(crate) fn in_span<R>(span: Span, body: impl FnOnce() -> R) -> R {
    let _published = (!span.is_disabled()).then(|| Published::new(span.clone()));
    span.in_scope(body)
}

/// Runs `wait` with the caller's span published, unless that may be a neighbour's.
#[cold]
#[inline(never)]
pub(super) fn publish_during(wait: impl FnOnce()) {
    let mut published = None;
    if donor::is_borrower() || stack::uses_slow_path() {
        call_subscriber(&mut || {
            published = Some(Span::current()).filter(|it| !it.is_disabled()).map(Published::new)
        });
    }
    wait();
    if published.is_some() {
        call_subscriber(&mut || published = None);
    }
}

/// Exits the caller's spans, suspends, and enters them again. The caller's fiber
/// [uses the slow path](stack::uses_slow_path), as all light ones do in a runtime that carries spans or has
/// [`hooks`].
pub(super) fn suspend_outside_spans(reason: u8) {
    outside_spans(|| match hooks::installed() {
        Some(hooks) => (hooks.around_switch)(&mut || stack::suspend_from_slow_path(reason)),
        None => stack::suspend_from_slow_path(reason),
    });
}

pub(crate) fn outside_spans<R>(body: impl FnOnce() -> R) -> R {
    let mut exited = guard(Vec::<Span>::new(), |mut exited| {
        if !exited.is_empty() {
            call_subscriber(&mut || {
                for span in exited.drain(..).rev() {
                    span.with_subscriber(|(id, subscriber)| subscriber.enter(id));
                }
            });
        }
    });
    call_subscriber(&mut || {
        while exited.len() < DEEPEST
            && let span = Span::current()
            && span.with_subscriber(|(id, subscriber)| subscriber.exit(id)).is_some()
        {
            exited.push(span);
        }
    });
    body()
}

/// Runs `calls` so that the subscriber can neither block nor unwind, because the thread is in the
/// middle of a wait (C8). It is never inlined, so that the compiler cannot keep the address of a
/// thread-local across the switch.
#[inline(never)]
fn call_subscriber(calls: &mut dyn FnMut()) {
    current::as_task(|| contain(calls));
}
