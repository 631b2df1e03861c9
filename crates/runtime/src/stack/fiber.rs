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
use crate::sys::thread_word::{ThreadWord, kernel_thread_key};

const ANY_KERNEL_THREAD: usize = 0;

/// A job to start, or `None` to continue the suspended one.
type Input = Option<NonNull<Call>>;

/// The job's word to whoever resumed it, which means nothing here, and [`FINISHED`].
type Output = usize;
const FINISHED: Output = 1 << 8;

/// A job. It is a bare function and not a closure, to save a start one indirect call.
#[derive(Clone, Copy)]
pub(crate) struct Call {
    pub(crate) function: unsafe fn(*const (), *const ()) -> u8,
    pub(crate) arguments: [*const (); 2],
}

/// What a fiber's own code, and the overflow report, can see of it.
#[repr(C)]
pub(super) struct Header {
    pub(super) guard: Range<usize>,
    /// The first argument of the last job that paused. Only a debugger reads it.
    owner: *const (),
    yielder: Cell<*const Yielder<Input, Output>>,
    pub(super) size: StackSize,
    pub(super) name: Option<Arc<String>>,
}

/// A debugger takes the lowest address above the guard that it finds here for the stack pointer.
#[repr(C)]
struct Parts {
    header: Header,
    coroutine: Coroutine<Input, Output, (), Stack>,
    /// The thread word while it runs: the header, perhaps with [`SLOW_PATH`].
    word: *const Header,
    /// The only kernel thread that may resume the job, or [`ANY_KERNEL_THREAD`]. A worker that leaves a bound
    /// job behind never exits, so no other thread comes to have its key.
    bound_to: usize,
    entry_key: usize,
}

const _: () = assert!(size_of::<Parts>() >= 14 * 8, "the gdb script reads this many words");

/// Set in the thread word while the fiber may suspend only by [`suspend_from_slow_path`]. It makes the
/// word negative, so that one comparison tests for this and for null.
const SLOW_PATH: usize = 1 << (usize::BITS - 1);
/// Set while it must not suspend at all.
const NO_SUSPEND: usize = SLOW_PATH | SLOW_PATH >> 1;

#[inline(always)]
pub(super) fn running() -> *const Header {
    ThreadWord::Fiber.get::<Header>().map_addr(|word| word & !NO_SUSPEND)
}

/// Gives the worker back until the job is resumed. Returns false, at once, outside a fiber and in
/// one that is guarded.
#[inline(always)]
pub(crate) fn suspend(reason: u8) -> bool {
    let header = ThreadWord::Fiber.get::<Header>();
    if header.addr() as isize <= 0 {
        return false;
    }
    // SAFETY: S4; the fiber is running, so it is alive and `serve` has recorded its yielder.
    unsafe { (*(*header).yielder.get()).suspend(reason.into()) };
    true
}

/// Whether the caller is on a fiber that has something to do around each switch.
#[inline(always)]
pub(crate) fn uses_slow_path() -> bool {
    ThreadWord::Fiber.get::<Header>().addr() & NO_SUSPEND == SLOW_PATH
}

/// As [`suspend`], for a caller that has done that.
#[inline(always)]
pub(crate) fn suspend_from_slow_path(reason: u8) {
    assert!(uses_slow_path());
    // The switch back restores the word.
    ThreadWord::Fiber.set(running());
    suspend(reason);
}

/// Runs `body` as if outside any fiber.
#[inline(always)]
pub(crate) fn without_suspending<R>(body: impl FnOnce() -> R) -> R {
    struct Restore(*const Header);
    impl Drop for Restore {
        #[inline(always)]
        fn drop(&mut self) {
            ThreadWord::Fiber.set(self.0);
        }
    }
    let outer = Restore(ThreadWord::Fiber.get());
    ThreadWord::Fiber.set(outer.0.map_addr(|word| word | NO_SUSPEND));
    body()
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
    pub(super) fn new(stack: Stack, uses_slow_path: bool) -> Fiber {
        let (guard, size, yielder) = (stack.guard(), stack.size(), Cell::new(ptr::null()));
        let header = Header { guard, owner: ptr::null(), yielder, size, name: None };
        let coroutine = Coroutine::with_stack(stack, serve);
        let parts = Parts {
            header,
            coroutine,
            word: ptr::null(),
            bound_to: ANY_KERNEL_THREAD,
            entry_key: 0,
        };
        let mut fiber = Suspended(NonNull::from(Box::leak(Box::new(parts))));
        let header = fiber.0.as_ptr().cast::<Header>();
        fiber.parts_mut().word =
            header.map_addr(|at| if uses_slow_path { at | SLOW_PATH } else { at });
        Fiber(fiber)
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

    /// The number that the last job was given when it first paused.
    #[inline]
    pub(crate) fn memo(&self) -> usize {
        self.0.parts().entry_key
    }

    /// Runs `job` until it suspends or ends. If it suspends, the fiber keeps `entry_key`. A panic that
    /// escapes it aborts the process.
    ///
    /// # Safety
    /// The function may be called with these arguments.
    #[inline(always)]
    pub(crate) unsafe fn start(self, job: Call, entry_key: usize) -> Step {
        let fiber = Suspended(ManuallyDrop::new(self).0.0);
        let mut step = fiber.switch_to(Some(NonNull::from(&job)));
        if let Step::Paused(fiber, _) = &mut step {
            let parts = fiber.parts_mut();
            (parts.bound_to, parts.entry_key) = (kernel_thread_key(), entry_key);
            parts.header.owner = job.arguments[0];
        }
        step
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
        #[cold]
        fn check_movable(bound_to: usize) {
            assert!(bound_to == ANY_KERNEL_THREAD, "a started thread reached the wrong worker");
        }
        if self.parts().bound_to != kernel_thread_key() {
            check_movable(self.parts().bound_to);
        }
        self.switch_to(None)
    }

    /// Lets any kernel thread resume the job.
    ///
    /// # Safety
    /// S3: the job's author has promised that it may move.
    pub(crate) unsafe fn unbind(&mut self) {
        self.parts_mut().bound_to = ANY_KERNEL_THREAD;
    }

    #[inline(always)]
    fn switch_to(self, input: Input) -> Step {
        let parts = self.0.as_ptr();
        // SAFETY: this value owns the parts. The job sees only the header, which is disjoint from
        // what is written here, and only until the switch back (S4).
        let output = unsafe {
            ThreadWord::Fiber.set((*parts).word);
            let output = (*parts).coroutine.resume(input);
            ThreadWord::Fiber.set(ptr::null::<Header>());
            output
        };
        let output = output.as_yield().expect("a fiber between jobs is only ever given a job");
        if output & FINISHED == 0 {
            Step::Paused(self, output as u8)
        } else {
            Step::Finished(Fiber(self), output as u8)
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

/// Handing a job to a waiting coroutine costs a third of making a new one.
fn serve(yielder: &Yielder<Input, Output>, mut input: Input) {
    // SAFETY: S4.
    unsafe { (*running()).yielder.set(yielder) };
    while let Some(job) = input {
        // SAFETY: `Fiber::start` vouches for the job, and has it on its stack until the next
        // switch (S4).
        let result = unsafe {
            let Call { function, arguments: [first, second] } = job.read();
            function(first, second)
        };
        input = yielder.suspend(Output::from(result) | FINISHED);
    }
}
