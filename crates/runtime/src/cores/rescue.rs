//! Moving work from a worker that cannot run it to workers that can.

use std::cmp::Reverse;

use arachne_policy::Class;

use crate::context::Runnable;
use crate::ops::wake;
use crate::sched::placement::FULL;
use crate::sched::{Assignment, Layout, Mailbox, StuckFor, WorkerShared};
use crate::sys::clock::{MICROSECOND, MILLISECOND, Nanos};
use crate::worker::Rescuer;

/// The most work to move from one worker in one tick.
const MAX_RESCUED: usize = 1024;
/// A guess at how long each piece of work in a queue will take.
const USUAL_TURN: Nanos = 10 * MICROSECOND;
/// After this long, work moves however long the queue is.
const LONGEST_HOLD: Nanos = 20 * MILLISECOND;

/// A stuck worker, and those that could help it.
#[derive(Clone, Copy)]
pub(super) struct Rescue<'a> {
    pub(super) layout: &'a Layout,
    pub(super) stuck: &'a Assignment,
    /// A worker that has been in one turn for this long is no help.
    pub(super) limit: StuckFor,
    pub(super) now: Nanos,
}

impl<'a> Rescue<'a> {
    fn is_stuck(self, other: &Assignment) -> bool {
        other.worker.status.is_stuck(self.now, self.limit)
    }

    /// The other workers that take new work and are not stuck.
    fn helpers(self) -> impl Iterator<Item = &'a Assignment> {
        self.layout.serving().filter(move |it| it.worker != self.stuck.worker && !self.is_stuck(it))
    }

    fn helpers_for(self, class: Class) -> impl Iterator<Item = &'a WorkerShared> {
        self.helpers().filter(move |it| it.serves.contains(class)).map(|it| &*it.worker)
    }

    /// Whether each class of work that may be waiting has a helper that is `suitable`.
    pub(super) fn has_helpers(self, suitable: impl Fn(&WorkerShared) -> bool) -> bool {
        // A worker that serves no class has threads that may spawn and wake normal work.
        let serves = self.stuck.serves;
        let mut classes = serves.iter().chain(serves.is_empty().then_some(Class::NORMAL));
        classes.all(|class| self.helpers_for(class).any(&suitable))
    }

    /// The most movable work that is waiting on any other worker from which the stuck one could steal,
    /// or that is stuck itself and has lost its place.
    pub(super) fn backlog_of_peers(self) -> usize {
        let is_victim = |it: &&Assignment| {
            it.worker != self.stuck.worker
                && self.stuck.serves.covers(it.serves)
                && (!it.serves.is_empty() || self.is_stuck(it))
        };
        self.layout
            .assignments
            .iter()
            .filter(is_victim)
            .map(|it| it.worker.movable_waiting())
            .max()
            .unwrap_or(0)
    }

    /// Whether the turn has lasted as long as work would wait at the back of `worker`'s queue. If work moved
    /// sooner, an overloaded program would send its oldest requests to the back at every long turn.
    pub(super) fn outlasts_queue_of(self, worker: &WorkerShared) -> bool {
        let wait = (worker.waiting() as Nanos * USUAL_TURN).min(LONGEST_HOLD);
        self.stuck.worker.status.is_stuck(self.now, StuckFor(wait))
    }

    /// Moves the stuck worker's movable work to the helpers, and returns whether there was any.
    pub(super) fn move_work(self, rescuer: &mut Rescuer) -> bool {
        let (victim, serves) = (&*self.stuck.worker, self.stuck.serves);
        let useful = || self.helpers().filter(|it| serves.is_empty() || it.serves.overlaps(serves));
        let best: Vec<_> = useful().filter(|it| self.outlasts_queue_of(&it.worker)).collect();
        let rescued = if best.is_empty() { Vec::new() } else { self.take(rescuer, MAX_RESCUED) };
        let has_moved = !rescued.is_empty();
        for (index, runnable) in rescued.into_iter().enumerate() {
            let class = runnable.flags().class();
            let serving = best.iter().filter(|it| it.serves.contains(class));
            let mut candidates: Vec<_> = serving.map(|it| &*it.worker).collect();
            if candidates.is_empty() {
                candidates.extend(self.helpers_for(class));
            }
            let helper = index.checked_rem(candidates.len()).map_or(victim, |at| candidates[at]);
            wake::post(helper.mailbox, runnable);
        }
        victim.status.set_displaced(useful().map(|it| it.worker.waiting()).min().unwrap_or(0));
        has_moved
    }

    /// Moves the started threads among the stuck worker's movable work to the front, and returns
    /// whether there are any. A thread wakes where it last ran, so this also collects the work of
    /// stuck workers that have lost their places.
    pub(super) fn promote_started_threads(self, rescuer: &mut Rescuer) -> bool {
        let mut waiting = self.take(rescuer, usize::MAX);
        let replaced = self.layout.assignments.iter().filter(|it| it.serves.is_empty());
        for peer in replaced.filter(|it| self.is_stuck(it)) {
            for runnable in (Rescue { stuck: peer, ..self }).take(rescuer, usize::MAX) {
                if self.stuck.serves.contains(runnable.flags().class()) {
                    waiting.push(runnable);
                } else {
                    wake::post(peer.worker.mailbox, runnable);
                }
            }
        }
        // A thread that last ran before a lock was taken cannot hold it, and would only use up a spare.
        waiting.sort_by_cached_key(|runnable| Reverse(runnable.paused_at()));
        let has_started = waiting.first().is_some_and(|it| it.flags().is_started_thread());
        waiting.into_iter().for_each(|runnable| wake::post(self.stuck.worker.mailbox, runnable));
        has_started
    }

    fn take(self, rescuer: &mut Rescuer, limit: usize) -> Vec<Runnable> {
        let (victim, mut taken) = (&*self.stuck.worker, Vec::new());
        while taken.len() < limit && victim.has_movable_work() {
            let before = taken.len();
            rescuer.take_movable(victim, limit, &mut taken);
            if taken.len() == before || !victim.status.is_stuck(self.now, StuckFor::STEALING) {
                // The victim's turn has ended, and it will see to the rest itself.
                break;
            }
        }
        taken
    }
}

