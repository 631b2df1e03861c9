//! A worker's view of the other workers: its lane to each, and what it last knew of their load.

use std::sync::Arc;
use std::{mem, ptr};

use crate::context::{ContextId, Runnable, SchedFlags, WakeReasons, WorkerId};
use crate::queue::{AfterNotify, LaneSender, Message, ReadyQueue};
use crate::sched::placement::{LoadReading, two_choices};
use crate::sched::{BACKLOG, ClassSet, Layout, Mailbox, WorkerShared};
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
/// A lane takes over 4 KiB. A worker that has more than this many closes those that go unused.
const LANES_ALWAYS_KEPT: usize = 8;

pub(crate) struct Outbox {
    owner: Arc<WorkerShared>,
    owner_id: WorkerId,
    /// The other workers of this runtime, indexed by id.
    peers: Vec<Option<Peer>>,
    open_lanes: usize,
    /// A peer whose reading is due to be renewed.
    stale: Option<WorkerId>,
    /// Seeds the random choice of workers.
    tickets: u64,
    /// The address of the next slot in the lane that was used last.
    likely_slot: usize,
    /// Work for workers that have stopped. To cancel it runs user code, which must not happen while
    /// the worker's state is borrowed, so it waits here for the worker's loop.
    undeliverable: Vec<(WorkerId, Runnable)>,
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
    /// How many messages the lane had carried when it was last found to have none to take back.
    sent_when_clear: u64,
}

impl Outbox {
    pub(super) fn new(owner: Arc<WorkerShared>) -> Outbox {
        Outbox {
            owner_id: owner.id(),
            tickets: u64::from(owner.id().0) << 32,
            owner,
            peers: Vec::new(),
            open_lanes: 0,
            stale: None,
            likely_slot: 0,
            undeliverable: Vec::new(),
        }
    }

    pub(super) fn update_peers(&mut self, layout: &Layout) {
        for assignment in layout.assignments.iter().filter(|it| it.worker.id() != self.owner_id) {
            let index = assignment.worker.id().index();
            if self.peers.len() <= index {
                self.peers.resize_with(index + 1, || None);
            }
            let peer = self.peers[index].get_or_insert_with(|| Peer {
                worker: Arc::clone(&assignment.worker),
                mailbox: assignment.worker.mailbox,
                lane: None,
                sent_at_trim: 0,
                serves: assignment.serves,
                reading: LoadReading::default(),
                sends_since_reading: 0,
                choices_since_reading: 0,
                sent_when_clear: 0,
            });
            peer.serves = assignment.serves;
        }
    }

    #[inline(always)]
    fn peer(&mut self, id: WorkerId) -> Option<&mut Peer> {
        self.peers.get_mut(id.index())?.as_mut()
    }

    /// The classes that a peer serves. `None` for a worker of another runtime.
    #[inline(always)]
    pub(super) fn served_by(&mut self, id: WorkerId) -> Option<ClassSet> {
        self.peer(id).map(|peer| peer.serves)
    }
}

/// Choosing a worker.
impl Outbox {
    /// Picks the less loaded of two `candidates`, which may be this worker. `here` is its queue.
    #[inline(always)]
    pub(super) fn choose(&mut self, candidates: &[WorkerId], here: &ReadyQueue) -> WorkerId {
        let (first, second) = two_choices(candidates, || {
            self.tickets += 1;
            self.tickets
        });
        if first == second {
            return first;
        }
        if first != self.owner_id && second != self.owner_id {
            return if self.estimate(first) <= self.estimate(second) { first } else { second };
        }
        // Work that stays here waits for its spawner, which may run for long, so the peer wins ties.
        let other = if first == self.owner_id { second } else { first };
        let load_there = self.estimate(other);
        if load_there <= 1 || load_there <= here.len() + 1 {
            return other;
        }
        // The estimate may be stale, and the peer idle. A short queue here wakes no thief, so
        // the work could wait behind its spawner with a core free. Check with a fresh reading.
        if here.len() < BACKLOG && self.read(other, 0).load() <= here.len() + 1 {
            return other;
        }
        self.owner_id
    }

    /// Whether at least `limit` threads and tasks are waiting on a peer.
    #[inline(always)]
    pub(super) fn has_waiting(&mut self, id: WorkerId, limit: usize) -> bool {
        let at_most = self.peer(id).map_or(0, |p| p.reading.waiting + p.sends_since_reading);
        at_most >= limit && self.read(id, 0).waiting >= limit
    }

    /// Renews the reading that has served its share of choices, if one has. Call it after a send,
    /// with the worker that was sent to.
    #[inline(always)]
    pub(super) fn renew_stale_reading(&mut self, last_sent_to: WorkerId) {
        if let Some(stale) = self.stale.take() {
            self.read(stale, usize::from(stale == last_sent_to));
        }
    }

