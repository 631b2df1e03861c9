//! Capacity, disconnection and cancellation.

use std::sync::Arc;
use std::task::Poll::Ready;
use std::time::Duration;

use arachne::sync::channel::*;

use crate::{poll, start};

const BRIEF: Duration = Duration::from_millis(1);

#[test]
fn a_full_channel_returns_the_value_and_serves_senders_in_order() {
    for capacity in [1, 3, 70_000] {
        let (sender, receiver) = bounded(capacity);
        (0..capacity).for_each(|number| sender.send(number).unwrap());
        assert_eq!(sender.send_timeout(9, BRIEF), Err(SendTimeoutError::Timeout(9)));
        let (mut first, mut second) = (start(sender.send_async(10)), start(sender.send_async(11)));
        assert_eq!((receiver.len(), receiver.recv()), (capacity, Ok(0)));
        assert_eq!(sender.try_send(12), Err(TrySendError::Full(12)));
        assert!(poll(&mut second).is_pending() && poll(&mut first) == Ready(Ok(())));
        drop(receiver);
        assert_eq!(poll(&mut second), Ready(Err(SendError(11))));
    }
    let (vast, _receiver) = bounded(usize::MAX);
    assert_eq!(vast.try_send(1), Ok(()));
}

#[test]
fn receivers_get_what_was_sent_and_then_hear_of_disconnection() {
    let (sender, receiver) = unbounded();
    assert_eq!(receiver.recv_timeout(BRIEF), Err(RecvTimeoutError::Timeout));
    let mut waiters = [(); 3].map(|()| start(receiver.recv_async()));
    sender.clone().send(1).unwrap();
    drop(sender);
    assert_eq!(waiters.each_mut().map(poll), [Ok(1), Err(RecvError), Err(RecvError)].map(Ready));
    assert_eq!(receiver.try_recv(), Err(TryRecvError::Disconnected));
}

#[test]
fn unread_messages_go_with_the_last_receiver() {
    let ((sender, receiver), token) = (unbounded(), Arc::new(()));
    sender.send(Arc::clone(&token)).unwrap();
    drop(receiver);
    assert_eq!(Arc::strong_count(&token), 1);
    assert!(sender.send(token).is_err());
}

#[test]
fn a_dropped_receive_leaves_its_message_for_the_next() {
    for (sender, receiver) in [bounded(0), bounded(1), unbounded()] {
        let (first, mut second) = (start(receiver.recv_async()), start(receiver.recv_async()));
        sender.try_send(5).unwrap();
        drop(first);
        assert_eq!(poll(&mut second), Ready(Ok(5)));
    }
}

#[test]
fn a_rendezvous_completes_only_when_the_message_is_taken() {
    let (sender, receiver) = bounded(0);
    assert_eq!(sender.try_send(1), Err(TrySendError::Full(1)));
    assert_eq!(sender.send_timeout(2, BRIEF), Err(SendTimeoutError::Timeout(2)));
    drop(start(sender.send_async(3)));
    let (mut taken, mut refused) = (start(sender.send_async(4)), start(sender.send_async(5)));
    assert_eq!(receiver.try_recv(), Ok(4));
    assert!(poll(&mut taken) == Ready(Ok(())) && poll(&mut refused).is_pending());
    drop(receiver);
    assert_eq!(poll(&mut refused), Ready(Err(SendError(5))));
}

#[test]
fn a_oneshot_delivers_once_or_reports_the_other_ends_loss() {
    let (runtime, (sender, mut receiver)) = (support::fixed(1), oneshot());
    assert_eq!(receiver.recv_timeout(BRIEF), Err(RecvTimeoutError::Timeout));
    let task = runtime.spawn_task(receiver);
    sender.send(6).unwrap();
    assert_eq!(arachne::wait(task).unwrap(), Ok(6));

    let (sender, mut receiver) = oneshot::<u8>();
    assert_eq!(receiver.try_recv(), Err(TryRecvError::Empty));
    runtime.spawn(move || drop(sender));
    assert_eq!(receiver.recv(), Err(RecvError));
    let (sender, _) = oneshot();
    assert_eq!(sender.send(7), Err(SendError(7)));
}
