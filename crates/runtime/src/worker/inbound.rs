//! The receiving half of a hand-off: the work that other threads send to this worker's lanes and
//! inboxes, which is its *mail*, and the work in the shared queue.

use std::{hint, mem};

use super::Worker;
use super::queueing::deliver_signal;
use super::step::Step;
use crate::context::{Arrived, Level, Runnable, SchedFlags};
use crate::queue::{AdvanceClaim, Arrival, LaneReader, Message};
use crate::sched::{Activity, STUCK};
use crate::sys::clock::{self, Nanos};
use crate::sys::heap::Shrink;

/// How many times a spinning worker checks a lane or an inbox between two upkeeps. That takes a few
/// microseconds. A message that arrives during an upkeep has to wait, so upkeeps should be rare.
const CHECKS_PER_SPIN: u64 = 4096;
/// A `pause` instruction takes about as long as this many checks.
const CHECKS_PER_PAUSE: u64 = 32;
/// What a worker has taken from the shared queue waits for it alone, unless a thief comes. So batches are small.
const SHARED_BATCH: usize = 8;

#[derive(Default)]
pub(super) struct Inbound {
    /// The lane that last ended a spin comes first.
    lanes: Vec<LaneReader>,
    /// How long the last spin that found nothing took.
    spin_time: Nanos,
    /// A lane has brought mail since the worker became idle.
    pub(super) had_hand_off: bool,
    /// How much had been added to the normal level's queue after the last batch from the shared queue.
    batch_end: u64,
    /// These two are empty between calls, and are kept only to save allocations.
    messages: Vec<Message>,
    runnables: Vec<Runnable>,
}

impl Inbound {
    pub(super) fn shrink_buffers(&mut self) {
        self.messages.shrink();
        self.runnables.shrink();
    }
}

impl Worker {
    pub(super) fn has_mail(&mut self) -> bool {
        self.shared.claim_lanes(&mut self.inbound.lanes);
        self.inbound.lanes.iter().any(|lane| !lane.is_empty()) || self.has_listed_mail()
    }

    fn has_listed_mail(&self) -> bool {
        !self.mailbox.is_empty() || (self.layout.takes_shared && !self.scheduler.queue.is_empty())
    }

    /// Moves all mail to the run queues.
    #[inline]
    pub(super) fn collect_mail(&mut self) {
        self.shared.claim_lanes(&mut self.inbound.lanes);
        for lane in &mut self.inbound.lanes {
            lane.take_all(&mut self.inbound.messages);
        }
        if !self.inbound.messages.is_empty() || !self.mailbox.is_empty() {
            self.queue_mail();
        }
    }

    #[inline(never)]
    fn queue_mail(&mut self) {
        let mut messages = mem::take(&mut self.inbound.messages);
        self.inbound.had_hand_off |= !messages.is_empty();
        messages.drain(..).for_each(|message| self.receive(message));
        if !self.mailbox.is_empty() {
            let mut runnables = mem::take(&mut self.inbound.runnables);
            for inbox in [&self.mailbox.bound, &self.mailbox.movable] {
                // Reading a long inbox is slow, so empty the lanes now and then meanwhile. If they
                // filled, their senders would overflow into the inbox, and it would never get shorter.
                inbox.take_all_pausing(&mut runnables, || {
                    self.inbound.lanes.iter_mut().for_each(|lane| lane.take_all(&mut messages));
                });
            }
            runnables.drain(..).for_each(|runnable| self.admit(runnable));
            messages.drain(..).for_each(|message| self.receive(message));
            self.inbound.runnables = runnables;
        }
        self.inbound.messages = messages;
        self.shared.status.set_waiting(self.ready.len().saturating_sub(1));
    }

