//! Starting an independent thread, which needs a fiber that has a donor.

use std::sync::Arc;

use super::Runner;
use crate::context::{Origin, Ran, Runnable, SchedFlags, ThreadOptions, Unstarted};
use crate::ops::hosting;
use crate::sched::FiberKind;
use crate::stack::{Fiber, Shortage, StackSize};
use crate::sys::clock::{self, MILLISECOND, Nanos};

/// Making a batch of donors takes a few milliseconds.
const LONGEST_WAIT_FOR_DONOR: Nanos = 50 * MILLISECOND;

impl Runner<'_> {
    #[inline(never)]
    pub(super) fn start_independent(
        &mut self,
        thread: Unstarted<'_>,
        now: Nanos,
    ) -> Option<Runnable> {
        let size = thread.stack_size().unwrap_or(self.stack_sizes.independent);
        let fiber = match self.donors.take(size).map_or_else(|| self.find_donor(size), Ok) {
            Ok(fiber) => fiber,
            Err(shortage) => {
                let kind = FiberKind { size, is_light: false };
                self.wait_for_fiber(thread.into_runnable(), kind, shortage, now);
                return None;
            }
        };
        thread.runnable().prefetch();
        self.run_independent(thread, fiber)
    }

    #[inline(always)]
    fn run_independent(&mut self, thread: Unstarted<'_>, fiber: Fiber) -> Option<Runnable> {
        match thread.start_independent(fiber) {
            Ran::Paused(runnable, waits) => self.park(runnable, waits),
            Ran::Ended(ended, fiber) => {
                self.conclude(ended);
                self.reuse_independent(fiber)
            }
        }
    }

    #[cold]
    pub(super) fn find_donor(&mut self, size: StackSize) -> Result<Fiber, Shortage> {
        self.refs.scheduler.note_independent_thread();
        // A spare would only wait for a donor too, so the worker does not count as stuck for a while.
        let status = &self.refs.shared.status;
        status.publish_activity(status.activity(), clock::now() + LONGEST_WAIT_FOR_DONOR);
        let found = self.donors.find(size);
        status.publish_activity(status.activity(), clock::now());
        found
    }

    /// Deals with the fiber of a thread that has ended. Returns work that must be queued.
    #[inline(always)]
    pub(super) fn reuse_independent(&mut self, fiber: Fiber) -> Option<Runnable> {
        if fiber.has_local_tasks() {
            return self.serve_local_tasks(fiber);
        }
        self.donors.put(fiber);
        self.share_stacks_if_short();
        None
    }

    /// Local tasks that outlive their spawner still need its thread-locals, so a new thread runs them on its
    /// fiber.
    #[cold]
    #[inline(never)]
    fn serve_local_tasks(&mut self, fiber: Fiber) -> Option<Runnable> {
        let name = Some(Arc::new("local tasks".to_owned()));
        let options = ThreadOptions { name, ..ThreadOptions::default() };
        let vacant = self.refs.local().contexts.take();
        let (thread, joiner) =
            vacant.thread(SchedFlags::NONE, options, hosting::serve_remaining_tasks);
        let _ = joiner.release();
        Origin::caller().label(&thread);
        self.refs.shared.counters.spawned.add(1);
        self.count_turn(&thread);
        let Ok(thread) = thread.into_unstarted() else { unreachable!("it is a new thread") };
        self.run_independent(thread, fiber)
    }
}
