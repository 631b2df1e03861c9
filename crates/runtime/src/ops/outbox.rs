//! A worker's view of the other workers: its lane to each, and what it last knew of their load.

use std::ptr;
use std::sync::Arc;

use crate::context::{Runnable, WorkerId};
use crate::queue::{AfterNotify, LaneSender, Message, RunQueue};
use crate::sched::placement::{Reading, two_choices};
use crate::sched::{BACKLOG, ClassSet, Layout, WorkerShared};
use crate::sys::arch::prefetch_for_write;
use crate::sys::atomics::atomic::Ordering::SeqCst;
use crate::sys::atomics::atomic::fence;
use crate::sys::clock;

/// Reading a peer's load is a second cache miss, so a reading serves this many choices. It is then
/// renewed after a hand-off, where the miss delays nobody but the sender.
const CHOICES_PER_READING: usize = 8;
/// A peer runs work as it arrives, so only one in this many sends is taken to be still waiting.
const SENDS_PER_WAITING: usize = 4;

pub(crate) struct Outbox {
    worker_id: WorkerId,
    /// Indexed by home.
    peers: Vec<Option<Peer>>,
    stale: Option<WorkerId>,
    tickets: u64,
    /// The next slot of the lane that was used last.
    likely_line: usize,
}

struct Peer {
    worker: Arc<WorkerShared>,
    lane: Option<LaneSender>,
    serves: ClassSet,
    reading: Reading,
    sends_since_reading: usize,
    choices_since_reading: usize,
}

/// Why a message needs more of its sender.
pub(crate) enum Unsent {
    /// The lane is full, or the receiver belongs to another runtime.
    NoLane(Message),
    /// The message is in the lane, but the receiver has stopped.
    Unread,
}

impl Outbox {
    pub(crate) fn new(worker_id: WorkerId) -> Outbox {
        Outbox {
            worker_id,
            peers: Vec::new(),
            stale: None,
            likely_line: 0,
            tickets: u64::from(worker_id.0) << 32,
        }
    }

    pub(crate) fn follow(&mut self, layout: &Layout) {
        for assignment in layout
            .assignments
            .iter()
            .filter(|assignment| assignment.worker.worker_id() != self.worker_id)
        {
            let index = assignment.worker.worker_id().index();
            if self.peers.len() <= index {
                self.peers.resize_with(index + 1, || None);
            }
            let peer = self.peers[index].get_or_insert_with(|| Peer {
                worker: Arc::clone(&assignment.worker),
                lane: None,
                serves: assignment.serves,
                reading: Reading::default(),
                sends_since_reading: 0,
                choices_since_reading: 0,
            });
            peer.serves = assignment.serves;
        }
    }

    #[inline(always)]
    fn peer(&mut self, worker_id: WorkerId) -> Option<&mut Peer> {
        self.peers.get_mut(worker_id.index())?.as_mut()
    }

    /// The classes that another worker of this runtime serves.
    #[inline(always)]
    pub(crate) fn served_by(&mut self, worker_id: WorkerId) -> Option<ClassSet> {
        self.peer(worker_id).map(|peer| peer.serves)
    }

    /// Starts to fetch the line that the next hand-off will probably write, so that the miss
    /// overlaps the work of preparing it.
    #[inline(always)]
    pub(crate) fn anticipate(&self) {
        prefetch_for_write(ptr::without_provenance::<u8>(self.likely_line));
    }

    #[inline(always)]
    pub(crate) fn send(&mut self, to: WorkerId, message: Message) -> Result<(), Unsent> {
        let Some(peer) = self.peer(to) else { return Err(Unsent::NoLane(message)) };
        peer.sends_since_reading += 1;
        let lane = peer.lane.get_or_insert_with(|| peer.worker.open_lane());
        lane.send(message).map_err(Unsent::NoLane)?;
        let (next_line, mailbox) = (lane.next_line(), peer.worker.mailbox);
        self.likely_line = next_line;
        match mailbox.sleep.notify_unfenced() {
            AfterNotify::Nothing => {}
            AfterNotify::Unpark => mailbox.ring(),
            AfterNotify::Stopped => return Err(Unsent::Unread),
        }
        Ok(())
    }

