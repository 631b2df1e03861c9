//! The state that a channel's two ends share, and the state of one pending send.

use std::panic::{self, AssertUnwindSafe};
use std::task::{Poll, Waker};

use crossbeam_utils::CachePadded;

use super::buffer::Buffer;
use super::waiters::{ChannelWaiters, Supply, Waiter};
use super::{RecvError, SendError, TrySendError};
use crate::context::Awaited;
use crate::ops::interrupt::Interrupt;
use crate::ops::wake::ThreadWaker;
use crate::sync::wait_queue::{WaitQueue, WaiterKey};
use crate::sys::atomics::atomic::AtomicUsize;
use crate::sys::atomics::atomic::Ordering::{AcqRel, Acquire};
use crate::unwind::contain;

pub(super) struct Channel<T> {
    pub(super) buffer: Buffer<T>,
    /// `None` if the channel is unbounded, and 0 if it is a rendezvous.
    pub(super) capacity: Option<usize>,
    pub(super) senders: AtomicUsize,
    pub(super) receivers: AtomicUsize,
    pub(super) sending: CachePadded<ChannelWaiters>,
    pub(super) receiving: CachePadded<ChannelWaiters>,
    /// The waiting senders of a rendezvous channel. Each one's item is the message that it offers,
    /// until a receiver takes that.
    offers: WaitQueue<Option<T>>,
}

impl<T> Channel<T> {
    pub(super) fn new(capacity: Option<usize>) -> Channel<T> {
        Channel {
            buffer: Buffer::new(capacity),
            capacity,
            senders: AtomicUsize::new(1),
            receivers: AtomicUsize::new(1),
            sending: ChannelWaiters::new().into(),
            receiving: ChannelWaiters::new().into(),
            offers: WaitQueue::new(()),
        }
    }

    #[inline(always)]
    fn is_rendezvous(&self) -> bool {
        self.capacity == Some(0)
    }

    /// Sends without waiting. Reports `Full` if other senders are waiting, so as not to overtake
    /// them, and always for a rendezvous.
    #[inline(always)]
    pub(super) fn send_now(&self, message: T) -> Result<(), TrySendError<T>> {
        match self.capacity {
            Some(capacity) if capacity == 0 || !self.sending.is_empty() => {
                Err(TrySendError::Full(message))
            }
            _ => self.push(message),
        }
    }

    pub(super) fn try_send(&self, message: T) -> Result<(), TrySendError<T>> {
        if self.receivers.load(Acquire) == 0 {
            return Err(TrySendError::Disconnected(message));
        } else if !self.is_rendezvous() {
            return self.send_now(message);
        }
        // A rendezvous buffers the message if more receivers are waiting than messages are
        // buffered. If the intended receiver gives up, the next one finds the message.
        let (receivers, offers) = (self.receiving.len(), self.offers.lock());
        if !offers.is_empty() || receivers <= self.buffer.len() {
            return Err(TrySendError::Full(message));
        }
        self.buffer.push(message).map_err(TrySendError::Full)?;
        drop(offers);
        self.notify_receivers();
        Ok(())
    }

    #[inline(always)]
    fn push(&self, message: T) -> Result<(), TrySendError<T>> {
        if self.receivers.load(Acquire) == 0 {
            return Err(TrySendError::Disconnected(message));
        }
        self.buffer.push(message).map_err(TrySendError::Full)?;
        self.notify_receivers();
        Ok(())
    }

    #[inline(always)]
    fn notify_receivers(&self) {
        // A send may race with the last receiver's drop. `notify` fences, here and in
        // `drop_receiver`, so at least one of the two sees the message and discards it.
        self.receiving.notify(Messages(self));
        if self.receivers.load(Acquire) == 0 {
            self.discard_messages();
        }
    }

    /// Drops the messages that nobody can receive. This cannot wait for the channel's own drop: a
    /// message may hold the sending end of a reply channel, on which its sender is blocked.
    #[cold]
    fn discard_messages(&self) {
        while let Some(message) = self.buffer.pop() {
            contain(|| drop(message));
        }
    }

    /// Receives from a rendezvous. The buffer is checked under the lock of `offers`, so that an
    /// offer cannot overtake a message that its sender buffered earlier with `try_send`.
    #[inline(never)]
    fn take_offer(&self) -> Option<T> {
        let mut offers = self.offers.lock();
        self.buffer.pop().or_else(|| offers.choose_front().and_then(Option::take))
    }

    /// Takes the next message, regardless of waiting receivers. Returns `None` if the channel is
    /// empty but still connected.
    #[inline(always)]
    pub(super) fn pop(&self) -> Option<Result<T, RecvError>> {
        // Read this before the buffer, or a message sent just before the last sender's drop could
        // be missed.
        let is_disconnected = self.senders.load(Acquire) == 0;
        let message = match self.capacity {
            Some(0) => self.take_offer(),
            Some(_) => self.buffer.pop().inspect(|_| self.sending.notify(Room(self))),
            None => self.buffer.pop(),
        };
        message.map(Ok).or(is_disconnected.then_some(Err(RecvError)))
    }

    /// Receives without waiting, unless that would overtake a waiting receiver.
    #[inline(always)]
    pub(super) fn receive_now(&self) -> Option<Result<T, RecvError>> {
        if self.receiving.is_empty() { self.pop() } else { None }
    }

