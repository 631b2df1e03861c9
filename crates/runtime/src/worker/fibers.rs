//! A worker's idle fibers, and the threads that must wait because the kernel has refused what a fiber needs.

use std::collections::VecDeque;
use std::mem;

use super::{Callback, Worker};
use crate::context::Runnable;
use crate::sched::{FiberKind, Phase, Scheduler, StackSizes};
use crate::stack::{DonorCache, Fiber, FiberCache, Shortage, StackSize};
use crate::sys::clock::{self, NEVER, Nanos, RETRY_PERIOD};
use crate::sys::hooks;

pub(super) struct Fibers {
    light: FiberCache,
    independent: DonorCache,
    sizes: StackSizes,
    waiters: Vec<(FiberKind, VecDeque<Runnable>)>,
    /// [`NEVER`] while no thread waits.
    pub(super) retry_at: Nanos,
}

impl Fibers {
    pub(super) fn new(Scheduler { stacks, donors, settings, .. }: &Scheduler) -> Fibers {
        let uses_slow_path = settings.carries_spans || hooks::installed().is_some();
        Fibers {
            light: FiberCache::new(stacks.clone(), uses_slow_path),
            independent: DonorCache::new(donors.clone()),
            sizes: settings.stack_sizes,
            waiters: Vec::new(),
            retry_at: NEVER,
        }
    }

    #[inline(always)]
    fn put(&mut self, fiber: Fiber) {
        if fiber.is_independent() { self.independent.put(fiber) } else { self.light.put(fiber) }
    }

    pub(super) fn needs_trim(&self) -> bool {
        self.light.needs_trim() || self.independent.needs_trim()
    }

    /// Frees idle fibers. Returns false if there are more to free, and it should be called again soon.
    pub(super) fn trim(&mut self) -> bool {
        self.independent.trim();
        self.light.trim()
    }

    /// Returns the idle fibers to the shared pools.
    #[cold]
    fn share(&mut self) {
        self.light.clear();
        self.independent.clear();
        if self.retry_at != NEVER {
            self.retry_at = 0;
        }
    }

    pub(super) fn give_up(&mut self, left: &mut Vec<Runnable>) {
        self.share();
        left.extend(self.waiters.drain(..).flat_map(|(_, threads)| threads));
    }
}

impl Worker {
    /// What a thread needs, given the stack size that it has asked for.
    pub(crate) fn fiber_kind(&self, is_light: bool, size: Option<StackSize>) -> FiberKind {
        FiberKind { is_light, size: size.unwrap_or(self.fibers.sizes.of(is_light)) }
    }

    #[inline(always)]
    pub(crate) fn take_fiber(&mut self, kind: FiberKind) -> Result<Fiber, Shortage> {
        if kind.is_light {
            self.fibers.light.take(kind.size).map_err(|_| Shortage::Stacks)
        } else {
            self.fibers.independent.take(kind.size).map_or_else(|| self.find_donor(kind.size), Ok)
        }
    }

    /// It may wait for a donor to be made. The worker stays borrowed meanwhile, since a spare would only wait too.
    #[cold]
    fn find_donor(&mut self, size: StackSize) -> Result<Fiber, Shortage> {
        self.scheduler.note_independent_thread();
        let found = self.fibers.independent.find(size);
        // The wait is no part of the turn.
        self.shared.status.publish_activity(self.shared.status.activity(), clock::now());
        found
    }

    #[inline(always)]
    pub(crate) fn put_fiber(&mut self, fiber: Fiber) {
        self.fibers.put(fiber);
        self.share_stacks_if_short();
    }

    #[inline(always)]
    pub(super) fn share_stacks_if_short(&mut self) {
        if self.layout.is_short_of_stacks {
            self.fibers.share();
        }
    }

    pub(crate) fn has_threads_waiting_for_fibers(&self) -> bool {
        self.fibers.retry_at != NEVER
    }

    #[cold]
    pub(crate) fn wait_for_fiber(&mut self, thread: Runnable, kind: FiberKind, shortage: Shortage) {
        let Fibers { waiters, retry_at, .. } = &mut self.fibers;
        *retry_at = (*retry_at).min(self.meter.now() + RETRY_PERIOD);
        if let Some((_, threads)) = waiters.iter_mut().find(|(needed, _)| *needed == kind) {
            return threads.push_back(thread);
        }
        waiters.push((kind, [thread].into()));
        self.callbacks.push(Callback::LogShortage(shortage));
        self.scheduler.set_shortage(kind, Some(shortage));
        // Sleeping workers may have idle fibers, and must wake to share them.
        self.scheduler.layout().workers().for_each(|worker| worker.mailbox.wake());
    }

    pub(super) fn retry_for_fibers(&mut self, now: Nanos) {
        if self.fibers.retry_at <= now {
            self.requeue_waiters(now);
        }
    }

    /// Queues again as many waiting threads as there are fibers for. During shutdown it queues them
    /// all, to be cancelled.
    #[cold]
    fn requeue_waiters(&mut self, now: Nanos) {
        let is_running = self.scheduler.is_in(Phase::Running);
        // Each fiber is held until the end, so that no two threads are queued on account of one.
        let mut reserved = Vec::new();
        for (kind, mut threads) in mem::take(&mut self.fibers.waiters) {
            let mut reserve = || self.take_fiber(kind).map(|fiber| reserved.push(fiber)).is_ok();
            let served = threads.iter().take_while(|_| !is_running || reserve()).count();
            threads.drain(..served).for_each(|thread| self.admit(thread));
            if threads.is_empty() {
                self.scheduler.set_shortage(kind, None);
            } else {
                self.fibers.waiters.push((kind, threads));
            }
        }
        self.fibers.retry_at =
            if self.fibers.waiters.is_empty() { NEVER } else { now + RETRY_PERIOD };
        for fiber in reserved {
            self.fibers.put(fiber);
        }
    }
}
