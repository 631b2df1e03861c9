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

use std::any::Any;
use std::cell::Cell;
use std::mem::{self, ManuallyDrop};
use std::ops::Range;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use corosensei::{Coroutine, CoroutineResult, Yielder};

use super::StackSize;
use super::slab::Stack;
use crate::sys::atomics::out_of_line;
use crate::sys::carrier::Carrier;
use crate::sys::donor::{self, Donor};
use crate::sys::thread_word::{ThreadWord, kernel_thread_key};
use crate::sys::{heap, memory};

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
    /// The first argument of the last job that suspended, which is that thread's context. By it the
    /// gdb script checks that the fiber belongs to the context that points to it.
    owner: *const (),
    yielder: Cell<*const Yielder<Input, Output>>,
    pub(super) size: StackSize,
    pub(super) name: Option<Arc<String>>,
    /// The address just above the stack.
    top: usize,
    /// See [`set_local_tasks`].
    local_tasks: Cell<Option<Arc<dyn Any + Send + Sync>>>,
    /// See [`attach_carrier`]. The worker takes it from here when the turn ends.
    new_carrier: Cell<Option<Carrier>>,
    /// The job has changed its kernel thread, so no other may use this fiber.
    is_spent: Cell<bool>,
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
    /// runner that leaves a bound job suspended never exits, so its key is never reused.
    bound_to: usize,
    /// See [`Fiber::entry_key`].
    entry_key: usize,
    /// Only a fiber for independent threads has these (S5).
    donor: Option<Donor>,
    carrier: Option<Carrier>,
    /// See [`Suspended::replace_note`].
    note: u8,
}

const _: () = assert!(
    size_of::<Header>() == 11 * 8
        && mem::offset_of!(Parts, word) <= 20 * 8
        && size_of::<Parts>() >= 20 * 8,
    "the gdb script skips the header, and reads this many words",
);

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
    let Header { guard, top, .. } = unsafe { running().as_ref() }?;
    Some(guard.end..*top)
}

/// The header of the caller's fiber, if that is independent.
fn independent_header<'a>() -> Option<&'a Header> {
    // SAFETY: S4; the callers keep it only while they run.
    unsafe { running().as_ref() }.filter(|_| donor::is_borrower())
}

/// The first argument of the caller's job, if its fiber is independent.
pub(crate) fn independent_owner() -> Option<*const ()> {
    independent_header().map(|header| header.owner)
}

/// Records that the thread-locals of the caller's independent fiber are in use by these tasks too, or by
/// none. While there are some, the job suspends through the slow path.
pub(crate) fn set_local_tasks(tasks: Option<Arc<dyn Any + Send + Sync>>) {
    if let Some(header) = independent_header() {
        header.local_tasks.set(tasks);
        update_slow_path();
    }
}

#[cold]
fn update_slow_path() {
    if independent_header().is_some_and(Header::has_local_tasks) {
        ThreadWord::Fiber.set(ThreadWord::Fiber.get::<Header>().map_addr(|word| word | SLOW_PATH));
    }
}

/// Gives the caller's independent fiber a kernel thread of its own, which ends with the job. `start` is called
/// unless the fiber has one. Returns whether it was, and the job will run there only from its next turn.
///
/// # Panics
/// Unless the caller is on an independent fiber.
pub(crate) fn attach_carrier<E>(start: impl FnOnce() -> Result<Carrier, E>) -> Result<bool, E> {
    let header = independent_header().expect("the caller is an independent thread");
    let is_new = !header.is_spent.get() && !donor::is_own_carrier();
    if is_new {
        header.new_carrier.set(Some(start()?));
    }
    header.is_spent.set(true);
    Ok(is_new)
}

