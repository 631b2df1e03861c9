//! Keeps `tracing` spans with the thread that entered them.
//!
//! A subscriber keeps one stack of spans for each kernel thread. So a thread leaves its spans
//! before a switch, and enters them again after it, as an instrumented future does.

use tracing::Span;

use super::current;
use crate::stack;
use crate::unwind::contain;

/// Bounds the loop under a subscriber whose current span never changes.
const DEEPEST: usize = 1024;

/// For a fiber that is [guarded](stack::suspend_from_slow_path). Returns false for any other caller.
#[cold]
#[inline(never)]
pub(super) fn suspend_outside_spans(reason: u8) -> bool {
    if !stack::uses_slow_path() {
        return false;
    }
    let mut spans = Vec::new();
    call_subscriber(&mut || {
        while spans.len() < DEEPEST
            && let span = Span::current()
            && span.with_subscriber(|(id, subscriber)| subscriber.exit(id)).is_some()
        {
            spans.push(span);
        }
    });
    stack::suspend_from_slow_path(reason);
    if !spans.is_empty() {
        call_subscriber(&mut || {
            for span in spans.drain(..).rev() {
                span.with_subscriber(|(id, subscriber)| subscriber.enter(id));
            }
        });
    }
    true
}

/// The caller is in the middle of a wait, so the subscriber must neither block nor unwind (C8). It
/// is a call of its own, so that no address of a thread-local is kept across the switch.
#[inline(never)]
fn call_subscriber(calls: &mut dyn FnMut()) {
    current::as_task(|| contain(calls));
}
