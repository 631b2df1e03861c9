//! Lanes: rings of messages from one worker to another, with one cache line for each message.
//!
//! ```text
//!  slot   | stamp: position, generation, kind | context | entry | payload (40 bytes) |
//!
//!  ring       free   | claimed  |    waiting    |   free
//!                 released     head            tail
//! ```
//!
//! A slot's *stamp* says which position of the ring the slot now holds, and what kind of message.
//! The sender fills the slot at `tail` with plain stores, the stamp last. The reader spins on the
//! stamp at `head`, so a hand-off moves one cache line. For an unstarted thread, the slot also
//! holds a copy of the job, so the thread can start before its context has been fetched.
//!
//! Any thread may *claim* messages, by advancing `head`, so work can be taken from a worker that is
//! stuck. Only the reader uses the copied job, and only the reader *releases* slots for the sender
//! to reuse, by advancing `released`.

use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::{array, ptr};

use crossbeam_utils::CachePadded;

use crate::context::{Context, ContextId, Job, Runnable, Unstarted, WakeReasons, Woken, WorkerId};
use crate::sys::arch::prefetch_for_write;
use crate::sys::atomics::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use crate::sys::atomics::atomic::{AtomicPtr, AtomicU64};
use crate::sys::atomics::{MODELLED, UnsafeCell};

/// So that a lane takes one page.
const SLOTS: u64 = if MODELLED { 2 } else { 64 };
/// The sender prefetches this many slots ahead. Stores commit in order, so a stream of sends would
/// otherwise wait for each slot's cache line in turn.
const PREFETCH_DISTANCE: u64 = 6;

/// The kinds of message, in a stamp's low bits. For a signal, the wake reason lies above the kind,
/// and the context's generation above that.
const READY: u64 = 0;
const READY_WITH_JOB: u64 = 1;
const SIGNAL: u64 = 2;
const KIND_BITS: u32 = 2;
const POSITION_SHIFT: u32 = 32;
/// Set in `head` while an [`AdvanceClaim`] exists.
const CLAIMED_AHEAD: u64 = 1 << 63;

pub(crate) enum Message {
    /// Work for the receiver to run.
    Ready(Runnable),
    /// Asks the receiver to wake work that has parked there. The receiver has the context in its
    /// cache, whereas the sender would take a miss.
    Signal(ContextId, WakeReasons),
}

impl Message {
    /// The work that is runnable by this message, which was sent to `receiver`.
    pub(crate) fn open(self, receiver: WorkerId) -> Option<Woken> {
        match self {
            Message::Ready(runnable) => Some(Woken { runnable, worker_id: receiver }),
            Message::Signal(id, reason) => id.wake(reason),
        }
    }
}

/// A message as the lane's reader takes it.
pub(crate) enum Arrival<'lane> {
    /// An unstarted thread, which can start from the copy of its job in the slot.
    Thread(Unstarted<'lane>),
    Other(Message),
}

#[repr(C, align(64))]
struct Slot {
    stamp: AtomicU64,
    context: AtomicPtr<Context>,
    job: UnsafeCell<Job>,
}

impl Slot {
    /// The stamp of the message at `position`, if it has been sent.
    fn stamp_for(&self, position: u64) -> Option<u64> {
        let stamp = self.stamp.load(Acquire);
        ((stamp >> POSITION_SHIFT) as u32 == (position + 1) as u32).then_some(stamp)
    }

    /// Reads the message whose stamp the caller read as `stamp`. The slot may be
    /// reused meanwhile, so the result may mix two messages unless the caller's claim succeeds.
    ///
    /// # Safety
    /// H1: the caller uses the message only if it claims the slot. The reader may claim first.
    /// Anyone else must read first and claim afterwards, since a claimed slot may be released and
    /// reused.
    #[inline]
    unsafe fn message(&self, stamp: u64) -> Message {
        let word = self.context.load(Relaxed);
        if stamp & SIGNAL == 0 {
            // SAFETY: H1; a slot that has a stamp never has a null context.
            return Message::Ready(unsafe { Runnable::from_raw(word) });
        }
        // SAFETY: C1; even if the slot has been reused, the word points to some context.
        let context = unsafe { Runnable::context_of(word) };
        let id = ContextId { context, generation: stamp as u32 >> (KIND_BITS + WakeReasons::BITS) };
        Message::Signal(id, WakeReasons::from_low_bits(stamp >> KIND_BITS))
    }

