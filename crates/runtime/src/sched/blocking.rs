//! Kernel threads for calls that block in the kernel. The pool grows on demand, up to a bound, and
//! a thread that stays idle exits.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;
use std::{io, mem, thread};

use slab::Slab;

use super::given_up::GivenUp;
use crate::Error;
use crate::context::{Failure, Kind, Origin, Runnable, Site, Unstarted};
use crate::sys::atomics::lock;
use crate::sys::heap::Shrink;
use crate::sys::threads::{self, ThreadFactory};

const DEFAULT_MAX_THREADS: usize = 512;
const DEFAULT_KEEP_ALIVE: Duration = Duration::from_secs(2);

pub(crate) struct BlockingPool {
    state: Mutex<State>,
    work_arrived: Condvar,
    max_threads: usize,
    keep_alive: Duration,
    factory: Arc<ThreadFactory>,
    pub(crate) given_up: GivenUp,
}

#[derive(Default)]
struct State {
    queue: VecDeque<Unstarted<'static>>,
    threads: usize,
    /// The spawn site of each job that is running. The other threads will look at the queue before
    /// they sleep or exit.
    running: Slab<Option<Site>>,
    /// How many jobs have been submitted, and have yet to wake their joiners.
    unfinished: usize,
    closed: bool,
    /// See [`BlockingPool::finish_all`].
    finishes_all: bool,
}

impl BlockingPool {
    pub(crate) fn new(
        max_threads: Option<usize>,
        keep_alive: Option<Duration>,
        factory: Arc<ThreadFactory>,
    ) -> Arc<BlockingPool> {
        Arc::new(BlockingPool {
            state: Mutex::default(),
            work_arrived: Condvar::new(),
            max_threads: max_threads.unwrap_or(DEFAULT_MAX_THREADS),
            keep_alive: keep_alive.unwrap_or(DEFAULT_KEEP_ALIVE),
            factory,
            given_up: GivenUp::default(),
        })
    }

    /// Queues an unstarted thread. After shutdown it is cancelled instead.
    pub(crate) fn submit(self: &Arc<Self>, runnable: Runnable, origin: Origin) {
        origin.label_as(&runnable, Kind::BlockingJob);
        let mut state = lock(&self.state);
        if state.closed {
            drop(state);
            return runnable.cancel().conclude();
        }
        let Ok(job) = runnable.into_unstarted() else {
            unreachable!("only new threads are submitted")
        };
        state.queue.push_back(job);
        state.unfinished += 1;
        let free_threads = state.threads - state.running.len();
        let grows = state.queue.len() > free_threads && state.threads < self.max_threads;
        state.threads += usize::from(grows);
        drop(state);
        if grows { self.grow() } else { self.work_arrived.notify_one() }
    }

    /// Starts a thread. If that fails and the pool has no other, the queued jobs fail too.
    fn grow(self: &Arc<Self>) {
        let pool = Arc::clone(self);
        let builder = thread::Builder::new().name("arachne-blocking".to_owned());
        let Err(cause) = self.factory.spawn(builder, move || pool.serve()) else { return };
        let error = || {
            let copy =
                cause.raw_os_error().map_or(cause.kind().into(), io::Error::from_raw_os_error);
            Error::os("start a thread for a blocking job")(copy)
        };
        tracing::error!("{}", error());
        let mut state = lock(&self.state);
        state.threads -= 1;
        let stranded =
            if state.threads == 0 { mem::take(&mut state.queue) } else { VecDeque::new() };
        state.unfinished -= stranded.len();
        drop(state);
        for job in stranded {
            job.into_runnable().fail(Failure::Panicked(Box::new(error()))).conclude();
        }
    }

    /// A child process can ask to be killed when the thread that started it ends. So a thread stays
    /// for as long as it has children.
    fn serve(&self) {
        let mut state = lock(&self.state);
        let mut keep_alive = self.keep_alive;
        loop {
            let has_nothing = |state: &mut State| state.queue.is_empty() && !state.closed;
            state = state.wait_while(&self.work_arrived, keep_alive, has_nothing);
            if state.closed && (!state.finishes_all || state.queue.is_empty()) {
                break;
            }
            let Some(job) = state.queue.pop_front() else {
                state.queue.shrink();
                if !threads::has_children() {
                    break;
                }
                keep_alive = Duration::MAX;
                continue;
            };
            let key = state.running.insert(job.runnable().origin().map(|(_, site)| site));
            drop(state);
            let ended = job.run_on_kernel_thread();
            // Count this thread as free before waking the joiner. If the joiner submits another job
            // at once, the pool should reuse this thread, and not start a new one.
            lock(&self.state).running.remove(key);
            ended.conclude();
            (state, keep_alive) = (lock(&self.state), self.keep_alive);
            state.unfinished -= 1;
        }
        state.threads -= 1;
        drop(state);
        outlive_children();
    }

    /// Starts no more jobs, and cancels those that are submitted from now on.
    pub(crate) fn close(&self) {
        lock(&self.state).closed = true;
        self.work_arrived.notify_all();
    }

    /// Has every job that was submitted before the [`close`](Self::close) run, and shutdown wait for it, however long that takes.
    pub(crate) fn finish_all(&self) {
        lock(&self.state).finishes_all = true;
    }

    pub(crate) fn finishes_all(&self) -> bool {
        lock(&self.state).finishes_all
    }

    /// Cancels the jobs that were waiting at the [`close`](Self::close).
    pub(crate) fn cancel_queued(&self) {
        let queued = mem::take(&mut lock(&self.state).queue);
        queued.iter().for_each(|job| self.given_up.record(job.runnable()));
        queued.into_iter().for_each(|job| job.into_runnable().cancel().conclude());
    }

    pub(crate) fn is_busy(&self) -> bool {
        lock(&self.state).unfinished > 0
    }

    pub(crate) fn queued(&self) -> usize {
        lock(&self.state).queue.len()
    }

    pub(crate) fn threads(&self) -> usize {
        lock(&self.state).threads
    }

    pub(crate) fn running_sites(&self) -> Vec<Site> {
        lock(&self.state).running.iter().filter_map(|(_, site)| *site).collect()
    }
}

/// Returns once the calling thread's children have all been reaped.
fn outlive_children() {
    // Nothing announces that another thread has reaped a child, so it checks, ever more rarely.
    let mut pause = Duration::from_millis(10);
    while threads::has_children() {
        threads::await_a_child();
        thread::sleep(pause);
        pause = pause.saturating_mul(2);
    }
}
