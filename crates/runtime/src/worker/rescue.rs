//! Taking work from a worker without its help. Idle workers, the monitor and shutdown all do so
//! here, and differ only in where they put the work. [`StuckFor`] says how soon each of them acts.

use crate::context::{Runnable, Woken};
use crate::driver::EventBuffers;
use crate::ops::wake;
use crate::queue::Message;
use crate::sched::{Activity, Mailbox, StuckFor, WorkerShared};
use crate::sys::clock::Nanos;

/// It holds only buffers, which are kept to save allocations.
#[derive(Default)]
pub(crate) struct Rescuer {
    events: EventBuffers,
    messages: Vec<Message>,
}

impl Rescuer {
    /// Appends some of the victim's movable work to `taken`: the older half of a run queue, up to
    /// `limit`. If the victim is stuck, this also does its upkeep, and falls back on its inbox,
    /// which can only be taken whole. Its last resort is the half of a join.
    pub(crate) fn take(
        &mut self,
        victim: &WorkerShared,
        limit: usize,
        now: Nanos,
        taken: &mut Vec<Runnable>,
    ) {
        let before = taken.len();
        if victim.status.is_stuck(now, StuckFor::STEALING) {
            self.do_upkeep_for(victim, now);
            self.take_movable(victim, limit, taken);
        } else {
            victim.stealable.steal(limit, taken);
        }
        if taken.len() == before {
            taken.extend(victim.mailbox.forks.steal().map(Runnable::spread));
        }
    }

    /// As [`take`](Self::take), for a stuck victim whose upkeep has just been done.
    pub(crate) fn take_movable(
        &self,
        victim: &WorkerShared,
        limit: usize,
        taken: &mut Vec<Runnable>,
    ) {
        let before = taken.len();
        victim.stealable.steal(limit, taken);
        if taken.len() == before {
            victim.mailbox.movable.take_all(taken);
        }
    }

    /// Fires a stuck worker's timers, polls its descriptors and empties its lanes. All the work that
    /// is waiting for it is then in its queues and inboxes, where others can see and take it.
    pub(crate) fn do_upkeep_for(&mut self, victim: &WorkerShared, now: Nanos) {
        victim.request_upkeep();
        // A worker that is in a turn checks for everything before it sleeps, so it needs no wake-up.
        if victim.driver.poll_for_owner(now, &mut self.events)
            && victim.status.activity() == Activity::Idle
        {
            victim.driver.unpark();
        }
        self.unload_lanes(victim);
    }

    /// Appends all the work that other threads can reach, bound work included, to `taken`. The
    /// caller may only cancel the bound work.
    pub(crate) fn take_everything(&mut self, victim: &WorkerShared, taken: &mut Vec<Runnable>) {
        self.unload_lanes(victim);
        victim.mailbox.movable.take_all(taken);
        victim.mailbox.bound.take_all(taken);
        while victim.stealable.has_any() {
            victim.stealable.steal(usize::MAX, taken);
        }
    }

    /// Moves the messages in the victim's lanes to its inboxes, which sorts movable work from bound.
    fn unload_lanes(&mut self, victim: &WorkerShared) {
        victim.empty_lanes(&mut self.messages);
        for message in self.messages.drain(..) {
            match message {
                Message::Ready(runnable) => wake::post(victim.mailbox, runnable),
                // A task may have parked on another worker since the signal was sent.
                Message::Signal(id, reason) => {
                    if let Some(Woken { runnable, worker_id }) = id.wake(reason) {
                        wake::post(Mailbox::at(worker_id), runnable);
                    }
                }
            }
        }
    }
}
