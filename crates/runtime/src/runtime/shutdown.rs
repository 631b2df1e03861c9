//! Stopping a runtime: cancel what has not started, wait for what has, then stop the workers.
//!
//! The sampler's thread does that, as its last job. Cancelling runs destructors, which may take any
//! time, so the caller only waits, and can return at its deadline whatever they do.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{mem, thread};

use super::report::log_given_up;
use crate::context::{self, Runnable, Woken, current};
use crate::cores::{Controller, Reconnector, SamplerHandle};
use crate::ops::{ambient, interrupt, wake};
use crate::runner::Crew;
use crate::sched::{Layout, Mailbox, Phase, Scheduler, WorkerShared};
use crate::sync::channel::{self, RecvTimeoutError};
use crate::sys::atomics::lock;
use crate::sys::clock::{self, MILLISECOND, Nanos};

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
    pub(super) sampler: Option<SamplerHandle>,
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

/// Whether the call that begins a shutdown may switch Arachne threads. A drop may not.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum MayBlock {
    Yes,
    No,
}

/// What the sampler and the caller share.
struct Shutdown {
    scheduler: Arc<Scheduler>,
    controller: Arc<Controller>,
    reconnector: Mutex<Option<Reconnector>>,
    monitor: Mutex<Option<thread::JoinHandle<()>>>,
    until: WaitUntil,
    deadline: Nanos,
    is_logged: AtomicBool,
}

impl RuntimeThreads {
    pub(super) fn shut_down(self, until: WaitUntil, may_block: MayBlock) {
        if self.scheduler.process.is_ancestor() {
            return mem::forget(self);
        }
        let can_wait = self.caller_can_wait(may_block);
        let (WaitUntil::Quiet(timeout) | WaitUntil::Finished(timeout)) = until;
        let shutdown = Arc::new(Shutdown {
            scheduler: self.scheduler,
            controller: self.controller,
            reconnector: Mutex::new(self.reconnector),
            monitor: Mutex::new(self.monitor),
            until,
            deadline: clock::deadline_after(timeout),
            is_logged: AtomicBool::new(false),
        });
        shutdown.scheduler.enter(Phase::Closing);
        shutdown.scheduler.pools().for_each(|pool| pool.close());
        // Without a sampler the build has failed, and there is no work.
        let Some(sampler) = self.sampler else {
            // The caller may be a task of tokio's, in which tokio refuses to wait.
            if let Some(tokio) = shutdown.scheduler.tokio.get() {
                tokio.shut_down(Duration::ZERO);
            }
            return shutdown.run(&mut || ());
        };
        let ((finish, mut finished), job) = (channel::oneshot::<()>(), Arc::clone(&shutdown));
        let sampler = sampler.end_with(move |tick| {
            job.run(tick);
            drop((job, finish));
        });
        if !can_wait {
            return;
        }
        let timeout = shutdown
            .limit_for_jobs(timeout)
            .saturating_add(Duration::from_nanos(2 * MIN_EXIT_WAIT));
        if interrupt::shield(|| finished.recv_timeout(timeout)) == Err(RecvTimeoutError::Timeout) {
            shutdown.stop_workers();
            shutdown.log();
        } else if ambient::runner_number().is_none() {
            let _ = sampler.join();
        }
    }

    fn caller_can_wait(&self, may_block: MayBlock) -> bool {
        let is_own = |found: Option<_>| found.is_some_and(|it| Arc::ptr_eq(&it, &self.scheduler));
        // Work of this same runtime would be waiting for its own end.
        let is_own_work = is_own(ambient::of_worker()) || is_own(ambient::scheduler());
        let would_hold_up_worker = may_block == MayBlock::No && ambient::runner_number().is_some();
        !is_own_work && !would_hold_up_worker && !current::get().is_task()
    }
}

impl Shutdown {
    /// `tick` does the sampler's usual work, which the threads that are finishing still need.
    fn run(&self, tick: &mut dyn FnMut()) {
        self.scheduler
            .pools()
            .filter(|pool| !pool.finishes_all())
            .for_each(|pool| pool.cancel_queued());
        if self.scheduler.settings.cancels_at_shutdown {
            let now = clock::now();
            self.wait(self.until, now + self.deadline.saturating_sub(now) / 2, tick);
            self.scheduler.enter(Phase::Cancelling);
            self.wait(WaitUntil::Finished(Duration::MAX), self.deadline, tick);
        } else {
            self.wait(self.until, self.deadline, tick);
        }
        self.stop_workers();
        if let Some(monitor) = lock(&self.monitor).take() {
            let _ = monitor.join();
        }
        let crews = self.crews();
        crews.iter().for_each(|crew| crew.shared.driver.close_io());
        let left = |deadline| clock::until(deadline).unwrap_or(Duration::MAX);
        let wait_for_runners =
            |deadline| crews.iter().filter(|it| !it.wait(left(deadline))).count() == 0;
        // The workers go first, since a local task that is cancelled from here must be leaked.
        let soon = clock::now() + MIN_EXIT_WAIT;
        wait_for_runners(soon);
        self.cancel_for_stuck_workers();
        let deadline = self.deadline.max(soon);
        if let Some(tokio) = self.scheduler.tokio.get() {
            tokio.shut_down(self.limit_for_jobs(left(deadline)));
        }
        let (pool, mut pause) = (&self.scheduler.blocking_pool, FIRST_PAUSE);
        while pool.finishes_all() && pool.is_busy() {
            thread::sleep(pause);
            pause = (pause * 2).min(LONGEST_PAUSE);
        }
        let all_have_stopped = wait_for_runners(deadline);
        self.scheduler.donors.close(deadline);
        let reconnector = lock(&self.reconnector).take();
        if let Some(reconnector) = reconnector {
            reconnector.wait(left(deadline));
        }
        self.log();
        if all_have_stopped {
            self.scheduler.retire();
        }
        context::trim_pool();
    }

