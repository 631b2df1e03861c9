//! Keeps `tracing` spans with the light thread that entered them.
//!
//! A subscriber keeps one stack of entered spans for each kernel thread, which all the light threads on a
//! worker share. So a thread exits its spans before it suspends, and enters them again when it
//! resumes, as an instrumented future does around each poll.

use tracing::Span;

use super::current;
use crate::stack;
use crate::sys::hooks;
use crate::unwind::contain;

/// The most spans to exit. Without a limit, the loop would never end under a subscriber whose
/// current span does not change on exit.
const DEEPEST: usize = 1024;

/// Exits the caller's spans, suspends, and enters them again. The caller's fiber
/// [uses the slow path](stack::uses_slow_path), as all light ones do in a runtime that carries spans or has
/// [`hooks`].
pub(super) fn suspend_outside_spans(reason: u8) {
    let mut spans = Vec::new();
    call_subscriber(&mut || {
        while spans.len() < DEEPEST
            && let span = Span::current()
            && span.with_subscriber(|(id, subscriber)| subscriber.exit(id)).is_some()
        {
            spans.push(span);
        }
    });
    match hooks::installed() {
        Some(hooks) => (hooks.around_switch)(&mut || stack::suspend_from_slow_path(reason)),
        None => stack::suspend_from_slow_path(reason),
    }
    if !spans.is_empty() {
        call_subscriber(&mut || {
            for span in spans.drain(..).rev() {
                span.with_subscriber(|(id, subscriber)| subscriber.enter(id));
            }
        });
    }
}

/// Runs `calls` so that the subscriber can neither block nor unwind, because the thread is in the
/// middle of a wait (C8). It is never inlined, so that the compiler cannot keep the address of a
/// thread-local across the switch.
#[inline(never)]
fn call_subscriber(calls: &mut dyn FnMut()) {
    current::as_task(|| contain(calls));
}
