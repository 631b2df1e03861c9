//! A group of tasks, whose results are taken as they end.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Wake, Waker, ready};
use std::{mem, panic};

use slab::Slab;

use super::{AbortHandle, JoinError, JoinHandle};
use crate::ops::budget;
use crate::sys::atomics::lock;

/// Tasks whose results are taken in the order in which they end. Dropping it aborts them.
///
/// ```
/// let total = arachne::Runtime::new()?.block_on(async {
///     let mut squares = arachne::task::JoinSet::new();
///     for number in 1..=3 {
///         squares.spawn(async move { number * number });
///     }
///     let mut total = 0;
///     while let Some(square) = squares.join_next().await {
///         total += square.unwrap();
///     }
///     total
/// });
/// assert_eq!(total, 14);
/// # Ok::<(), arachne::Error>(())
/// ```
pub struct JoinSet<T> {
    tasks: Slab<JoinHandle<T>>,
    ended: Arc<Mutex<Ended>>,
}

#[derive(Default)]
struct Ended {
    keys: VecDeque<usize>,
    joiner: Option<Waker>,
}

/// The waker of one task's handle. It is woken once, when the task ends.
struct Member {
    key: usize,
    ended: Arc<Mutex<Ended>>,
}

impl Wake for Member {
    fn wake(self: Arc<Self>) {
        let mut ended = lock(&self.ended);
        ended.keys.push_back(self.key);
        let joiner = ended.joiner.take();
        drop(ended);
        if let Some(joiner) = joiner {
            joiner.wake();
        }
    }
}

impl<T: 'static> JoinSet<T> {
    /// As [`task::spawn`](super::spawn), into the set.
    #[track_caller]
    pub fn spawn(&mut self, future: impl Future<Output = T> + Send + 'static) -> AbortHandle
    where
        T: Send,
    {
        self.insert(super::spawn(future))
    }

    /// As [`spawn_local`](super::spawn_local), into the set.
    #[track_caller]
    pub fn spawn_local(&mut self, future: impl Future<Output = T> + 'static) -> AbortHandle {
        self.insert(super::spawn_local(future))
    }

    /// As [`spawn_blocking`](crate::spawn_blocking), into the set. An abort does not stop `f`.
    #[track_caller]
    pub fn spawn_blocking(&mut self, f: impl FnOnce() -> T + Send + 'static) -> AbortHandle
    where
        T: Send,
    {
        let job = crate::spawn_blocking(f);
        self.spawn(async { job.await.unwrap_or_else(|payload| panic::resume_unwind(payload)) })
    }
}

impl<T> JoinSet<T> {
    /// An empty set.
    pub fn new() -> JoinSet<T> {
        JoinSet { tasks: Slab::new(), ended: Arc::default() }
    }

    /// Adds a task that has been spawned already, as by a [`Builder`](super::Builder) or a
    /// [`Handle`](crate::Handle).
    ///
    /// # Panics
    /// If its result has been taken.
    #[track_caller]
    pub fn insert(&mut self, mut task: JoinHandle<T>) -> AbortHandle {
        let (abort, ended) = (task.abort_handle(), Arc::clone(&self.ended));
        let waker = Waker::from(Arc::new(Member { key: self.tasks.vacant_key(), ended }));
        if task.0.poll_finished(&waker).is_ready() {
            waker.wake();
        }
        self.tasks.insert(task);
        abort
    }

    /// How many tasks have yet to be joined.
    pub fn len(&self) -> usize {
        self.tasks.len()
    }

    /// Whether every task has been joined.
    pub fn is_empty(&self) -> bool {
        self.tasks.is_empty()
    }

    /// Waits for a task to end, and returns its result, or `None` if the set is empty. Dropping the
    /// future loses no result.
    pub async fn join_next(&mut self) -> Option<Result<T, JoinError>> {
        poll_fn(|cx| self.poll_join_next(cx)).await
    }

    /// The result of a task that has ended already, if there is one.
    pub fn try_join_next(&mut self) -> Option<Result<T, JoinError>> {
        let key = lock(&self.ended).keys.pop_front()?;
        match self.tasks.remove(key).0.poll(Waker::noop()) {
            Poll::Ready(outcome) => Some(outcome.map_err(JoinError::of)),
            Poll::Pending => unreachable!("its key is queued only once it has ended"),
        }
    }

    /// [`join_next`](Self::join_next), for a future that is written by hand.
    pub fn poll_join_next(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<T, JoinError>>> {
        if self.is_empty() {
            return Poll::Ready(None);
        }
        let (waker, mut ended) = (cx.waker().clone(), lock(&self.ended));
        if ended.keys.is_empty() {
            // A waker's destructor is user code, so it runs without the lock.
            let replaced = ended.joiner.replace(waker);
            drop((ended, replaced));
            return Poll::Pending;
        }
        drop(ended);
        ready!(budget::poll_proceed(cx.waker()));
        Poll::Ready(self.try_join_next())
    }

    /// Waits for every task, and returns the results in the order in which they came.
    ///
    /// # Panics
    /// If a task panics or is cancelled. The rest are then aborted.
    pub async fn join_all(mut self) -> Vec<T> {
        let mut results = Vec::with_capacity(self.len());
        while let Some(result) = self.join_next().await {
            match result.map_err(JoinError::try_into_panic) {
                Ok(result) => results.push(result),
                Err(Ok(payload)) => panic::resume_unwind(payload),
                Err(Err(cancelled)) => panic!("{cancelled}"),
            }
        }
        results
    }

    /// Aborts every task. They stay in the set until they are joined.
    pub fn abort_all(&mut self) {
        self.tasks.iter().for_each(|(_, task)| task.abort());
    }

    /// Empties the set, and lets the tasks run on.
    pub fn detach_all(&mut self) {
        self.ended = Arc::default();
        drop(mem::take(&mut self.tasks));
    }

    /// Aborts every task, and waits until all have been dropped.
    pub async fn shutdown(&mut self) {
        self.abort_all();
        while self.join_next().await.is_some() {}
    }
}

impl<T> Default for JoinSet<T> {
    fn default() -> JoinSet<T> {
        JoinSet::new()
    }
}

impl<T> Drop for JoinSet<T> {
    fn drop(&mut self) {
        self.abort_all();
    }
}

impl<F: Future<Output: Send + 'static> + Send + 'static> Extend<F> for JoinSet<F::Output> {
    fn extend<I: IntoIterator<Item = F>>(&mut self, futures: I) {
        futures.into_iter().for_each(|future| _ = self.spawn(future));
    }
}

impl<F: Future<Output: Send + 'static> + Send + 'static> FromIterator<F> for JoinSet<F::Output> {
    fn from_iter<I: IntoIterator<Item = F>>(futures: I) -> Self {
        let mut set = JoinSet::new();
        set.extend(futures);
        set
    }
}

debug_as!([T] JoinSet<T>, |it| len = it.len());
