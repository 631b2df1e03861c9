//! A multi-producer queue of requests in one total order, together with the value that they are
//! for. Its consumer is whoever holds the [`ConsumerGuard`], which is usually the server.
//!
//! ```text
//!  tail   | position | ORPHANED | OVERFLOWING | ASLEEP |        slot   | stamp | request |
//! ```
//!
//! A client reserves a position by advancing `tail`, writes its request into that slot, and then
//! sets the slot's stamp to the position plus one. The server spins on the stamp of the slot at
//! `head`, so a request moves one cache line. The flags share a word with the position, so the
//! client's one compare-and-swap also tells it whether to wake the server.
//!
//! A client that finds the ring full sets `OVERFLOWING`, which stops the position from advancing,
//! and appends to the overflow list. To keep the order, the consumer takes that list only when it
//! has emptied the ring, and runs all of it before the ring's next request.
//!
//! # Rule
//! **D3.** A slot is written by the client that reserved its position, and then read by the holder
//! of the ring's one `ConsumerGuard`. Only that holder touches the value and the overflow batch.

#![allow(unsafe_code)]

#[cfg(all(test, loom))]
mod models;

use std::collections::VecDeque;
use std::mem::MaybeUninit;
use std::sync::PoisonError;
use std::{array, mem};

use crossbeam_utils::CachePadded;

use crate::sys::arch::{prefetch_for_read, prefetch_for_write};
use crate::sys::atomics::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use crate::sys::atomics::atomic::{AtomicBool, AtomicU64, fence};
use crate::sys::atomics::{
    MODELLED, ModelledMutex, ModelledMutexGuard, UnsafeCell, fence_after_update, yield_cpu,
};
use crate::sys::heap::Shrink;

const SLOTS: u64 = if MODELLED { 1 } else { 128 };
/// It covers one cache miss.
const PREFETCH_DISTANCE: u64 = 4;

/// The server is asleep, and the next client must wake it.
const ASLEEP: u64 = 1;
/// The ring has filled up, so clients must push to the overflow list.
const OVERFLOWING: u64 = 2;
/// The server has gone, so clients must serve the ring themselves.
const ORPHANED: u64 = 4;
const FLAG_BITS: u32 = 3;

/// What a client must do after its push.
#[must_use]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum AfterPush {
    Nothing,
    WakeServer,
    /// There is no server, so call [`Ring::serve_orphaned`].
    Serve,
}

#[repr(C, align(64))]
struct Slot<R> {
    /// One more than the position of the last request that was written here.
    stamp: AtomicU64,
    request: UnsafeCell<MaybeUninit<R>>,
}

struct Clients {
    tail: AtomicU64,
    /// Positions below this are known to have free slots. It is a cached `head + SLOTS`, so that
    /// clients rarely read the consumer's cache line.
    limit: AtomicU64,
}

struct Consumer<R, V> {
    is_locked: AtomicBool,
    /// Set while the overflow list or the overflow batch may have requests. It changes only under
    /// the list's lock.
    has_overflowed: AtomicBool,
    /// A copy of `ORPHANED`, on a cache line that clients do not write.
    is_orphaned: AtomicBool,
    head: AtomicU64,
    /// Requests that have been taken from the overflow list, and have yet to run.
    overflow_batch: UnsafeCell<VecDeque<R>>,
    value: UnsafeCell<V>,
}

/// A value of type `V`, and a queue of requests of type `R` for it. Requests that are still in the
/// slots when it is dropped are leaked.
pub(crate) struct Ring<R, V> {
    clients: CachePadded<Clients>,
    consumer: CachePadded<Consumer<R, V>>,
    slots: Box<[Slot<R>; SLOTS as usize]>,
    overflow_list: ModelledMutex<VecDeque<R>>,
}

// SAFETY: D3 gives each cell one user at a time.
unsafe impl<R: Send, V: Send> Sync for Ring<R, V> {}

impl<R, V> Ring<R, V> {
    pub(crate) fn new(value: V) -> Ring<R, V> {
        let slot =
            |_| Slot { stamp: AtomicU64::new(0), request: UnsafeCell::new(MaybeUninit::uninit()) };
        let consumer = Consumer {
            is_locked: AtomicBool::new(false),
            has_overflowed: AtomicBool::new(false),
            is_orphaned: AtomicBool::new(false),
            head: AtomicU64::new(0),
            overflow_batch: UnsafeCell::new(VecDeque::new()),
            value: UnsafeCell::new(value),
        };
        Ring {
            clients: Clients { tail: AtomicU64::new(0), limit: AtomicU64::new(SLOTS) }.into(),
            consumer: consumer.into(),
            slots: Box::new(array::from_fn(slot)),
            overflow_list: ModelledMutex::new(VecDeque::new()),
        }
    }

