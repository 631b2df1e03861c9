//! A worker's view of the other workers: its lane to each, and what it last knew of their load.

use std::sync::Arc;
use std::{mem, ptr};

use super::Callback;
use crate::context::WorkerId;
use crate::queue::{AfterNotify, LaneSender, Message, ReadyQueue};
use crate::sched::placement::{LoadReading, two_choices};
use crate::sched::{BACKLOG, ClassSet, Layout, MAX_LANES, Mailbox, WorkerShared};
use crate::sys::arch::prefetch_for_write;
use crate::sys::atomics::atomic::Ordering::SeqCst;
use crate::sys::atomics::atomic::fence;
use crate::sys::clock;

/// Reading a peer's load would add a second cache miss to a spawn, so one reading serves this many
/// choices. It is renewed just after a hand-off, where the miss delays only the sender.
const CHOICES_PER_READING: usize = 8;
/// Between readings, a peer's load is estimated from what it has been sent. It runs most work as
/// that arrives, so only one send in this many is assumed to be still waiting.
const SENDS_PER_WAITING: usize = 4;

pub(crate) struct Outbox {
    owner: WorkerId,
    layout: Arc<Layout>,
    /// The workers of this runtime that it has dealt with lately.
    peers: Vec<Peer>,
    /// For each worker id, its index in `peers`, or one that is out of range.
    indexes: Vec<u16>,
    /// A peer whose reading is due to be renewed.
    stale: Option<WorkerId>,
    /// Seeds the random choice of workers.
    tickets: u64,
    /// The address of the next slot in the lane that was used last.
    likely_slot: usize,
}

/// A message for which there was no lane, or no room in one.
pub(super) struct Refused {
    pub(super) message: Message,
    pub(super) is_full: bool,
}

struct Peer {
    worker: Arc<WorkerShared>,
    /// Copied from `worker`, to save each send a dependent load.
    mailbox: &'static Mailbox,
    /// Opened by the first send.
    lane: Option<LaneSender>,
    /// How many messages the lane had carried at the last trim.
    sent_at_trim: u64,
    serves: ClassSet,
    reading: LoadReading,
    sends_since_reading: usize,
    choices_since_reading: usize,
}

impl Outbox {
    pub(super) fn new(owner: WorkerId) -> Outbox {
        let (layout, peers, indexes) = Default::default();
        let tickets = u64::from(owner.0) << 32;
        Outbox { owner, layout, peers, indexes, stale: None, tickets, likely_slot: 0 }
    }

    pub(super) fn set_layout(&mut self, layout: &Arc<Layout>) {
        self.layout = Arc::clone(layout);
        for peer in &mut self.peers {
            peer.serves = layout.assignment(peer.worker.id()).map_or(peer.serves, |it| it.serves);
        }
    }

    /// `None` for a worker of another runtime.
    #[inline(always)]
    fn peer(&mut self, id: WorkerId) -> Option<&mut Peer> {
        match self.indexes.get(id.index()).map(|&index| usize::from(index)) {
            Some(index) if index < self.peers.len() => Some(&mut self.peers[index]),
            _ => self.add_peer(id),
        }
    }

    #[cold]
    fn add_peer(&mut self, id: WorkerId) -> Option<&mut Peer> {
        let assignment = self.layout.assignment(id).filter(|_| id != self.owner)?;
        self.indexes.resize(self.indexes.len().max(id.index() + 1), u16::MAX);
        self.indexes[id.index()] = self.peers.len() as u16;
        self.peers.push(Peer {
            worker: Arc::clone(&assignment.worker),
            mailbox: assignment.worker.mailbox,
            lane: None,
            sent_at_trim: 0,
            serves: assignment.serves,
            reading: LoadReading::default(),
            sends_since_reading: 0,
            choices_since_reading: 0,
        });
        self.peers.last_mut()
    }

    /// The classes that a peer serves. `None` for a worker of another runtime.
    #[inline(always)]
    pub(crate) fn served_by(&mut self, id: WorkerId) -> Option<ClassSet> {
        self.peer(id).map(|peer| peer.serves)
    }
}

/// Choosing a worker.
impl Outbox {
    /// Picks the less loaded of two `candidates`, which may be this worker. `here` is its queue.
    #[inline(always)]
    pub(crate) fn choose(&mut self, candidates: &[WorkerId], here: &ReadyQueue) -> WorkerId {
        let (first, second) = two_choices(candidates, || {
            self.tickets += 1;
            self.tickets
        });
        if first == second {
            return first;
        }
        if first != self.owner && second != self.owner {
            return if self.estimate(first) <= self.estimate(second) { first } else { second };
        }
        // Work that stays here waits for its spawner, which may run for long, so the peer wins ties.
        let other = if first == self.owner { second } else { first };
        let load_there = self.estimate(other);
        if load_there <= 1 || load_there <= here.len() + 1 {
            return other;
        }
        // The estimate may be stale, and the peer idle. A short queue here wakes no thief, so
        // the work could wait behind its spawner with a core free. Check with a fresh reading.
        if here.len() < BACKLOG && self.read(other, 0).load() <= here.len() + 1 {
            return other;
        }
        self.owner
    }

