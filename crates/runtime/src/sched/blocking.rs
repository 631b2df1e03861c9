//! Kernel threads for calls that block in the kernel. The pool grows on demand, up to a bound, and
//! a thread that stays idle exits.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;
use std::{mem, thread};

use crate::context::{self, Ended, Kind, Origin, Runnable, Unstarted};
use crate::sys::affinity::SharedCpus;
use crate::sys::atomics::lock;
use crate::unwind::contain;

pub(crate) struct BlockingPool {
    state: Mutex<State>,
    work_arrived: Condvar,
    max_threads: usize,
    keep_alive: Duration,
    cpus: Arc<SharedCpus>,
}

#[derive(Default)]
struct State {
    queue: VecDeque<Unstarted<'static>>,
    threads: usize,
    /// Threads that are in a job. The others will look at the queue before they sleep or exit.
    working: usize,
    closed: bool,
}

impl BlockingPool {
    pub(crate) fn new(
        max_threads: Option<usize>,
        keep_alive: Option<Duration>,
        cpus: Arc<SharedCpus>,
    ) -> Arc<BlockingPool> {
        let (max_threads, keep_alive) =
            (max_threads.unwrap_or(512), keep_alive.unwrap_or(Duration::from_secs(2)));
        let (state, work_arrived) = Default::default();
        Arc::new(BlockingPool { state, work_arrived, max_threads, keep_alive, cpus })
    }

    /// Queues an unstarted thread. After shutdown it is cancelled instead.
    pub(crate) fn submit(self: &Arc<Self>, runnable: Runnable, origin: Origin) {
        origin.label_as(&runnable, Kind::BlockingJob);
        let mut state = lock(&self.state);
        if state.closed {
            drop(state);
            return conclude(runnable.cancel());
        }
        let Ok(job) = runnable.into_unstarted() else {
            unreachable!("only new threads are submitted")
        };
        state.queue.push_back(job);
        let grows =
            state.queue.len() > state.threads - state.working && state.threads < self.max_threads;
        state.threads += usize::from(grows);
        drop(state);
        if grows { self.grow() } else { self.work_arrived.notify_one() }
    }

    fn grow(self: &Arc<Self>) {
        let pool = Arc::clone(self);
        let builder = thread::Builder::new().name("arachne-blocking".to_owned());
        let Err(error) = self.cpus.spawn(builder, move || pool.serve()) else { return };
        tracing::error!(%error, "could not start a thread for spawn_blocking");
        let mut state = lock(&self.state);
        state.threads -= 1;
        if state.threads == 0 {
            let stranded = mem::take(&mut state.queue);
            drop(state);
            cancel_all(stranded);
        }
    }

    fn serve(&self) {
        let mut state = lock(&self.state);
        loop {
            let has_nothing = |state: &mut State| state.queue.is_empty() && !state.closed;
            let waited = self.work_arrived.wait_timeout_while(state, self.keep_alive, has_nothing);
            (state, _) = waited.unwrap_or_else(PoisonError::into_inner);
            let Some(job) = state.queue.pop_front() else { break };
            state.working += 1;
            drop(state);
            let ended = job.run_on_kernel_thread();
            // Count this thread as free before waking the joiner. If the joiner submits another job
            // at once, the pool should reuse this thread, and not start a new one.
            lock(&self.state).working -= 1;
            conclude(ended);
            state = lock(&self.state);
        }
        state.threads -= 1;
    }

    /// Cancels the jobs that have not started, and all later ones.
    pub(crate) fn close(&self) {
        let mut state = lock(&self.state);
        state.closed = true;
        let queued = mem::take(&mut state.queue);
        drop(state);
        self.work_arrived.notify_all();
        cancel_all(queued);
    }

    pub(crate) fn threads(&self) -> usize {
        lock(&self.state).threads
    }
}

fn cancel_all(jobs: VecDeque<Unstarted<'static>>) {
    jobs.into_iter().for_each(|job| conclude(job.into_runnable().cancel()));
}

/// Frees the context of a job that has ended, and wakes its joiner.
fn conclude(Ended { joiner, vacant }: Ended) {
    vacant.into_iter().for_each(context::release);
    joiner.into_iter().for_each(|joiner| contain(|| joiner.wake()));
}