    #[inline(always)]
    fn slot(&self, position: u64) -> &Slot<R> {
        #[cfg_attr(
            all(test, loom),
            expect(clippy::modulo_one, reason = "the models have one slot")
        )]
        &self.slots[(position % SLOTS) as usize]
    }

    fn lock_overflow_list(&self) -> ModelledMutexGuard<'_, VecDeque<R>> {
        self.overflow_list.lock().unwrap_or_else(PoisonError::into_inner)
    }

    #[inline(always)]
    pub(crate) fn push(&self, request: R) -> AfterPush {
        let Clients { tail, limit } = &*self.clients;
        let mut seen = tail.load(Relaxed);
        let position = loop {
            let position = seen >> FLAG_BITS;
            if seen & OVERFLOWING != 0
                || (position >= limit.load(Acquire) && position >= self.renew_limit())
            {
                return self.push_overflow(request);
            }
            match tail.compare_exchange_weak(
                seen,
                (seen + (1 << FLAG_BITS)) & !ASLEEP,
                AcqRel,
                Relaxed,
            ) {
                Ok(_) => break position,
                Err(actual) => seen = actual,
            }
        };
        let slot = self.slot(position);
        // SAFETY: D3; this call reserved the position, which is below the limit, so the slot is
        // free.
        slot.request.with_mut(|place| unsafe { place.write(MaybeUninit::new(request)) });
        slot.stamp.store(position + 1, Release);
        prefetch_for_write(self.slot(position + PREFETCH_DISTANCE));
        after_push(seen)
    }

    #[inline(never)]
    fn renew_limit(&self) -> u64 {
        let limit = self.consumer.head.load(Acquire) + SLOTS;
        self.clients.limit.store(limit, Release);
        limit
    }

    #[cold]
    fn push_overflow(&self, request: R) -> AfterPush {
        let mut list = self.lock_overflow_list();
        list.push_back(request);
        self.consumer.has_overflowed.store(true, Relaxed);
        let freeze = |tail| Some((tail | OVERFLOWING) & !ASLEEP);
        let (Ok(before) | Err(before)) = self.clients.tail.fetch_update(AcqRel, Acquire, freeze);
        after_push(before)
    }

    /// Whether [`ConsumerGuard::pop`] may find a request. This is what a server spins on.
    #[inline(always)]
    pub(crate) fn has_request(&self) -> bool {
        let head = self.consumer.head.load(Relaxed);
        self.slot(head).stamp.load(Relaxed) == head + 1
            || self.consumer.has_overflowed.load(Relaxed)
    }

    /// Takes the right to pop requests and use the value, unless someone else has it. If the ring
    /// [`has_lost_its_server`](Self::has_lost_its_server) once the guard is dropped, the caller must
    /// serve it, because a client that finds the ring locked leaves its request to the guard's holder.
    #[inline(always)]
    pub(crate) fn try_lock(&self) -> Option<ConsumerGuard<'_, R, V>> {
        (!self.consumer.is_locked.swap(true, Acquire)).then(|| ConsumerGuard(self))
    }

    /// Records that the server has gone, so that clients serve the ring from now on. Call
    /// [`serve_orphaned`](Self::serve_orphaned) next, for the requests that came earlier.
    pub(crate) fn orphan(&self) {
        self.consumer.is_orphaned.store(true, Relaxed);
        let end = self.clients.tail.fetch_or(ORPHANED, AcqRel) >> FLAG_BITS;
        // Clients that reserved a position before `ORPHANED` was set will not serve their own
        // requests. Wait for their stamps, which are a few instructions away, so that the caller
        // finds those requests.
        for position in end.saturating_sub(SLOTS)..end {
            while self.slot(position).stamp.load(Acquire) <= position {
                yield_cpu();
            }
        }
    }

    /// For a client, which is about to write this cache line anyway.
    #[inline(always)]
    pub(crate) fn is_orphaned(&self) -> bool {
        self.clients.tail.load(Relaxed) & ORPHANED != 0
    }

    /// The same, for whoever has just dropped a [`ConsumerGuard`].
    #[inline(always)]
    pub(crate) fn has_lost_its_server(&self) -> bool {
        self.consumer.is_orphaned.load(Relaxed)
    }

    /// Serves every request that has arrived, or leaves them to whoever has the ring locked. A
    /// client pushes, fences and tries the lock; the lock's holder unlocks, fences and checks for
    /// requests. So at least one of the two serves each request.
    #[cold]
    pub(crate) fn serve_orphaned(&self, mut serve: impl FnMut(&mut ConsumerGuard<'_, R, V>)) {
        fence(SeqCst);
        while self.has_request()
            && let Some(mut guard) = self.try_lock()
        {
            serve(&mut guard);
            if !guard.has_passed_every_slot() {
                drop(guard);
                // If a client is still filling the next slot, stop. That client will call this
                // function when it has finished.
                let head = self.consumer.head.load(Relaxed);
                if self.slot(head).stamp.load(Relaxed) != head + 1 {
                    return;
                }
            }
        }
    }
}

