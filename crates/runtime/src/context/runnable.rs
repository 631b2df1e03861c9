//! [`Runnable`], the right to run a context: queueing, starting, resuming, polling and cancelling.

use std::cell::Cell;
use std::ptr::{self, NonNull};
use std::task::{self, Poll, Waker};

use arachne_policy::Class;

use super::hosted::HostQueue;
use super::job::Payload;
use super::join::{self, Ending};
use super::state::ABORT;
use super::{
    Context, ContextId, Ended, Failure, Job, SchedFlags, Tagged, WakeReasons, WakeRoute, WorkerId,
    current, local_task,
};
use crate::stack::{Call, Fiber, StackSize, Step, Suspended};
use crate::sys::arch::prefetch_for_write;
use crate::sys::atomics::atomic::AtomicPtr;
use crate::sys::atomics::{UnsafeCell, out_of_line};

/// The entry key of a movable thread that has become bound. No entry point has this address.
pub(crate) const BOUND_LATE: usize = 1;

thread_local! {
    /// How many such threads are bound to the calling runner. It counts their ends itself.
    pub(crate) static LATE_BOUND_THREADS: Cell<usize> = const { Cell::new(0) };
}

/// The exclusive right to run a context (C3). It is one word: the context's address, tagged with
/// its [`SchedFlags`]. It has no destructor, so dropping it leaks the context.
#[must_use = "the context runs only if it is queued"]
pub(crate) struct Runnable(Tagged);

/// How a thread's turn ended.
pub(crate) enum Ran {
    /// The thread suspended, to wait for one of these reasons. If there are none, it only yielded.
    Paused(Runnable, WakeReasons),
    /// It did not run, because it has another [`home`](Runnable::home), or a [note](Runnable::replace_note).
    Refused(Runnable),
    /// The thread ended, and its fiber is free for reuse.
    Ended(Ended, Fiber),
}

/// Queueing.
impl Runnable {
    /// # Safety
    /// C3 gives the caller this context, and `flags` describe it.
    #[inline(always)]
    pub(super) unsafe fn new(context: &'static Context, flags: SchedFlags) -> Runnable {
        Runnable(Tagged::new(context, flags.0))
    }

    pub(crate) fn into_raw(self) -> *mut Context {
        self.0.0.as_ptr()
    }

    /// # Safety
    /// `raw` came from [`into_raw`](Self::into_raw), and only one `Runnable` made from it is used.
    pub(crate) unsafe fn from_raw(raw: *mut Context) -> Runnable {
        // SAFETY: C3; the caller's promise.
        Runnable(Tagged(unsafe { NonNull::new_unchecked(raw) }))
    }

