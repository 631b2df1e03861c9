//! One turn: start or resume a thread, or poll a task, and then deal with how the turn ended.
//!
//! Everything on the way to a stack switch is inlined. `stack/fiber.rs` says why.

mod independent;

use std::collections::VecDeque;
use std::mem;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use arachne_policy::Class;

use super::WorkerRefs;
use super::lifetimes::LifetimeStats;
use crate::Error;
use crate::context::{self, Ended, Ran, Runnable, SchedFlags, Unstarted, WakeReasons, WorkerId};
use crate::ops::wake;
use crate::sched::{Assignment, FiberKind, Phase, Route, StackSizes, StuckFor};
use crate::stack::{DonorCache, Fiber, FiberCache, Shortage};
use crate::sys::atomics::out_of_line;
use crate::sys::clock::{MILLISECOND, NEVER, Nanos};
use crate::sys::hooks;
use crate::unwind::contain;

/// The entry-point key for movable and independent threads, which [`LifetimeStats`] does not count.
const UNTRACKED: usize = 0;
/// Nothing announces that other code has freed address space or threads, so a worker that could not get a
/// fiber tries again this often.
const RETRY_PERIOD: Nanos = 10 * MILLISECOND;

pub(super) struct Runner<'a> {
    refs: WorkerRefs<'a>,
    turns: u64,
    calls_this_turn: &'static AtomicUsize,
    /// Idle fibers for light threads, and for independent ones.
    fibers: FiberCache,
    donors: DonorCache,
    stack_sizes: StackSizes,
    lifetimes: LifetimeStats,
    /// Threads that cannot start, because the kernel has refused what their fibers need.
    waiters: Vec<(FiberKind, VecDeque<Runnable>)>,
    /// [`NEVER`] while no thread waits for a fiber.
    retry_at: Nanos,
}

