//! The task that serves one shard.
//!
//! The task is bound to its worker, so that stealing cannot take it away from the cache that holds
//! the value. To change cores, it spawns a successor on the new core and ends.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::task::{Context, Poll};

use super::autoscaler::Autoscaler;
use super::shard::{Shard, serve_batch};
use crate::context::Origin;
use crate::ops::spawn::{FailOn, Lease, Refusal, SpawnOptions};
use crate::ops::{ambient, spawn, wait, wake};
use crate::{Class, Error, Priority};

/// A turn ends after this many polls in a row find no request, which takes about a microsecond.
const POLLS_PER_TURN: usize = 512;
/// A turn also ends after this many batches.
const BATCHES_PER_TURN: usize = 32;
/// How long the server pauses after a partial batch that woke blocked callers: about a microsecond.
/// Those callers' workers have other work, and are sending more requests. Spinning on the next slot
/// would take each cache line away from them as they wrote it.
const PAUSES_FOR_A_BATCH: usize = 32;
/// While its core has nothing else to do, a server stays awake for this many empty turns.
const EMPTY_TURNS: usize = 40;

/// Which core a server runs on.
pub(super) enum Placement {
    /// A core of its own.
    Dedicated,
    /// The core with this index among the open cores, which are those that run other work too.
    Designated(usize),
    /// The open core whose index is this shard index, modulo the autoscaler's number of servers.
    Elastic(usize, Arc<Autoscaler>),
}

/// A server's state. It is written at every turn, and is aligned so that it shares no cache line
/// with the neighbouring allocations that clients read at every call.
#[repr(align(128))]
pub(super) struct Server<T> {
    /// A dedicated server's core. It is declared before `shard`, so that the core is released
    /// before the value is dropped.
    lease: Option<Lease>,
    shard: Arc<Shard<T>>,
    placement: Placement,
    /// Whether this task was spawned on a named core, which binds it to that core's worker. A
    /// shard's first server is not.
    is_bound: bool,
    /// Whether the shard holds this task's waker, rather than a predecessor's.
    has_registered_waker: bool,
    empty_turns: usize,
}

/// The server's future. It holds `None` once the server has been moved to a successor.
struct Task<T>(Option<Server<T>>);

impl<T: Send + 'static> Server<T> {
    pub(super) fn start(shard: Arc<Shard<T>>, placement: Placement) -> Result<(), Error> {
        let class = if matches!(placement, Placement::Dedicated) {
            Class::EXCLUSIVE
        } else {
            if let Some(scheduler) = ambient::scheduler() {
                scheduler.has_uncounted_work.store(true, SeqCst);
            }
            Class::NORMAL
        };
        let server = Server {
            shard,
            placement,
            lease: None,
            is_bound: false,
            has_registered_waker: false,
            empty_turns: 0,
        };
        server.spawn(class, None).map_err(|(refusal, _)| refusal.into_error())
    }

    #[allow(clippy::result_large_err)]
    fn spawn(self, class: Class, core: Option<usize>) -> Result<(), (Refusal, Server<T>)> {
        let options = SpawnOptions {
            class,
            core,
            priority: Some(Priority::Normal),
            fail_on: FailOn::Unavailable,
            ..SpawnOptions::task()
        };
        let spawned = spawn::spawn(None, options, Origin::caller(), self, |mut server, slot| {
            (server.lease, server.is_bound, server.has_registered_waker) =
                (slot.lease, core.is_some(), false);
            slot.vacant.task(slot.flags, Task(Some(server)))
        });
        spawned.map(wake::detach)
    }

    /// Serves batches for one turn, polling up to `polls` times for each. Returns how many requests
    /// it ran.
    fn take_turn(&self, polls: usize) -> usize {
        let (ring, mut served) = (&self.shard.ring, 0);
        for _ in 0..BATCHES_PER_TURN {
            let has_request = (0..polls).any(|_| ring.has_request());
            let Some(mut guard) = has_request.then(|| ring.try_lock()).flatten() else { break };
            let batch = match &self.placement {
                Placement::Elastic(index, autoscaler) => {
                    autoscaler.measure(*index, || serve_batch(&mut guard))
                }
                _ => serve_batch(&mut guard),
            };
            drop(guard);
            served += batch.requests;
            if !wait::can_spare_core() {
                break;
            } else if batch.woke_callers && batch.is_partial() {
                (0..PAUSES_FOR_A_BATCH).for_each(|_| std::hint::spin_loop());
            }
        }
        served
    }

    /// The core on which to spawn a successor, unless the server is already bound to the right one.
    fn destination(&self) -> Option<usize> {
        let wanted = match &self.placement {
            Placement::Dedicated => return None,
            Placement::Designated(index) => *index,
            Placement::Elastic(index, autoscaler) => index % autoscaler.servers(),
        };
        ambient::open_core(wanted)
            .filter(|&(_, is_here)| !is_here || !self.is_bound)
            .map(|(core, _)| core)
    }
}

impl<T: Send + 'static> Future for Task<T> {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        let server = self.0.as_mut().expect("it is not polled after its end");
        if !std::mem::replace(&mut server.has_registered_waker, true) {
            server.shard.set_server(cx.waker());
        }
        // Elastic shards have no short cut, because the autoscaler must measure all of their work.
        if matches!(server.placement, Placement::Designated(_)) {
            server.shard.allow_short_cut_here();
        }
        let served = server.take_turn(if wait::can_spare_core() { POLLS_PER_TURN } else { 1 });
        server.empty_turns = if served > 0 { 0 } else { server.empty_turns + 1 };

        let is_stopping = server.shard.is_stopping();
        if is_stopping && server.shard.ring.try_lock().is_some_and(|guard| guard.is_drained()) {
            return Poll::Ready(());
        }
        if let Some(core) = server.destination() {
            match self.0.take().expect("it was just borrowed").spawn(Class::NORMAL, Some(core)) {
                Ok(()) => return Poll::Ready(()),
                Err((_, stays)) => self.0 = Some(stays),
            }
        }
        let server = self.0.as_ref().expect("it has not moved");
        if !is_stopping && server.empty_turns < EMPTY_TURNS && wait::can_spare_core() {
            cx.waker().wake_by_ref();
        } else if let Some(guard) = server.shard.ring.try_lock() {
            if is_stopping || !guard.try_sleep() {
                cx.waker().wake_by_ref();
            }
        } else {
            // A caller that took the short cut has been taken over, and may keep the value for long.
            wait::retry_soon(cx.waker());
        }
        Poll::Pending
    }
}

/// A server is dropped when it has been stopped, or when its runtime shuts down. Clients then serve
/// the shard themselves.
impl<T> Drop for Server<T> {
    fn drop(&mut self) {
        self.shard.orphan();
    }
}