    /// # Safety
    /// `raw` came from [`into_raw`](Self::into_raw), or is a context's plain address.
    pub(crate) unsafe fn context_of(raw: *mut Context) -> &'static Context {
        // SAFETY: C1; the caller's promise.
        Tagged(unsafe { NonNull::new_unchecked(raw) }).context()
    }

    pub(crate) fn flags(&self) -> SchedFlags {
        SchedFlags(self.0.tag())
    }

    #[inline(always)]
    pub(crate) fn id(&self) -> ContextId {
        ContextId::of(self.context())
    }

    /// The word by which an intrusive list may link this context to the next.
    pub(crate) fn link(&self) -> &'static AtomicPtr<Context> {
        &self.context().next
    }

    pub(crate) fn prefetch(&self) {
        prefetch_for_write(self.context());
    }

    /// Sets [`SchedFlags::SPREAD`].
    pub(crate) fn spread(self) -> Runnable {
        self.with(SchedFlags::SPREAD)
    }

    /// Parks the context on `worker_id` until one of `waits` arrives, which gives up the right to
    /// run it. If one is already pending, returns `self` instead.
    #[inline(always)]
    pub(crate) fn park(self, waits: WakeReasons, worker_id: WorkerId) -> Option<Runnable> {
        // A waker checks only that the route's worker still takes normal work.
        let is_bound = self.flags().has(SchedFlags::BOUND);
        if is_bound || self.flags().class() == Class::NORMAL {
            self.id().set_route(WakeRoute { worker_id, is_bound });
        }
        (!self.context().state.park(waits, self.flags(), worker_id)).then_some(self)
    }

    pub(super) fn context(&self) -> &'static Context {
        self.0.context()
    }

    pub(super) fn tagged(&self) -> Tagged {
        self.0
    }

    #[inline(always)]
    fn with(self, more: SchedFlags) -> Runnable {
        Runnable(self.0.with_tag_bits(more.0))
    }

    /// The [key](crate::sys::thread_word::kernel_thread_key) of the only runner that may go on with this work, if it is
    /// a local task, or a light thread that has started and cannot move.
    #[inline(always)]
    pub(crate) fn home(&self) -> Option<usize> {
        if !self.flags().has_all(SchedFlags::LIGHT | SchedFlags::BOUND) {
            None
        } else if self.flags().is_task() {
            // SAFETY: C3; no other task has `LIGHT`.
            Some(unsafe { local_task::home(self) })
        } else {
            self.with_fiber(|fiber| fiber.home())
        }
    }

    /// See [`Suspended::replace_note`]. Any other work has none.
    pub(crate) fn replace_note(&mut self, note: u8) -> u8 {
        self.with_fiber(|fiber| fiber.replace_note(note)).unwrap_or(0)
    }

    #[inline(always)]
    fn with_fiber<R>(&self, access: impl FnOnce(&mut Suspended) -> R) -> Option<R> {
        // SAFETY: C3; a started thread that is not running has its fiber in the payload.
        let access = |payload| access(unsafe { &mut *Payload::place(payload) });
        self.flags().is_started_thread().then(|| self.context().with_payload(access))
    }

    pub(crate) fn is_unstarted_thread(&self) -> bool {
        !self.flags().has(SchedFlags::TASK | SchedFlags::STARTED)
    }
}

/// An unstarted thread, and the job to start it from: either the one in its context, or the copy in
/// a lane's slot.
pub(crate) struct Unstarted<'a> {
    runnable: Runnable,
    job: &'a UnsafeCell<Job>,
}

// SAFETY: C3 and H2 give its holder the job.
unsafe impl Send for Unstarted<'_> {}

/// Holds an unstarted thread that has come by lane, with a copy of its job. The lane may pass to another
/// runner, and reuse the slot, before the thread has moved its closure out.
pub(crate) struct Arrived {
    runnable: Option<Runnable>,
    job: UnsafeCell<Job>,
}

impl Arrived {
    pub(crate) fn empty() -> Arrived {
        Arrived { runnable: None, job: UnsafeCell::new(Job::EMPTY) }
    }

    pub(crate) fn put(&mut self, Unstarted { runnable, job }: Unstarted<'_>) {
        // SAFETY: C3 or H2 gives the source to the holder of the `Unstarted`.
        job.with(|from| self.job.with_mut(|to| unsafe { Job::copy(from, to) }));
        self.runnable = Some(runnable);
    }

    pub(crate) fn take(&mut self) -> Option<Unstarted<'_>> {
        Some(Unstarted { runnable: self.runnable.take()?, job: &self.job })
    }
}