    /// Stands in for the monitor, which may have slept through what this worker has sent.
    pub(crate) fn wake_sleepers_with_mail(&mut self) {
        for peer in self.peers.iter_mut().flatten() {
            if peer.lane.as_mut().is_some_and(|lane| lane.backlog() > 0) {
                peer.worker.mailbox.wake();
            }
        }
    }

    /// Takes back what this worker has sent to workers that have stopped.
    pub(crate) fn recall(&mut self, recalled: &mut Vec<(WorkerId, Runnable)>) {
        // Either this sees that a peer has gone, or the peer's last look saw what was sent.
        fence(SeqCst);
        let mut messages = Vec::new();
        for peer in
            self.peers.iter().flatten().filter(|peer| peer.worker.mailbox.sleep.has_stopped())
        {
            peer.lane.iter().for_each(|sender| sender.lane().take_all(&mut messages));
            for message in messages.drain(..) {
                if let Message::Ready(runnable) = message {
                    recalled.push((peer.worker.worker_id(), runnable));
                }
            }
        }
    }

    /// Picks the worker for new work. `here` is this worker's own queue.
    #[inline(always)]
    pub(crate) fn choose(&mut self, candidates: &[WorkerId], here: &RunQueue) -> WorkerId {
        let (first, second) = two_choices(candidates, || {
            self.tickets += 1;
            self.tickets
        });
        if first == second {
            return first;
        }
        if first != self.worker_id && second != self.worker_id {
            return if self.load(first) <= self.load(second) { first } else { second };
        }
        // Work kept here waits for the spawner, which may run for long, so a tie goes to the peer.
        let other = if first == self.worker_id { second } else { first };
        let load_there = self.load(other);
        if load_there <= 1 || load_there <= here.len() + 1 {
            return other;
        }
        // With no backlog here, keeping the work on the word of an old reading could strand it.
        if here.len() < BACKLOG && self.read(other, 0).load() <= here.len() + 1 {
            return other;
        }
        self.worker_id
    }

    /// Whether at least `limit` are waiting on a peer.
    #[inline(always)]
    pub(crate) fn has_waiting(&mut self, worker_id: WorkerId, limit: usize) -> bool {
        let at_most = self.peer(worker_id).map_or(0, |p| p.reading.waiting + p.sends_since_reading);
        at_most >= limit && self.read(worker_id, 0).waiting >= limit
    }

    /// Renews a reading that has been used enough. `last_sent_to` has just been sent something.
    #[inline(always)]
    pub(crate) fn renew_stale_reading(&mut self, last_sent_to: WorkerId) {
        if let Some(stale) = self.stale.take() {
            self.read(stale, usize::from(stale == last_sent_to));
        }
    }

    #[inline(always)]
    fn load(&mut self, worker_id: WorkerId) -> usize {
        self.consult(worker_id).map_or(usize::MAX, |peer| {
            peer.reading.load() + peer.sends_since_reading / SENDS_PER_WAITING
        })
    }

    #[inline(always)]
    fn consult(&mut self, worker_id: WorkerId) -> Option<&Peer> {
        let peer = self.peers.get_mut(worker_id.index())?.as_mut()?;
        peer.choices_since_reading += 1;
        if peer.choices_since_reading >= CHOICES_PER_READING {
            self.stale = Some(worker_id);
        }
        Some(peer)
    }

    /// `in_flight` messages are too recent to be a sign of backlog.
    #[inline(never)]
    fn read(&mut self, worker_id: WorkerId, in_flight: usize) -> Reading {
        let Some(peer) = self.peer(worker_id) else { return Reading::default() };
        peer.reading = Reading::of(&peer.worker, clock::now());
        let in_lane = peer.lane.as_mut().map_or(0, LaneSender::backlog);
        peer.reading.add_lane(in_lane, in_flight);
        (peer.sends_since_reading, peer.choices_since_reading) = (0, 0);
        peer.reading
    }
}
