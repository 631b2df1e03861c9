//! Taking movable work from a worker, without its help.

use crate::context::Runnable;
use crate::ops::wake;
use crate::queue::Message;
use crate::sched::WorkerShared;

/// Moves what is in a worker's lanes to its inboxes, which sorts the movable from the pinned.
pub(crate) fn unload_lanes(victim: &WorkerShared, scratch: &mut Vec<Message>) {
    victim.empty_lanes(scratch);
    for message in scratch.drain(..) {
        let runnable = match message {
            Message::Ready(runnable) => Some(runnable),
            // A signal travels by lane only to the worker that its thread is bound to.
            Message::Signal(id, reason) => id.wake(reason).map(|woken| woken.runnable),
        };
        if let Some(runnable) = runnable {
            wake::post(victim.mailbox, runnable);
        }
    }
}

/// Appends up to `most` from a worker's queue to `taken`: the older half of its normal work, or if
/// there is none, of its background work.
pub(crate) fn from_queue(victim: &WorkerShared, most: usize, taken: &mut Vec<Runnable>) {
    if let Some(queue) = victim.stealable.iter().find(|queue| queue.len() > 0) {
        queue.steal(most, taken);
    }
}

/// Appends all that is movable in a worker's inbox to `taken`.
pub(crate) fn from_inbox(victim: &WorkerShared, taken: &mut Vec<Runnable>) {
    victim.mailbox.movable.take_all(taken);
}

/// Appends all that others can reach, pinned or not, to `taken`. Only for cancelling it.
pub(crate) fn everything(victim: &WorkerShared, taken: &mut Vec<Runnable>) {
    unload_lanes(victim, &mut Vec::new());
    from_inbox(victim, taken);
    victim.mailbox.pinned.take_all(taken);
    while victim.stealable.iter().any(|queue| queue.len() > 0) {
        from_queue(victim, usize::MAX, taken);
    }
}
