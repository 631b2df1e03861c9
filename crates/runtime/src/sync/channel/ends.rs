//! The two ends of a channel.

use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::shared::{Channel, Sending};
use super::{RecvError, RecvTimeoutError, SendError, SendTimeoutError, TryRecvError, TrySendError};
use crate::ops::wait::BlockingScope;
use crate::ops::{budget, timer_clock};

/// Creates a channel that buffers up to `capacity` messages. With 0 it is a rendezvous: each send
/// waits for a receiver.
pub fn bounded<T>(capacity: usize) -> (Sender<T>, Receiver<T>) {
    open(Some(capacity))
}

/// Creates a channel that is never full. Its `send` never waits or switches threads, so a task may
/// call it too.
pub fn unbounded<T>() -> (Sender<T>, Receiver<T>) {
    open(None)
}

fn open<T>(capacity: Option<usize>) -> (Sender<T>, Receiver<T>) {
    let channel = Arc::new(Channel::new(capacity));
    (Sender(Arc::clone(&channel)), Receiver(channel))
}

/// The sending end of a channel. Its messages arrive in the order in which it sent them.
pub struct Sender<T>(Arc<Channel<T>>);

impl<T> Sender<T> {
    /// Blocks until the channel has taken `message`.
    ///
    /// # Errors
    /// Returns the message if there is no receiver.
    #[inline(always)]
    #[track_caller]
    pub fn send(&self, message: T) -> Result<(), SendError<T>> {
        let may_block = self.0.capacity.is_some();
        let blocking = if may_block { Some(BlockingScope::enter("send")) } else { None };
        match (self.0.send_now(message), blocking) {
            (Err(TrySendError::Full(message)), Some(blocking)) => {
                self.send_slowly(message, blocking)
            }
            (sent, _) => sent.map_err(|error| SendError(error.into_inner())),
        }
    }

    #[inline(never)]
    fn send_slowly(&self, message: T, blocking: BlockingScope) -> Result<(), SendError<T>> {
        if self.0.capacity != Some(0) {
            blocking.linger(|| Some(self.0.buffer.len()) < self.0.capacity);
        }
        let mut sending = Sending::new(&self.0, message, Some(blocking.thread_waker()));
        sending.or_if_delivered(Ok(()), |it| blocking.until_ready(|waker| it.poll(waker)))
    }

    /// [`send`](Self::send) as a future. If it is dropped before the channel has taken the message,
    /// the message is dropped with it.
    ///
    /// # Errors
    /// Returns the message if there is no receiver.
    pub async fn send_async(&self, message: T) -> Result<(), SendError<T>> {
        budget::consume().await;
        let mut sending = Sending::new(&self.0, message, None);
        poll_fn(|cx| sending.poll(cx.waker())).await
    }

    /// As [`send`](Self::send), for at most `timeout`.
    ///
    /// # Errors
    /// Returns the message if time runs out or there is no receiver.
    #[track_caller]
    pub fn send_timeout(&self, message: T, timeout: Duration) -> Result<(), SendTimeoutError<T>> {
        let blocking = BlockingScope::enter("send_timeout");
        let mut sending = Sending::new(&self.0, message, Some(blocking.thread_waker()));
        let deadline = timer_clock::deadline_after(timeout);
        let wait =
            |it: &mut Sending<'_, T>| blocking.until_ready_by(deadline, |waker| it.poll(waker));
        match sending.or_if_delivered(Some(Ok(())), wait) {
            Some(sent) => {
                sent.map_err(|SendError(message)| SendTimeoutError::Disconnected(message))
            }
            None => sending.withdraw().map(SendTimeoutError::Timeout).map_or(Ok(()), Err),
        }
    }

    /// Sends without waiting, if there is room and no other sender is waiting. With a capacity of
    /// 0, it sends if a receiver is waiting. Should that receiver give up without the message, the
    /// next receiver gets it.
    ///
    /// # Errors
    /// Returns the message if it would have to wait, or there is no receiver.
    pub fn try_send(&self, message: T) -> Result<(), TrySendError<T>> {
        self.0.try_send(message)
    }

    /// Whether every receiver has been dropped.
    pub fn is_disconnected(&self) -> bool {
        self.0.receivers.load(Relaxed) == 0
    }
}

/// The receiving end of a channel.
pub struct Receiver<T>(Arc<Channel<T>>);

impl<T> Receiver<T> {
    /// Blocks until there is a message.
    ///
    /// # Errors
    /// If the channel is empty and there is no sender.
    #[inline(always)]
    #[track_caller]
    pub fn recv(&self) -> Result<T, RecvError> {
        let blocking = BlockingScope::enter("recv");
        self.0.receive_now().unwrap_or_else(
            #[inline(always)]
            || {
                if blocking.linger(|| !self.is_empty())
                    && let Some(received) = self.0.receive_now()
                {
                    return received;
                }
                let mut waiter = self.0.receiver(Some(blocking.thread_waker()));
                blocking.until_ready(
                    #[inline(always)]
                    |waker| self.0.poll_receive(&mut waiter, waker),
                )
            },
        )
    }

    /// [`recv`](Self::recv) as a future. It takes a message only in the poll that returns it.
    ///
    /// # Errors
    /// If the channel is empty and there is no sender.
    pub async fn recv_async(&self) -> Result<T, RecvError> {
        budget::consume().await;
        if let Some(received) = self.0.receive_now() {
            return received;
        }
        let mut waiter = self.0.receiver(None);
        poll_fn(|cx| self.0.poll_receive(&mut waiter, cx.waker())).await
    }

    /// As [`recv`](Self::recv), for at most `timeout`.
    ///
    /// # Errors
    /// If time runs out, or the channel is empty and there is no sender.
    #[track_caller]
    pub fn recv_timeout(&self, timeout: Duration) -> Result<T, RecvTimeoutError> {
        let blocking = BlockingScope::enter("recv_timeout");
        let mut waiter = self.0.receiver(Some(blocking.thread_waker()));
        let received = blocking.until_ready_by(timer_clock::deadline_after(timeout), |waker| {
            self.0.poll_receive(&mut waiter, waker)
        });
        received
            .ok_or(RecvTimeoutError::Timeout)?
            .map_err(|RecvError| RecvTimeoutError::Disconnected)
    }

    /// Takes a message if there is one, even ahead of receivers that are waiting.
    ///
    /// # Errors
    /// If the channel is empty.
    pub fn try_recv(&self) -> Result<T, TryRecvError> {
        self.0.pop().ok_or(TryRecvError::Empty)?.map_err(|RecvError| TryRecvError::Disconnected)
    }

    /// Blocks for each message, until the channel is disconnected.
    pub fn iter(&self) -> impl Iterator<Item = T> {
        std::iter::from_fn(|| self.recv().ok())
    }

    /// The number of messages in the channel at this moment.
    pub fn len(&self) -> usize {
        self.0.buffer.len()
    }

    /// Whether the channel holds no messages at this moment.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }
}

/// Implements `Clone` and `Drop`, which keep the channel's count of this kind of end, and `Debug`.
macro_rules! counted_end {
    ($end:ident, $count:ident, $drop:ident) => {
        impl<T> Clone for $end<T> {
            fn clone(&self) -> Self {
                self.0.$count.fetch_add(1, Relaxed);
                $end(Arc::clone(&self.0))
            }
        }

        impl<T> Drop for $end<T> {
            fn drop(&mut self) {
                self.0.$drop();
            }
        }

        debug_as!([T] $end<T>, |it| capacity = it.0.capacity);
    };
}

counted_end!(Sender, senders, drop_sender);
counted_end!(Receiver, receivers, drop_receiver);
