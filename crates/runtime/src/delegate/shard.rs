//! One delegated value, and the three ways to run a closure on it: `call`, `call_async` and `send`.

use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, Weak};
use std::task::{Wake, Waker};

use super::orphans;
use super::request::{self, Request};
use super::ring::{AfterPush, ConsumerGuard, Ring};
use crate::Error;
use crate::context::current;
use crate::ops::request::{Delegated, leave};
use crate::ops::wait::BlockingScope;
use crate::sync::channel;
use crate::sys::atomics::lock;
use crate::sys::fork::Process;
use crate::unwind::contain;
use crate::worker::current::runner_key;

/// A server runs up to this many requests before it wakes their callers.
const BATCH: usize = 16;
const NO_WORKER: usize = usize::MAX;

type ShardGuard<'a, T> = ConsumerGuard<'a, Request<T>, T>;

/// One value of a [`Delegate`](super::Delegate). Closures run on it one at a time, exactly once
/// each, and in the order in which they were submitted.
///
/// A panic in a closure reaches its caller, and the value stays as the closure left it.
pub struct Shard<T> {
    pub(super) ring: Ring<Request<T>, T>,
    /// The key of the runner on which calls may take the [`ShortCut`], which is that of a
    /// designated server. Otherwise `NO_WORKER`.
    short_cut_worker: AtomicUsize,
    server: Mutex<Option<Waker>>,
    /// Set when the last `Delegate` is dropped. The server then drains the ring and ends.
    is_stopping: AtomicBool,
    /// Waking it serves the shard, once that has no server.
    serve_orphaned: Waker,
    process: Process,
}

struct ServeOrphaned<T>(Weak<Shard<T>>);

impl<T: Send + 'static> Wake for ServeOrphaned<T> {
    fn wake(self: Arc<Self>) {
        if let Some(shard) = self.0.upgrade() {
            shard.ring.serve_orphaned(|guard| _ = serve_batch(guard));
        }
    }
}

impl<T> Shard<T> {
    /// Runs `f` on the value, and blocks this thread until `f` returns. A closure of up to 32 bytes
    /// needs no allocation.
    ///
    /// # Panics
    /// If `f` panics, or if this is called inside a task or a delegated closure.
    #[inline(always)]
    #[track_caller]
    pub fn call<R: Send>(&self, f: impl FnOnce(&mut T) -> R + Send) -> R {
        let blocking = BlockingScope::enter_or("call", "`call_async(..).await` or `send`");
        match self.short_cut() {
            Some(short_cut) => short_cut.run(f),
            None => match Delegated::of(blocking.current()) {
                None => self.call_server(blocking, f),
                Some(request) => {
                    // The server borrows these, so that the call still needs no allocation.
                    let mut lent = Some((request, f));
                    self.call_server(blocking, |value| {
                        let (request, f) = lent.take().expect("it runs once");
                        request.enter(|| f(value))
                    })
                }
            },
        }
    }

    #[inline(always)]
    #[track_caller]
    fn call_server<R: Send>(
        &self,
        blocking: BlockingScope,
        f: impl FnOnce(&mut T) -> R + Send,
    ) -> R {
        request::call(
            self.unless_inherited(blocking),
            #[inline(always)]
            |blocking| blocking.may_spin_for_reply(),
            f,
            #[inline(always)]
            |request| self.submit(request),
        )
    }

    /// Submits `f` at once, and returns a future of its result. Dropping the future does not cancel
    /// `f`.
    pub fn call_async<R, F>(&self, f: F) -> impl Future<Output = R> + Send + use<T, R, F>
    where
        F: FnOnce(&mut T) -> R + Send + 'static,
        R: Send + 'static,
    {
        let (reply, replied) = channel::oneshot();
        let call =
            |value: &mut T| drop(reply.send(panic::catch_unwind(AssertUnwindSafe(|| f(value)))));
        match Delegated::of(current::get()) {
            Some(request) => self.send(|value| request.enter(|| call(value))),
            None => self.send(call),
        }
        async {
            let result =
                replied.await.expect("it was dropped in an endless chain of sends after shutdown");
            result.unwrap_or_else(|payload| panic::resume_unwind(payload))
        }
    }

    /// Submits `f` without waiting for it. This never blocks or fails, so a sender that is always
    /// faster than the server fills memory: make a [`call`](Self::call) now and then. A panic in
    /// `f` is reported, but does not reach the caller.
    #[inline]
    pub fn send(&self, f: impl FnOnce(&mut T) + Send + 'static) {
        let f = |value: &mut T| contain(|| f(value));
        // Inside another closure, a short cut would nest, and a chain of sends would overflow the
        // stack.
        match (!current::get().is_bound_task()).then(|| self.short_cut()).flatten() {
            Some(short_cut) => leave(|| short_cut.run(f)),
            None if self.ring.is_orphaned() && !orphans::admit_send() => {}
            None => self.submit(Request::new(self.unless_inherited(f))),
        }
    }

