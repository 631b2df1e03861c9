//! A channel for one message.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use super::{RecvError, RecvTimeoutError, SendError, TryRecvError};
use crate::context::Awaited;
use crate::ops::budget::{self, ConsumeBudget};
use crate::ops::timer_clock;
use crate::ops::wait::BlockingScope;
use crate::sync::wait_queue::{WaitQueue, WaiterKey};

/// The state that the two ends share, under the lock of the queue in which the receiver waits.
struct Slot<T> {
    message: Option<T>,
    /// Whether either end has been dropped. `send` consumes the sender, so a send also sets this.
    is_closed: bool,
}

/// Creates a channel for one message, such as a reply.
pub fn oneshot<T>() -> (OneshotSender<T>, OneshotReceiver<T>) {
    let shared = Arc::new(WaitQueue::new(Slot { message: None, is_closed: false }));
    (
        OneshotSender(Arc::clone(&shared)),
        OneshotReceiver { shared, key: None, budget: budget::consume() },
    )
}

/// The sending end of a [`oneshot`].
pub struct OneshotSender<T>(Arc<WaitQueue<(), Slot<T>>>);

impl<T> OneshotSender<T> {
    /// Sends the message. It never waits, so a task may call it too.
    ///
    /// # Errors
    /// Returns the message if the receiver has been dropped.
    pub fn send(self, message: T) -> Result<(), SendError<T>> {
        // Dropping `self` on return wakes the receiver.
        match self.0.lock().state() {
            Slot { is_closed: true, .. } => return Err(SendError(message)),
            slot => slot.message = Some(message),
        }
        Ok(())
    }

    /// Whether the receiver has been dropped.
    pub fn is_disconnected(&self) -> bool {
        self.0.lock().state().is_closed
    }
}

impl<T> Drop for OneshotSender<T> {
    fn drop(&mut self) {
        let mut waiters = self.0.lock();
        waiters.state().is_closed = true;
        waiters.wake_front();
    }
}

/// The receiving end of a [`oneshot`]. It is also a future. Each way to receive fails if the sender
/// was dropped without sending, or if the message has been received already.
pub struct OneshotReceiver<T> {
    shared: Arc<WaitQueue<(), Slot<T>>>,
    key: Option<WaiterKey>,
    budget: ConsumeBudget,
}

impl<T> OneshotReceiver<T> {
    /// Blocks until the message comes.
    #[track_caller]
    pub fn recv(mut self) -> Result<T, RecvError> {
        BlockingScope::enter("recv").until_ready(|waker| self.poll_with(waker))
    }

    /// [`recv`](Self::recv) as a future. Awaiting the receiver does the same.
    pub async fn recv_async(self) -> Result<T, RecvError> {
        self.await
    }

    /// As [`recv`](Self::recv), for at most `timeout`.
    #[track_caller]
    pub fn recv_timeout(&mut self, timeout: Duration) -> Result<T, RecvTimeoutError> {
        let deadline = timer_clock::deadline_after(timeout);
        let blocking = BlockingScope::enter("recv_timeout");
        let received = blocking.until_ready_by(deadline, |waker| self.poll_with(waker));
        received
            .ok_or(RecvTimeoutError::Timeout)?
            .map_err(|RecvError| RecvTimeoutError::Disconnected)
    }

    /// Takes the message if it has come.
    pub fn try_recv(&mut self) -> Result<T, TryRecvError> {
        let mut waiters = self.shared.lock();
        let Slot { message, is_closed } = waiters.state();
        message.take().ok_or(if *is_closed {
            TryRecvError::Disconnected
        } else {
            TryRecvError::Empty
        })
    }

    fn poll_with(&mut self, waker: &Waker) -> Poll<Result<T, RecvError>> {
        let mut waiters = self.shared.lock();
        if waiters.state().is_closed {
            return Poll::Ready(waiters.state().message.take().ok_or(RecvError));
        }
        waiters.register(&mut self.key, waker);
        Awaited::Message.pending(Arc::as_ptr(&self.shared))
    }
}

impl<T> Future for OneshotReceiver<T> {
    type Output = Result<T, RecvError>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        if self.key.is_none() {
            std::task::ready!(self.budget.poll_with(cx.waker()));
        }
        self.poll_with(cx.waker())
    }
}

impl<T> Drop for OneshotReceiver<T> {
    fn drop(&mut self) {
        let mut waiters = self.shared.lock();
        waiters.state().is_closed = true;
        if let Some(key) = self.key.take() {
            waiters.leave(key);
        }
    }
}

debug_as!([T] OneshotSender<T>);
debug_as!([T] OneshotReceiver<T>);
