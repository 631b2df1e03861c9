//! Waking, signalling and ending contexts, from a worker or from any other thread, and the `Waker`s
//! that do so.
//!
//! Nothing here switches threads.

#![allow(unsafe_code)]

use std::ptr::NonNull;
use std::sync::atomic::Ordering::Release;
use std::task::{RawWaker, RawWakerVTable, Waker};

use arachne_policy::Class;

use crate::context::{
    self, ContextId, Detached, Ended, Joiner, Outcome, Runnable, Vacant, WakeReasons, WakeRoute,
    Woken, WorkerId,
};
use crate::sched::Mailbox;
use crate::unwind::contain;
use crate::worker::Worker;
use crate::worker::current::worker;

/// Queues what a wake-up made runnable.
#[inline]
pub(crate) fn schedule(woken: Option<Woken>) {
    if let Some(woken) = woken {
        queue(woken);
    }
}

fn queue(woken: Woken) {
    match worker() {
        Some(mut worker) => worker.wake(woken),
        None => post(Mailbox::at(woken.worker_id), woken.runnable),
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
    mailbox.finished_elsewhere.fetch_add(1, Release);
}

/// Signals a thread. If it has parked on another worker, that worker is sent a message and does the
/// waking, so that the context's state never leaves that worker's cache.
#[inline]
pub(crate) fn signal(id: ContextId) {
    if let Some(mut worker) = worker() {
        worker.outbox.prefetch_next_slot();
        if id
            .route()
            .is_some_and(|route| try_wake_by_lane(&mut worker, id, route, WakeReasons::SIGNAL))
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

/// Asks the worker on which some work has parked to wake it. Returns false unless that is
/// another worker, which can run the work and has room in its lane.
#[inline]
fn try_wake_by_lane(
    from: &mut Worker,
    id: ContextId,
    route: WakeRoute,
    reason: WakeReasons,
) -> bool {
    let WakeRoute { worker_id, is_bound } = route;
    worker_id != from.id
        && !id.is_caller()
        && (is_bound
            || from.outbox.served_by(worker_id).is_some_and(|it| it.contains(Class::NORMAL)))
        && from.try_signal(worker_id, id, reason)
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
    match worker() {
        Some(mut worker) => worker.contexts.put(vacant),
        None => context::release(vacant),
    }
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
    if let Some(mut worker) = worker() {
        return worker.detach(detached);
    }
    let (vacant, panic) = detached.release();
    recycle(vacant);
    contain(|| drop(panic));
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
    #[inline]
    pub(super) fn of(id: ContextId) -> ThreadWaker {
        ThreadWaker(NonNull::new(id.to_word().cast_mut()).expect("a context has an address"))
    }

    pub(crate) fn into_raw(self) -> NonNull<()> {
        self.0
    }

    /// # Safety
    /// `raw` came from [`into_raw`](Self::into_raw).
    pub(crate) unsafe fn from_raw(raw: NonNull<()>) -> ThreadWaker {
        ThreadWaker(raw)
    }

    #[cfg(not(all(test, loom)))]
    #[inline]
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
        if let Some((id, route)) = ContextId::route_of_word(word)
            && worker().is_some_and(|mut worker| try_wake_by_lane(&mut worker, id, route, reason))
        {
            return;
        }
        schedule(ContextId::wake_word(word, reason));
    }
}
