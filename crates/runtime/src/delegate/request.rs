//! A request, which is a type-erased closure that fits a cache line, and the reply through which a
//! blocked caller gets its result.
//!
//! # Rules
//! - **D1.** A request holds one closure, of the type that its `run` function expects, and is run
//!   at most once.
//! - **D2.** A caller whose request points to its reply, or whose closure borrows, neither returns
//!   nor unwinds until the reply is done. The server touches neither reply nor closure afterwards.

#![allow(unsafe_code)]

use std::mem::MaybeUninit;
use std::panic::{self, AssertUnwindSafe};
use std::task::Poll;
use std::thread;

use crate::context::Awaited;
use crate::ops::wait::BlockingScope;
use crate::ops::wake::ThreadWaker;
use crate::sys::atomics::atomic::AtomicBool;
use crate::sys::atomics::atomic::Ordering::{Acquire, Release};
use crate::sys::atomics::{MODELLED, UnsafeCell};

/// How long a caller spins for its reply: a few microseconds. A server that takes longer was
/// asleep, or is queued behind other work.
const POLLS_BEFORE_BLOCKING: usize = if MODELLED { 1 } else { 4096 };

type ClosureStorage = [MaybeUninit<usize>; 6];

/// A closure on its way to a server. With its ring slot's stamp, it fills one cache line. It has no
/// destructor, so a request that is never run leaks its closure.
pub(super) struct Request<T> {
    /// Runs the stored closure. Returns the caller's waker if the caller must be woken.
    run: unsafe fn(&ClosureStorage, &mut T) -> Option<ThreadWaker>,
    closure: ClosureStorage,
}

impl<T> Request<T> {
    /// Makes a request that has no reply. `closure` must not unwind.
    #[inline(always)]
    pub(super) fn new(closure: impl FnOnce(&mut T) + Send + 'static) -> Request<T> {
        // SAFETY: D2; nothing is borrowed.
        unsafe {
            Request::borrowing(move |value| {
                closure(value);
                None
            })
        }
    }

    /// # Safety
    /// The caller must follow D2, and the closure must be safe to send to another thread.
    #[inline(always)]
    unsafe fn borrowing<F: FnOnce(&mut T) -> Option<ThreadWaker>>(closure: F) -> Request<T> {
        unsafe fn run<T, F: FnOnce(&mut T) -> Option<ThreadWaker>>(
            storage: &ClosureStorage,
            value: &mut T,
        ) -> Option<ThreadWaker> {
            // SAFETY: D1.
            unsafe { storage.as_ptr().cast::<F>().read()(value) }
        }
        let mut storage = [MaybeUninit::uninit(); 6];
        // SAFETY: D1; the closure is stored inline if it fits and boxed if not, and `run` is
        // instantiated for the type that was stored.
        let run = unsafe {
            if size_of::<F>() <= size_of::<ClosureStorage>()
                && align_of::<F>() <= align_of::<ClosureStorage>()
            {
                storage.as_mut_ptr().cast::<F>().write(closure);
                run::<T, F>
            } else {
                storage.as_mut_ptr().cast::<Box<F>>().write(Box::new(closure));
                run::<T, Box<F>>
            }
        };
        Request { run, closure: storage }
    }

    #[inline(always)]
    pub(super) fn run(self, value: &mut T) -> Option<ThreadWaker> {
        // SAFETY: D1.
        unsafe { (self.run)(&self.closure, value) }
    }
}

/// The result of a call, on the caller's stack. The server fills it with one burst of plain stores,
/// because anything more would bounce the cache line while the caller spins on it. It is aligned to
/// two cache lines, because hardware fetches them in pairs.
#[repr(C, align(128))]
struct Reply<R> {
    is_done: AtomicBool,
    result: UnsafeCell<MaybeUninit<thread::Result<R>>>,
}

/// Aborts the process if dropped. If `submit` unwound after pushing a request, the request would
/// outlive what it borrows (D2).
struct AbortOnUnwind;

impl Drop for AbortOnUnwind {
    fn drop(&mut self) {
        std::process::abort();
    }
}

/// Passes `submit` a request that runs `f`, and blocks until the request has run. If `may_spin`
/// returns true, the caller spins for the reply before it blocks.
#[inline(always)]
pub(super) fn call<T, R: Send>(
    blocking: BlockingScope,
    may_spin: impl FnOnce(BlockingScope) -> bool,
    f: impl FnOnce(&mut T) -> R + Send,
    submit: impl Fn(Request<T>),
) -> R {
    let (caller, spins) = (blocking.thread_waker(), may_spin(blocking));
    let reply =
        Reply { is_done: AtomicBool::new(false), result: UnsafeCell::new(MaybeUninit::uninit()) };
    // `MaybeUninit` hides the closure's references from the compiler, which would otherwise assume
    // them valid throughout each server frame that is passed the closure. The caller may return,
    // and end those borrows, before those frames do.
    let (f, place, blocked) = (MaybeUninit::new(f), &raw const reply, (!spins).then_some(caller));
    let guard = AbortOnUnwind;
    // SAFETY: D2, by the wait below. The closure and its result are `Send`, and the closure is
    // taken out of its `MaybeUninit` once.
    submit(unsafe {
        Request::borrowing(move |value| {
            let result = panic::catch_unwind(AssertUnwindSafe(|| f.assume_init()(value)));
            (*place).result.with_mut(|slot| slot.write(MaybeUninit::new(result)));
            (*place).is_done.store(true, Release);
            blocked
        })
    });
    let is_done = || reply.is_done.load(Acquire);
    if !spins || !(0..POLLS_BEFORE_BLOCKING).any(|_| is_done()) {
        if spins {
            // The first request wakes nobody, so send a second, which runs after it and asks for
            // the wake-up.
            //
            // SAFETY: D2; this request borrows nothing.
            submit(unsafe { Request::borrowing(move |_| Some(caller)) });
        }
        Awaited::Delegate.note(place.addr());
        blocking.wait_until_ready(
            #[inline(always)]
            |_| if is_done() { Poll::Ready(()) } else { Awaited::Delegate.pending(place) },
        );
    }
    std::mem::forget(guard);
    // SAFETY: D2; the reply is done, so the result is initialised and the server has left it.
    let result = reply.result.with(|slot| unsafe { (*slot).assume_init_read() });
    result.unwrap_or_else(|payload| panic::resume_unwind(payload))
}
