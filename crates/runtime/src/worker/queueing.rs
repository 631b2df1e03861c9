//! Queueing work on this worker, or sending it to where it belongs.

use super::outbox::Refused;
use super::{Callback, Worker};
use crate::context::{ContextId, Detached, Runnable, SchedFlags, WakeReasons, Woken, WorkerId};
use crate::queue::Message;
use crate::sched::{BACKLOG, Mailbox, Phase};
use crate::sys::clock;

/// Dropped join handles are released this many at a time. A release is an atomic instruction, which
/// stalls until the spawn before it has reached the other core, and a batch stalls only once.
const DETACH_BATCH: usize = 32;
/// A dropped handle is released only after this many more have been dropped. Its thread has usually
/// finished by then, so the release returns the context to the spawner's cache. An earlier release
/// would take the context's cache line from the worker that is about to run the thread.
const DETACH_LAG: usize = 6 * DETACH_BATCH;

impl Worker {
    /// Queues work that has reached this worker, or sends it on if its class runs elsewhere.
    #[inline(always)]
    pub(crate) fn admit(&mut self, runnable: Runnable) {
        if self.layout.classes.belongs_here(runnable.flags()) {
            self.enqueue(runnable)
        } else {
            self.reroute(runnable)
        }
    }

    /// Queues the work that has just yielded, if any, and takes the next to run.
    #[inline(always)]
    pub(super) fn next_after(&mut self, yielded: Option<Runnable>) -> Option<Runnable> {
        match yielded {
            Some(light) if light.flags().is_plainly_bound() & !self.ready.is_mixed() => {
                return Some(self.ready.plain().rotate(light));
            }
            Some(other) => self.admit(other),
            None => {}
        }
        self.ready.pop()
    }

    /// Queues work that was spawned on this worker and placed on it too. It is not inlined, because
    /// its caller is inlined wherever a program spawns.
    #[inline(never)]
    pub(crate) fn keep(&mut self, runnable: Runnable) {
        self.last_kept = Some(runnable.id());
        self.enqueue(runnable);
    }

    #[inline(always)]
    fn enqueue(&mut self, runnable: Runnable) {
        let flags = runnable.flags();
        if flags.has(SchedFlags::BOUND) && !flags.has(SchedFlags::LIGHT) {
            self.shared.status.set_has_work_for_core(true);
        }
        if flags.has(SchedFlags::PRIORITY) | self.layout.classes.prioritised.contains(flags.class())
        {
            return self.enqueue_by_priority(runnable);
        }
        let movable = self.ready.plain().push(runnable);
        self.check_backlog(movable);
    }

    #[inline(never)]
    fn enqueue_by_priority(&mut self, runnable: Runnable) {
        let (classes, flags) = (self.layout.classes, runnable.flags());
        if classes.is_background(flags) {
            self.background.push(runnable);
        } else {
            let movable = self.ready.push(runnable, classes.level_of(flags));
            self.check_backlog(movable);
        }
    }

    /// The upkeep also looks for a backlog, but a thread that spawns in a loop may run for long before
    /// the next upkeep. So look here too, each time that a queue doubles.
    #[inline(always)]
    fn check_backlog(&self, movable: usize) {
        if movable >= BACKLOG && movable.is_power_of_two() {
            self.call_for_help();
        }
    }

    #[inline(never)]
    pub(crate) fn call_for_help(&self) {
        self.scheduler.call_for_help(&self.layout, self.id, clock::now());
    }

    /// Sends work to a worker that serves its class. Only a lent worker brings bound work here.
    #[inline(never)]
    fn reroute(&mut self, runnable: Runnable) {
        // After shutdown, keep the work, so that this worker cancels it as it stops. Another
        // worker may be stuck, and then nobody would.
        if self.scheduler.is_in(Phase::Stopped) || self.layout.stays_on_lent_worker(&runnable) {
            return self.enqueue(runnable);
        }
        self.refresh_layout();
        let route = self.layout.route_or_normal(runnable.flags().class());
        let to = self.outbox.choose(&route.workers, &self.ready);
        if to == self.id {
            self.enqueue(runnable);
        } else {
            self.send(to, runnable);
        }
        self.outbox.renew_stale_reading(to);
    }