impl<'a> Unstarted<'a> {
    /// # Safety
    /// `job` was filled by [`Runnable::copy_job`] from `runnable`, which has not run since, and
    /// nothing writes to it while this lives.
    #[inline(always)]
    pub(crate) unsafe fn new(runnable: Runnable, job: &'a UnsafeCell<Job>) -> Unstarted<'a> {
        Unstarted { runnable, job }
    }

    /// The call that starts the thread. It points into `job`, which need not outlive the start: the
    /// entry point moves the closure out before any other code runs.
    #[inline(always)]
    fn call(&self) -> Call {
        let context = ptr::from_ref(self.runnable.context()).cast();
        // SAFETY: C3, or the promise made to `new`.
        self.job.with(|job| unsafe {
            Call {
                function: (*job).entry.run,
                arguments: [context, (&raw const (*job).payload).cast()],
            }
        })
    }

    pub(crate) fn runnable(&self) -> &Runnable {
        &self.runnable
    }

    pub(crate) fn into_runnable(self) -> Runnable {
        self.runnable
    }

    /// The address of the thread's entry point. It is the same for all threads that are spawned
    /// with one type of closure, or with one C function.
    pub(crate) fn entry_point(&self) -> usize {
        // SAFETY: C3, or the promise made to `new`.
        self.job.with(|job| unsafe { Job::entry_point(job) })
    }

    #[inline(always)]
    pub(crate) fn stack_size(&self) -> Option<StackSize> {
        let cold = &self.runnable.context().cold;
        // SAFETY: C6.
        let read = || cold.stack_size.with(|size| unsafe { *size });
        self.runnable.flags().has(SchedFlags::CUSTOM).then(read).flatten()
    }

    /// Runs the thread on `fiber` until it suspends or ends. `entry_key` is for [`Fiber::entry_key`].
    ///
    /// Unless the thread has a name or a stack size, the context is not read before the closure
    /// begins, so a start from a lane does not wait for the context's cache line.
    #[inline(always)]
    pub(crate) fn start(self, mut fiber: Fiber, entry_key: usize) -> Ran {
        let (call, context, flags) = (self.call(), self.runnable.context(), self.runnable.flags());
        let is_light = flags.has(SchedFlags::LIGHT);
        debug_assert!(is_light != fiber.is_independent());
        if flags.has(SchedFlags::CUSTOM) {
            // SAFETY: C3 keeps the context from becoming vacant.
            fiber.set_name(unsafe { context.name() });
        }
        let stays = is_light && !flags.has(SchedFlags::MOVABLE);
        let binding = if stays { SchedFlags::BOUND } else { SchedFlags::NONE };
        let flags = flags.without(SchedFlags::SPREAD) | SchedFlags::STARTED | binding;
        let runnable = Runnable(Tagged::new(context, flags.0));
        current::set(Some(runnable.0));
        // SAFETY: C3; `STARTED` keeps the context's own copy of the closure from being used.
        let step = unsafe {
            if is_light { fiber.start(call, entry_key) } else { fiber.start_independent(call) }
        };
        runnable.after_turn(step)
    }

    /// Runs the thread to its end on the caller's own stack, with no fiber. If it blocks, the
    /// calling kernel thread sleeps.
    pub(crate) fn run_on_kernel_thread(self) -> Ended {
        let Call { function, arguments: [first, second] } = self.call();
        let runnable = self.runnable.with(SchedFlags::STARTED | SchedFlags::KERNEL);
        let context = runnable.context();
        let outer = current::running();
        current::set(Some(runnable.0));
        // SAFETY: C3.
        let ending = Ending::from_byte(unsafe { function(first, second) });
        current::set(outer);
        // SAFETY: the ending is this context's (C7).
        unsafe { ending.complete(context) }
    }
}

/// Running. Only a runner's loop calls `resume` and `poll`.
impl Runnable {
    /// Copies the job of a thread that has not started, for a lane's slot.
    ///
    /// # Safety
    /// The caller may write to `copy`.
    pub(crate) unsafe fn copy_job(&self, copy: *mut Job) {
        // SAFETY: C3, and the caller's promise.
        self.context().job.with(|job| unsafe { Job::copy(job, copy) });
    }

    pub(crate) fn into_unstarted(self) -> Result<Unstarted<'static>, Runnable> {
        let job = &self.context().job;
        if self.is_unstarted_thread() { Ok(Unstarted { runnable: self, job }) } else { Err(self) }
    }

    /// Continues a started thread until it pauses or ends.
    #[inline(always)]
    pub(crate) fn resume(self) -> Ran {
        assert!(self.flags().is_started_thread());
        // SAFETY: C3; a started thread that is not running has its fiber in the payload.
        let fiber: Suspended = self.context().with_payload(|at| unsafe { Payload::take(at) });
        current::set(Some(self.0));
        match fiber.resume() {
            Ok(step) => self.after_turn(step),
            Err(fiber) => {
                current::set(None);
                // SAFETY: C3; it has just been taken from there.
                self.context().with_payload(|at| unsafe { Payload::put(at, fiber) });
                Ran::Refused(self)
            }
        }
    }

