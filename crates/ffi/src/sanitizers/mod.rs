//! Tells the program's sanitizer, if it has one, what it cannot see: this library is not instrumented.
//! Without a sanitizer, each call here is one test of a constant.

mod address;
mod ordering;
mod thread;

use arachne::internal::{Hooks, RawThread, current_stack};
pub(crate) use ordering::{Event, acquire, has_thread_sanitizer, release};
pub(crate) use thread::{acquire_all, as_library, as_program};

#[inline(always)]
fn is_any_linked() -> bool {
    has_thread_sanitizer() | address::is_linked()
}

/// Call it before the runtime is built.
pub(crate) fn install_hooks() {
    if is_any_linked() {
        Hooks { on_kernel_thread: thread::ignore_until_exit, around_switch }.install();
    }
}

/// Runs the body of an Arachne thread.
#[inline(always)]
pub(crate) fn run_thread<T>(body: impl FnOnce() -> T) -> T {
    let stack = is_any_linked().then(begin_thread);
    let result = body();
    if let Some(stack) = stack {
        end_thread(stack);
    }
    result
}

#[cold]
fn begin_thread() -> (usize, address::Roots) {
    let stack = current_stack().expect("a thread runs on a fiber");
    let roots = address::begin(stack.clone());
    thread::begin();
    // The stack's last thread may have run on another worker.
    acquire(stack.start);
    acquire(Event::Start.of(RawThread::current()));
    (stack.start, roots)
}

#[cold]
fn end_thread((stack, roots): (usize, address::Roots)) {
    release(Event::End.of(RawThread::current()));
    release(stack);
    thread::end();
    address::end(roots);
}

fn around_switch(switch: &mut dyn FnMut()) {
    let (for_address, for_thread) = (address::suspend(), thread::suspend());
    switch();
    if let Some(fiber) = for_thread {
        thread::resume(fiber);
    }
    if let Some(stack) = for_address {
        address::resume(stack);
    }
}

/// Runs `submit`, which has another thread [serve](serve) some work, and perhaps waits for that.
#[inline(always)]
pub(crate) fn request<T>(key: usize, submit: impl FnOnce() -> T) -> T {
    release(key);
    (submit(), acquire(key)).0
}

/// Runs `work` after each earlier [`request`] and piece of work that has this `key`, and before later ones.
#[inline(always)]
pub(crate) fn between<T>(key: usize, work: impl FnOnce() -> T) -> T {
    acquire(key);
    (work(), release(key)).0
}

/// As [`between`], for a function of the program.
#[inline(always)]
pub(crate) fn serve<T>(key: usize, call: impl FnOnce() -> T) -> T {
    between(key, || as_program(call))
}