/// Each takeover gives spawns an empty worker to fill. So that `try_spawn` still pushes back, this
/// makes every worker look full while the movable work that is waiting would fill them all.
pub(super) fn keep_back_pressure(layout: &Layout) {
    let waiting: usize = layout.workers().map(|worker| worker.movable_waiting()).sum();
    if waiting >= 2 * FULL * layout.serving().len() {
        layout.serving().for_each(|it| it.worker.status.set_displaced(FULL));
    }
}

/// Passes on the threads that were sent by name to a worker just as it was lent, if it is now stuck in its
/// tenant's turn.
pub(super) fn forward_late_threads(lent: &WorkerShared, layout: &Layout) {
    let mut mail = Vec::new();
    lent.mailbox.bound.take_all(&mut mail);
    for runnable in mail {
        let other = layout.route_or_normal(runnable.flags().class()).workers[0];
        let stays = layout.stays_on_lent_worker(&runnable);
        wake::post(if stays { lent.mailbox } else { Mailbox::at(other) }, runnable);
    }
}

/// Passes on the mail of a spare that has retired. Work that last ran there is still sent there.
pub(super) fn forward_mail(retired: &WorkerShared, layout: &Layout, rescuer: &mut Rescuer) {
    let (sleep, mut mail) = (&retired.mailbox.sleep, Vec::new());
    if !sleep.is_asleep() || retired.has_mail() {
        rescuer.take_everything(retired, &mut mail);
        sleep.announce();
        if retired.has_mail() || !sleep.commit() {
            retired.mailbox.unpark();
        }
    }
    for (index, runnable) in mail.into_iter().enumerate() {
        let workers = &layout.route_or_normal(runnable.flags().class()).workers;
        wake::post(Mailbox::at(workers[index % workers.len()]), runnable);
    }
}
