//! Spare workers for tokio, which cannot add any once it has started.
//!
//! So it starts with more than it needs, and each surplus one is *held*: it runs a task that blocks until the worker is released.
//! tokio takes it for busy, and so neither wakes it nor gives it work.
//!
//! Whatever is queued on a worker must leave before it is held. That leans on three things that tokio does but does not promise,
//! and `tests/ecosystem/stalls.rs` checks them:
//!
//! - `block_in_place` wakes the tasks that have yielded on the worker, which no other could steal.
//! - On a thread that has lost its worker in that call, `yield_now` wakes its task at once.
//! - A spawn takes the slot for the next task, and moves the task that was there to the back of the queue.

use std::pin::pin;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Condvar, Mutex, mpsc};
use std::task::{Context, Wake, Waker};
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::task;

use super::threads::Hooks;
use crate::sys::atomics::{Locked, lock};
use crate::sys::clock::{self, MILLISECOND, Nanos};

/// So many of tokio's tasks can be stuck at once, and leave it all its usual workers.
pub(super) const SPARES: usize = 32;
/// A worker whose queue has not been stolen in this long is not held after all.
const LONGEST_HAND_OVER: Duration = Duration::from_millis(1);
/// A try is work too, so this is long enough for an idle runtime to fall asleep.
const AFTER_FAILED_HOLD: Nanos = 20 * MILLISECOND;
/// Only a worker that the kernel has refused a thread takes longer to start.
const LONGEST_START: Duration = Duration::from_secs(1);

pub(super) struct Spares {
    count: usize,
    hooks: Arc<Hooks>,
    state: Mutex<State>,
    released: Condvar,
    all_are_held: Condvar,
}

#[derive(Default)]
struct State {
    held: usize,
    /// How many have been released, and have yet to notice.
    releases: usize,
    /// A task is on its way to hold one more.
    is_holding: bool,
    next_try_at: Nanos,
    is_closed: bool,
}

impl Spares {
    /// Holds `count` workers of a runtime that has had no task yet.
    pub(super) fn hold_all(handle: &Handle, hooks: &Arc<Hooks>, count: usize) -> Arc<Spares> {
        let (state, released, all_are_held) = Default::default();
        let spares =
            Arc::new(Spares { count, hooks: Arc::clone(hooks), state, released, all_are_held });
        for own in vec![Arc::clone(&spares); count] {
            handle.spawn(async move {
                let state = lock(&own.state);
                if state.held + 1 == count {
                    own.all_are_held.notify_one();
                }
                own.wait_for_release(state);
            });
        }
        let mut state = lock(&spares.state)
            .wait_while(&spares.all_are_held, LONGEST_START, |it| it.held < count);
        if state.held < count {
            spares.close_locked(&mut state);
        }
        drop(state);
        spares
    }

    pub(super) fn held(&self) -> usize {
        lock(&self.state).held
    }

    /// Returns how many there were to release.
    pub(super) fn release(&self, most: usize) -> usize {
        let mut state = lock(&self.state);
        let count = most.min(state.held);
        (state.held, state.releases) = (state.held - count, state.releases + count);
        drop(state);
        (0..count).for_each(|_| self.released.notify_one());
        count
    }

    /// Releases them all, for good.
    pub(super) fn close(&self) {
        self.close_locked(&mut lock(&self.state));
    }

    fn close_locked(&self, state: &mut State) {
        (state.held, state.is_closed) = (0, true);
        self.released.notify_all();
    }

    /// Tries to hold one more, unless a try is under way.
    pub(super) fn hold_one(self: &Arc<Self>, handle: &Handle) {
        let mut state = lock(&self.state);
        let is_due =
            !state.is_closed && state.held < self.count && clock::now() >= state.next_try_at;
        if is_due && !std::mem::replace(&mut state.is_holding, true) {
            drop(state);
            let own = Arc::clone(self);
            handle.spawn(async move {
                let is_empty = own.empty_worker();
                let mut state = lock(&own.state);
                state.is_holding = false;
                if is_empty {
                    own.wait_for_release(state);
                } else {
                    state.next_try_at = clock::now() + AFTER_FAILED_HOLD;
                }
            });
        }
    }

    /// Passes the work of the caller's worker to the others, and returns whether all has gone.
    fn empty_worker(&self) -> bool {
        task::block_in_place(|| ());
        if !has_worker() {
            self.hooks.park();
            return false;
        }
        // The second spawn also wakes a peer, which steals from the front, and then takes on the driver.
        let (last_in_queue, is_stolen) = mpsc::channel();
        tokio::spawn(async move { _ = last_in_queue.send(()) });
        tokio::spawn(async {});
        is_stolen.recv_timeout(LONGEST_HAND_OVER).is_ok()
    }

    fn wait_for_release(&self, mut state: Locked<'_, State>) {
        if !state.is_closed {
            self.hooks.park();
            state.held += 1;
            state = state
                .wait_while(&self.released, Duration::MAX, |it| it.releases == 0 && !it.is_closed);
            state.releases = state.releases.saturating_sub(1);
            drop(state);
            self.hooks.unpark();
        }
    }
}

fn has_worker() -> bool {
    #[derive(Default)]
    struct IsWoken(AtomicBool);
    impl Wake for IsWoken {
        fn wake(self: Arc<Self>) {
            self.0.store(true, Relaxed);
        }
    }
    let is_woken = Arc::<IsWoken>::default();
    let _ =
        pin!(task::yield_now()).poll(&mut Context::from_waker(&Waker::from(Arc::clone(&is_woken))));
    !is_woken.0.load(Relaxed)
}
