//! The receiving half of a hand-off: the work that other threads send to this worker's lanes and
//! inboxes, which is its *mail*.

use std::hint;

use super::WorkerRefs;
use super::runner::Runner;
use crate::context::Runnable;
use crate::ops::local::{Classes, deliver_signal};
use crate::queue::{AdvanceClaim, Arrival, LaneReader, Message};
use crate::sched::Activity;
use crate::sys::clock::{self, MICROSECOND, Nanos};
use crate::sys::heap::Shrink;

/// How many times a spinning worker checks a lane or an inbox between two upkeeps. That takes a few
/// microseconds. A message that arrives during an upkeep has to wait, so upkeeps should be rare.
const CHECKS_PER_SPIN: u64 = 4096;
/// A `pause` instruction takes about as long as this many checks.
const CHECKS_PER_PAUSE: u64 = 32;
/// A spin that seems to take longer than this was interrupted by the kernel.
const LONGEST_SPIN: Nanos = 4 * MICROSECOND;

pub(super) struct Inbound<'a> {
    refs: WorkerRefs<'a>,
    /// The lane that last ended a spin comes first.
    lanes: Vec<LaneReader>,
    /// How long the last spin that found nothing took.
    spin_time: Nanos,
    had_hand_off: bool,
    /// These two are empty between calls, and are kept only to save allocations.
    messages: Vec<Message>,
    runnables: Vec<Runnable>,
}

/// How an [`Inbound::spin`] ended.
pub(super) enum Spun {
    /// Work arrived after about `waited`, and has had a turn. `yielded` holds it if it is still
    /// runnable.
    Ran { waited: Nanos, yielded: Option<Runnable> },
    /// Nothing ran, and this is the time now. There may be work for the upkeep to collect.
    Until(Nanos),
}

