//! A closure in a cache line, and the place where a blocked caller finds its result.
//!
//! # Rules
//! - **D1.** A request holds one closure, of the type that its function expects, and is run at most once.
//! - **D2.** A caller that lends a reply, or a closure that borrows, neither returns nor unwinds until the reply
//!   is done. The server touches neither afterwards.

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

/// A few microseconds. A server that takes longer was asleep, or is behind other work.
const POLLS_BEFORE_BLOCKING: usize = if MODELLED { 1 } else { 4096 };

type ClosureStorage = [MaybeUninit<usize>; 6];

/// With its stamp, it fills a line. It has no destructor: one that is not run is leaked.
pub(super) struct Request<T> {
    /// Returns the caller, if that is to be woken.
    run: unsafe fn(&ClosureStorage, &mut T) -> Option<ThreadWaker>,
    closure: ClosureStorage,
}

impl<T> Request<T> {
    /// `closure` must not unwind.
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
    /// D2, and the closure may be sent to another thread.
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
        // SAFETY: D1; whichever is written fits.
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

/// The server fills it with one burst of plain stores. Anything more would pass the line to and fro
/// while the caller spins on it. It has two lines, because hardware fetches them in pairs.
#[repr(C, align(128))]
struct Reply<R> {
    is_done: AtomicBool,
    result: UnsafeCell<MaybeUninit<thread::Result<R>>>,
}

/// If `submit` unwound after its push, the request would outlive what it borrows.
struct AbortOnUnwind;

impl Drop for AbortOnUnwind {
    fn drop(&mut self) {
        std::process::abort();
    }
}

/// Hands `submit` a request that runs `f`, and blocks until it has. If it `may_spin`, it polls
/// first.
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
    // The closure is kept as plain bytes, because its borrows may end before the frames that pass
    // it do.
    let (f, place, blocked) = (MaybeUninit::new(f), &raw const reply, (!spins).then_some(caller));
    let guard = AbortOnUnwind;
    // SAFETY: D2, by the wait below; the closure and its result are `Send`, and it is taken once.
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
            // SAFETY: D2; it borrows nothing. It runs after the first, and asks for the wake-up.
            submit(unsafe { Request::borrowing(move |_| Some(caller)) });
        }
        Awaited::Delegate.note(place.addr());
        blocking.wait_until_ready(
            #[inline(always)]
            |_| if is_done() { Poll::Ready(()) } else { Awaited::Delegate.pending(place) },
        );
    }
    std::mem::forget(guard);
    // SAFETY: D2; it is done.
    let result = reply.result.with(|slot| unsafe { (*slot).assume_init_read() });
    result.unwrap_or_else(|payload| panic::resume_unwind(payload))
}
