//! The task that serves one shard. It is pinned, so that no thief takes it from the value's cache,
//! and it moves by starting a successor.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use super::autoscaler::Autoscaler;
use super::shard::{Shard, serve_batch};
use crate::context::Origin;
use crate::ops::spawn::{FailOn, Lease, Refusal, SpawnOptions};
use crate::ops::{ambient, spawn, wait, wake};
use crate::{Class, Error};

/// A turn ends after about a microsecond without a request, or after this many batches.
const POLLS_PER_TURN: usize = 512;
const BATCHES_PER_TURN: usize = 32;
/// Callers that block have other work, and are sending more. Spinning on the next slot would take
/// each line from them as they wrote it, so the server looks away for about a microsecond.
const PAUSES_FOR_A_BATCH: usize = 32;
/// While its core has nothing else to do, a server stays awake for this many empty turns.
const EMPTY_TURNS: usize = 40;

/// Where a server belongs.
pub(super) enum Placement {
    Dedicated,
    /// Counted among the open cores.
    Designated(usize),
    /// With the shard's index.
    Elastic(usize, Arc<Autoscaler>),
}

/// It is written at every turn, and is allocated beside what the clients read at every call.
#[repr(align(128))]
pub(super) struct Server<T> {
    /// Dropped first, so that the core has gone back by the time that the value is dropped.
    lease: Option<Lease>,
    shard: Arc<Shard<T>>,
    placement: Placement,
    is_bound: bool,
    has_registered_waker: bool,
    empty_turns: usize,
}

/// The server is there until it has moved on.
struct Task<T>(Option<Server<T>>);

impl<T: Send + 'static> Server<T> {
    pub(super) fn start(shard: Arc<Shard<T>>, placement: Placement) -> Result<(), Error> {
        let class = if matches!(placement, Placement::Dedicated) {
            Class::EXCLUSIVE
        } else {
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
        server.spawn(class, None).map_err(|(refusal, _)| match refusal {
            Refusal::Error(error) => error,
            Refusal::Full => unreachable!("a server does not ask for back-pressure"),
        })
    }

    #[allow(clippy::result_large_err)]
    fn spawn(self, class: Class, core: Option<usize>) -> Result<(), (Refusal, Server<T>)> {
        let options = SpawnOptions { class, core, fail_on: FailOn::Unavailable };
        let spawned = spawn::spawn(None, options, Origin::caller(), self, |mut server, slot| {
            (server.lease, server.is_bound, server.has_registered_waker) =
                (slot.lease, core.is_some(), false);
            slot.vacant.task(slot.flags, Task(Some(server)))
        });
        spawned.map(wake::detach)
    }

    /// Returns how many requests it ran.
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

    /// The core to move to, if it is not there.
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
        // The governor must see all of an elastic delegate's work.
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
        let stays_awake =
            is_stopping || (server.empty_turns < EMPTY_TURNS && wait::can_spare_core());
        if stays_awake || !server.shard.ring.try_lock().is_some_and(|guard| guard.try_sleep()) {
            cx.waker().wake_by_ref();
        }
        Poll::Pending
    }
}

/// It was dismissed, or its runtime is shutting down.
impl<T> Drop for Server<T> {
    fn drop(&mut self) {
        self.shard.orphan();
    }
}