    /// How long to wait for blocking jobs, ours and tokio's.
    fn limit_for_jobs(&self, usual: Duration) -> Duration {
        if self.scheduler.blocking_pool.finishes_all() { Duration::MAX } else { usual }
    }

    /// Gives back the cores, and tells the workers to stop. It runs no destructor, and may be called
    /// twice.
    fn stop_workers(&self) {
        self.controller.stop();
        if let Some(reconnector) = &*lock(&self.reconnector) {
            reconnector.stop();
        }
        self.scheduler.enter(Phase::Stopped);
        self.crews().iter().for_each(|crew| crew.stop());
        if let Some(monitor) = self.scheduler.monitor.get() {
            monitor.unpark();
        }
    }

    fn crews(&self) -> Vec<Arc<Crew>> {
        lock(&self.controller.crews).clone()
    }

    fn log(&self) {
        if !self.is_logged.swap(true, Relaxed) {
            log_given_up(&self.scheduler, &self.crews());
        }
    }

    fn wait(&self, until: WaitUntil, deadline: Nanos, tick: &mut dyn FnMut()) {
        let mut pause = FIRST_PAUSE;
        let mut quiet_at_turn = None;
        loop {
            // Read first, since the end of a blocking job can make a thread runnable.
            let has_blocking_jobs = self.scheduler.pools().any(|pool| pool.threads() > 0);
            let layout = self.scheduler.layout();
            let has_work = self.scheduler.has_unfinished_work();
            if has_work {
                evict_parked_tasks(&layout);
                if self.scheduler.is_in(Phase::Cancelling) {
                    cancel_parked_threads(&layout);
                }
            }
            // Workers are read one at a time, so work in transit between two of them can be missed
            // once. The runtime is quiet only if two checks in a row agree, with no turn between.
            let turn = self.is_quiet().then(|| layout.turns());
            let stayed_quiet = turn.is_some() && mem::replace(&mut quiet_at_turn, turn) == turn;
            let is_over = !has_work || (stayed_quiet && matches!(until, WaitUntil::Quiet(_)));
            let left = clock::until(deadline).unwrap_or(Duration::MAX);
            if (is_over && !has_blocking_jobs) || left.is_zero() {
                return;
            }
            thread::sleep(pause.min(left));
            pause = (pause * 2).min(LONGEST_PAUSE);
            tick();
        }
    }

    fn is_quiet(&self) -> bool {
        let is_asleep = |it: &WorkerShared| it.mailbox.sleep.is_asleep() && !it.has_mail();
        self.scheduler.queue.is_empty()
            && self.crews().iter().all(|it| it.is_quiet() && is_asleep(&it.shared))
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
        self.scheduler.queue.close(&mut stranded);
        for crew in self.crews() {
            let worker = &*crew.shared;
            crew.take_waiting_turns(&mut stranded);
            take_reachable_work(worker, &mut stranded);
            stranded.drain(..).for_each(|runnable| wake::cancel_for(worker.mailbox, runnable));
        }
    }
}

/// Sends each waiting task to its worker, which drops it. The workers share that job, and a slow
/// destructor holds up only one of them.
fn evict_parked_tasks(layout: &Layout) {
    let parked = context::seize_parked(|worker_id, flags| {
        flags.is_task() && layout.assignment(worker_id).is_some()
    });
    parked.into_iter().for_each(|woken| wake::schedule(Some(woken)));
}

fn cancel_parked_threads(layout: &Layout) {
    let parked = context::parked_threads(|worker_id| layout.assignment(worker_id).is_some());
    parked.into_iter().for_each(interrupt::cancel_for_shutdown);
}

fn take_reachable_work(worker: &WorkerShared, taken: &mut Vec<Runnable>) {
    let mut messages = Vec::new();
    worker.empty_lanes(&mut messages);
    taken.extend(messages.into_iter().filter_map(|it| Some(it.open(worker.id())?.runnable)));
    worker.mailbox.movable.take_all(taken);
    worker.mailbox.bound.take_all(taken);
    while worker.stealable.has_any() {
        worker.stealable.steal(usize::MAX, taken);
    }
}
