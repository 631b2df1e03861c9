//! A closure or a future with its type erased, and the code that runs it to an outcome.

use std::any::Any;
use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::panic::{self, AssertUnwindSafe};
use std::pin::Pin;
use std::ptr;
use std::task::{self, Poll};

use super::Context;
use super::join::{Ending, finish};
use crate::sys::preemptible;
use crate::unwind::{contain, explain};

pub(crate) type Outcome<T> = Result<T, Failure>;

pub(crate) enum Failure {
    /// The payload of its panic, or else the [`Error`](crate::Error) that kept it from running.
    Panicked(Box<dyn Any + Send>),
    Cancelled,
}

/// An entry point and its argument. A copy of a job carries no right to run it: only the
/// [`Runnable`](super::Runnable) does.
#[repr(C)]
pub(crate) struct Job {
    pub(super) entry: &'static Entry,
    pub(super) payload: Payload,
}

/// The vtable for one type of closure or future. The caller of each function needs the rights of
/// C3, over a context whose payload holds that type.
pub(super) struct Entry {
    /// Runs a thread. It has the signature that a fiber calls: it takes the context and the
    /// payload, and returns an [`Ending`]. The payload is a separate argument because it may be the
    /// copy in a lane's slot.
    pub(super) run: unsafe fn(*const (), *const ()) -> u8,
    /// Polls a task.
    pub(super) poll: unsafe fn(&'static Context, &mut task::Context<'_>) -> Poll<Ending>,
    /// Drops a task's future, or the closure of a thread that has not started, and ends the work
    /// with this failure.
    pub(super) cancel: unsafe fn(&'static Context, Failure) -> Ending,
    /// The payload holds a [`Routine`] inline.
    is_routine: bool,
}

/// What a thread of the C library runs.
pub type CFunction = unsafe extern "C" fn(*mut c_void) -> *mut c_void;

/// A C function, and a closure that calls it. Such closures all have one type, so the function is what
/// tells them apart.
#[repr(C)]
pub(super) struct Routine<F> {
    pub(super) function: CFunction,
    pub(super) closure: F,
}

const NO_ENTRY: Entry = Entry {
    run: |_, _| unreachable!("not a thread"),
    poll: |_, _| unreachable!("not a task"),
    cancel: |_, _| unreachable!("no job"),
    is_routine: false,
};

impl Job {
    pub(crate) const EMPTY: Job = Job { entry: &NO_ENTRY, payload: Payload::EMPTY };

    /// The address of the code that a thread with this job runs.
    ///
    /// # Safety
    /// The caller may read `job`, which is that of a thread that has not started.
    #[inline(always)]
    pub(super) unsafe fn entry_point(job: *const Job) -> usize {
        // SAFETY: C3 or H2, by the caller's promise. A `Routine` begins with its function.
        unsafe {
            let entry = (*job).entry;
            if entry.is_routine { (*job).payload.0[0].assume_init() } else { entry.run as usize }
        }
    }

    /// Copies a job one word at a time. The words were only just stored, and a wider load cannot be
    /// forwarded from several stores, so it would wait for them to reach the cache.
    ///
    /// # Safety
    /// The caller may read `from` and write `to`.
    #[inline(always)]
    pub(super) unsafe fn copy(from: *const Job, to: *mut Job) {
        let (from, to) = (from.cast::<MaybeUninit<usize>>(), to.cast::<MaybeUninit<usize>>());
        for word in 0..size_of::<Job>() / size_of::<usize>() {
            // SAFETY: the caller's right (C3 and H2).
            unsafe { to.add(word).write(from.add(word).read_volatile()) };
        }
    }
}

impl Entry {
    #[inline(always)]
    pub(super) fn of_thread<F: FnOnce() -> T, T>() -> &'static Entry {
        &const { Entry { run: run::<F, T>, cancel: cancel::<F, T>, ..NO_ENTRY } }
    }

    #[inline(always)]
    pub(super) fn of_routine<F: FnOnce(CFunction) -> T, T>() -> &'static Entry {
        &const {
            let is_routine = Payload::fits::<Routine<F>>();
            Entry {
                run: run_routine::<F, T>,
                cancel: cancel::<Routine<F>, T>,
                is_routine,
                ..NO_ENTRY
            }
        }
    }

    #[inline(always)]
    pub(super) fn of_task<F: Future>() -> &'static Entry {
        &const { Entry { poll: poll::<F>, cancel: cancel::<F, F::Output>, ..NO_ENTRY } }
    }
}

unsafe fn run<F: FnOnce() -> T, T>(context: *const (), payload: *const ()) -> u8 {
    // SAFETY: C3; the payload is an `F`, and no other copy of it will be used.
    unsafe { run_to_end(context, Payload::take::<F>(payload.cast())) }
}