    /// Whether at least `limit` threads and tasks are waiting on a peer.
    #[inline(always)]
    pub(crate) fn has_waiting(&mut self, id: WorkerId, limit: usize) -> bool {
        let at_most = self.peer(id).map_or(0, |p| p.reading.waiting + p.sends_since_reading);
        at_most >= limit && self.read(id, 0).waiting >= limit
    }

    /// Renews the reading that has served its share of choices, if one has. Call it after a send,
    /// with the worker that was sent to.
    #[inline(always)]
    pub(crate) fn renew_stale_reading(&mut self, last_sent_to: WorkerId) {
        if let Some(stale) = self.stale.take() {
            self.read(stale, usize::from(stale == last_sent_to));
        }
    }

    /// A peer's load, judged without reading any of its memory.
    #[inline(always)]
    fn estimate(&mut self, id: WorkerId) -> usize {
        let Some(peer) = self.peer(id) else { return usize::MAX };
        peer.choices_since_reading += 1;
        let load = peer.reading.load() + peer.sends_since_reading / SENDS_PER_WAITING;
        if peer.choices_since_reading >= CHOICES_PER_READING {
            self.stale = Some(id);
        }
        load
    }

    /// Reads a peer's load afresh, leaving out the messages that were `just_sent` to it.
    #[inline(never)]
    fn read(&mut self, id: WorkerId, just_sent: usize) -> LoadReading {
        let Some(peer) = self.peer(id) else { return LoadReading::default() };
        peer.reading = LoadReading::of(&peer.worker, clock::now());
        let in_lane = peer.lane.as_mut().map_or(0, LaneSender::backlog);
        peer.reading.add_lane(in_lane, just_sent);
        (peer.sends_since_reading, peer.choices_since_reading) = (0, 0);
        peer.reading
    }
}

/// Sending.
impl Outbox {
    /// Starts to fetch the slot that the next hand-off will probably write, so that the cache miss
    /// overlaps the work of preparing the message.
    pub(crate) fn prefetch_next_slot(&self) {
        prefetch_for_write(ptr::without_provenance::<u8>(self.likely_slot));
    }

    /// Sends by lane. If the receiver has stopped, the work that was sent to it is left to `callbacks`.
    #[inline(always)]
    pub(super) fn send(
        &mut self,
        to: WorkerId,
        message: Message,
        callbacks: &mut Vec<Callback>,
    ) -> Result<(), Refused> {
        let Some(peer) = self.peer(to) else { return Err(Refused { message, is_full: false }) };
        peer.sends_since_reading += 1;
        if peer.lane.is_none() {
            peer.lane = peer.worker.open_lane();
        }
        let Some(lane) = &mut peer.lane else { return Err(Refused { message, is_full: false }) };
        lane.send(message).map_err(|message| Refused { message, is_full: true })?;
        let (next_slot, mailbox) = (lane.next_line(), peer.mailbox);
        self.likely_slot = next_slot;
        match mailbox.sleep.notify_unfenced() {
            AfterNotify::Nothing => {}
            AfterNotify::Unpark => mailbox.unpark(),
            AfterNotify::Stopped => self.recall_from_stopped(callbacks),
        }
        Ok(())
    }

    /// While each worker has room for a lane from every other, none need be closed.
    pub(super) fn needs_trim(&self) -> bool {
        !self.peers.is_empty() && self.layout.assignments.len() > MAX_LANES
    }

    /// Forgets the peers whose lanes are empty, and have carried nothing since the last call.
    pub(super) fn trim(&mut self) {
        if !self.needs_trim() {
            return;
        }
        self.peers.retain_mut(|peer| {
            let sent = peer.lane.as_ref().map_or(0, LaneSender::sent);
            let is_unused = mem::replace(&mut peer.sent_at_trim, sent) == sent;
            if let Some(lane) = peer.lane.take_if(|lane| is_unused && lane.backlog() == 0) {
                peer.worker.close_lane(lane);
            }
            peer.lane.is_some()
        });
        self.peers.shrink_to_fit();
        self.indexes.fill(u16::MAX);
        for (peer, index) in self.peers.iter().zip(0..) {
            self.indexes[peer.worker.id().index()] = index;
        }
    }

    /// Takes the work out of this worker's lanes to workers that have stopped, to be cancelled.
    #[cold]
    pub(super) fn recall_from_stopped(&mut self, callbacks: &mut Vec<Callback>) {
        // This pairs with the fence of a worker that stops. Either we see here that it has
        // stopped, or it sees our message when it empties its lanes for the last time.
        fence(SeqCst);
        let mut messages = Vec::new();
        for peer in self.peers.iter().filter(|it| it.mailbox.sleep.has_stopped()) {
            if let Some(sender) = &peer.lane {
                sender.lane().take_all(&mut messages);
            }
            for message in messages.drain(..) {
                if let Message::Ready(runnable) = message {
                    callbacks.push(Callback::Cancel(peer.worker.id(), runnable));
                }
            }
        }
    }
}
