//! Starting an independent thread, which needs a donor as well as a stack.

use std::collections::VecDeque;
use std::io;

use super::{RETRY_PERIOD, Runner};
use crate::Error;
use crate::context::{Ran, Runnable, Unstarted};
use crate::sched::Phase;
use crate::sys::clock::Nanos;
use crate::sys::donor::Donor;

#[derive(Default)]
pub(super) struct Donors {
    /// The one that was freed last. Others go to the runtime's pool, since their threads may have
    /// started on other workers.
    warmest: Option<Donor>,
    /// Threads that cannot start, because the kernel has refused a donor.
    pub(super) waiters: VecDeque<Runnable>,
}

impl Runner<'_> {
    #[inline(never)]
    pub(super) fn start_independent(
        &mut self,
        thread: Unstarted<'_>,
        now: Nanos,
    ) -> Option<Runnable> {
        let donor = match self.donors.warmest.take().map_or_else(|| self.find_donor(), Ok) {
            Ok(donor) => donor,
            Err(error) => {
                self.wait_for_donor(thread.into_runnable(), error, now);
                return None;
            }
        };
        let size = thread.stack_size().unwrap_or(self.default_stack_size);
        let fiber = match self.fibers.take(size) {
            Ok(fiber) => fiber,
            Err(error) => {
                self.keep_donor(donor);
                self.wait_for_stack(thread.into_runnable(), size, &error, now);
                return None;
            }
        };
        thread.runnable().prefetch();
        match thread.start_independent(fiber, donor) {
            Ran::Paused(runnable, waits) => self.park(runnable, waits),
            Ran::Ended(ended, mut fiber) => {
                fiber.take_donor().into_iter().for_each(|donor| self.keep_donor(donor));
                self.finish_thread(ended, fiber);
                None
            }
        }
    }

    #[cold]
    fn find_donor(&self) -> io::Result<Donor> {
        let scheduler = self.refs.scheduler;
        scheduler.donors.take().map_or_else(|| scheduler.start_donor(), Ok)
    }

    #[inline(never)]
    pub(super) fn keep_donor(&mut self, donor: Donor) {
        if let Some(previous) = self.donors.warmest.replace(donor) {
            self.refs.scheduler.donors.put(previous);
        }
        if !self.donors.waiters.is_empty() {
            self.retry_at = 0;
        }
    }

    /// Call it before the worker's thread ends.
    pub(in crate::worker) fn return_donor(&mut self) {
        self.donors.warmest.take().into_iter().for_each(|it| self.refs.scheduler.donors.put(it));
    }

    #[cold]
    fn wait_for_donor(&mut self, thread: Runnable, error: io::Error, now: Nanos) {
        if self.donors.waiters.is_empty() {
            tracing::error!("independent threads must wait: {}", Error::os("start a donor")(error));
        }
        self.donors.waiters.push_back(thread);
        self.retry_at = self.retry_at.min(now + RETRY_PERIOD);
    }

    /// Queues again as many waiting threads as there are donors for. During shutdown it queues them
    /// all, to be cancelled.
    pub(super) fn retry_donor_waiters(&mut self, now: Nanos) {
        let (waiting, warmest) = (self.donors.waiters.len(), self.donors.warmest.take());
        let is_running = self.refs.scheduler.is_in(Phase::Running);
        let found = std::iter::repeat_with(|| self.find_donor()).map_while(Result::ok);
        let reserved: Vec<_> =
            warmest.into_iter().chain(found.take(if is_running { waiting } else { 0 })).collect();
        let served = if is_running { reserved.len().min(waiting) } else { waiting };
        self.donors.waiters.drain(..served).for_each(|thread| self.refs.local().admit(thread));
        reserved.into_iter().for_each(|donor| self.refs.scheduler.donors.put(donor));
        if served < waiting {
            self.retry_at = now + RETRY_PERIOD;
        }
    }
}