/// What a client must do, given the `tail` word from before its push.
#[inline(always)]
fn after_push(tail: u64) -> AfterPush {
    match tail & (ASLEEP | ORPHANED) {
        0 => AfterPush::Nothing,
        ASLEEP => AfterPush::WakeServer,
        _ => AfterPush::Serve,
    }
}

/// Exclusive access to a ring's value, and the right to pop its requests (D3).
pub(crate) struct ConsumerGuard<'a, R, V>(&'a Ring<R, V>);

impl<R, V> ConsumerGuard<'_, R, V> {
    #[inline(always)]
    pub(crate) fn with_value<T>(&mut self, access: impl FnOnce(&mut V) -> T) -> T {
        // SAFETY: D3.
        self.0.consumer.value.with_mut(|value| access(unsafe { &mut *value }))
    }

    #[inline(always)]
    pub(crate) fn pop(&mut self) -> Option<R> {
        let has_overflowed = self.0.consumer.has_overflowed.load(Relaxed);
        if has_overflowed && let Some(request) = self.with_overflow_batch(VecDeque::pop_front) {
            return Some(request);
        }
        let head = self.0.consumer.head.load(Relaxed);
        let slot = self.0.slot(head);
        if slot.stamp.load(Acquire) != head + 1 {
            return if has_overflowed { self.take_overflow_list(head) } else { None };
        }
        // SAFETY: D3; the stamp shows that the slot is filled. The head moves past it next, so the
        // request is read only once.
        let request = slot.request.with(|request| unsafe { (*request).assume_init_read() });
        self.0.consumer.head.store(head + 1, Release);
        Some(request)
    }

    /// Prefetches a later slot. Call it in the middle of a batch, when more requests are likely to
    /// have been written.
    #[inline(always)]
    pub(crate) fn prefetch_ahead(&self) {
        prefetch_for_read(self.0.slot(self.0.consumer.head.load(Relaxed) + PREFETCH_DISTANCE));
    }

    /// If the slots are drained, makes the overflow list the next batch, lets clients use the slots
    /// again, and returns the batch's first request.
    #[cold]
    fn take_overflow_list(&mut self, head: u64) -> Option<R> {
        let (Ring { clients, consumer, .. }, mut list) = (self.0, self.0.lock_overflow_list());
        if list.is_empty() {
            consumer.has_overflowed.store(false, Relaxed);
            list.shrink();
            self.with_overflow_batch(Shrink::shrink);
        } else if clients.tail.load(Relaxed) >> FLAG_BITS == head {
            self.with_overflow_batch(|overflow_batch| mem::swap(overflow_batch, &mut list));
            clients.tail.fetch_and(!OVERFLOWING, AcqRel);
        }
        self.with_overflow_batch(VecDeque::pop_front)
    }

    fn with_overflow_batch<T>(&mut self, access: impl FnOnce(&mut VecDeque<R>) -> T) -> T {
        // SAFETY: D3.
        self.0
            .consumer
            .overflow_batch
            .with_mut(|overflow_batch| access(unsafe { &mut *overflow_batch }))
    }

    /// The tail word, if every request that has been pushed has been taken.
    #[inline(always)]
    fn drained_tail(&self) -> Option<u64> {
        let (tail, consumer) = (self.0.clients.tail.load(Relaxed), &self.0.consumer);
        let is_empty = tail & OVERFLOWING == 0 && tail >> FLAG_BITS == consumer.head.load(Relaxed);
        (is_empty && !consumer.has_overflowed.load(Relaxed)).then_some(tail)
    }

    #[inline(always)]
    pub(crate) fn is_drained(&self) -> bool {
        self.drained_tail().is_some()
    }

    /// Whether every reserved position has been popped. Overflowed requests may remain.
    fn has_passed_every_slot(&self) -> bool {
        self.0.clients.tail.load(Relaxed) >> FLAG_BITS == self.0.consumer.head.load(Relaxed)
    }

    /// Sets `ASLEEP`, so that the next client wakes the server. Fails unless the ring is drained.
    pub(crate) fn try_sleep(&self) -> bool {
        let sleep = |tail| {
            self.0.clients.tail.compare_exchange(tail, tail | ASLEEP, AcqRel, Relaxed).is_ok()
        };
        self.drained_tail().is_some_and(sleep)
    }
}

impl<R, V> Drop for ConsumerGuard<'_, R, V> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.consumer.is_locked.swap(false, Release);
        fence_after_update();
    }
}