    /// # Safety
    /// The lane's reader has just claimed this slot, and read its stamp as `stamp`. The borrow of
    /// `self` comes from the reader, so that the slot cannot be released while the result lives.
    #[inline]
    unsafe fn arrival(&self, stamp: u64) -> Arrival<'_> {
        // SAFETY: H1 and H2, by the caller's promise.
        unsafe {
            if stamp & READY_WITH_JOB != 0 {
                let runnable = Runnable::from_raw(self.context.load(Relaxed));
                Arrival::Thread(Unstarted::new(runnable, &self.job))
            } else {
                Arrival::Other(self.message(stamp))
            }
        }
    }
}

const _: () = assert!(MODELLED || size_of::<Slot>() == 64);

pub(crate) struct Lane {
    slots: [Slot; SLOTS as usize],
    head: CachePadded<AtomicU64>,
    /// The position up to which the sender may reuse slots. It has its own cache line, so that the
    /// sender's reads do not slow the reader's updates of `head`.
    released: CachePadded<AtomicU64>,
}

// SAFETY: H2 governs the only cell.
unsafe impl Sync for Lane {}

impl Lane {
    pub(crate) fn open() -> (LaneSender, LaneReader) {
        let lane = Arc::new(Lane {
            slots: array::from_fn(|_| Slot {
                stamp: AtomicU64::new(0),
                context: AtomicPtr::new(ptr::null_mut()),
                job: UnsafeCell::new(Job::EMPTY),
            }),
            head: CachePadded::new(AtomicU64::new(0)),
            released: CachePadded::new(AtomicU64::new(0)),
        });
        let sender = LaneSender { lane: Arc::clone(&lane), tail: 0, limit: SLOTS };
        (sender, LaneReader { lane, released: 0 })
    }

    fn slot(&self, position: u64) -> &Slot {
        &self.slots[(position % SLOTS) as usize]
    }

    fn stamp_at(&self, position: u64) -> Option<u64> {
        self.slot(position).stamp_for(position)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.stamp_at(self.head.load(Relaxed)).is_none()
    }

    /// Claims the waiting messages and appends them to `taken`.
    #[inline]
    pub(crate) fn take_all(&self, taken: &mut Vec<Message>) {
        let (first, head) = (taken.len(), self.head.load(Acquire));
        if head & CLAIMED_AHEAD != 0 {
            return;
        }
        let mut end = head;
        while let Some(stamp) = self.stamp_at(end).filter(|_| end - head < SLOTS) {
            // SAFETY: H1; the message is removed from `taken` again unless the claim below
            // succeeds.
            taken.push(unsafe { self.slot(end).message(stamp) });
            end += 1;
        }
        if end != head && self.head.compare_exchange(head, end, AcqRel, Relaxed).is_err() {
            taken.truncate(first);
            self.take_rest(taken);
        }
    }

    /// Retries [`take_all`](Self::take_all) after losing a race for `head`. The winner may have
    /// seen fewer messages, and at shutdown nobody would come back for the rest.
    #[cold]
    #[inline(never)]
    fn take_rest(&self, taken: &mut Vec<Message>) {
        self.take_all(taken);
    }
}

pub(crate) struct LaneSender {
    lane: Arc<Lane>,
    tail: u64,
    /// Slots before this position are known to be free.
    limit: u64,
}

impl LaneSender {
    /// Sends `message`, or returns it if the lane is full. There is no fence, so the caller does
    /// not wait for the slot's cache line.
    #[inline]
    pub(crate) fn send(&mut self, message: Message) -> Result<(), Message> {
        if self.tail == self.limit && self.backlog() == SLOTS as usize {
            return Err(message);
        }
        let slot = self.lane.slot(self.tail);
        let (word, kind) = match message {
            Message::Signal(id, reason) => (
                ptr::from_ref(id.context).cast_mut(),
                (u64::from(id.generation) << WakeReasons::BITS | reason.to_bits()) << KIND_BITS
                    | SIGNAL,
            ),
            Message::Ready(runnable) if runnable.is_unstarted_thread() => {
                // SAFETY: H2; the slot is before `limit`.
                slot.job.with_mut(|copy| unsafe { runnable.copy_job(copy) });
                (runnable.into_raw(), READY_WITH_JOB)
            }
            Message::Ready(runnable) => (runnable.into_raw(), READY),
        };
        self.tail += 1;
        slot.context.store(word, Relaxed);
        slot.stamp.store(self.tail << POSITION_SHIFT | kind, Release);
        if self.tail + PREFETCH_DISTANCE < self.limit {
            prefetch_for_write(self.lane.slot(self.tail + PREFETCH_DISTANCE));
        }
        Ok(())
    }