impl<'a> Inbound<'a> {
    pub(super) fn new(refs: WorkerRefs<'a>) -> Inbound<'a> {
        let (lanes, messages, runnables) = Default::default();
        Inbound { refs, lanes, spin_time: 0, had_hand_off: false, messages, runnables }
    }

    pub(super) fn has_mail(&mut self) -> bool {
        self.refs.shared.claim_lanes(&mut self.lanes);
        self.lanes.iter().any(|lane| !lane.is_empty()) || !self.refs.shared.mailbox.is_empty()
    }

    /// Whether a lane has brought mail to be queued since the last call.
    #[inline(always)]
    pub(super) fn take_had_hand_off(&mut self) -> bool {
        std::mem::take(&mut self.had_hand_off)
    }

    pub(super) fn return_lanes(&mut self) {
        self.refs.shared.return_lanes(&mut self.lanes);
    }

    pub(super) fn shrink_buffers(&mut self) {
        self.messages.shrink();
        self.runnables.shrink();
    }

    /// Moves all mail to the run queues.
    #[inline(always)]
    pub(super) fn collect(&mut self) {
        self.refs.shared.claim_lanes(&mut self.lanes);
        for lane in &mut self.lanes {
            lane.take_all(&mut self.messages);
        }
        if !self.messages.is_empty() || !self.refs.shared.mailbox.is_empty() {
            self.queue_mail();
        }
    }

    #[inline(never)]
    fn queue_mail(&mut self) {
        let (mut local, mailbox) = (self.refs.local(), self.refs.shared.mailbox);
        self.had_hand_off |= !self.messages.is_empty();
        self.messages.drain(..).for_each(|message| local.receive(message));
        if !mailbox.is_empty() {
            // Reading a long inbox is slow, so empty the lanes now and then meanwhile. If they
            // filled, their senders would overflow into the inbox, and it would never get shorter.
            let mut empty_lanes =
                || self.lanes.iter_mut().for_each(|lane| lane.take_all(&mut self.messages));
            mailbox.bound.take_all_pausing(&mut self.runnables, &mut empty_lanes);
            mailbox.movable.take_all_pausing(&mut self.runnables, &mut empty_lanes);
            self.runnables.drain(..).for_each(|runnable| local.admit(runnable));
            self.messages.drain(..).for_each(|message| local.receive(message));
        }
        self.refs.shared.status.set_waiting(local.ready.len().saturating_sub(1));
    }

    /// Spins for a few microseconds, or until mail comes. If work `may_skip_queue`, what arrives by
    /// lane runs at once, and the caller does the accounting afterwards.
    #[inline(never)]
    pub(super) fn spin(
        &mut self,
        runner: &mut Runner<'_>,
        now: Nanos,
        may_skip_queue: bool,
    ) -> Spun {
        // A pause adds 10 to 20 ns to a hand-off, so it is worth making only if a hyperthread
        // sibling can use the time.
        let pauses = self.refs.scheduler.settings.has_smt;
        let (lanes, mailbox) = (&self.lanes[..], self.refs.shared.mailbox);
        let checks_per_pass = lanes.len() as u64 + if pauses { CHECKS_PER_PAUSE } else { 1 };
        // These are copied now, so that a hand-off need not wait for a chain of loads.
        let (refs, classes) = (self.refs, self.refs.local.borrow().layout.classes);
        let skips_queue = may_skip_queue.then_some(classes);
        let (mut checks, mut arrived_on) = (0, 0);
        // The likeliest lane has its next slot claimed now, which takes an atomic instruction out
        // of the hand-off.
        let mut claim = lanes.first().and_then(LaneReader::claim_ahead);
        let others = &lanes[usize::from(claim.is_some())..];
        // Each way to arrive has its own inlined copy of `run_or_queue`. With one copy after the
        // loop, the arrival would be packed into an `Option` and unpacked again.
        let ran = loop {
            match claim.take().map(AdvanceClaim::take) {
                Some(Ok(arrival)) => break run_or_queue(arrival, refs, skips_queue, runner, now),
                Some(Err(unused)) => claim = Some(unused),
                None => {}
            }
            if let Some(at) = others.iter().position(LaneReader::has_arrival) {
                arrived_on = at + lanes.len() - others.len();
                claim = None;
                let Some(arrival) = others[at].take_one() else { break None };
                break run_or_queue(arrival, refs, skips_queue, runner, now);
            }
            checks += checks_per_pass;
            if !mailbox.is_empty() || checks >= CHECKS_PER_SPIN {
                break None;
            } else if pauses {
                hint::spin_loop();
            }
        };
        drop(claim);
        if arrived_on != 0 {
            self.lanes.swap(0, arrived_on);
        }
        // The time of the arrival is estimated, because reading the clock would delay the work.
        if let Some(yielded) = ran {
            return Spun::Ran { waited: self.spin_time * checks / CHECKS_PER_SPIN, yielded };
        }
        let later = clock::now();
        if checks >= CHECKS_PER_SPIN {
            self.spin_time = (later - now).min(LONGEST_SPIN);
        }
        Spun::Until(later)
    }
}

/// Gives the arrival a turn at once, if `skips_queue` holds the worker's classes and they allow it.
/// Returns the result of that turn, or `None` if there was none.
#[inline(always)]
fn run_or_queue(
    arrival: Arrival<'_>,
    refs: WorkerRefs<'_>,
    skips_queue: Option<Classes>,
    runner: &mut Runner<'_>,
    now: Nanos,
) -> Option<Option<Runnable>> {
    let runs_now = |runnable: &Runnable| {
        let flags = runnable.flags();
        skips_queue.is_some_and(|it| it.belongs_here(flags) && !it.is_background(flags))
    };
    let runnable = match arrival {
        Arrival::Thread(thread) if runs_now(thread.runnable()) => {
            refs.shared.status.publish_activity(Activity::Busy, now);
            return Some(runner.give_first_turn(thread, now));
        }
        Arrival::Thread(thread) => thread.into_runnable(),
        Arrival::Other(Message::Ready(runnable)) => {
            runnable.prefetch();
            runnable
        }
        // A signal comes by lane only for a thread that is bound here, or a task that can move.
        Arrival::Other(Message::Signal(id, reason)) => deliver_signal(id, reason)?.runnable,
    };
    if !runs_now(&runnable) {
        refs.local().admit(runnable);
        return None;
    }
    refs.shared.status.publish_activity(Activity::Busy, now);
    Some(runner.give_turn(runnable, now))
}