    #[inline(always)]
    pub(super) fn receiver(&self, thread: Option<ThreadWaker>) -> Waiter<'_, Messages<'_, T>> {
        self.receiving.waiter(Messages(self), thread)
    }

    /// Receives if it is `waiter`'s turn.
    #[inline(always)]
    pub(super) fn poll_receive(
        &self,
        waiter: &mut Waiter<'_, Messages<'_, T>>,
        waker: &Waker,
    ) -> Poll<Result<T, RecvError>> {
        let polled = waiter.poll(
            waker,
            #[inline(always)]
            || self.pop(),
        );
        Awaited::Message.if_pending(self, polled)
    }

    pub(super) fn drop_sender(&self) {
        if self.senders.fetch_sub(1, AcqRel) == 1 {
            self.receiving.notify(Messages(self));
        }
    }

    pub(super) fn drop_receiver(&self) {
        if self.receivers.fetch_sub(1, AcqRel) == 1 {
            self.sending.notify(Room(self));
            self.offers.lock().choose_all();
            self.discard_messages();
        }
    }
}

/// What receivers wait for.
pub(super) struct Messages<'a, T>(&'a Channel<T>);

impl<T> Supply for Messages<'_, T> {
    fn available(&self) -> usize {
        let Messages(channel) = self;
        if channel.senders.load(Acquire) == 0 {
            return usize::MAX;
        }
        let offered = if channel.is_rendezvous() { channel.offers.lock().queued() } else { 0 };
        channel.buffer.len() + offered
    }
}

/// What senders wait for.
struct Room<'a, T>(&'a Channel<T>);

impl<T> Supply for Room<'_, T> {
    fn available(&self) -> usize {
        if self.0.receivers.load(Acquire) == 0 { usize::MAX } else { self.0.buffer.room() }
    }
}

/// A pending send. It waits for room in the buffer or, in a rendezvous, for a receiver to take the
/// message.
pub(super) struct Sending<'a, T> {
    channel: &'a Channel<T>,
    message: Option<T>,
    /// Whether it has been polled. Only the first poll may push without registering as a waiter.
    has_tried: bool,
    waiter: Waiter<'a, Room<'a, T>>,
    /// In a rendezvous, this sender's node in `offers`, which then holds the message.
    offer: Option<WaiterKey>,
}

impl<'a, T> Sending<'a, T> {
    pub(super) fn new(channel: &'a Channel<T>, message: T, thread: Option<ThreadWaker>) -> Self {
        let waiter = channel.sending.waiter(Room(channel), thread);
        Sending { channel, message: Some(message), has_tried: false, waiter, offer: None }
    }

    pub(super) fn poll(&mut self, waker: &Waker) -> Poll<Result<(), SendError<T>>> {
        let polled = if self.channel.is_rendezvous() {
            self.poll_offer(waker)
        } else {
            self.poll_room(waker)
        };
        Awaited::Room.if_pending(self.channel, polled)
    }

    fn poll_room(&mut self, waker: &Waker) -> Poll<Result<(), SendError<T>>> {
        let mut attempt = || match self.channel.push(self.message.take().expect("it is sent once"))
        {
            Ok(()) => Some(Ok(())),
            Err(TrySendError::Disconnected(message)) => Some(Err(SendError(message))),
            Err(TrySendError::Full(message)) => {
                self.message = Some(message);
                None
            }
        };
        if !std::mem::replace(&mut self.has_tried, true)
            && self.channel.sending.is_empty()
            && let Some(sent) = attempt()
        {
            return Poll::Ready(sent);
        }
        self.waiter.poll(waker, attempt)
    }

    fn poll_offer(&mut self, waker: &Waker) -> Poll<Result<(), SendError<T>>> {
        let mut offers = self.channel.offers.lock();
        // `None` while the send is pending. After that it holds the message, if no receiver took
        // it.
        let untaken = match self.message.take() {
            Some(message) if self.channel.receivers.load(Acquire) == 0 => Some(Some(message)),
            None => offers.poll(&mut self.offer, waker),
            message => {
                self.offer = Some(offers.push_back(waker, message));
                drop(offers);
                self.channel.receiving.notify(Messages(self.channel));
                return Poll::Pending;
            }
        };
        untaken.map_or(Poll::Pending, |untaken| {
            Poll::Ready(untaken.map(SendError).map_or(Ok(()), Err))
        })
    }

    /// Calls `wait`. A receiver may take a rendezvous's message just as that is interrupted, and the
    /// result is then `delivered`, so that the caller does not send it again.
    pub(super) fn or_if_delivered<R>(
        &mut self,
        delivered: R,
        wait: impl FnOnce(&mut Self) -> R,
    ) -> R {
        panic::catch_unwind(AssertUnwindSafe(|| wait(self))).unwrap_or_else(|payload| {
            let is_interrupted = Interrupt::of(&*payload).is_some() && self.offer.is_some();
            if !is_interrupted || self.withdraw().is_some() {
                panic::resume_unwind(payload);
            }
            delivered
        })
    }

    /// Cancels the send and returns the message, unless a receiver has just taken it.
    pub(super) fn withdraw(&mut self) -> Option<T> {
        self.message.take().or_else(|| self.channel.offers.lock().leave(self.offer.take()?).0)
    }
}

impl<T> Drop for Sending<'_, T> {
    fn drop(&mut self) {
        if self.offer.is_some() {
            self.withdraw();
        }
    }
}
