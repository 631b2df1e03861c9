//! One turn: start or resume a thread, or poll a task, and then deal with how the turn ended.
//!
//! The worker is borrowed until just before the turn, and again afterwards if the runner still has it. Everything on the
//! way to a stack switch is inlined: `stack/fiber.rs` says why.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::Loop;
use super::habit::{Habit, TurnTimer};
use super::lifetimes::spread_target;
use crate::context::{
    self, Ended, Origin, Ran, Runnable, SchedFlags, ThreadOptions, Unstarted, WakeReasons,
};
use crate::ops::{budget, hosting, wake};
use crate::sched::Phase;
use crate::stack::Fiber;
use crate::sys::atomics::out_of_line;
use crate::sys::biased::Borrow;
use crate::sys::clock;
use crate::sys::thread_word::kernel_thread_key;
use crate::unwind::contain;
use crate::worker::{Worker, current};

/// The entry-point key for movable and independent threads, which `LifetimeStats` does not count.
const UNTRACKED: usize = 0;

impl<'a> Loop<'a> {
    /// Starts, resumes or polls `runnable`. Returns it if it must be queued again.
    #[inline(always)]
    pub(super) fn give_turn(
        &mut self,
        mut worker: Borrow<'a, Worker>,
        runnable: Runnable,
    ) -> Option<Runnable> {
        if runnable.flags().is_started_thread() {
            worker.count_turn(&runnable);
            drop(worker);
            let ran = runnable.resume();
            return self.after_turn(ran, None);
        }
        match runnable.into_unstarted() {
            Ok(thread) => self.start(worker, thread),
            Err(task) => {
                worker.count_turn(&task);
                drop(worker);
                match task.home() {
                    Some(home) if home != kernel_thread_key() => self.send_home(task, home),
                    _ => self.poll(task),
                }
            }
        }
    }

    #[inline(always)]
    pub(super) fn start(
        &mut self,
        mut worker: Borrow<'a, Worker>,
        thread: Unstarted<'_>,
    ) -> Option<Runnable> {
        worker.count_turn(thread.runnable());
        if !self.scheduler.is_in(Phase::Running) && !self.starts_in_shutdown(thread.runnable()) {
            drop(worker);
            self.cancel(thread.into_runnable());
            return None;
        }
        let flags = thread.runnable().flags();
        let (is_light, mut entry) = (flags.has(SchedFlags::LIGHT), UNTRACKED);
        if is_light && !flags.has(SchedFlags::MOVABLE) {
            entry = thread.entry_point();
            if flags.has(SchedFlags::BOUND)
                && !self.is_anchor
                && let Some(anchor) = self.other_anchor()
            {
                drop(worker);
                return self.send_home(thread.into_runnable(), anchor);
            }
            if !flags.has(SchedFlags::BOUND | SchedFlags::SPREAD)
                && let Some(offset) = self.lifetimes.spread_offset(entry, worker.meter.now())
                && let Some(target) = spread_target(&worker, flags, offset)
            {
                self.spread(worker, thread.into_runnable(), target);
                return None;
            }
        }
        let kind = worker.fiber_kind(is_light, thread.stack_size());
        let fiber = match worker.take_fiber(kind) {
            Ok(fiber) => fiber,
            Err(shortage) => {
                worker.wait_for_fiber(thread.into_runnable(), kind, shortage);
                return None;
            }
        };
        drop(worker);
        thread.runnable().prefetch();
        let ran = thread.start(fiber, entry);
        self.after_turn(ran, Some(entry))
    }

    #[cold]
    fn starts_in_shutdown(&self, thread: &Runnable) -> bool {
        thread.id().ends_with_lender() && !self.scheduler.is_in(Phase::Stopped)
    }