impl Header {
    #[inline(always)]
    fn has_local_tasks(&self) -> bool {
        // SAFETY: S4; one thread at a time uses the header, and nothing holds a reference into the cell.
        unsafe { (*self.local_tasks.as_ptr()).is_some() }
    }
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
    // Clear `SLOW_PATH`, so that `suspend` goes ahead.
    ThreadWord::Fiber.set(running());
    suspend(reason);
    ThreadWord::Fiber.set(running().map_addr(|word| word | SLOW_PATH));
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
            if donor::is_borrower() {
                update_slow_path();
            }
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
        let header = Header {
            guard: stack.guard(),
            owner: ptr::null(),
            yielder: Cell::new(ptr::null()),
            size: stack.size(),
            name: None,
            top: stack.top(),
            local_tasks: Cell::new(None),
            new_carrier: Cell::new(None),
            is_spent: Cell::new(false),
        };
        let coroutine = Coroutine::with_stack(stack, serve);
        let parts = Parts {
            header,
            coroutine,
            word: ptr::null(),
            bound_to: ANY_KERNEL_THREAD,
            entry_key: 0,
            donor: None,
            carrier: None,
            note: 0,
        };
        let mut fiber = Suspended(NonNull::from(Box::leak(Box::new(parts))));
        let header = fiber.0.as_ptr().cast::<Header>();
        fiber.parts_mut().word =
            header.map_addr(|at| if uses_slow_path { at | SLOW_PATH } else { at });
        Fiber(fiber)
    }

    /// A fiber for independent threads, on the `stack` of `donor`. It waits for the donor to start.
    pub(super) fn with_donor(
        mut stack: Stack,
        donor: Donor,
        carrier: Option<Carrier>,
        uses_slow_path: bool,
    ) -> Fiber {
        stack.lower_top(donor.await_stack_top());
        let mut fiber = Fiber::new(stack, uses_slow_path);
        let parts = fiber.0.parts_mut();
        (parts.donor, parts.carrier) = (Some(donor), carrier);
        fiber
    }

    /// Undoes [`with_donor`](Self::with_donor), and ends the carrier's loop.
    pub(super) fn into_donor(self) -> (Donor, Stack) {
        // SAFETY: S2; between jobs the stack holds only `serve`, which owns nothing.
        let Parts { coroutine, donor, .. } = unsafe {
            let mut parts = Box::from_raw(ManuallyDrop::new(self).0.0.as_ptr());
            parts.coroutine.force_reset();
            *parts
        };
        (donor.expect("it is for independent threads"), coroutine.into_stack())
    }

    #[inline(always)]
    pub(crate) fn is_independent(&self) -> bool {
        self.0.is_independent()
    }

    pub(super) fn has_live_donor(&self) -> bool {
        self.0.parts().donor.as_ref().is_some_and(Donor::is_live)
    }

    #[inline(always)]
    pub(super) fn is_spent(&self) -> bool {
        self.0.parts().header.is_spent.get()
    }

    /// Whether its last job has left [local tasks](set_local_tasks). Only a job that runs them may come next.
    #[inline(always)]
    pub(crate) fn has_local_tasks(&self) -> bool {
        self.0.parts().header.has_local_tasks()
    }

    /// Returns the memory that its jobs have touched to the kernel.
    pub(super) fn discard_deep_pages(&mut self) {
        /// More than `serve` and the coroutine keep at the top of the stack.
        const IN_USE: usize = 8 << 10;
        let Header { guard, top, .. } = &self.0.parts().header;
        let end = (top - IN_USE) / memory::page_size() * memory::page_size();
        // SAFETY: S2; between jobs, these pages hold nothing.
        unsafe { memory::discard(guard.end..end) };
    }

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
    pub(crate) fn entry_key(&self) -> usize {
        self.0.parts().entry_key
    }

    /// Runs `job` until it suspends or ends. A panic that escapes the job aborts the process.
    ///
    /// If the job suspends, it is bound to the calling kernel thread, and the fiber keeps its
    /// [`entry_key`](Self::entry_key).
    ///
    /// # Safety
    /// It must be sound to call the job's function with the job's arguments. The fiber has no donor (S5).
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

    /// As [`start`](Self::start), on a fiber that has a donor. The job may resume on any kernel thread, and its
    /// `entry_key` is zero.
    ///
    /// # Safety
    /// It must be sound to call the job's function with the job's arguments.
    #[inline(always)]
    pub(crate) unsafe fn start_independent(self, job: Call) -> Step {
        let mut fiber = Suspended(ManuallyDrop::new(self).0.0);
        let parts = fiber.parts_mut();
        (parts.header.owner, parts.note) = (job.arguments[0], 0);
        let arguments = [ptr::from_ref(&job).cast(), ptr::null()];
        let outer = Call { function: run_independent, arguments };
        fiber.switch_to_independent(Some(NonNull::from(&outer)))
    }
}