    /// The address of the cache line that the next message will go in, for prefetching.
    pub(crate) fn next_line(&self) -> usize {
        ptr::from_ref(self.lane.slot(self.tail)).addr()
    }

    /// How many messages the reader has yet to release. Reading that is usually a cache miss.
    #[inline]
    pub(crate) fn backlog(&mut self) -> usize {
        let released = self.lane.released.load(Acquire);
        self.limit = released + SLOTS;
        (self.tail - released) as usize
    }

    /// How many messages it has ever sent.
    pub(crate) fn sent(&self) -> u64 {
        self.tail
    }

    pub(crate) fn lane(&self) -> &Arc<Lane> {
        &self.lane
    }
}

pub(crate) struct LaneReader {
    lane: Arc<Lane>,
    released: u64,
}

impl LaneReader {
    /// Whether nothing else refers to the lane, so that no message can come.
    pub(crate) fn is_closed(&self) -> bool {
        Arc::strong_count(&self.lane) == 1
    }

    /// Whether [`take_one`](Self::take_one) may find a message. An idle worker spins on this.
    pub(crate) fn has_arrival(&self) -> bool {
        self.lane.stamp_at(self.released).is_some()
    }

    /// Takes the first message to arrive since the last [`take_all`](Self::take_all), without
    /// reading any other slot. Its slot stays claimed until the next `take_all` releases it.
    #[inline]
    pub(crate) fn take_one(&self) -> Option<Arrival<'_>> {
        // If a thief has moved the head on, the claim fails.
        let slot = self.lane.slot(self.released);
        let stamp = slot.stamp_for(self.released)?;
        self.lane.head.compare_exchange(self.released, self.released + 1, AcqRel, Relaxed).ok()?;
        // SAFETY: H1; the slot was just claimed.
        Some(unsafe { slot.arrival(stamp) })
    }

    /// Claims the next slot before its message has come, so that taking the message will need no
    /// compare-and-swap. Nobody else can take from the lane while the claim lasts.
    #[inline]
    pub(crate) fn claim_ahead(&self) -> Option<AdvanceClaim<'_>> {
        let claimed = self.released | CLAIMED_AHEAD;
        self.lane.head.compare_exchange(self.released, claimed, AcqRel, Relaxed).ok()?;
        Some(AdvanceClaim {
            head: &self.lane.head,
            slot: self.lane.slot(self.released),
            position: self.released,
        })
    }

    /// As [`Lane::take_all`]. It then releases every claimed slot, including those that thieves
    /// claimed.
    #[inline]
    pub(crate) fn take_all(&mut self, taken: &mut Vec<Message>) {
        self.lane.take_all(taken);
        let head = self.lane.head.load(Acquire) & !CLAIMED_AHEAD;
        if head != self.released {
            self.released = head;
            self.lane.released.store(head, Release);
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.lane.is_empty()
    }
}

/// The right to a lane's next message. Dropping it lets others take from the lane again.
pub(crate) struct AdvanceClaim<'lane> {
    head: &'lane AtomicU64,
    slot: &'lane Slot,
    position: u64,
}

impl<'lane> AdvanceClaim<'lane> {
    /// As [`LaneReader::take_one`], but returns the claim if the message has not come yet.
    #[inline]
    pub(crate) fn take(self) -> Result<Arrival<'lane>, Self> {
        let Some(stamp) = self.slot.stamp_for(self.position) else { return Err(self) };
        let AdvanceClaim { head, slot, position } = *ManuallyDrop::new(self);
        head.store(position + 1, Release);
        // SAFETY: H1; the slot was claimed ahead.
        Ok(unsafe { slot.arrival(stamp) })
    }
}

impl Drop for AdvanceClaim<'_> {
    #[inline]
    fn drop(&mut self) {
        self.head.store(self.position, Release);
    }
}