    /// `started` has the thread's entry point, if this was its first turn. Returns work that must be queued.
    #[inline(always)]
    fn after_turn(&mut self, ran: Ran, started: Option<usize>) -> Option<Runnable> {
        match ran {
            Ran::Paused(mut thread, waits) => {
                if let Some(entry) = started.filter(|&entry| entry != UNTRACKED) {
                    self.lifetimes.record_first_pause(entry);
                }
                if !thread.flags().has(SchedFlags::BOUND) {
                    out_of_line();
                    if self.current.runner().worker.is_empty() && waits != WakeReasons::PREEMPTED {
                        self.note_takeover(&mut thread);
                    }
                }
                self.park(thread, waits)
            }
            Ran::Refused(thread) => self.run_elsewhere(thread),
            Ran::Ended(ended, fiber) => {
                match started {
                    Some(entry) => self.lifetimes.record_exit_without_pause(entry),
                    None if fiber.entry_key() != UNTRACKED => {
                        self.lifetimes.record_exit(fiber.entry_key())
                    }
                    None => {}
                }
                if fiber.has_local_tasks() {
                    return self.serve_local_tasks(ended, fiber);
                }
                self.conclude(ended, Some(fiber));
                None
            }
        }
    }

    /// Parks a thread until one of `waits` arrives. Returns the thread if it only yielded, or if it
    /// has been woken already.
    #[inline(always)]
    fn park(&mut self, thread: Runnable, waits: WakeReasons) -> Option<Runnable> {
        match waits {
            WakeReasons::NONE => Some(thread),
            WakeReasons::PREEMPTED => self.queue_preempted(thread),
            _ => thread.park(waits, self.worker_id),
        }
    }

    #[inline(always)]
    fn poll(&mut self, task: Runnable) -> Option<Runnable> {
        if !self.scheduler.is_in(Phase::Running) {
            self.cancel(task);
            return None;
        }
        let waker = wake::future_waker(task.id());
        match budget::with_tokios_budget(|| task.poll(&waker)) {
            Ok(ended) => {
                self.conclude(ended, None);
                None
            }
            Err(task) => task.park(WakeReasons::WAKE, self.worker_id),
        }
    }

    /// Ends work without running any more of it.
    #[cold]
    pub(super) fn cancel(&mut self, runnable: Runnable) {
        self.crew.shared.mailbox.given_up.record(&runnable);
        self.conclude(runnable.cancel(), None);
    }

    #[inline(always)]
    fn conclude(&mut self, ended: Ended, fiber: Option<Fiber>) {
        let Some(mut worker) = self.current.worker() else {
            return self.conclude_without_worker(ended, fiber);
        };
        worker.shared.counters.finished.add(1);
        if let Some(fiber) = fiber {
            worker.put_fiber(fiber);
        }
        if let Some(vacant) = ended.vacant {
            worker.contexts.put(vacant);
        }
        drop(worker);
        if let Some(joiner) = ended.joiner {
            contain(|| joiner.wake());
        }
    }

    #[cold]
    fn conclude_without_worker(&self, ended: Ended, fiber: Option<Fiber>) {
        if self.scheduler.process.is_ancestor() {
            // The pools' locks may be held for ever.
            return std::mem::forget((ended, fiber));
        }
        if let Some(fiber) = fiber.filter(Fiber::is_independent) {
            self.scheduler.donors.put([fiber]);
        }
        current::count_end();
        wake::conclude(ended);
    }

    /// Local tasks that outlive their spawner still need its thread-locals, so a new thread runs them on its
    /// fiber.
    #[cold]
    #[inline(never)]
    fn serve_local_tasks(&mut self, ended: Ended, fiber: Fiber) -> Option<Runnable> {
        current::count_spawn();
        self.conclude(ended, None);
        let name = Some(Arc::new("local tasks".to_owned()));
        let options = ThreadOptions { name, ..ThreadOptions::default() };
        let (thread, joiner) = context::take_vacant().thread(
            SchedFlags::NONE,
            options,
            hosting::serve_remaining_tasks,
        );
        let _ = joiner.release();
        Origin::caller().label(&thread);
        if let Some(mut worker) = self.current.worker() {
            worker.count_turn(&thread);
        }
        let Ok(thread) = thread.into_unstarted() else { unreachable!("it is a new thread") };
        let ran = thread.start(fiber, UNTRACKED);
        self.after_turn(ran, Some(UNTRACKED))
    }
}

