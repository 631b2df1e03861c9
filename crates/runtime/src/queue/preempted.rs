//! The threads that have been preempted on one worker, oldest first.
//!
//! Such a thread may hold any lock, even the allocator's, and the worker's runner or the monitor may be the next to need it. So
//! for each one here, a kernel thread stands by, and runs it if the queue stops moving. Nothing allocates, or takes any other kind of lock,
//! while it holds this queue's lock or a thread that it has taken from here.

use std::collections::VecDeque;
use std::ptr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Condvar, Mutex};
use std::time::Duration;

use crate::context::{ContextId, Level, Runnable, SchedFlags};
use crate::sys::atomics::{Locked, lock};
use crate::sys::clock::{self, MILLISECOND, NEVER, Nanos};

/// With this many waiting, a long turn goes on as if preemption were off. Overload then shows as queueing delay.
const CAPACITY: usize = 32;
/// A standby takes a while to start, so this many more are started than are needed.
const STANDBYS_AHEAD: usize = 4;
/// A turn may last for one slice for each so many threads that wait here.
const THREADS_PER_SLICE: usize = 4;
/// A thread keeps its place at the front for this many slices. The oldest then finishes first, but cannot starve the rest.
const SLICES_AT_FRONT: Nanos = 20;
const LONGEST_AT_FRONT: Nanos = 100 * MILLISECOND;
/// The threads are stranded once the queue has stood still for this much longer than one can stay at the front.
const STRANDED_AFTER: Nanos = 3 * MILLISECOND;
const BETWEEN_RESCUES: Nanos = MILLISECOND;
/// A standby watches an empty queue for this long, which saves the next preemptions from waking one.
const WATCHED_FOR: Nanos = 100 * MILLISECOND;

pub(crate) struct PreemptedQueue {
    /// The setting `preempt_after`, or [`NEVER`].
    slice: Nanos,
    /// These three are copies, for those who do not lock.
    len: AtomicUsize,
    room: AtomicUsize,
    owed_at: AtomicU64,
    /// When the turn began of the last thread to be taken, and its time at the front until then.
    resumed_at: AtomicU64,
    resumed_after: AtomicU64,
    state: Mutex<State>,
    /// The standbys wait on it.
    stranding: Condvar,
}

pub(crate) struct Preempted {
    pub(crate) thread: Runnable,
    pub(crate) level: Level,
    /// How long it has run since it came to the front.
    pub(crate) time_at_front: Nanos,
}

#[derive(Default)]
struct State {
    threads: VecDeque<Preempted>,
    /// When one of them last began or ended a turn, or the first came.
    moved_at: Nanos,
    rescued_at: Nanos,
    /// The standbys that have been started, and of those, the ones that wait, and that are running a thread.
    standbys: usize,
    idle: usize,
    rescuing: usize,
    /// One of the standbys is waiting with a timeout.
    is_watched: bool,
    is_closed: bool,
}

impl PreemptedQueue {
    pub(crate) fn new(slice: Nanos) -> PreemptedQueue {
        let threads = VecDeque::with_capacity(if slice == NEVER { 0 } else { CAPACITY });
        let state = Mutex::new(State { threads, ..State::default() });
        let (len, room, resumed_after, stranding) = Default::default();
        let [owed_at, resumed_at] = [NEVER; 2].map(AtomicU64::new);
        PreemptedQueue { slice, len, room, owed_at, resumed_at, resumed_after, state, stranding }
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.len.load(Relaxed)
    }

    pub(crate) fn has_room(&self) -> bool {
        self.room.load(Relaxed) > 0
    }

    /// Whether there is no room, and no standby is on its way to make more.
    pub(crate) fn is_full(&self) -> bool {
        !self.has_room() && {
            let state = lock(&self.state);
            state.threads.len() + state.rescuing == CAPACITY
        }
    }

    /// Whether fresh work has had its share, and a thread from here must come next.
    pub(crate) fn is_owed_a_turn(&self, now: Nanos) -> bool {
        now >= self.owed_at.load(Relaxed)
    }

    /// How long a turn may last. Switching costs CPU time, which a worker with a backlog cannot spare, so that grows with the queue.
    pub(crate) fn slice(&self) -> Nanos {
        self.slice.saturating_mul((self.len() / THREADS_PER_SLICE).max(1) as Nanos)
    }

    /// Whether a thread from here should replace the one whose turn began at `since`.
    pub(crate) fn waits_for_turn(&self, since: Nanos, now: Nanos) -> bool {
        self.len() > 0
            && self.time_at_front(since, now).is_none_or(|it| it >= self.longest_at_front())
    }

    fn longest_at_front(&self) -> Nanos {
        self.slice.saturating_mul(SLICES_AT_FRONT).min(LONGEST_AT_FRONT)
    }

    /// Fails if no standby is free for it.
    pub(crate) fn push(&self, mut preempted: Preempted, now: Nanos) -> Result<(), Runnable> {
        let mut state = lock(&self.state);
        if state.room() == 0 {
            return Err(preempted.thread);
        } else if preempted.time_at_front > 0 || state.threads.is_empty() {
            state.moved_at = now;
        }
        if (1..self.longest_at_front()).contains(&preempted.time_at_front) {
            state.threads.push_front(preempted);
        } else {
            preempted.time_at_front = 0;
            state.threads.push_back(preempted);
        }
        self.publish(&state);
        Ok(())
    }

