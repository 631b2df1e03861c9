//! Waking, signalling and ending contexts, from a worker or from any other thread, and the `Waker`s
//! that do so.
//!
//! Nothing here switches threads.

#![allow(unsafe_code)]

use std::ptr::NonNull;
use std::sync::atomic::Ordering::Release;
use std::task::{RawWaker, RawWakerVTable, Waker};

use arachne_policy::Class;

use super::local::{WorkerLocal, borrow_local, with_local};
use super::outbox::Outbox;
use crate::context;
use crate::context::{
    ContextId, Detached, Ended, Joiner, Outcome, Runnable, Vacant, WakeReasons, WakeRoute, Woken,
    WorkerId,
};
use crate::sched::Mailbox;
use crate::unwind::contain;

/// Dropped join handles are released this many at a time. A release is an atomic instruction, which
/// stalls until the spawn before it has reached the other core, and a batch stalls only once.
const DETACH_BATCH: usize = 32;
/// A dropped handle is released only after this many more have been dropped. Its thread has usually
/// finished by then, so the release returns the context to the spawner's cache. An earlier release
/// would take the context's cache line from the worker that is about to run the thread.
const DETACH_LAG: usize = 192;
/// How far ahead of the handle that it is releasing a batch prefetches.
const PREFETCH_DISTANCE: usize = 12;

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
    mailbox.given_up.record(&runnable);
    conclude(runnable.cancel());
    mailbox.cancelled.fetch_add(1, Release);
}

/// Signals a thread. If it is bound to another worker, that worker is sent a message and does the
/// waking, so that the context's state never leaves that worker's cache.
#[inline(always)]
pub(crate) fn signal(id: ContextId) {
    if let Some(mut local) = borrow_local() {
        local.outbox.prefetch_next_slot();
        if let Some(worker) = id.signal_route().filter(|&worker| worker != local.id)
            && local.outbox.try_signal(worker, id, WakeReasons::SIGNAL)
        {
            return;
        }
    }
    signal_directly(id);
}

#[inline(never)]
fn signal_directly(id: ContextId) {
    schedule(id.wake(WakeReasons::SIGNAL));
}

/// Asks the worker on which some work has parked to wake it. Returns false unless the caller is
/// another worker, with room in its lane.
#[inline(always)]
fn try_wake_by_lane(id: ContextId, route: WakeRoute, reason: WakeReasons) -> bool {
    #[inline(never)]
    fn send(local: &mut WorkerLocal, id: ContextId, route: WakeRoute, reason: WakeReasons) -> bool {
        let WakeRoute { worker_id, is_bound } = route;
        let is_serving = |outbox: &mut Outbox| {
            outbox.served_by(worker_id).is_some_and(|it| it.contains(Class::NORMAL))
        };
        (is_bound || (!id.is_caller() && is_serving(&mut local.outbox)))
            && local.outbox.try_signal(worker_id, id, reason)
    }
    borrow_local()
        .is_some_and(|mut local| local.id != route.worker_id && send(&mut local, id, route, reason))
}

/// Frees the context of work that has ended, and wakes its joiner.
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

/// Gives up a join handle's claim on its context. Returns the outcome, if the work has ended.
#[inline]
pub(crate) fn release<T>(joiner: Joiner<T>) -> Option<Outcome<T>> {
    let (outcome, vacant) = joiner.release();
    recycle(vacant);
    outcome
}

/// As [`release`], when nobody wants the outcome. The release may then wait for a batch.
#[inline]
pub(crate) fn detach<T>(joiner: Joiner<T>) {
    match joiner.defer() {
        Ok(detached) => defer_release(detached),
        Err(joiner) => drop(release(joiner)),
    }
}

fn defer_release(detached: Detached) {
    let Some(mut local) = borrow_local() else {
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
    let Some(mut local) = borrow_local() else { return };
    local.detached.iter().take(most.min(PREFETCH_DISTANCE)).for_each(Detached::prefetch);
    for _ in 0..most {
        let Some(detached) = local.detached.pop_front() else { return };
        local.detached.get(PREFETCH_DISTANCE - 1).into_iter().for_each(Detached::prefetch);
        let (vacant, panic) = detached.release();
        vacant.into_iter().for_each(|vacant| local.contexts.put(vacant));
        if let Some(payload) = panic {
            drop(local);
            return contain(|| drop(payload));
        }
    }
}

// A waker is a context's address and part of its generation. It holds no reference count, so to
// clone or drop one costs nothing.
static WAKE: RawWakerVTable = vtable::<false>();
static NOTIFY: RawWakerVTable = vtable::<true>();

/// The waker for a future that a task, or a thread in `wait`, is polling.
#[inline]
pub(crate) fn future_waker(id: ContextId) -> Waker {
    // SAFETY: C1; the word stays valid for ever, on any thread.
    unsafe { Waker::new(id.to_word(), &WAKE) }
}

pub(crate) fn is_future_waker(waker: &Waker) -> bool {
    std::ptr::eq(waker.vtable(), &WAKE)
}

/// The worker of the thread that `waker` wakes, if it is the runtime's and that thread is bound.
pub(crate) fn bound_worker(waker: &Waker) -> Option<WorkerId> {
    let is_ours = is_future_waker(waker) || std::ptr::eq(waker.vtable(), &NOTIFY);
    // SAFETY: C1; only `future_waker` and `notify_waker` pair a word with these vtables.
    let (_, route) = is_ours.then(|| unsafe { ContextId::route_of_word(waker.data()) })??;
    route.is_bound.then_some(route.worker_id)
}

/// Whether `waker` is one that does nothing. Those of std and of the futures crate have no data.
pub(crate) fn is_noop(waker: &Waker) -> bool {
    waker.data().is_null()
}

/// The waker for a thread that is blocked in one of the runtime's own calls.
#[inline]
pub(crate) fn notify_waker(id: ContextId) -> Waker {
    // SAFETY: C1; the word stays valid for ever, on any thread.
    unsafe { Waker::new(id.to_word(), &NOTIFY) }
}

/// A [`notify_waker`] without its vtable, so that it fits in an atomic. Its three lowest bits are
/// clear, and may be used as flags.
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

/// A loom model has no workers to wake a thread on, so there the word points to any `Waker`.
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
    // SAFETY: C1; only `future_waker` and `notify_waker` pair a word with these vtables.
    unsafe {
        if !ContextId::route_of_word(word)
            .is_some_and(|(id, route)| try_wake_by_lane(id, route, reason))
        {
            schedule(ContextId::wake_word(word, reason));
        }
    }
}
