//! Waking, signalling and ending contexts, from a worker or from any other thread.
//!
//! None of these switches threads.

use std::mem;

use super::local::with_local;
use super::mailbox::Mailbox;
use crate::context::{
    self, ContextId, Detached, Ended, Joiner, Outcome, Runnable, Tokens, Vacant, Woken,
};
use crate::handoff::Message;
use crate::unwind::contain;

/// Releasing a handle takes an atomic instruction, which waits until the spawn before it has
/// reached the other core. A batch waits once, and finds most of its threads finished, so their
/// contexts come back to the worker that spawns.
const DETACH_BATCH: usize = 32;

/// Queues what a wake-up made runnable.
#[inline]
pub(crate) fn schedule(woken: Option<Woken>) {
    let Some(woken) = woken else { return };
    let not_on_a_worker = with_local(|local| match local {
        Some(local) => {
            local.wake(woken);
            None
        }
        None => Some(woken),
    });
    if let Some(woken) = not_on_a_worker {
        post(Mailbox::at(woken.home), woken.runnable);
    }
}

/// Hands work to a worker without a lane. If that worker has stopped, the work is cancelled.
#[inline(never)]
pub(crate) fn post(mailbox: &Mailbox, runnable: Runnable) {
    if let Err(refused) = mailbox.post(runnable) {
        conclude(refused.cancel());
    }
}

/// Between workers, a signal is a message, so the sender never fetches the context's hot line.
#[inline]
pub(crate) fn signal(id: ContextId) {
    let sent = id.signal_route().is_some_and(|home| {
        with_local(|local| {
            let local = local.filter(|local| local.home != home)?;
            local.send_message(home, Message::Signal(id));
            Some(())
        })
        .is_some()
    });
    if !sent {
        schedule(id.wake(Tokens::SIGNAL));
    }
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
    let deferred = with_local(|local| match local {
        Some(local) => {
            local.detached.push(detached);
            Ok(local.detached.len())
        }
        None => Err(detached),
    });
    match deferred {
        Ok(DETACH_BATCH..) => release_detached(),
        Ok(_) => {}
        Err(detached) => recycle(detached.release()),
    }
}

pub(super) fn release_detached() {
    let Some(mut batch) = with_local(|local| Some(mem::take(&mut local?.detached))) else { return };
    batch.iter().for_each(Detached::prefetch);
    batch.drain(..).for_each(|detached| recycle(detached.release()));
    with_local(|local| {
        if let Some(local) = local.filter(|local| local.detached.is_empty()) {
            local.detached = batch;
        }
    });
}
