//! Fibers: stacks that each run one job after another. This is the only module that switches
//! stacks, which it does through corosensei.
//!
//! ```text
//!  worker's stack                      fiber's stack
//!  | worker loop    |                  | serve (for ever)   |
//!  | Fiber::start --+-- a job -------> | the job's frames   |  absent between jobs
//!  |                | <---- a byte ----+-- suspend          |
//! ```
//!
//! Every function on the way to a switch is inlined. A switch from inside a call unbalances the
//! CPU's return predictor, which triples the cost of the switch.

use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::ops::Range;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use corosensei::{Coroutine, CoroutineResult, Yielder};

use super::StackSize;
use super::slab::Stack;
use crate::sys::atomics::out_of_line;
use crate::sys::clock::Nanos;
use crate::sys::donor::{self, Donor};
use crate::sys::heap;
use crate::sys::thread_word::{ThreadWord, kernel_thread_key};

/// The value of [`Parts::bound_to`] for a job that may resume anywhere. No thread has this key.
const ANY_KERNEL_THREAD: usize = 0;

/// What a switch into a fiber carries: a job to start, or `None` to resume the suspended one.
type Input = Option<NonNull<Call>>;

/// What a switch out of a fiber carries: a byte from the job, which this module does not interpret,
/// with [`FINISHED`] set if the job has returned.
type Output = usize;
const FINISHED: Output = 1 << 8;

/// A job for a fiber to run. It is a bare function and not a closure, which saves one indirect call
/// on each start.
#[derive(Clone, Copy)]
pub(crate) struct Call {
    pub(crate) function: unsafe fn(*const (), *const ()) -> u8,
    pub(crate) arguments: [*const (); 2],
}

/// The part of a fiber that is visible while it runs, to its own code and to the overflow handler.
#[repr(C)]
pub(super) struct Header {
    pub(super) guard: Range<usize>,
    /// The first argument of the last job that suspended, which is that thread's context. Only the
    /// gdb script reads it, to check that the fiber belongs to the context that points to it.
    owner: *const (),
    yielder: Cell<*const Yielder<Input, Output>>,
    pub(super) size: StackSize,
    pub(super) name: Option<Arc<String>>,
}

/// A fiber's state, on the heap.
///
/// corosensei's layout is private, so the gdb script finds the saved stack pointer by scanning this
/// struct for the lowest address above the stack's guard.
#[repr(C)]
struct Parts {
    header: Header,
    coroutine: Coroutine<Input, Output, (), Stack>,
    /// The value of [`ThreadWord::Fiber`] while this fiber runs: the header's address, perhaps with
    /// [`SLOW_PATH`] set.
    word: *const Header,
    /// The key of the only kernel thread that may resume the job, or [`ANY_KERNEL_THREAD`]. A
    /// worker that leaves a bound job suspended never exits, so its key is never reused.
    bound_to: usize,
    /// See [`Fiber::entry_key`].
    entry_key: usize,
    /// The job always runs with this donor's thread pointer, if it is independent.
    donor: Option<Donor>,
    /// See [`Suspended::paused_at`].
    paused_at: Nanos,
}

const _: () = assert!(size_of::<Parts>() >= 14 * 8, "the gdb script reads this many words");

/// Set in [`ThreadWord::Fiber`] for a fiber that has something to do around each switch, and so may
/// suspend only through [`suspend_from_slow_path`]. It is the sign bit, so that [`suspend`] tests
/// for it and for null with one comparison.
const SLOW_PATH: usize = 1 << (usize::BITS - 1);
/// Set in [`ThreadWord::Fiber`] while the fiber must not suspend at all. It includes the sign bit,
/// so [`suspend`] needs no further test.
const NO_SUSPEND: usize = SLOW_PATH | SLOW_PATH >> 1;

/// The header of the fiber that the caller is on, or null.
#[inline(always)]
pub(super) fn running() -> *const Header {
    ThreadWord::Fiber.get::<Header>().map_addr(|word| word & !NO_SUSPEND)
}

/// The usable addresses of the fiber's stack that the caller is on.
pub(crate) fn current_stack() -> Option<Range<usize>> {
    // SAFETY: S4.
    let Header { guard, size, .. } = unsafe { running().as_ref() }?;
    Some(guard.end..guard.end + size.bytes())
}

/// Switches to the worker's stack, passing it `reason`, and returns true once the job is resumed.
/// Returns false, without switching, outside a fiber or if [`SLOW_PATH`] or [`NO_SUSPEND`] is set.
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

/// Whether the caller is on a fiber that may suspend, but only through [`suspend_from_slow_path`].
#[inline(always)]
pub(crate) fn uses_slow_path() -> bool {
    ThreadWord::Fiber.get::<Header>().addr() & NO_SUSPEND == SLOW_PATH
}

/// As [`suspend`], on a fiber that [uses the slow path](uses_slow_path). The caller takes care of
/// whatever must happen before and after the switch.
#[inline(always)]
pub(crate) fn suspend_from_slow_path(reason: u8) {
    assert!(uses_slow_path());
    // Clear `SLOW_PATH`, so that `suspend` goes ahead. `switch_to` sets it again on resuming.
    ThreadWord::Fiber.set(running());
    suspend(reason);
}

/// Disables suspending for the rest of the running job.
pub(crate) fn forbid_suspending() {
    ThreadWord::Fiber.set(running().map_addr(|word| word | NO_SUSPEND));
}