    pub(crate) fn front(&self) -> Option<(ContextId, SchedFlags)> {
        lock(&self.state).threads.front().map(|it| (it.thread.id(), it.thread.flags()))
    }

    /// Takes the oldest for a turn that begins at `now`.
    pub(crate) fn pop(&self, now: Nanos) -> Option<Runnable> {
        let mut state = lock(&self.state);
        let Preempted { thread, time_at_front, .. } = state.threads.pop_front()?;
        state.moved_at = now;
        self.resumed_at.store(now, Relaxed);
        self.resumed_after.store(time_at_front, Relaxed);
        self.publish(&state);
        Some(thread)
    }

    /// If the turn that began at `since` is that of a thread from here, how long the thread has run since it came to the front.
    pub(crate) fn time_at_front(&self, since: Nanos, now: Nanos) -> Option<Nanos> {
        (self.resumed_at.load(Relaxed) == since)
            .then(|| self.resumed_after.load(Relaxed) + now.saturating_sub(since))
    }

    /// Moves the victim's oldest thread that `may_move` here, and returns whether it did.
    pub(crate) fn steal(
        &self,
        victim: &Self,
        now: Nanos,
        may_move: impl Fn(SchedFlags) -> bool,
    ) -> bool {
        // Two thieves lock a pair of queues in the same order.
        let (mut own, mut other) = if ptr::from_ref(self) < victim {
            (lock(&self.state), lock(&victim.state))
        } else {
            let other = lock(&victim.state);
            (lock(&self.state), other)
        };
        let at = other.threads.iter().position(|it| may_move(it.thread.flags()));
        let Some(at) = at.filter(|_| own.room() > 0) else { return false };
        own.threads.extend(other.threads.remove(at));
        own.moved_at = now;
        self.publish(&own);
        victim.publish(&other);
        true
    }

    /// Whether nothing is waiting here, or running on a standby.
    pub(crate) fn is_quiet(&self) -> bool {
        let state = lock(&self.state);
        state.threads.is_empty() && state.rescuing == 0
    }

    /// Has the standbys run all that is left, and end.
    pub(crate) fn close(&self) {
        let mut state = lock(&self.state);
        state.is_closed = true;
        self.publish(&state);
        self.stranding.notify_all();
    }

    pub(crate) fn needs_standby(&self) -> bool {
        self.room.load(Relaxed) < STANDBYS_AHEAD && self.slice != NEVER && {
            let state = lock(&self.state);
            state.standbys < CAPACITY.min(state.threads.len() + state.rescuing + STANDBYS_AHEAD)
        }
    }

    /// Counts a thread that has been started, and will call [`stand_by`](Self::stand_by).
    pub(crate) fn count_standby(&self) {
        lock(&self.state).standbys += 1;
    }

    /// Passes stranded threads to `run`, until the queue is closed. The newest goes first, since it is the likeliest to hold the
    /// lock that has stopped the worker.
    pub(crate) fn stand_by(&self, mut run: impl FnMut(Runnable)) {
        let mut state = lock(&self.state);
        loop {
            state.idle += 1;
            self.publish(&state);
            state = self.await_stranded(state);
            state.idle -= 1;
            let Some(Preempted { thread, .. }) = state.threads.pop_back() else { return };
            (state.rescuing, state.rescued_at) = (state.rescuing + 1, clock::now());
            self.publish(&state);
            drop(state);
            run(thread);
            state = lock(&self.state);
            state.rescuing -= 1;
        }
    }

    fn await_stranded<'a>(&self, mut state: Locked<'a, State>) -> Locked<'a, State> {
        let patience = self.longest_at_front().saturating_add(STRANDED_AFTER);
        while !state.is_closed {
            let (now, is_empty) = (clock::now(), state.threads.is_empty());
            if state.is_watched || (is_empty && now > state.moved_at + WATCHED_FOR) {
                (state, _) = state.wait(&self.stranding, Duration::MAX);
                continue;
            }
            let since = if is_empty { now } else { state.moved_at };
            let due = since.saturating_add(patience).max(state.rescued_at + BETWEEN_RESCUES);
            if due <= now {
                break;
            }
            state.is_watched = true;
            (state, _) = state.wait(&self.stranding, Duration::from_nanos(due - now));
            state.is_watched = false;
        }
        state
    }

    /// Call it after each change.
    fn publish(&self, state: &State) {
        self.len.store(state.threads.len(), Relaxed);
        let slice = self.slice();
        // How long fresh work may run between two slices. So these threads get 3/4, 1/4 or 1/6 of the CPU, and half of it once
        // they are at their limit.
        let wait = state.threads.iter().map(|it| match it.level {
            Level::High => slice / 3,
            _ if state.threads.len() == CAPACITY => slice,
            Level::Normal => slice.saturating_mul(3),
            Level::Low => slice.saturating_mul(5),
        });
        self.owed_at.store(wait.min().unwrap_or(NEVER).saturating_add(state.moved_at), Relaxed);
        self.room.store(state.room(), Relaxed);
        if !state.is_watched && !state.threads.is_empty() {
            self.stranding.notify_one();
        }
    }
}

impl State {
    fn room(&self) -> usize {
        if self.is_closed { 0 } else { self.idle - self.threads.len() }
    }
}