impl<'a> Runner<'a> {
    pub(super) fn new(refs: WorkerRefs<'a>) -> Runner<'a> {
        let (stacks, settings) = (refs.scheduler.stacks.clone(), &refs.scheduler.settings);
        Runner {
            refs,
            turns: refs.shared.counters.turns.get(),
            calls_this_turn: &refs.shared.mailbox.calls_this_turn,
            fibers: FiberCache::new(stacks, settings.carries_spans || hooks::installed().is_some()),
            donors: DonorCache::new(refs.scheduler.donors.clone()),
            stack_sizes: settings.stack_sizes,
            lifetimes: LifetimeStats::default(),
            waiters: Vec::new(),
            retry_at: NEVER,
        }
    }

    /// How many turns this worker has given.
    #[inline(always)]
    pub(super) fn turns(&self) -> u64 {
        self.turns
    }

    /// Whether any thread has started here, can never leave, and has not finished.
    pub(super) fn has_bound_threads(&self) -> bool {
        self.lifetimes.has_live_threads()
    }

    /// Whether any thread or task needs this worker's kernel thread to live on.
    pub(super) fn is_needed(&self) -> bool {
        self.has_bound_threads()
            || context::has_bound_a_movable_thread()
            || context::has_local_tasks()
            || self.retry_at != NEVER
    }

    /// Starts, resumes or polls `runnable`. Returns it if it must be queued again. `now` may be a
    /// few microseconds old.
    #[inline(always)]
    pub(super) fn give_turn(&mut self, runnable: Runnable, now: Nanos) -> Option<Runnable> {
        self.count_turn(&runnable);
        if runnable.flags().is_started_thread() {
            return self.resume(runnable);
        }
        match runnable.into_unstarted() {
            Ok(thread) => self.start(thread, now),
            Err(task) => self.poll(task),
        }
    }

    /// As [`give_turn`](Self::give_turn), for a new thread whose closure is still in a lane's slot.
    #[inline(always)]
    pub(super) fn give_first_turn(
        &mut self,
        thread: Unstarted<'_>,
        now: Nanos,
    ) -> Option<Runnable> {
        self.count_turn(thread.runnable());
        self.start(thread, now)
    }

    #[inline(always)]
    fn count_turn(&mut self, runnable: &Runnable) {
        self.turns += 1;
        self.calls_this_turn.store(0, Relaxed);
        self.refs.debug_info.begin_turn(runnable);
    }

    #[inline(always)]
    fn start(&mut self, thread: Unstarted<'_>, now: Nanos) -> Option<Runnable> {
        if !self.refs.scheduler.is_in(Phase::Running) && !self.starts_in_shutdown(thread.runnable())
        {
            self.cancel(thread.into_runnable());
            return None;
        }
        let flags = thread.runnable().flags();
        if !flags.has(SchedFlags::LIGHT) {
            out_of_line();
            return self.start_independent(thread, now);
        }
        let entry = if flags.has(SchedFlags::MOVABLE) { UNTRACKED } else { thread.entry_point() };
        if !flags.has(SchedFlags::BOUND | SchedFlags::SPREAD | SchedFlags::MOVABLE)
            && let Some(offset) = self.lifetimes.spread_offset(entry, now)
            && let Some(target) = self.spread_target(flags.class(), offset, now)
        {
            self.refs.local().outbox.send(target, thread.into_runnable().spread());
            return None;
        }
        let size = thread.stack_size().unwrap_or(self.stack_sizes.light);
        let fiber = match self.fibers.take(size) {
            Ok(fiber) => fiber,
            Err(_) => {
                let kind = FiberKind { size, is_light: true };
                self.wait_for_fiber(thread.into_runnable(), kind, Shortage::Stacks, now);
                return None;
            }
        };
        thread.runnable().prefetch();
        match thread.start(fiber, entry) {
            Ran::Paused(runnable, waits) => {
                if entry != UNTRACKED {
                    self.lifetimes.record_first_pause(entry);
                }
                self.park(runnable, waits)
            }
            Ran::Ended(ended, fiber) => {
                self.lifetimes.record_exit_without_pause(entry);
                self.finish_thread(ended, fiber);
                None
            }
        }
    }

    #[cold]
    fn starts_in_shutdown(&self, thread: &Runnable) -> bool {
        thread.id().ends_with_lender() && !self.refs.scheduler.is_in(Phase::Stopped)
    }

    #[inline(always)]
    fn resume(&mut self, thread: Runnable) -> Option<Runnable> {
        match thread.resume() {
            Ran::Paused(runnable, waits) => self.park(runnable, waits),
            Ran::Ended(ended, fiber) => {
                if fiber.entry_key() != UNTRACKED {
                    self.lifetimes.record_exit(fiber.entry_key());
                } else if fiber.is_independent() {
                    self.conclude(ended);
                    return self.reuse_independent(fiber);
                }
                self.finish_thread(ended, fiber);
                None
            }
        }
    }

    #[inline(always)]
    fn poll(&mut self, task: Runnable) -> Option<Runnable> {
        if !self.refs.scheduler.is_in(Phase::Running) {
            self.cancel(task);
            return None;
        }
        let waker = wake::future_waker(task.id());
        match task.poll(&waker) {
            Ok(ended) => {
                self.conclude(ended);
                None
            }
            Err(task) => {
                let woken_meanwhile = task.park(WakeReasons::WAKE, self.refs.id)?;
                self.unless_class_changed(woken_meanwhile)
            }
        }
    }

    /// Parks a thread until one of `waits` arrives. Returns the thread if it only yielded, or if it
    /// has been woken already.
    #[inline(always)]
    fn park(&mut self, thread: Runnable, waits: WakeReasons) -> Option<Runnable> {
        match waits {
            WakeReasons::NONE if thread.flags().has(SchedFlags::BOUND) => Some(thread),
            WakeReasons::NONE => {
                out_of_line();
                self.unless_class_changed(thread)
            }
            _ => thread.park(waits, self.refs.id),
        }
    }

    /// Returns `yielded`, unless it changed its class during its turn, as it does to enter a stage.
    /// Then it is routed now, so that its hop to another core does not wait for an upkeep.
    #[inline(always)]
    fn unless_class_changed(&mut self, yielded: Runnable) -> Option<Runnable> {
        if yielded.flags().class() == self.refs.debug_info.class() {
            return Some(yielded);
        }
        self.refs.local().admit(yielded);
        None
    }

    #[inline(always)]
    fn finish_thread(&mut self, ended: Ended, fiber: Fiber) {
        self.fibers.put(fiber);
        self.share_stacks_if_short();
        self.conclude(ended);
    }

    /// Ends work without running any more of it.
    #[cold]
    pub(super) fn cancel(&mut self, runnable: Runnable) {
        self.refs.shared.mailbox.given_up.record(&runnable);
        self.conclude(runnable.cancel());
    }

    #[inline(always)]
    fn conclude(&mut self, Ended { joiner, vacant }: Ended) {
        self.refs.shared.counters.finished.add(1);
        if let Some(vacant) = vacant {
            self.refs.local().contexts.put(vacant);
        }
        if let Some(joiner) = joiner {
            contain(|| joiner.wake());
        }
    }

    /// The worker, `offset` places after this one, on which a long-lived thread should start.
    /// It is started if need be. `None` if that fails, or it is this worker, or it is stuck.
    #[cold]
    fn spread_target(&self, class: Class, offset: usize, now: Nanos) -> Option<WorkerId> {
        let local = self.refs.local();
        // The inner threads of a tree live long only because they wait for the others.
        let route = local.layout.route(class).filter(|_| !local.has_many_joiners());
        let Route { spread_targets, unstarted_targets, .. } = route?;
        let own = spread_targets.iter().position(|&id| id == self.refs.id).unwrap_or(0);
        let index = (own + offset) % (spread_targets.len() + unstarted_targets);
        let Some(&target) = spread_targets.get(index) else {
            drop(local);
            let added = self.refs.scheduler.control()?.add_worker();
            self.refs.local().refresh_layout();
            return added;
        };
        let Assignment { worker: target, stand_in, .. } = local.layout.assignment(target)?;
        let is_stuck = stand_in.is_some() || target.status.is_stuck(now, StuckFor::SPREADING);
        (target.id() != self.refs.id && !is_stuck).then(|| target.id())
    }
}

/// Looking after fibers.
impl Runner<'_> {
    /// Retries the threads that wait for a fiber, if that is due.
    #[inline(always)]
    pub(super) fn retry_if_due(&mut self, now: Nanos) {
        if self.retry_at <= now {
            self.retry_waiters(now);
        }
    }

