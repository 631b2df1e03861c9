//! A stack that runs one job after another. This is the only module that knows corosensei.
//!
//! ```text
//!  worker's stack                      fiber's stack
//!  | worker loop    |                  | serve (for ever)   |
//!  | Fiber::start --+-- a job -------> | the job's frames   |  absent between jobs
//!  |                | <---- a byte ----+-- suspend          |
//! ```
//!
//! Every function on the way to a switch is inlined. A switch from inside a call unbalances the
//! CPU's return predictor, which triples its cost.

use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::ops::Range;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use corosensei::{Coroutine, Yielder};

use super::slab::{Stack, StackSize};

/// A job to start, or `None` to continue the suspended one.
type Input = Option<NonNull<Launch>>;

/// The byte is the job's word to whoever resumed it, and means nothing here.
enum Output {
    Paused(u8),
    Finished(u8),
}

/// A closure on the worker's stack, and the function that moves it out and calls it.
struct Launch {
    closure: *mut (),
    call: unsafe fn(*mut ()) -> u8,
}

/// What a fiber's own code, and the overflow report, can see of it.
pub(super) struct Header {
    yielder: Cell<*const Yielder<Input, Output>>,
    pub(super) guard: Range<usize>,
    pub(super) size: StackSize,
    pub(super) name: Option<Arc<String>>,
}

struct Parts {
    header: Header,
    coroutine: Coroutine<Input, Output, (), Stack>,
    /// The only kernel thread that may resume the job, by the address of its [`RUNNING`].
    bound_to: Option<usize>,
    memo: usize,
}

thread_local! {
    static RUNNING: Cell<*const Header> = const { Cell::new(ptr::null()) };
}

/// Never inlined, so that no caller can keep the thread-local's address across a switch (S4).
#[inline(never)]
pub(super) fn running() -> *const Header {
    RUNNING.get()
}

/// Gives the worker back until the job is resumed. Returns false, at once, outside a fiber.
#[inline(always)]
pub(crate) fn suspend(reason: u8) -> bool {
    let header = running();
    if header.is_null() {
        return false;
    }
    // SAFETY: S4; the fiber is running, so it is alive and `serve` has recorded its yielder.
    unsafe { (*(*header).yielder.get()).suspend(Output::Paused(reason)) };
    true
}

/// A fiber between jobs.
pub(crate) struct Fiber(Suspended);

/// A fiber in the middle of a job. Dropping it leaks the stack (S2).
pub(crate) struct Suspended(NonNull<Parts>);

// SAFETY: S3; `resume` checks the kernel thread, and nothing else touches the job.
unsafe impl Send for Suspended {}

pub(crate) enum Step {
    Paused(Suspended, u8),
    Finished(Fiber, u8),
}

impl Fiber {
    pub(super) fn new(stack: Stack) -> Fiber {
        let yielder = Cell::new(ptr::null());
        let header = Header { yielder, guard: stack.guard(), size: stack.size(), name: None };
        let coroutine = Coroutine::with_stack(stack, serve);
        let parts = Box::new(Parts { header, coroutine, bound_to: None, memo: 0 });
        Fiber(Suspended(NonNull::from(Box::leak(parts))))
    }

    #[inline]
    pub(super) fn size(&self) -> StackSize {
        self.0.parts().header.size
    }

    /// Sets the name by which an overflow is reported.
    #[inline]
    pub(crate) fn set_name(&mut self, name: Option<Arc<String>>) {
        self.0.parts_mut().header.name = name;
    }

    /// Keeps a number for the scheduler until the next job has finished.
    #[inline]
    pub(crate) fn set_memo(&mut self, memo: usize) {
        self.0.parts_mut().memo = memo;
    }

    #[inline]
    pub(crate) fn memo(&self) -> usize {
        self.0.parts().memo
    }

    /// Runs `job` until it suspends or ends. A panic that escapes it aborts the process.
    #[inline(always)]
    pub(crate) fn start<F: FnOnce() -> u8 + 'static>(self, job: F) -> Step {
        unsafe fn call<F: FnOnce() -> u8>(closure: *mut ()) -> u8 {
            // SAFETY: `start` made this pair, gave up the closure, and is still waiting (S4).
            unsafe { closure.cast::<F>().read()() }
        }
        let mut job = ManuallyDrop::new(job);
        let launch = Launch { closure: (&raw mut job).cast(), call: call::<F> };
        Suspended(ManuallyDrop::new(self).0.0).switch_to(Some(NonNull::from(&launch)))
    }
}

impl Drop for Fiber {
    fn drop(&mut self) {
        // SAFETY: S2; between jobs the stack holds only `serve`, which owns nothing.
        unsafe { Box::from_raw(self.0.0.as_ptr()).coroutine.force_reset() };
    }
}

impl Suspended {
    /// Continues the job.
    ///
    /// # Panics
    /// If it is bound to another kernel thread.
    #[inline(always)]
    pub(crate) fn resume(self) -> Step {
        let bound_here = self.parts().bound_to.is_none_or(|thread| thread == this_thread());
        assert!(bound_here, "a started thread reached the wrong worker");
        self.switch_to(None)
    }

    /// Lets any kernel thread resume the job, this once.
    ///
    /// # Safety
    /// S3: the job's author has promised that it may move.
    pub(crate) unsafe fn unbind(&mut self) {
        self.parts_mut().bound_to = None;
    }

    #[inline(always)]
    fn switch_to(self, input: Input) -> Step {
        let parts = self.0.as_ptr();
        // SAFETY: this value owns the parts. The job sees only the header, which is disjoint from
        // what is written here, and only until the switch back (S4).
        let output = unsafe {
            RUNNING.set(&raw const (*parts).header);
            let output = (*parts).coroutine.resume(input);
            RUNNING.set(ptr::null());
            (*parts).bound_to = Some(this_thread());
            output
        };
        match output.as_yield().expect("a fiber between jobs is only ever given a job") {
            Output::Paused(reason) => Step::Paused(self, reason),
            Output::Finished(result) => Step::Finished(Fiber(self), result),
        }
    }

    #[inline]
    fn parts(&self) -> &Parts {
        // SAFETY: this value owns the parts, and the job is not running (S4).
        unsafe { self.0.as_ref() }
    }

    #[inline]
    fn parts_mut(&mut self) -> &mut Parts {
        // SAFETY: as in `parts`.
        unsafe { self.0.as_mut() }
    }
}

/// Called only on a worker's own stack, which never moves. A worker that leaves a bound job behind
/// never exits, so no other thread comes to have its address.
#[inline(always)]
fn this_thread() -> usize {
    RUNNING.with(|running| ptr::from_ref(running).addr())
}

/// Handing a job to a waiting coroutine costs a third of making a new one.
fn serve(yielder: &Yielder<Input, Output>, mut input: Input) {
    // SAFETY: S4.
    unsafe { (*running()).yielder.set(yielder) };
    while let Some(launch) = input {
        // SAFETY: `Fiber::start` is waiting for the next switch, with the launch on its stack (S4).
        let result = unsafe {
            let Launch { closure, call } = launch.read();
            call(closure)
        };
        input = yielder.suspend(Output::Finished(result));
    }
}
