//! Running two closures, in parallel if a core is free.

#![allow(unsafe_code)]

mod link;

use std::cell::UnsafeCell;
use std::mem::{ManuallyDrop, MaybeUninit};
use std::panic::{self, AssertUnwindSafe};
use std::ptr::NonNull;
use std::thread;

use link::Link;

use super::scope::run_on;
use crate::context::current::{self, Parent};
use crate::context::{self, Inherited, MayShare, Origin, Runnable, ThreadKind, ThreadOptions};
use crate::ops::interrupt::{self, Interrupt, MayUnwind};
use crate::ops::request::{self, Request};
use crate::ops::wait::BlockingScope;
use crate::ops::{ambient, nesting, spawn};
use crate::queue::Fork;
use crate::sys::clock::Nanos;
use crate::sys::donor;
use crate::unwind::contain;

/// Runs `a` and `b`, in parallel if another core is free, and returns both results. They may borrow,
/// and either may block, even on the other.
///
/// The caller runs `a`, and then `b` too, for a few nanoseconds more than two calls. `b` becomes a
/// thread only if another worker steals it, or if `a` blocks or yields. It then has the caller's
/// kind and stack size, is [part of its request](crate#parts-of-a-request), is cancelled with the
/// caller, and has its own [`local!`](crate::local) values.
///
/// ```
/// fn sum(numbers: &[u64]) -> u64 {
///     if numbers.len() <= 100 {
///         return numbers.iter().sum();
///     }
///     let (left, right) = numbers.split_at(numbers.len() / 2);
///     let (left, right) = arachne::join(|| sum(left), || sum(right));
///     left + right
/// }
/// assert_eq!(arachne::run(|| sum(&[2; 10_000])), 20_000);
/// ```
///
/// # Panics
/// Inside a task, or outside a runtime. If either closure panics, the other still runs to its end, and
/// the panic then propagates. If both do, it is that of `a`.
#[inline]
#[track_caller]
pub fn join<A, B, RA, RB>(a: A, b: B) -> (RA, RB)
where
    A: FnOnce() -> RA + Send,
    B: FnOnce() -> RB + Send,
    RA: Send,
    RB: Send,
{
    let blocking = BlockingScope::enter_without_budget("join", Some("the futures crate's `join!`"));
    if blocking.current().is_kernel_thread() {
        return join_from_outside(a, b);
    } else if let Some(request) = Request::of(blocking.current()) {
        return join_in_request(request, blocking, Origin::caller(), a, b);
    }
    join_in_thread(blocking, Origin::caller(), a, b)
}

#[inline(never)]
fn join_in_request<RA, RB: Send>(
    request: Box<Request>,
    blocking: BlockingScope,
    origin: Origin,
    a: impl FnOnce() -> RA,
    b: impl FnOnce() -> RB + Send,
) -> (RA, RB) {
    join_in_thread(blocking, origin, a, request.carry(b))
}

#[cold]
#[inline(never)]
#[track_caller]
fn join_from_outside<RA: Send, RB: Send>(
    a: impl FnOnce() -> RA + Send,
    b: impl FnOnce() -> RB + Send,
) -> (RA, RB) {
    let Some(scheduler) = ambient::scheduler() else { spawn::no_runtime() };
    run_on(&scheduler, || join(a, b))
}

#[inline(always)]
fn join_in_thread<RA, B: FnOnce() -> RB + Send, RB: Send>(
    blocking: BlockingScope,
    origin: Origin,
    a: impl FnOnce() -> RA,
    b: B,
) -> (RA, RB) {
    let half = Half {
        fork: Fork { into_thread: Half::<B, RB>::into_thread },
        parent: blocking.current().as_parent(),
        deadline: request::inheritance(blocking.current()).deadline,
        is_independent: donor::is_borrower(),
        origin,
        link: Link::new(),
        closure: UnsafeCell::new(ManuallyDrop::new(b)),
        result: UnsafeCell::new(MaybeUninit::uninit()),
    };
    // SAFETY: H3; `a` cannot unwind past this frame, which then takes the half back or waits for it.
    let offer = unsafe { nesting::offer(NonNull::from(&half).cast()) };
    let first = panic::catch_unwind(AssertUnwindSafe(a));
    let is_taken_back = offer.reclaim();
    match first {
        // SAFETY: H3; the half is the caller's again.
        Ok(first) if is_taken_back => (first, unsafe { half.take_closure() }()),
        // SAFETY: H3, as `is_taken_back` says.
        first => unsafe { half.finish(blocking, first, is_taken_back) },
    }
}

