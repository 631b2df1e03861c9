//! Local tasks that share the thread-locals of a thread, their *host*, and not those of a worker.
//!
//! The host is an independent thread, or the one that runs `main`. It polls its tasks itself, on its own
//! stack, whenever it is about to block or yield. So they never run while it is in mid-turn (C10), wherever
//! it moves. A wake-up queues the task here, and wakes the host.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::mem::{self, ManuallyDrop};
use std::rc::Rc;
use std::sync::{Arc, Mutex};
use std::{process, ptr};

use rustc_hash::FxHashMap;

use super::{Context, ContextId, Runnable, WakeReasons, Woken, current};
use crate::stack::{self, Suspended};
use crate::sys::atomics::lock;

/// The most tasks to poll before the host's worker gets to run other work.
const POLLS_PER_TURN: usize = 64;

thread_local! {
    /// It has no destructor, so it can be read while a kernel thread exits.
    static HOST: ManuallyDrop<RefCell<Option<Rc<Host>>>> = const { ManuallyDrop::new(RefCell::new(None)) };
}

/// How a task's turn ended.
pub(crate) enum Polled {
    Ended,
    Parked,
    Yielded(Runnable),
}

/// A host's tasks, as only the host sees them.
pub(crate) struct Host {
    queue: Arc<HostQueue>,
    /// The tasks that have not ended, by address.
    live: RefCell<FxHashMap<usize, ContextId>>,
    poll: fn(Runnable) -> Polled,
}

pub(super) struct HostQueue(Mutex<Queued>);

struct Queued {
    /// `None` once it has been abandoned.
    host: Option<ContextId>,
    ready: VecDeque<Runnable>,
}

impl Host {
    #[inline(never)]
    pub(crate) fn current() -> Option<Rc<Host>> {
        HOST.with(|host| host.borrow().clone())
    }

    /// Makes the caller's thread a host, until it calls [`end`](Self::end). An independent thread's ends by
    /// itself when it has no task left.
    pub(crate) fn begin(poll: fn(Runnable) -> Polled) -> Rc<Host> {
        let queue = Arc::new(HostQueue(Mutex::new(Queued { host: None, ready: VecDeque::new() })));
        let host = Rc::new(Host { queue, live: RefCell::default(), poll });
        HOST.with(|current| current.replace(Some(Rc::clone(&host))));
        host.adopt();
        host
    }

    /// Has wake-ups go to the caller's thread, which has the thread-locals that the tasks were made with.
    pub(crate) fn adopt(&self) {
        // The running context may be another, whose destructor the thread is calling.
        // SAFETY: C1; a thread's first argument is its context.
        let owner = stack::independent_owner().map(|it| unsafe { &*it.cast::<Context>() });
        lock(&self.queue.0).host = Some(owner.map_or_else(|| current::get().id(), ContextId::of));
        stack::set_local_tasks(Some(Arc::clone(&self.queue) as _));
    }

    pub(crate) fn end(&self) {
        HOST.with(|current| current.take());
        stack::set_local_tasks(None);
    }

    pub(super) fn queue(&self) -> Arc<HostQueue> {
        Arc::clone(&self.queue)
    }

    pub(crate) fn add(&self, task: Runnable) {
        self.live.borrow_mut().insert(key_of(&task), task.id());
        lock(&self.queue.0).ready.push_back(task);
    }

    pub(crate) fn live(&self) -> Vec<ContextId> {
        self.live.borrow().values().copied().collect()
    }

    pub(crate) fn has_tasks(&self) -> bool {
        !self.live.borrow().is_empty()
    }

    /// Gives a turn to the tasks that are ready. Returns whether any is ready still.
    fn poll_ready(&self) -> bool {
        let count = lock(&self.queue.0).ready.len().min(POLLS_PER_TURN);
        for _ in 0..count {
            let Some(task) = lock(&self.queue.0).ready.pop_front() else { break };
            let (key, id) = (key_of(&task), task.id());
            let polled = current::nested(|| (self.poll)(task));
            if current::get().is_inherited() {
                // The task has forked, and this is the child. The host and its other tasks are the parent's (T5).
                process::exit(0);
            }
            match polled {
                Polled::Yielded(task) => lock(&self.queue.0).ready.push_back(task),
                Polled::Parked => {}
                Polled::Ended => {
                    // The waker of its joiner may have spawned another into the same context.
                    let mut live = self.live.borrow_mut();
                    if live.get(&key) == Some(&id) {
                        live.remove(&key);
                    }
                }
            }
        }
        if !self.has_tasks() && stack::independent_owner().is_some() {
            self.end();
        }
        !lock(&self.queue.0).ready.is_empty()
    }

    /// Runs the tasks while the host waits for `waits`, or with none, yields. `pause` blocks or yields
    /// likewise. It may return early if `waits` has `NOTIFY`, which is how a task wakes its host.
    pub(super) fn pause(&self, waits: WakeReasons, mut pause: impl FnMut(WakeReasons)) {
        let host = current::get();
        if host.is_task() || host.is_inherited() {
            return pause(waits);
        }
        loop {
            let had_tasks = self.has_tasks();
            let yields = self.poll_ready() || waits == WakeReasons::NONE;
            // The host may be waiting only for its last task to end.
            let has_just_ended = had_tasks && !self.has_tasks();
            pause(match yields || has_just_ended {
                true => WakeReasons::NONE,
                false => waits | WakeReasons::NOTIFY,
            });
            if waits == WakeReasons::NONE || waits.has(WakeReasons::NOTIFY) || host.is_woken(waits)
            {
                return;
            }
            host.take(WakeReasons::NOTIFY);
        }
    }
}

fn key_of(task: &Runnable) -> usize {
    ptr::from_ref(task.context()).addr()
}

impl HostQueue {
    /// Queues a task that has been woken, and returns its host if that is now runnable. If the host has been
    /// abandoned, it returns the task instead, which its worker will cancel.
    pub(super) fn push(&self, task: Woken) -> Option<Woken> {
        let mut queued = lock(&self.0);
        let Some(host) = queued.host else { return Some(task) };
        queued.ready.push_back(task.runnable);
        drop(queued);
        host.wake(WakeReasons::NOTIFY)
    }

    /// Cancels the queued tasks of a thread that is being abandoned, so that their joiners do not wait for ever.
    /// Their futures are leaked.
    pub(super) fn abandon(fiber: &mut Suspended) {
        let Some(Ok(queue)) = fiber.take_local_tasks().map(Arc::downcast::<HostQueue>) else {
            return;
        };
        let abandoned = Queued { host: None, ready: VecDeque::new() };
        let tasks = mem::replace(&mut *lock(&queue.0), abandoned).ready;
        tasks.into_iter().for_each(|task| task.cancel().conclude());
    }
}
