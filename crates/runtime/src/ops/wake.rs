//! Waking, signalling and ending contexts, from a worker or from any other thread.
//!
//! None of these switches threads.

#![allow(unsafe_code)]

use std::ptr::NonNull;
use std::sync::atomic::Ordering::Release;
use std::task::{RawWaker, RawWakerVTable, Waker};

use super::local::WorkerLocal;
use super::this_worker;
use super::this_worker::with_local;
use crate::context;
use crate::context::{
    ContextId, Detached, Ended, Joiner, Outcome, Runnable, Vacant, WakeReasons, Woken, WorkerId,
};
use crate::queue::Message;
use crate::sched::Mailbox;
use crate::unwind::contain;

/// Releasing a handle takes an atomic instruction, which waits until the spawn before it has
/// reached the other core. A batch waits once.
const DETACH_BATCH: usize = 32;
/// By this many spawns later, a thread has usually finished. Its context then comes back to the
/// worker that spawns, and is not pulled away from the one that is about to run it.
const DETACH_LAG: usize = 192;
const PREFETCHED: usize = 12;

/// Queues what a wake-up made runnable.
#[inline(always)]
pub(crate) fn schedule(woken: Option<Woken>) {
    if let Some(woken) = woken {
        queue(woken);
    }
}

fn queue(woken: Woken) {
    let not_on_a_worker = with_local(|local| match local {
        Some(local) => {
            local.wake(woken);
            None
        }
        None => Some(woken),
    });
    if let Some(woken) = not_on_a_worker {
        post(Mailbox::at(woken.worker_id), woken.runnable);
    }
}

/// Hands work to a worker without a lane. If that worker has stopped, the work is cancelled.
#[inline(never)]
pub(crate) fn post(mailbox: &Mailbox, runnable: Runnable) {
    if let Err(refused) = mailbox.post(runnable) {
        cancel_for(mailbox, refused);
    }
}

/// Cancels work on behalf of a worker that has stopped, or is stuck.
pub(crate) fn cancel_for(mailbox: &Mailbox, runnable: Runnable) {
    conclude(runnable.cancel());
    mailbox.cancelled.fetch_add(1, Release);
}

/// Between workers, a signal is a message, so the sender never fetches the context's hot line.
#[inline(always)]
pub(crate) fn signal(id: ContextId) {
    if let Some(mut local) = this_worker::borrow() {
        local.outbox.anticipate();
        if let Some(worker_id) = id.signal_route().filter(|&worker_id| worker_id != local.worker_id)
        {
            return local.send_message(worker_id, Message::Signal(id, WakeReasons::SIGNAL));
        }
    }
    signal_directly(id);
}

#[inline(never)]
fn signal_directly(id: ContextId) {
    schedule(id.wake(WakeReasons::SIGNAL));
}

/// Delivers a token that came through a lane to the thread's own worker, which will run it.
#[inline(always)]
pub(crate) fn wake_at_home(id: ContextId, reason: WakeReasons) -> Option<Woken> {
    if reason == WakeReasons::NOTIFY {
        id.prefetch_awaited();
    }
    id.wake(reason)
}

/// Sends a token to a thread's own worker, if the caller is another worker. Returns whether it did.
#[inline(always)]
pub(crate) fn send_reason(id: ContextId, worker_id: WorkerId, reason: WakeReasons) -> bool {
    #[inline(never)]
    fn send(local: &mut WorkerLocal, id: ContextId, worker_id: WorkerId, reason: WakeReasons) {
        local.send_message(worker_id, Message::Signal(id, reason));
    }
    let local = this_worker::borrow().filter(|local| local.worker_id != worker_id);
    local.map(|mut local| send(&mut local, id, worker_id, reason)).is_some()
}

pub(crate) fn conclude(Ended { joiner, vacant }: Ended) {
    recycle(vacant);
    if let Some(joiner) = joiner {
        contain(|| joiner.wake());
    }
}

#[inline]
fn recycle(vacant: Option<Vacant>) {
    let Some(vacant) = vacant else { return };
    with_local(|local| match local {
        Some(local) => local.contexts.put(vacant),
        None => context::release(vacant),
    });
}

/// Lets go of a context, and returns its outcome if it has one.
#[inline]
pub(crate) fn release<T>(joiner: Joiner<T>) -> Option<Outcome<T>> {
    let (outcome, vacant) = joiner.release();
    recycle(vacant);
    outcome
}

/// Lets go of a context whose outcome nobody wants.
#[inline]
pub(crate) fn detach<T>(joiner: Joiner<T>) {
    match joiner.defer() {
        Ok(detached) => defer_release(detached),
        Err(joiner) => drop(release(joiner)),
    }
}

