//! loom models of a channel, mostly while one side disconnects. A lost wake-up shows as a deadlock.

pub(super) mod queues;

use std::sync::Arc;

use loom::future::block_on;
use loom::thread;

use super::{Receiver, RecvError, Sender};
use crate::context::models::{as_kernel_thread, bounded};

const CAPACITIES: [Option<usize>; 3] = [None, Some(1), Some(0)];

fn open<T>(capacity: Option<usize>) -> (Sender<T>, Receiver<T>) {
    capacity.map_or_else(super::unbounded, super::bounded)
}

#[test]
fn the_last_receiver_strands_no_message_and_no_sender() {
    for capacity in CAPACITIES {
        bounded(4, move || {
            let ((sender, receiver), message) = (open(capacity), Arc::new(()));
            let leaving = thread::spawn(move || drop(receiver));
            for _ in 0..2 {
                drop(block_on(sender.send_async(Arc::clone(&message))));
            }
            leaving.join().unwrap();
            // The sender still keeps the buffer alive, so a message left in it would be counted.
            assert_eq!(Arc::strong_count(&message), 1);
        });
    }
}

type Receive = fn(&Receiver<u8>) -> Result<u8, RecvError>;

const AS_FUTURE: Receive = |receiver| block_on(receiver.recv_async());
const AS_THREAD: Receive = |receiver| as_kernel_thread(|| receiver.recv());

#[test]
fn a_receiver_gets_the_last_message_before_the_disconnection() {
    for capacity in CAPACITIES {
        for receive in [AS_FUTURE, AS_THREAD] {
            bounded(3, move || {
                let (sender, receiver) = open(capacity);
                let sending = thread::spawn(move || block_on(sender.send_async(7)).unwrap());
                assert_eq!([receive(&receiver), receive(&receiver)], [Ok(7), Err(RecvError)]);
                sending.join().unwrap();
            });
        }
    }
}

#[test]
fn the_last_sender_wakes_every_receiver() {
    for receive in [AS_FUTURE, AS_THREAD] {
        bounded(2, move || {
            let (sender, receiver) = open(None);
            let receivers = [(receiver.clone(), receive), (receiver, AS_FUTURE)]
                .map(|(receiver, receive)| thread::spawn(move || receive(&receiver)));
            drop(sender);
            assert_eq!(receivers.map(|thread| thread.join().unwrap()), [Err(RecvError); 2]);
        });
    }
}

#[test]
fn a_buffer_that_counts_its_room_wakes_the_sender_that_found_it_full() {
    bounded(3, || {
        let (sender, receiver) = open(Some(2));
        let sending =
            thread::spawn(move || (0..3).for_each(|it| block_on(sender.send_async(it)).unwrap()));
        assert_eq!(AS_FUTURE(&receiver), Ok(0));
        sending.join().unwrap();
        assert_eq!([receiver.try_recv(), receiver.try_recv()], [Ok(1), Ok(2)]);
    });
}

#[test]
fn a_rendezvous_that_is_only_tried_reaches_its_receiver_or_fails() {
    for receive in [AS_FUTURE, AS_THREAD] {
        bounded(3, move || {
            let (sender, receiver) = open(Some(0));
            let sending = thread::spawn(move || sender.try_send(7).is_ok());
            assert_eq!(receive(&receiver).is_ok(), sending.join().unwrap());
        });
    }
}