    /// Takes a batch from the shared queue, once the last has run. It is as long as the worker's own queue, so that neither starves
    /// the other.
    #[inline]
    pub(super) fn collect_shared(&mut self, now: Nanos) {
        #[inline(never)]
        fn take_batch(worker: &mut Worker, now: Nanos) {
            let most = worker.ready.len().max(SHARED_BATCH);
            let Some((first, came)) = worker.scheduler.queue.pop() else { return };
            let (before, mut times) = (worker.ready.added(Level::Normal), (came, came));
            worker.admit(first);
            for _ in 1..most {
                let Some((next, came)) = worker.scheduler.queue.pop() else { break };
                times.1 = came.max(times.1);
                worker.admit(next);
            }
            worker.inbound.batch_end = worker.ready.added(Level::Normal);
            worker.note_older_work(before, times, now);
        }
        if self.layout.takes_shared
            && !self.scheduler.queue.is_empty()
            && self.ready.left(Level::Normal) >= self.inbound.batch_end
        {
            take_batch(self, now);
        }
    }

    /// Spins for a few microseconds, or until mail comes. What arrives by lane skips the run queue, and the accounting for it
    /// waits until after its turn. If there is no turn to give, it updates `now`.
    #[inline]
    pub(super) fn spin(&mut self, now: &mut Nanos, arrived: &mut Arrived) -> Option<Step> {
        // A pause adds 10 to 20 ns to a hand-off, so it is worth making only if a hyperthread
        // sibling can use the time.
        let pauses = self.scheduler.settings.has_smt;
        let (lanes, classes) = (&self.inbound.lanes[..], self.layout.classes);
        let checks_per_pass = lanes.len() as u64 + if pauses { CHECKS_PER_PAUSE } else { 1 };
        // Under a trace, all work goes through the queue, where its turns are recorded.
        let may_skip_queue = self.trace.is_none();
        let runs_now = |work: &Runnable| may_skip_queue && classes.is_ready_here(work.flags());
        let (mut checks, mut arrived_on) = (0, 0);
        // The likeliest lane has its next slot claimed now, which takes an atomic instruction out
        // of the hand-off.
        let mut claim = lanes.first().and_then(LaneReader::claim_ahead);
        let others = &lanes[usize::from(claim.is_some())..];
        let arrival = loop {
            match claim.take().map(AdvanceClaim::take) {
                Some(Ok(arrival)) => break Some(arrival),
                Some(Err(unused)) => claim = Some(unused),
                None => {}
            }
            if let Some(at) = others.iter().position(LaneReader::has_arrival) {
                arrived_on = at + lanes.len() - others.len();
                break others[at].take_one();
            }
            checks += checks_per_pass;
            if self.has_listed_mail() || checks >= CHECKS_PER_SPIN {
                break None;
            } else if pauses {
                hint::spin_loop();
            }
        };
        drop(claim);
        let step = match arrival {
            Some(Arrival::Thread(thread)) if runs_now(thread.runnable()) => {
                arrived.put(thread);
                Some(Step::Arrival)
            }
            Some(Arrival::Thread(thread)) => Some(Step::Turn(thread.into_runnable())),
            Some(Arrival::Other(Message::Ready(runnable))) => {
                runnable.prefetch();
                Some(Step::Turn(runnable))
            }
            Some(Arrival::Other(Message::Signal(id, reason))) => match deliver_signal(id, reason) {
                // The work has moved since the signal was sent, and has been bound there.
                Some(woken)
                    if woken.worker_id != self.id
                        && woken.runnable.flags().has(SchedFlags::BOUND) =>
                {
                    self.post(woken.worker_id, woken.runnable);
                    None
                }
                woken => woken.map(|woken| Step::Turn(woken.runnable)),
            },
            None => None,
        };
        if arrived_on != 0 {
            self.inbound.lanes.swap(0, arrived_on);
        }
        match step {
            Some(Step::Turn(runnable)) if !runs_now(&runnable) => self.admit(runnable),
            Some(step) => {
                // The time of the arrival is estimated, because reading the clock would delay the work.
                let waited = self.inbound.spin_time * checks / CHECKS_PER_SPIN;
                self.idle.handed_off_at = Some(*now + waited);
                self.shared.status.publish_activity(Activity::Busy, *now + waited);
                return Some(step);
            }
            None => {}
        }
        let began = mem::replace(now, clock::now());
        if checks >= CHECKS_PER_SPIN {
            // A spin that seems to have taken longer was interrupted by the kernel.
            self.inbound.spin_time = (*now - began).min(STUCK);
        }
        None
    }
}