/// The second closure, on the caller's stack.
#[repr(C)]
struct Half<B, R> {
    fork: Fork,
    parent: Parent,
    deadline: Option<Nanos>,
    is_independent: bool,
    origin: Origin,
    link: Link,
    closure: UnsafeCell<ManuallyDrop<B>>,
    /// Written by the half's thread, before it tells the link that it has run. The flag says that it was cut short.
    result: UnsafeCell<MaybeUninit<(thread::Result<R>, bool)>>,
}

impl<B: FnOnce() -> R + Send, R: Send> Half<B, R> {
    /// # Safety
    /// H3: the caller owns the half, and calls this once.
    #[inline(always)]
    unsafe fn take_closure(&self) -> B {
        // SAFETY: H3, by the caller's promise.
        unsafe { ManuallyDrop::take(&mut *self.closure.get()) }
    }

    /// # Safety
    /// H3: `fork` is in a half of this type, which the caller owns.
    unsafe fn into_thread(fork: NonNull<Fork>) -> Runnable {
        let stolen = Stolen { half: fork.cast::<Self>(), has_run: false };
        // SAFETY: H3; the parent waits until `stolen` is dropped. So it is in use (C6), and is the
        // lender of C8. C11: if it is light, it might have run the half itself.
        let (runnable, joiner) = unsafe {
            let &Half { parent, deadline, is_independent, origin, .. } = stolen.half.as_ref();
            let stack_size = parent.stack_size();
            let inherited = Inherited { deadline, ends_with_lender: true };
            let kind = (!is_independent).then(|| ThreadKind::Light(MayShare::promise()));
            let options = ThreadOptions { stack_size, inherited, kind, ..Default::default() };
            let run = move || stolen.run();
            let made = context::take_vacant().borrowing_thread(parent.flags(), options, run);
            origin.label(&made.0);
            made
        };
        let _ = joiner.release();
        runnable
    }

    /// Every way for a join to end but the usual one.
    ///
    /// # Safety
    /// H3: the caller is the half's parent, and owns it if `is_taken_back`.
    #[inline(never)]
    unsafe fn finish<RA>(
        &self,
        blocking: BlockingScope,
        first: thread::Result<RA>,
        is_taken_back: bool,
    ) -> (RA, R) {
        let is_interrupted = first.as_ref().is_err_and(|it| Interrupt::of(&**it).is_some());
        // Shutdown drops a thread that has not started, and the half is then the parent's again.
        let has_run = !is_taken_back && self.link.wait(blocking, is_interrupted);
        // SAFETY: H3; either the thread has left a result and gone, or nobody has taken the closure.
        let second = unsafe {
            match has_run {
                true => {
                    let (result, is_cut_short) = (*self.result.get()).assume_init_read();
                    if is_cut_short {
                        interrupt::cut_short(blocking.current());
                    }
                    Some(result)
                }
                false if is_interrupted => {
                    interrupt::shield(|| contain(|| drop(self.take_closure())));
                    None
                }
                false => Some(panic::catch_unwind(AssertUnwindSafe(self.take_closure()))),
            }
        };
        match (first, second) {
            (Ok(first), Some(Ok(second))) => (first, second),
            (Err(_), Some(Err(payload)))
                if is_interrupted && Interrupt::of(&*payload).is_none() =>
            {
                panic::resume_unwind(payload)
            }
            (Err(payload), _) => panic::resume_unwind(payload),
            (Ok(_), second) => {
                let payload = second.and_then(Result::err).expect("it has run, and failed");
                MayUnwind::ANYWAY.check_after(&*payload);
                panic::resume_unwind(payload)
            }
        }
    }
}

/// The ownership of a half, away from its parent. Dropping it lets the parent go on.
struct Stolen<B, R> {
    half: NonNull<Half<B, R>>,
    has_run: bool,
}

// SAFETY: H3; it owns a closure and a result that are both `Send`.
unsafe impl<B: Send, R: Send> Send for Stolen<B, R> {}

impl<B: FnOnce() -> R + Send, R: Send> Stolen<B, R> {
    fn run(mut self) {
        // SAFETY: H3; the half is this value's until it is dropped.
        unsafe {
            let half = self.half.as_ref();
            half.link.announce(current::get().id());
            let result = panic::catch_unwind(AssertUnwindSafe(half.take_closure()));
            (*half.result.get()).write((result, current::get().controls().is_cut_short));
        }
        self.has_run = true;
    }
}

impl<B, R> Drop for Stolen<B, R> {
    fn drop(&mut self) {
        let half = self.half.as_ptr();
        // SAFETY: H3; the parent waits for this call.
        unsafe { Link::release(&raw const (*half).link, (*half).parent.id(), self.has_run) };
    }
}