impl Drop for Fiber {
    /// One that has a donor is leaked (S5).
    fn drop(&mut self) {
        if !self.is_independent() {
            // SAFETY: S2; between jobs the stack holds only `serve`, which owns nothing.
            unsafe { Box::from_raw(self.0.0.as_ptr()).coroutine.force_reset() };
            heap::note_freed(size_of::<Parts>());
        }
    }
}

impl Suspended {
    /// Continues the job. Fails if it is bound to another kernel thread, or has a [note](Self::replace_note).
    #[inline(always)]
    pub(crate) fn resume(self) -> Result<Step, Suspended> {
        let bound_to = self.parts().bound_to;
        if bound_to != kernel_thread_key() {
            out_of_line();
            if bound_to != ANY_KERNEL_THREAD || self.parts().note != 0 {
                return Err(self);
            } else if self.is_independent() {
                return Ok(self.switch_to_independent(None));
            }
        }
        Ok(self.switch_to(None))
    }

    #[inline(always)]
    pub(crate) fn is_independent(&self) -> bool {
        self.parts().donor.is_some()
    }

    /// What was last passed to [`set_local_tasks`].
    pub(crate) fn take_local_tasks(&mut self) -> Option<Arc<dyn Any + Send + Sync>> {
        self.parts().header.local_tasks.take()
    }

    /// The *note* is a byte that the scheduler keeps about an independent job. It is zero at first.
    pub(crate) fn replace_note(&mut self, note: u8) -> u8 {
        mem::replace(&mut self.parts_mut().note, note)
    }

    /// The [key](kernel_thread_key) of the kernel thread that a bound job must resume on.
    pub(crate) fn home(&self) -> usize {
        self.parts().bound_to
    }

    /// Lets only the calling kernel thread resume the job.
    pub(crate) fn bind(&mut self, entry_key: usize) {
        self.parts_mut().entry_key = entry_key;
        self.parts_mut().bound_to = kernel_thread_key();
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

    #[inline(always)]
    fn switch_to_independent(mut self, input: Input) -> Step {
        let parts = self.parts();
        let output = if parts.carrier.is_some() || parts.header.is_spent.get() {
            self.switch_on_carrier(input)
        } else {
            // SAFETY: S5; the fiber has no carrier.
            unsafe { lend_and_switch(self.0.as_ptr(), input) }
        };
        self.after_switch(output)
    }

    #[cold]
    #[inline(never)]
    fn switch_on_carrier(&mut self, input: Input) -> CoroutineResult<Output, ()> {
        let parts = self.0.as_ptr();
        // SAFETY: this value owns the parts. K6: the turn uses only the donor's thread-locals, and a panic that
        // escapes a job aborts. It does not touch the field that is borrowed here.
        unsafe {
            if let Some(carrier) = (*parts).header.new_carrier.take() {
                (*parts).carrier = Some(carrier);
            }
            let carrier = (*parts).carrier.as_mut().expect("a spent fiber has a carrier");
            carrier.run(|| lend_and_switch(parts, input))
        }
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

    fn parts(&self) -> &Parts {
        // SAFETY: this value owns the parts, and the job is not running (S4).
        unsafe { self.0.as_ref() }
    }

    fn parts_mut(&mut self) -> &mut Parts {
        // SAFETY: as in `parts`.
        unsafe { self.0.as_mut() }
    }
}

/// # Safety
/// The caller owns `parts`, and is on the fiber's carrier if it has one (S5).
#[inline(always)]
unsafe fn lend_and_switch(parts: *mut Parts, input: Input) -> CoroutineResult<Output, ()> {
    // SAFETY: as in `switch_to`. The fiber has had no other donor, and between jobs it uses no
    // thread-local (T3). A panic that escapes a job aborts.
    unsafe {
        (*parts).donor.as_mut().expect("the fiber is independent").lend(
            #[inline(always)]
            || {
                ThreadWord::Fiber.set((*parts).word);
                let output = (*parts).coroutine.resume(input);
                ThreadWord::Fiber.set(ptr::null::<Header>());
                output
            },
        )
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