    pub(super) fn next_retry(&self) -> Nanos {
        self.retry_at
    }

    pub(super) fn needs_trim(&self) -> bool {
        self.fibers.needs_trim() || self.donors.needs_trim()
    }

    /// Frees idle fibers. Returns false if there are more to free, and it should be called again soon.
    pub(super) fn trim(&mut self) -> bool {
        self.donors.trim();
        self.fibers.trim()
    }

    /// While any worker is short of fibers, returns this one's spare ones to the shared pools.
    #[inline(always)]
    pub(super) fn share_stacks_if_short(&mut self) {
        if self.refs.local.borrow().layout.is_short_of_stacks {
            self.share_stacks();
        }
    }

    #[cold]
    pub(super) fn share_stacks(&mut self) {
        self.fibers.clear();
        self.donors.clear();
        if self.retry_at != NEVER {
            self.retry_at = 0;
        }
    }

    pub(super) fn take_waiters(&mut self) -> Vec<Runnable> {
        self.waiters.drain(..).flat_map(|(_, threads)| threads).collect()
    }

    #[cold]
    fn wait_for_fiber(
        &mut self,
        thread: Runnable,
        kind: FiberKind,
        shortage: Shortage,
        now: Nanos,
    ) {
        if let Some((_, threads)) = self.waiters.iter_mut().find(|(needed, _)| *needed == kind) {
            threads.push_back(thread);
        } else {
            tracing::error!("new threads must wait: {}", Error::from(shortage));
            self.waiters.push((kind, [thread].into()));
            self.refs.scheduler.set_shortage(kind, Some(shortage));
            // Sleeping workers may have spare fibers, and must wake to share them.
            self.refs.scheduler.layout().workers().for_each(|worker| worker.mailbox.wake());
        }
        self.retry_at = self.retry_at.min(now + RETRY_PERIOD);
    }

    /// Queues again as many waiting threads as there are fibers for. During shutdown it queues them
    /// all, to be cancelled.
    #[cold]
    fn retry_waiters(&mut self, now: Nanos) {
        let is_running = self.refs.scheduler.is_in(Phase::Running);
        // Each fiber is held until the end, so that no two threads are queued on account of one.
        let mut reserved = Vec::new();
        for (kind, mut threads) in mem::take(&mut self.waiters) {
            let mut reserve = || self.take_fiber(kind).map(|fiber| reserved.push(fiber)).is_some();
            let served = threads.iter().take_while(|_| !is_running || reserve()).count();
            threads.drain(..served).for_each(|thread| self.refs.local().admit(thread));
            if threads.is_empty() {
                self.refs.scheduler.set_shortage(kind, None);
            } else {
                self.waiters.push((kind, threads));
            }
        }
        self.retry_at = if self.waiters.is_empty() { NEVER } else { now + RETRY_PERIOD };
        for fiber in reserved {
            if fiber.is_independent() { self.donors.put(fiber) } else { self.fibers.put(fiber) }
        }
    }

    fn take_fiber(&mut self, FiberKind { size, is_light }: FiberKind) -> Option<Fiber> {
        if is_light { self.fibers.take(size).ok() } else { self.find_donor(size).ok() }
    }
}