    /// Returns `value`, but panics in a forked child, where the server would never answer.
    #[inline(always)]
    #[track_caller]
    fn unless_inherited<V>(&self, value: V) -> V {
        assert!(!self.process.is_ancestor(), "{}", Error::Forked);
        value
    }

    /// Locks the ring so that the caller can run its closure in place. This succeeds only on the
    /// server's worker, and only if serving at most one batch leaves no earlier request. It fails
    /// while a closure is running, because the ring is then locked, so no closure can re-enter its
    /// own value.
    #[inline(always)]
    fn short_cut(&self) -> Option<ShortCut<'_, T>> {
        if self.short_cut_worker.load(Relaxed) != runner_key() {
            return None;
        }
        let mut short_cut = ShortCut { shard: self, guard: Some(self.ring.try_lock()?) };
        let guard = short_cut.guard.as_mut()?;
        (guard.is_drained() || (serve_batch(guard).is_partial() && guard.is_drained()))
            .then_some(short_cut)
    }

    #[inline(always)]
    fn submit(&self, request: Request<T>) {
        match self.ring.push(request) {
            AfterPush::Nothing => {}
            AfterPush::WakeServer => self.wake_server(),
            AfterPush::Serve => orphans::serve(&self.serve_orphaned),
        }
    }

    #[inline(never)]
    fn wake_server(&self) {
        // Wake a clone, outside the lock. If the server's worker has stopped, the wake-up drops the
        // task, which re-enters this shard.
        let server = lock(&self.server).clone();
        if let Some(server) = server {
            server.wake();
        }
    }

    pub(super) fn new(value: T) -> Arc<Shard<T>>
    where
        T: Send + 'static,
    {
        Arc::new_cyclic(|shard| Shard {
            ring: Ring::new(value),
            short_cut_worker: NO_WORKER.into(),
            server: Mutex::new(None),
            is_stopping: false.into(),
            serve_orphaned: Arc::new(ServeOrphaned(shard.clone())).into(),
            process: Process::current(),
        })
    }

    pub(super) fn set_server(&self, waker: &Waker) {
        *lock(&self.server) = Some(waker.clone());
    }

    #[inline]
    pub(super) fn allow_short_cut_here(&self) {
        if self.short_cut_worker.load(Relaxed) != runner_key() {
            self.short_cut_worker.store(runner_key(), Relaxed);
        }
    }

    pub(super) fn stop_server(&self) {
        if !self.process.is_ancestor() {
            self.is_stopping.store(true, Release);
            self.wake_server();
        }
    }

    pub(super) fn is_stopping(&self) -> bool {
        self.is_stopping.load(Acquire)
    }

    /// Makes the clients serve the shard from now on, and runs the requests that the server left.
    pub(super) fn orphan(&self) {
        self.short_cut_worker.store(NO_WORKER, Relaxed);
        self.ring.orphan();
        orphans::serve(&self.serve_orphaned);
    }
}

pub(super) struct Batch {
    pub(super) requests: usize,
    pub(super) woke_callers: bool,
}

impl Batch {
    pub(super) fn is_partial(&self) -> bool {
        self.requests < BATCH
    }
}

/// Runs up to `BATCH` requests, and then wakes their blocked callers.
#[inline(never)]
pub(super) fn serve_batch<T>(guard: &mut ShardGuard<'_, T>) -> Batch {
    let (mut callers, mut count) = ([None; BATCH], 0);
    leave(|| {
        while count < BATCH
            && let Some(request) = guard.pop()
        {
            if count > 0 {
                guard.prefetch_ahead();
            }
            callers[count] = guard.with_value(|value| request.run(value));
            count += 1;
        }
    });
    let woken = callers[..count].iter().flatten().map(|caller| caller.wake()).count();
    Batch { requests: count, woke_callers: woken > 0 }
}

/// The right to run a closure in place on the calling thread, instead of sending it to the server.
struct ShortCut<'a, T> {
    shard: &'a Shard<T>,
    /// Always `Some` until `drop`, which must unlock the ring before it checks for orphaned
    /// requests.
    guard: Option<ShardGuard<'a, T>>,
}

impl<T> ShortCut<'_, T> {
    #[inline(always)]
    fn run<R>(mut self, f: impl FnOnce(&mut T) -> R) -> R {
        current::as_task(|| self.guard.as_mut().expect("it has not been dropped").with_value(f))
    }
}

impl<T> Drop for ShortCut<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        self.guard = None;
        if self.shard.ring.has_lost_its_server() {
            orphans::serve(&self.shard.serve_orphaned);
        }
    }
}

debug_as!([T] Shard<T>);