/// Runs `body` with suspending disabled, as if it were outside any fiber.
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

/// Why a fiber switched back, with the byte that its job passed to [`suspend`] or returned.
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
            donor: None,
            paused_at: 0,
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

    /// Sets the thread name that a report of a stack overflow will show.
    #[inline]
    pub(crate) fn set_name(&mut self, name: Option<Arc<String>>) {
        self.0.parts_mut().header.name = name;
    }

    /// The `entry_key` that was passed to [`start`](Self::start) with the last job that suspended.
    /// When a thread ends, its worker learns from this which entry point it had.
    #[inline]
    pub(crate) fn entry_key(&self) -> usize {
        self.0.parts().entry_key
    }

    /// Runs `job` until it suspends or ends. A panic that escapes the job aborts the process.
    ///
    /// If the job suspends, it is bound to the calling kernel thread, and the fiber keeps its
    /// [`entry_key`](Self::entry_key).
    ///
    /// # Safety
    /// It must be sound to call the job's function with the job's arguments.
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

    /// As [`start`](Self::start), for a job that has the donor's thread-locals, and so may resume on
    /// any kernel thread. Its `entry_key` is zero.
    ///
    /// # Safety
    /// As for `start`.
    #[inline(always)]
    pub(crate) unsafe fn start_independent(self, job: Call, donor: Donor) -> Step {
        let mut fiber = Suspended(ManuallyDrop::new(self).0.0);
        let parts = fiber.parts_mut();
        (parts.bound_to, parts.entry_key, parts.donor) = (ANY_KERNEL_THREAD, 0, Some(donor));
        parts.header.owner = job.arguments[0];
        let arguments = [ptr::from_ref(&job).cast(), ptr::null()];
        let outer = Call { function: run_independent, arguments };
        fiber.switch_to_independent(Some(NonNull::from(&outer)))
    }

    /// The donor of the job that has just ended, if it was independent. It must be taken before the
    /// fiber is reused.
    #[inline(always)]
    pub(crate) fn take_donor(&mut self) -> Option<Donor> {
        self.0.parts_mut().donor.take()
    }
}

impl Drop for Fiber {
    fn drop(&mut self) {
        // SAFETY: S2; between jobs the stack holds only `serve`, which owns nothing.
        unsafe { Box::from_raw(self.0.0.as_ptr()).coroutine.force_reset() };
        heap::note_freed(size_of::<Parts>());
    }
}

impl Suspended {
    /// Continues the job.
    ///
    /// # Panics
    /// If the job is bound to another kernel thread.
    #[inline(always)]
    pub(crate) fn resume(self) -> Step {
        let bound_to = self.parts().bound_to;
        if bound_to != kernel_thread_key() {
            out_of_line();
            assert!(bound_to == ANY_KERNEL_THREAD, "a started thread reached the wrong worker");
            if self.is_independent() {
                return self.switch_to_independent(None);
            }
        }
        self.switch_to(None)
    }

    #[inline(always)]
    pub(crate) fn is_independent(&self) -> bool {
        self.parts().donor.is_some()
    }

    /// The time that was last passed to [`set_paused_at`](Self::set_paused_at).
    pub(crate) fn paused_at(&self) -> Nanos {
        self.parts().paused_at
    }

    #[inline(always)]
    pub(crate) fn set_paused_at(&mut self, time: Nanos) {
        self.parts_mut().paused_at = time;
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
        self.after_switch(output)
    }

    /// Its spans are in its own thread-locals, so it never needs the slow path.
    #[inline(always)]
    fn switch_to_independent(self, input: Input) -> Step {
        let parts = self.0.as_ptr();
        // SAFETY: as in `switch_to`. The fiber's job has had no other donor, and between jobs the
        // fiber uses no thread-local (T3). A panic that escapes a job aborts.
        let output = unsafe {
            (*parts).donor.as_mut().expect("the job is independent").lend(
                #[inline(always)]
                || {
                    ThreadWord::Fiber.set(parts.cast::<Header>());
                    let output = (*parts).coroutine.resume(input);
                    ThreadWord::Fiber.set(ptr::null::<Header>());
                    output
                },
            )
        };
        self.after_switch(output)
    }

    #[inline(always)]
    fn after_switch(self, output: CoroutineResult<Output, ()>) -> Step {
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

/// # Safety
/// `job` points to a [`Call`] that is sound to make.
unsafe fn run_independent(job: *const (), _: *const ()) -> u8 {
    // SAFETY: as in `serve`.
    let result = unsafe {
        let Call { function, arguments: [first, second] } = job.cast::<Call>().read();
        function(first, second)
    };
    donor::exit_if_forked();
    result
}

/// The body of every fiber's coroutine: runs one job after another. Handing a job to a waiting
/// coroutine costs a third as much as making a new coroutine.
fn serve(yielder: &Yielder<Input, Output>, mut input: Input) {
    // SAFETY: S4.
    unsafe { (*running()).yielder.set(yielder) };
    while let Some(job) = input {
        // SAFETY: the caller of `Fiber::start` vouches for the job, and the `Call` stays on that
        // caller's stack until the next switch (S4).
        let result = unsafe {
            let Call { function, arguments: [first, second] } = job.read();
            function(first, second)
        };
        input = yielder.suspend(Output::from(result) | FINISHED);
    }
}
