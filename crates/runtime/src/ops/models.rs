//! loom models of sending to a worker that is stopping. What neither side takes has a joiner that
//! is never answered.

use std::sync::Arc;

use loom::thread;

use super::outbox::{Outbox, Unsent};
use crate::context::models::{new_thread, run};
use crate::context::{WakeReasons, WorkerId};
use crate::driver::Reactor;
use crate::queue::{LaneReader, Message, QueueOwner};
use crate::sched::{Assignment, ClassSet, Layout, Mailbox, WorkerShared};
use crate::sys::poller::Poller;

const SENDER: WorkerId = WorkerId(0);
const RECEIVER: WorkerId = WorkerId(1);

fn connect() -> (Outbox, Arc<WorkerShared>) {
    let mailbox = Box::leak(Box::new(Mailbox::new(RECEIVER)));
    let stealable = [(); 2].map(|()| Arc::clone(QueueOwner::new().queue()));
    let reactor = Reactor::new(Arc::new(Poller::new().unwrap()));
    let worker = Arc::new(WorkerShared::new(0, mailbox, reactor, stealable));
    let assignment = Assignment {
        worker: Arc::clone(&worker),
        core: None,
        serves: ClassSet::default(),
        watch: None,
        held_since: 0,
        held_before: 0,
    };
    let mut outbox = Outbox::new(SENDER);
    outbox.follow(&Layout { assignments: vec![assignment], ..Layout::default() });
    (outbox, worker)
}

fn ready() -> Message {
    Message::Ready(new_thread(()).0)
}

/// It gives whoever takes it nothing to run, and so no reason to look again.
fn stray_signal() -> Message {
    Message::Signal(new_thread(()).0.id(), WakeReasons::SIGNAL)
}

fn run_threads(messages: Vec<Message>) -> usize {
    let threads = messages.into_iter().filter_map(|message| match message {
        Message::Ready(runnable) => Some(runnable),
        Message::Signal(..) => None,
    });
    threads.map(run).count()
}

/// Like [`stop`] and [`steal`], it returns how many threads it took.
fn send_and_stop(mut outbox: Outbox, messages: impl IntoIterator<Item = Message>) -> usize {
    let mut recalled = Vec::new();
    for message in messages {
        match outbox.send(RECEIVER, message) {
            Ok(()) => {}
            Err(Unsent::Unread) => outbox.recall(&mut recalled),
            Err(Unsent::NoLane(_)) => panic!("the lane had room"),
        }
    }
    outbox.recall(&mut recalled);
    recalled.into_iter().map(|(_, runnable)| runnable).map(run).count()
}

fn stop(worker: &WorkerShared, mut readers: Vec<LaneReader>) -> usize {
    let mut messages = Vec::new();
    worker.mailbox.close(&mut Vec::new());
    worker.claim_lanes(&mut readers);
    readers.iter_mut().for_each(|reader| reader.take_all(&mut messages));
    run_threads(messages)
}

fn steal(worker: &WorkerShared) -> usize {
    let mut messages = Vec::new();
    worker.empty_lanes(&mut messages);
    run_threads(messages)
}

#[test]
fn a_thread_sent_to_a_stopping_worker_is_taken_once() {
    for follows_a_signal in [false, true] {
        loom::model(move || {
            let (outbox, worker) = connect();
            let messages = follows_a_signal.then(stray_signal).into_iter().chain([ready()]);
            let stopping = thread::spawn(move || stop(&worker, Vec::new()));
            assert_eq!(send_and_stop(outbox, messages) + stopping.join().unwrap(), 1);
        });
    }
}

#[test]
fn a_thief_does_not_spoil_a_stopping_workers_last_look() {
    loom::model(|| {
        let (mut outbox, worker) = connect();
        assert!(outbox.send(RECEIVER, stray_signal()).is_ok());
        // To claim the lane later would wait for the thief's lock.
        let mut readers = Vec::new();
        worker.claim_lanes(&mut readers);
        let (victim, message) = (Arc::clone(&worker), ready());
        let thief = thread::spawn(move || steal(&victim));
        let taken = send_and_stop(outbox, [message]) + stop(&worker, readers);
        assert_eq!(taken + thief.join().unwrap(), 1);
    });
}