    /// Sends woken work back to the worker that it parked on, whose cache probably still has its
    /// data. If that worker no longer serves its class, movable work goes to one that does.
    #[inline(always)]
    pub(crate) fn wake(&mut self, Woken { runnable, worker_id }: Woken) {
        let flags = runnable.flags();
        if worker_id == self.id {
            self.admit(runnable);
        } else if !flags.has(SchedFlags::BOUND)
            && self.outbox.served_by(worker_id).is_some_and(|it| !it.contains(flags.class()))
        {
            self.reroute(runnable);
        } else {
            self.send(worker_id, runnable);
        }
    }

    /// Makes work runnable on another worker, of any runtime.
    #[inline(always)]
    pub(crate) fn send(&mut self, to: WorkerId, runnable: Runnable) {
        let sent = self.outbox.send(to, Message::Ready(runnable), &mut self.callbacks);
        if let Err(Refused { message: Message::Ready(runnable), is_full }) = sent {
            self.send_without_lane(to, runnable, is_full);
        }
    }

    /// A worker whose lane is full is no good home, so any other may take what it has no room for.
    #[cold]
    fn send_without_lane(&mut self, to: WorkerId, runnable: Runnable, is_full: bool) {
        self.shared.counters.overflows.add(1);
        if is_full && self.layout.may_share(runnable.flags()) {
            let refused = self.scheduler.queue.push(runnable, clock::now());
            self.callbacks.extend(refused.into_iter().map(|it| Callback::Cancel(to, it)));
            Mailbox::at(to).wake();
        } else {
            self.post(to, runnable);
        }
    }

    pub(super) fn post(&mut self, to: WorkerId, runnable: Runnable) {
        if let Err(refused) = Mailbox::at(to).post(runnable) {
            self.callbacks.push(Callback::Cancel(to, refused));
        }
    }

    /// Asks a worker to wake work that has parked there. Returns false if no lane has room, and the
    /// caller must wake it itself.
    #[inline(always)]
    pub(crate) fn try_signal(&mut self, to: WorkerId, id: ContextId, reason: WakeReasons) -> bool {
        self.outbox.send(to, Message::Signal(id, reason), &mut self.callbacks).is_ok()
    }

    /// Acts on a message from one of this worker's lanes.
    #[inline]
    pub(super) fn receive(&mut self, message: Message) {
        match message {
            Message::Ready(runnable) => {
                runnable.prefetch();
                self.admit(runnable);
            }
            Message::Signal(id, reason) => {
                if let Some(woken) = deliver_signal(id, reason) {
                    self.wake(woken);
                }
            }
        }
    }

    /// Releases a dropped join handle, later.
    pub(crate) fn detach(&mut self, handle: Detached) {
        self.detached.push_back(handle);
        if self.detached.len() >= DETACH_LAG + DETACH_BATCH {
            self.release_detached(DETACH_BATCH);
        }
    }

    /// Releases up to `most` of the dropped handles, oldest first.
    #[inline]
    pub(super) fn release_detached(&mut self, most: usize) {
        if self.detached.is_empty() {
            return;
        }
        self.detached.iter().take(most).for_each(Detached::prefetch);
        for handle in self.detached.drain(..most.min(self.detached.len())) {
            let (vacant, panic) = handle.release();
            if let Some(vacant) = vacant {
                self.contexts.put(vacant);
            }
            self.callbacks.extend(panic.map(Callback::Drop));
        }
    }
}

/// Wakes work on the worker where it parked, for another worker that asked for that through a lane.
#[inline(always)]
pub(super) fn deliver_signal(id: ContextId, reason: WakeReasons) -> Option<Woken> {
    if reason == WakeReasons::NOTIFY {
        id.prefetch_awaited();
    }
    id.wake(reason)
}