fn defer_release(detached: Detached) {
    let Some(mut local) = this_worker::borrow() else {
        let (vacant, panic) = detached.release();
        recycle(vacant);
        return contain(|| drop(panic));
    };
    local.detached.push_back(detached);
    if local.detached.len() >= DETACH_LAG + DETACH_BATCH {
        drop(local);
        release_detached(DETACH_BATCH);
    }
}

/// Releases up to `most` of the handles that were dropped on this worker, oldest first.
#[inline(never)]
pub(crate) fn release_detached(most: usize) {
    let Some(mut local) = this_worker::borrow() else { return };
    local.detached.iter().take(most.min(PREFETCHED)).for_each(Detached::prefetch);
    for _ in 0..most {
        let Some(detached) = local.detached.pop_front() else { return };
        local.detached.get(PREFETCHED - 1).into_iter().for_each(Detached::prefetch);
        let (vacant, panic) = detached.release();
        vacant.into_iter().for_each(|vacant| local.contexts.put(vacant));
        if let Some(payload) = panic {
            drop(local);
            return contain(|| drop(payload));
        }
    }
}

static WAKE: RawWakerVTable = vtable::<false>();
static NOTIFY: RawWakerVTable = vtable::<true>();

/// For a future that a task, or a thread in `wait`, is polling.
#[inline]
pub(crate) fn future_waker(id: ContextId) -> Waker {
    // SAFETY: C1; the word stays valid for ever, on any thread.
    unsafe { Waker::new(id.to_word(), &WAKE) }
}

/// For one of the runtime's own waits.
#[inline]
pub(crate) fn notify_waker(id: ContextId) -> Waker {
    // SAFETY: C1; the word stays valid for ever, on any thread.
    unsafe { Waker::new(id.to_word(), &NOTIFY) }
}

/// What [`notify_waker`] makes, in one word whose two lowest bits are clear.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct ThreadWaker(NonNull<()>);

// SAFETY: C1; the word stays valid for ever, on any thread.
unsafe impl Send for ThreadWaker {}

impl ThreadWaker {
    #[cfg(not(all(test, loom)))]
    #[inline(always)]
    pub(super) fn of(id: ContextId) -> ThreadWaker {
        ThreadWaker(NonNull::new(id.to_word().cast_mut()).expect("a context has an address"))
    }

    #[inline(always)]
    pub(crate) fn into_raw(self) -> NonNull<()> {
        self.0
    }

    /// # Safety
    /// `raw` came from [`into_raw`](Self::into_raw).
    #[inline(always)]
    pub(crate) unsafe fn from_raw(raw: NonNull<()>) -> ThreadWaker {
        ThreadWaker(raw)
    }

    #[cfg(not(all(test, loom)))]
    #[inline(always)]
    pub(crate) fn wake(self) {
        // SAFETY: C1; the word came from a `ContextId`.
        unsafe { wake::<true>(self.0.as_ptr()) }
    }
}

/// A model has no workers, so there the word points to any waker.
#[cfg(all(test, loom))]
impl ThreadWaker {
    pub(super) fn of(id: ContextId) -> ThreadWaker {
        ThreadWaker::modelled(Box::leak(Box::new(notify_waker(id))))
    }

    pub(crate) fn modelled(waker: &'static Waker) -> ThreadWaker {
        ThreadWaker(NonNull::from(waker).cast())
    }

    pub(crate) fn wake(self) {
        // SAFETY: C1 holds for what `modelled` was given, and a model makes no other kind.
        unsafe { self.0.cast::<Waker>().as_ref() }.wake_by_ref();
    }
}

const fn vtable<const IS_NOTIFY: bool>() -> RawWakerVTable {
    RawWakerVTable::new(clone::<IS_NOTIFY>, wake::<IS_NOTIFY>, wake::<IS_NOTIFY>, drop)
}

fn clone<const IS_NOTIFY: bool>(word: *const ()) -> RawWaker {
    RawWaker::new(word, if IS_NOTIFY { &NOTIFY } else { &WAKE })
}

unsafe fn wake<const IS_NOTIFY: bool>(word: *const ()) {
    let reason = if IS_NOTIFY { WakeReasons::NOTIFY } else { WakeReasons::WAKE };
    // SAFETY: C1; only the functions above pair a word with these tables.
    unsafe {
        if !ContextId::route_of_word(word)
            .is_some_and(|(id, worker_id)| send_reason(id, worker_id, reason))
        {
            schedule(ContextId::wake_word(word, reason));
        }
    }
}