    #[inline(always)]
    fn after_turn(mut self, step: Step) -> Ran {
        let at_end_of_turn = current::running();
        current::set(None);
        let context = self.context();
        match step {
            Step::Paused(mut fiber, waits) => {
                if !self.flags().has(SchedFlags::BOUND) {
                    out_of_line();
                    self = self.with_latest_class(at_end_of_turn);
                    if self.flags().has(SchedFlags::LIGHT) {
                        self = self.unbind_unless_panicking(&mut fiber);
                    }
                }
                // SAFETY: C3; the closure has left the payload, and no outcome has come.
                context.with_payload(|payload| unsafe { Payload::put(payload, fiber) });
                Ran::Paused(self, WakeReasons(waits))
            }
            Step::Finished(mut fiber, ending) => {
                if self.flags().has(SchedFlags::CUSTOM) {
                    fiber.set_name(None);
                }
                // SAFETY: the byte is the ending that this context's entry returned (C7).
                Ran::Ended(unsafe { Ending::from_byte(ending).complete(context) }, fiber)
            }
        }
    }

    /// Picks up any change of class that the work made during its turn. `at_end_of_turn` is the
    /// thread-local copy of this `Runnable`, which [`current::set_class`] updates, and which
    /// differs from `self` in no other way.
    #[inline(always)]
    fn with_latest_class(self, at_end_of_turn: Option<Tagged>) -> Runnable {
        at_end_of_turn.map_or(self, Runnable)
    }

    /// Lets a movable thread that has just suspended resume on any worker.
    #[inline(always)]
    fn unbind_unless_panicking(self, fiber: &mut Suspended) -> Runnable {
        // std counts panics in progress for each kernel thread. A thread that moved while unwinding
        // would leave its count behind, so it is bound from now on.
        if std::thread::panicking() {
            LATE_BOUND_THREADS.set(LATE_BOUND_THREADS.get() + 1);
            fiber.bind(BOUND_LATE);
            return self.with(SchedFlags::BOUND);
        }
        // SAFETY: S3; a started thread that is not bound was built with `movable`.
        unsafe { fiber.unbind() };
        self
    }

    /// Polls a task once, or drops its future if it was aborted. Returns `Err(self)` if it is still
    /// pending.
    #[inline(always)]
    pub(crate) fn poll(self, waker: &Waker) -> Result<Ended, Runnable> {
        assert!(self.flags().is_task());
        let context = self.context();
        context.state.take(WakeReasons::WAKE);
        context.forget_wait();
        current::set(Some(self.0));
        // SAFETY: C3; the payload of a task that has not ended is its future.
        let polled = unsafe {
            let entry = context.job.with(|job| (*job).entry);
            if context.state.load().has(ABORT) {
                Poll::Ready((entry.cancel)(context, Failure::Cancelled))
            } else {
                (entry.poll)(context, &mut task::Context::from_waker(waker))
            }
        };
        let at_end_of_turn = current::running();
        current::set(None);
        match polled {
            // SAFETY: the ending is this context's (C7).
            Poll::Ready(ending) => Ok(unsafe { ending.complete(context) }),
            Poll::Pending => Err(self.with_latest_class(at_end_of_turn)),
        }
    }

    /// Ends the work without running any more of it. An unstarted closure, or a future, is dropped.
    /// A started thread is abandoned instead, because others may still borrow from its stack.
    pub(crate) fn cancel(self) -> Ended {
        self.fail(Failure::Cancelled)
    }

    /// As [`cancel`](Self::cancel), but unless it is abandoned, its joiner gets `failure`.
    pub(crate) fn fail(self, failure: Failure) -> Ended {
        let context = self.context();
        // Whoever the caller is, destructors run as they would in an aborted task: they see the
        // work's own locals, and cannot block.
        // SAFETY: C3, and the flags say what the payload holds.
        let ending = current::without_blocking(self.0, || unsafe {
            if self.flags().is_started_thread() {
                if !self.flags().has(SchedFlags::LIGHT) {
                    context.with_payload(|fiber| HostQueue::abandon(&mut *Payload::place(fiber)));
                }
                join::abandon(context)
            } else {
                (context.job.with(|job| (*job).entry).cancel)(context, failure)
            }
        });
        // SAFETY: the ending is this context's (C7).
        unsafe { ending.complete(context) }
    }
}