/// Work that runs on another runner than the one that holds its worker.
impl Loop<'_> {
    /// Returns nothing to queue.
    #[cold]
    pub(super) fn send_home(&mut self, runnable: Runnable, home: usize) -> Option<Runnable> {
        if let Err(orphan) = self.crew.send_home(runnable, home, (self.place, self.weight())) {
            self.cancel(orphan);
        }
        None
    }

    /// Makes this runner the anchor, unless another is.
    #[cold]
    fn other_anchor(&mut self) -> Option<usize> {
        let anchor = *self.crew.anchor.get_or_init(kernel_thread_key);
        self.is_anchor = anchor == kernel_thread_key();
        (!self.is_anchor).then_some(anchor)
    }

    #[cold]
    fn note_takeover(&self, thread: &mut Runnable) {
        if !thread.flags().has(SchedFlags::LIGHT) {
            Habit::after_long_turn(self.current.runner().is_computing.load(Relaxed)).store(thread);
        }
    }

    /// Passes on a thread that is bound to another runner, or whose turns keep being long. If the second cannot have a
    /// spare, it runs here after all.
    #[cold]
    #[inline(never)]
    fn run_elsewhere(&mut self, mut thread: Runnable) -> Option<Runnable> {
        if let Some(home) = thread.home() {
            return self.send_home(thread, home);
        }
        let (scheduler, habit) = (self.scheduler, Habit::take(&mut thread));
        // Shedding cannot measure the kernel's queue for the CPUs, so a runtime that sheds must not fill it.
        let would_hide_delay = habit.computes
            && scheduler.settings.shed_above.is_some()
            && scheduler.takeover.crowding(&scheduler.layout()) > 0;
        let can_be_preempted = habit.computes && self.crew.shared.preempted.has_room();
        if !would_hide_delay && !can_be_preempted {
            habit.store(&mut thread);
            thread = self.crew.run_on_spare(thread, habit.computes).err()?;
            Habit::take(&mut thread);
        }
        let ran = thread.resume();
        self.after_turn(ran, None)
    }

    #[inline(never)]
    pub(super) fn give_turn_without_worker(&mut self, mut runnable: Runnable) {
        let runner = self.current.runner();
        runner.debug_info.begin_turn(&runnable);
        runner.calls.store(0, Relaxed);
        let yielded = if self.scheduler.is_in(Phase::Stopped) || runnable.flags().is_task() {
            self.poll(runnable)
        } else if runnable.is_unstarted_thread() {
            // It needs the worker's fibers. When it comes here again, the worker will come with it.
            Some(runnable)
        } else {
            let timer =
                runnable.home().is_none().then(|| TurnTimer::start(Habit::take(&mut runnable)));
            match (runnable.resume(), timer) {
                (Ran::Paused(mut thread, waits), Some(timer)) => {
                    timer.stop(self.scheduler.takeover.threshold()).store(&mut thread);
                    self.park(thread, waits)
                }
                (ran, _) => self.after_turn(ran, None),
            }
        };
        self.send_to_worker(yielded);
    }
}

/// A preempted thread may hold any lock, so these take none, and allocate nothing, while they have one.
impl Loop<'_> {
    #[cold]
    #[inline(never)]
    fn queue_preempted(&mut self, thread: Runnable) -> Option<Runnable> {
        let id = thread.id();
        let refused = match self.current.worker() {
            Some(mut worker) => worker.queue_preempted(thread, clock::now()).err(),
            None => Some(thread),
        };
        if let Some(thread) = refused {
            // The worker or the room has gone since the handler looked.
            let ran = thread.resume();
            return self.after_turn(ran, None);
        }
        self.scheduler.record_preemption(&self.crew.shared, id);
        None
    }

    /// Finishes the turn of a stranded thread on a standby, even if the runtime has stopped.
    pub(super) fn rescue(&mut self, thread: Runnable) {
        let runner = self.current.runner();
        runner.debug_info.begin_turn(&thread);
        runner.calls.store(0, Relaxed);
        runner.set_computing(true);
        let ran = thread.resume();
        let yielded = self.after_turn(ran, None);
        runner.set_computing(false);
        runner.debug_info.clear();
        self.send_to_worker(yielded);
        self.cancel_parked_after_stop();
    }
}