unsafe fn run_routine<F: FnOnce(CFunction) -> T, T>(context: *const (), payload: *const ()) -> u8 {
    // SAFETY: as in `run`, for a `Routine<F>`.
    unsafe {
        let Routine { function, closure } = Payload::take::<Routine<F>>(payload.cast());
        run_to_end(context, || closure(function))
    }
}

/// # Safety
/// The caller has the rights of C3, and has emptied the payload.
#[inline(always)]
unsafe fn run_to_end<T>(context: *const (), body: impl FnOnce() -> T) -> u8 {
    preemptible::set(true);
    let outcome = panic::catch_unwind(AssertUnwindSafe(body));
    preemptible::set(false);
    // SAFETY: C3; the payload has been taken.
    unsafe { finish(&*context.cast(), outcome.map_err(explain).map_err(Failure::Panicked)) as u8 }
}

unsafe fn poll<F: Future>(context: &'static Context, cx: &mut task::Context<'_>) -> Poll<Ending> {
    let polled = panic::catch_unwind(AssertUnwindSafe(|| {
        // SAFETY: C3; the payload is an `F`, which stays where it is (C1) until it is dropped.
        context.with_payload(|payload| unsafe {
            Pin::new_unchecked(&mut *Payload::place::<F>(payload)).poll(cx)
        })
    }));
    let outcome = match polled {
        Ok(Poll::Pending) => return Poll::Pending,
        Ok(Poll::Ready(value)) => Ok(value),
        Err(payload) => Err(Failure::Panicked(explain(payload))),
    };
    // SAFETY: C3; the payload is still an `F`.
    Poll::Ready(unsafe { replace_with_outcome::<F, _>(context, outcome) })
}

unsafe fn cancel<F, T>(context: &'static Context, failure: Failure) -> Ending {
    // SAFETY: C3; the payload is an `F`.
    unsafe { replace_with_outcome::<F, T>(context, Err(failure)) }
}

#[inline(always)]
unsafe fn replace_with_outcome<F, T>(context: &'static Context, outcome: Outcome<T>) -> Ending {
    // SAFETY: C3; the caller vouches that the payload is an `F`.
    contain(|| context.with_payload(|payload| unsafe { Payload::drop_in_place::<F>(payload) }));
    // SAFETY: C3; the payload has been dropped.
    unsafe { finish(context, outcome) }
}

impl Context {
    #[inline(always)]
    pub(super) fn with_payload<R>(&self, access: impl FnOnce(*mut Payload) -> R) -> R {
        // SAFETY: C1; this only computes the field's address.
        self.job.with_mut(|job| access(unsafe { &raw mut (*job).payload }))
    }
}

/// Storage for a value of any type: inline if it fits, and otherwise boxed.
///
/// Each unsafe function requires that the caller has sole use of the payload, and that the payload
/// holds a `T`, or for `put`, nothing.
#[repr(transparent)]
pub(super) struct Payload([MaybeUninit<usize>; 5]);

impl Payload {
    const EMPTY: Payload = Payload([MaybeUninit::uninit(); 5]);

    const fn fits<T>() -> bool {
        size_of::<T>() <= size_of::<Payload>() && align_of::<T>() <= align_of::<Payload>()
    }

    #[inline(always)]
    pub(super) unsafe fn put<T>(payload: *mut Payload, value: T) {
        // SAFETY: the caller's right (C2 or C3), and whichever is written fits.
        unsafe {
            if Self::fits::<T>() {
                payload.cast::<T>().write(value);
            } else {
                payload.cast::<*mut T>().write(Box::into_raw(Box::new(value)));
            }
        }
    }

    #[inline(always)]
    pub(super) unsafe fn take<T>(payload: *const Payload) -> T {
        // SAFETY: the caller's right (C3 or C4); this undoes `put`.
        unsafe {
            if Self::fits::<T>() {
                payload.cast::<T>().read()
            } else {
                *Box::from_raw(payload.cast::<*mut T>().read())
            }
        }
    }

    #[inline(always)]
    pub(super) unsafe fn place<T>(payload: *mut Payload) -> *mut T {
        // SAFETY: the caller's right (C3); for a type that does not fit, `put` stored a pointer.
        if Self::fits::<T>() { payload.cast() } else { unsafe { payload.cast::<*mut T>().read() } }
    }

    #[inline(always)]
    unsafe fn drop_in_place<T>(payload: *mut Payload) {
        // SAFETY: the caller's right (C3); this undoes `put`.
        unsafe {
            let value = Self::place::<T>(payload);
            if Self::fits::<T>() { ptr::drop_in_place(value) } else { drop(Box::from_raw(value)) }
        }
    }
}