    /// A peer's load, judged without reading any of its memory.
    #[inline(always)]
    fn estimate(&mut self, id: WorkerId) -> usize {
        let Some(Some(peer)) = self.peers.get_mut(id.index()) else { return usize::MAX };
        peer.choices_since_reading += 1;
        if peer.choices_since_reading >= CHOICES_PER_READING {
            self.stale = Some(id);
        }
        peer.reading.load() + peer.sends_since_reading / SENDS_PER_WAITING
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
    #[inline(always)]
    pub(super) fn prefetch_next_slot(&self) {
        prefetch_for_write(ptr::without_provenance::<u8>(self.likely_slot));
    }

    /// Makes work runnable on another worker, of any runtime.
    #[inline(always)]
    pub(crate) fn send(&mut self, to: WorkerId, runnable: Runnable) {
        if let Err(Message::Ready(runnable)) = self.send_by_lane(to, Message::Ready(runnable)) {
            self.send_by_inbox(to, runnable);
        }
    }

    /// Asks a worker to wake work that has parked there. Returns false if no lane has room, and the
    /// caller must wake it itself.
    #[inline(always)]
    pub(super) fn try_signal(&mut self, to: WorkerId, id: ContextId, reason: WakeReasons) -> bool {
        self.send_by_lane(to, Message::Signal(id, reason)).is_ok()
    }

    /// Fails if the lane is full, or if the receiver belongs to another runtime.
    #[inline(always)]
    fn send_by_lane(&mut self, to: WorkerId, message: Message) -> Result<(), Message> {
        let Some(Some(peer)) = self.peers.get_mut(to.index()) else { return Err(message) };
        peer.sends_since_reading += 1;
        let lane = peer.lane.get_or_insert_with(|| {
            self.open_lanes += 1;
            peer.worker.open_lane()
        });
        lane.send(message)?;
        let (next_slot, mailbox) = (lane.next_line(), peer.mailbox);
        self.likely_slot = next_slot;
        match mailbox.sleep.notify_unfenced() {
            AfterNotify::Nothing => {}
            AfterNotify::Unpark => mailbox.unpark(),
            AfterNotify::Stopped => self.recall_from_stopped(),
        }
        Ok(())
    }

    #[cold]
    fn send_by_inbox(&mut self, to: WorkerId, runnable: Runnable) {
        self.owner.counters.overflows.add(1);
        if let Err(refused) = Mailbox::at(to).post(runnable) {
            self.undeliverable.push((to, refused));
        }
    }

    /// Takes back half of the `wanted` work that some peer has yet to read. A peer reads nothing during a turn,
    /// so that work would wait there while this worker was idle.
    pub(crate) fn take_back(
        &mut self,
        wanted: impl Fn(SchedFlags) -> bool,
        taken: &mut Vec<Runnable>,
    ) {
        for Peer { lane, sent_when_clear, .. } in self.peers.iter_mut().flatten() {
            if let Some(lane) = lane.as_ref().filter(|lane| lane.sent() != *sent_when_clear) {
                lane.take_back(&wanted, taken);
                if !taken.is_empty() {
                    return;
                }
                *sent_when_clear = lane.sent();
            }
        }
    }

    /// Wakes each peer that has not read what this worker sent it. A send makes no fence, so it can
    /// miss a peer that is falling asleep. The monitor covers that, but only while it is awake.
    pub(crate) fn wake_peers_with_unread_mail(&mut self) {
        for peer in self.peers.iter_mut().flatten() {
            if peer.lane.as_mut().is_some_and(|lane| lane.backlog() > 0) {
                peer.mailbox.wake();
            }
        }
    }

    pub(crate) fn has_surplus_lanes(&self) -> bool {
        self.open_lanes > LANES_ALWAYS_KEPT
    }

    /// Closes surplus lanes that are empty, and have carried nothing since the last call.
    pub(crate) fn trim(&mut self) {
        for peer in self.peers.iter_mut().flatten() {
            let sent = peer.lane.as_ref().map_or(0, LaneSender::sent);
            let is_unused = mem::replace(&mut peer.sent_at_trim, sent) == sent;
            if is_unused
                && self.open_lanes > LANES_ALWAYS_KEPT
                && let Some(lane) = peer.lane.take_if(|lane| lane.backlog() == 0)
            {
                self.open_lanes -= 1;
                peer.sent_at_trim = 0;
                peer.worker.close_lane(lane);
            }
        }
    }

    /// Takes back the work in this worker's lanes to workers that have stopped.
    #[cold]
    pub(crate) fn recall_from_stopped(&mut self) {
        // This pairs with the fence of a worker that stops. Either we see here that it has
        // stopped, or it sees our message when it empties its lanes for the last time.
        fence(SeqCst);
        let mut messages = Vec::new();
        for peer in self.peers.iter().flatten().filter(|it| it.mailbox.sleep.has_stopped()) {
            peer.lane.iter().for_each(|sender| sender.lane().take_all(&mut messages));
            for message in messages.drain(..) {
                if let Message::Ready(runnable) = message {
                    self.undeliverable.push((peer.worker.id(), runnable));
                }
            }
        }
    }

    #[inline(always)]
    pub(crate) fn has_undeliverable(&self) -> bool {
        !self.undeliverable.is_empty()
    }

    pub(crate) fn take_undeliverable(&mut self) -> Vec<(WorkerId, Runnable)> {
        mem::take(&mut self.undeliverable)
    }
}
