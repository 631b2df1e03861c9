//! Stopping a runtime: cancel what has not started, wait for what has, then stop the workers.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use crate::context::{self, Woken};
use crate::cores::{Controller, Reconnector};
use crate::ops::{ambient, wake};
use crate::sched::{Layout, Mailbox, Phase, Scheduler};
use crate::sys::clock::{self, MILLISECOND, Nanos};
use crate::worker::Rescuer;

const FIRST_PAUSE: Duration = Duration::from_micros(20);
const LONGEST_PAUSE: Duration = Duration::from_millis(5);
/// Even after the deadline, shutdown waits this long for the workers to exit. That is enough for any
/// that is not stuck.
const MIN_EXIT_WAIT: Nanos = 10 * MILLISECOND;

/// What shutdown must stop: the workers, which the controller owns, and the runtime's other threads.
pub(super) struct RuntimeThreads {
    pub(super) scheduler: Arc<Scheduler>,
    pub(super) controller: Arc<Controller>,
    pub(super) monitor: Option<thread::JoinHandle<()>>,
    pub(super) reconnector: Option<Reconnector>,
}

/// What to wait for, and at most how long.
#[derive(Clone, Copy)]
pub(super) enum WaitUntil {
    /// All work has finished or is blocked.
    Quiet(Duration),
    /// All work has finished.
    Finished(Duration),
}

impl RuntimeThreads {
    pub(super) fn shut_down(self, until: WaitUntil) {
        self.scheduler.enter(Phase::Closing);
        let is_own =
            |found: Option<Arc<Scheduler>>| found.is_some_and(|s| Arc::ptr_eq(&s, &self.scheduler));
        if !is_own(ambient::of_worker()) && !is_own(ambient::scheduler()) {
            return self.wait_and_stop(until);
        }
        // The caller is itself work of this runtime, and would be waiting for its own end.
        let builder = thread::Builder::new().name("arachne-shutdown".to_owned());
        let cpus = Arc::clone(&self.scheduler.settings.cpus);
        if let Err(error) = cpus.spawn(builder, move || self.wait_and_stop(until)) {
            tracing::error!(%error, "could not start a thread to shut the runtime down");
        }
    }

    fn wait_and_stop(mut self, until: WaitUntil) {
        let (WaitUntil::Quiet(timeout) | WaitUntil::Finished(timeout)) = until;
        let deadline = clock::deadline_after(timeout);
        self.scheduler.blocking_pool.close();
        self.wait(until, deadline);

        let workers = self.controller.stop();
        self.reconnector.take().into_iter().for_each(Reconnector::stop);
        self.scheduler.enter(Phase::Stopped);
        workers.iter().for_each(|thread| thread.worker.mailbox.wake());
        if let Some(monitor) = self.monitor.take() {
            monitor.thread().unpark();
            let _ = monitor.join();
        }
        workers.iter().for_each(|thread| thread.worker.driver.close_io());
        self.cancel_for_stuck_workers();
        let deadline = deadline.max(clock::now() + MIN_EXIT_WAIT);
        for thread in workers {
            thread.wait(clock::until(deadline).unwrap_or(Duration::MAX));
        }
    }

    fn wait(&self, until: WaitUntil, deadline: Nanos) {
        let mut pause = FIRST_PAUSE;
        let mut quiet_at_turn = None;
        loop {
            // Read first, since the end of a blocking job can make a thread runnable.
            let has_blocking_jobs = self.scheduler.blocking_pool.threads() > 0;
            let layout = self.scheduler.layout();
            let has_work = self.scheduler.has_unfinished_work();
            if has_work {
                self.evict_parked_tasks(&layout);
            }
            // Workers are read one at a time, so work in transit between two of them can be missed
            // once. The runtime is quiet only if two checks in a row agree, with no turn between.
            let turn = is_quiet(&layout).then(|| layout.turns());
            let stayed_quiet =
                turn.is_some() && std::mem::replace(&mut quiet_at_turn, turn) == turn;
            let is_over = !has_work || (stayed_quiet && matches!(until, WaitUntil::Quiet(_)));
            let left = clock::until(deadline).unwrap_or(Duration::MAX);
            if (is_over && !has_blocking_jobs) || left.is_zero() {
                return;
            }
            thread::sleep(pause.min(left));
            pause = (pause * 2).min(LONGEST_PAUSE);
        }
    }

    /// Cancels the work that waits on workers that are stuck. They cannot cancel it themselves, and
    /// its joiners would wait for ever.
    fn cancel_for_stuck_workers(&self) {
        let (layout, mut stranded) = (self.scheduler.layout(), Vec::new());
        if self.scheduler.has_unfinished_work() {
            for Woken { runnable, worker_id } in
                context::seize_parked(|worker_id, _| layout.assignment(worker_id).is_some())
            {
                wake::cancel_for(Mailbox::at(worker_id), runnable);
            }
        }
        for worker in layout.workers() {
            Rescuer::default().take_everything(worker, &mut stranded);
            stranded.drain(..).for_each(|runnable| wake::cancel_for(worker.mailbox, runnable));
        }
    }

    /// Sends each waiting task to its worker, which drops it. A future's destructor is user code,
    /// which could overrun the deadline if it ran here.
    fn evict_parked_tasks(&self, layout: &Layout) {
        let parked = context::seize_parked(|worker_id, flags| {
            flags.is_task() && layout.assignment(worker_id).is_some()
        });
        parked.into_iter().for_each(|woken| wake::schedule(Some(woken)));
    }
}

fn is_quiet(layout: &Layout) -> bool {
    layout.workers().all(|worker| worker.mailbox.sleep.is_asleep() && !worker.has_mail())
}
