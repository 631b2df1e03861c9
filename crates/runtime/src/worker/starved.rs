//! Threads that wait because no stack could be mapped for them.

use std::collections::VecDeque;
use std::io;

use super::Worker;
use crate::Error;
use crate::context::Runnable;
use crate::sched::Phase;
use crate::stack::StackSize;
use crate::sys::clock::{MILLISECOND, NEVER, Nanos};

/// Stacks that other workers or other code free are noticed only by trying again.
const BETWEEN_RETRIES: Nanos = 10 * MILLISECOND;

pub(super) struct StackWaiters {
    threads: VecDeque<(Runnable, StackSize)>,
    next_retry: Nanos,
}

impl StackWaiters {
    pub(super) fn new() -> StackWaiters {
        StackWaiters { threads: VecDeque::new(), next_retry: NEVER }
    }

    #[inline(always)]
    pub(super) fn next_retry(&self) -> Nanos {
        self.next_retry
    }

    pub(super) fn take_all(&mut self) -> impl Iterator<Item = Runnable> {
        self.threads.drain(..).map(|(thread, _)| thread)
    }
}

impl Worker<'_> {
    #[cold]
    pub(super) fn starve(
        &mut self,
        thread: Runnable,
        size: StackSize,
        error: &io::Error,
    ) -> Option<Runnable> {
        if self.starved.next_retry == NEVER {
            tracing::error!(%error, "{}", Error::StacksExhausted);
            self.scheduler.set_short_of_stacks(true);
            self.scheduler.layout().workers().for_each(|worker| worker.mailbox.wake());
        }
        self.starved.threads.push_back((thread, size));
        self.starved.next_retry = self.meter.now() + BETWEEN_RETRIES;
        None
    }

    /// Returns this worker's spare stacks to the pool, where any starved thread can have them.
    #[cold]
    pub(super) fn share_stacks(&mut self) {
        self.fibers.clear();
        if self.starved.next_retry != NEVER {
            self.starved.next_retry = 0;
        }
    }

    /// Queues again as many threads as there are stacks for.
    #[cold]
    pub(super) fn retry_starved(&mut self, now: Nanos) {
        let is_closing = !self.scheduler.is_in(Phase::Running);
        let mut stacks = Vec::new();
        while let Some((thread, size)) = self.starved.threads.pop_front() {
            if !is_closing {
                let Ok(fiber) = self.fibers.take(size) else {
                    // To the back, in case it is only this thread's size that cannot be had.
                    self.starved.threads.push_back((thread, size));
                    break;
                };
                stacks.push(fiber);
            }
            self.local().admit(thread);
        }
        stacks.into_iter().for_each(|fiber| self.fibers.put(fiber));
        self.starved.next_retry = now + BETWEEN_RETRIES;
        if self.starved.threads.is_empty() {
            self.starved.next_retry = NEVER;
            self.scheduler.set_short_of_stacks(false);
        }
    }
}
