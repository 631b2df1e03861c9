//! An idle worker takes the older half of what waits on a busy one, unread mail included.

use std::mem;
use std::sync::Arc;

use super::Worker;
use crate::context::{Level, Runnable, SchedFlags, Woken};
use crate::driver::EventBuffers;
use crate::queue::Message;
use crate::sched::{Activity, STUCK, WorkerShared};
use crate::sys::clock::{MICROSECOND, Nanos};
use crate::sys::heap::Shrink;

/// Reading another worker's status takes a cache line that its next hand-off needs, so after a look that has found
/// nothing, a spinning worker waits this long.
const STEAL_PERIOD: Nanos = 8 * MICROSECOND;
/// How many workers it looks at before it sleeps. Any other that needs help will wake it.
const LOOKS_BEFORE_SLEEP: usize = 4;
/// What a worker has taken waits for it alone, so it takes little.
const MOST_STOLEN: usize = 64;

#[derive(Default)]
pub(super) struct Thief {
    /// An index among the workers that serve some class.
    next_victim: usize,
    next_look_at: Nanos,
    /// These are empty between calls, and are kept only to save allocations.
    stolen: Vec<Runnable>,
    messages: Vec<Message>,
    events: EventBuffers,
}

impl Thief {
    /// Workers start at different victims, so that they do not all read the same one.
    pub(super) fn new(number: usize) -> Thief {
        Thief { next_victim: number, ..Thief::default() }
    }

    pub(super) fn shrink_buffers(&mut self) {
        self.stolen.shrink();
    }
}

impl Worker {
    /// Looks at the next victim, if that is due. Returns whether there is something to do now.
    pub(super) fn steal_if_due(&mut self, now: Nanos) -> bool {
        now >= self.thief.next_look_at && self.steal(1, now)
    }

    pub(super) fn steal_before_sleep(&mut self, now: Nanos) -> bool {
        self.steal(LOOKS_BEFORE_SLEEP, now)
    }

    #[inline(never)]
    fn steal(&mut self, looks: usize, now: Nanos) -> bool {
        let serves = self.layout.classes.serves;
        if serves.is_empty() {
            return false;
        }
        if let Some(id) = self.shared.take_victim()
            && let Some(asked) = self.layout.assignment(id)
            && self.steal_from(&Arc::clone(&asked.worker), now)
        {
            return true;
        }
        let count = self.layout.serving.len();
        for _ in 0..looks.min(count - 1) {
            let victim = loop {
                self.thief.next_victim = (self.thief.next_victim + 1) % count;
                let next = &self.layout.assignments[self.layout.serving[self.thief.next_victim]];
                if next.worker.id() != self.id {
                    break next;
                }
            };
            if serves.covers(victim.serves)
                && victim.worker.status.activity() != Activity::Idle
                && self.steal_from(&Arc::clone(&victim.worker), now)
            {
                return true;
            }
        }
        self.thief.next_look_at = now + STEAL_PERIOD;
        false
    }

    /// Takes from the victim's run queue, or else from its mail, or else a preempted thread, or else the half of a join.
    fn steal_from(&mut self, victim: &WorkerShared, now: Nanos) -> bool {
        let (mut stolen, mut oldest) =
            (mem::take(&mut self.thief.stolen), victim.status.oldest_arrival());
        victim.stealable.steal(MOST_STOLEN, &mut stolen);
        if stolen.is_empty() {
            oldest = victim.status.since();
            self.steal_mail(victim, now, &mut stolen);
        }
        let has_preempted = stolen.is_empty() && self.steal_preempted(victim, now);
        if stolen.is_empty() && !has_preempted {
            stolen.extend(victim.mailbox.forks.steal().map(Runnable::spread));
        }
        let (count, before) = (stolen.len(), self.ready.added(Level::Normal));
        stolen.drain(..).for_each(|runnable| self.admit(runnable));
        self.thief.stolen = stolen;
        if count > 0 {
            self.shared.counters.stolen.add(count as u64);
            self.note_older_work(before, (oldest, oldest), now);
        }
        has_preempted || self.has_work() || !self.background.is_empty() || self.has_callbacks()
    }

    /// A stuck worker looks at no timer or descriptor either. The work that the thief wakes for those goes to the
    /// victim's mail, to be stolen next.
    fn steal_mail(&mut self, victim: &WorkerShared, now: Nanos, stolen: &mut Vec<Runnable>) {
        // A worker that is in a turn checks for everything before it sleeps, so it needs no wake-up.
        if victim.status.is_busy_for(STUCK, now)
            && victim.driver.poll(now, &mut self.thief.events, &mut self.wakers)
            && victim.status.activity() == Activity::Idle
        {
            victim.driver.unpark();
        }
        let mut messages = mem::take(&mut self.thief.messages);
        victim.mailbox.movable.take_all(stolen);
        victim.empty_lanes(&mut messages);
        for message in messages.drain(..) {
            match message.open(victim.id()) {
                Some(Woken { runnable, worker_id }) if runnable.flags().has(SchedFlags::BOUND) => {
                    self.post(worker_id, runnable);
                }
                woken => stolen.extend(woken.map(|woken| woken.runnable)),
            }
        }
        self.thief.messages = messages;
        for runnable in stolen.drain(stolen.len().div_ceil(2)..) {
            self.post(victim.id(), runnable);
        }
    }
}
