//! loom models of sending to a worker that is stopping. Either the receiver or the sender must take
//! the work, so as to cancel it. If neither did, its joiner would wait for ever.

use std::sync::Arc;

use loom::thread;

use super::Callback;
use super::outbox::Outbox;
use crate::context::models::{new_thread, run};
use crate::context::{WakeReasons, WorkerId};
use crate::driver::DriverHandle;
use crate::queue::{LaneReader, Message, ReadyQueue, RunQueue};
use crate::sched::{Assignment, Layout, Mailbox, WorkerShared};

const SENDER: WorkerId = WorkerId(0);
const RECEIVER: WorkerId = WorkerId(1);

fn new_worker(id: WorkerId) -> Arc<WorkerShared> {
    let mailbox = Box::leak(Box::new(Mailbox::new(id)));
    let stealable = ReadyQueue::new().stealable(&RunQueue::new());
    Arc::new(WorkerShared::new(
        id.index(),
        mailbox,
        DriverHandle::new(),
        stealable,
        None,
        crate::sys::clock::NEVER,
    ))
}

/// The sender's outbox, and the receiver.
fn connect() -> (Outbox, Arc<WorkerShared>) {
    let (mut outbox, receiver) = (Outbox::new(SENDER), new_worker(RECEIVER));
    let assignments = vec![Assignment::empty(Arc::clone(&receiver))];
    let indexes = [(RECEIVER, 0)].into_iter().collect();
    outbox.set_layout(&Arc::new(Layout { assignments, indexes, ..Layout::default() }));
    (outbox, receiver)
}

/// Sends a signal that wakes nothing. Whoever takes it has no work to cancel, and so no reason to
/// empty the lane a second time.
fn send_stray_signal(outbox: &mut Outbox) {
    let signal = Message::Signal(new_thread(()).0.id(), WakeReasons::SIGNAL);
    assert!(outbox.send(RECEIVER, signal, &mut Vec::new()).is_ok());
}

fn run_threads(messages: Vec<Message>) -> usize {
    let threads = messages.into_iter().filter_map(|message| match message {
        Message::Ready(runnable) => Some(runnable),
        Message::Signal(..) => None,
    });
    threads.map(run).count()
}

/// Sends a thread, and then stops as a worker does. Returns how many threads it took back.
fn send_and_stop(mut outbox: Outbox) -> usize {
    let mut returned = Vec::new();
    assert!(outbox.send(RECEIVER, Message::Ready(new_thread(()).0), &mut returned).is_ok());
    outbox.recall_from_stopped(&mut returned);
    let cancel = |callback| match callback {
        Callback::Cancel(_, runnable) => run(runnable),
        _ => unreachable!("an outbox only cancels"),
    };
    returned.into_iter().map(cancel).count()
}

/// Stops the receiver. Returns how many threads it found in its lanes.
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
            let (mut outbox, worker) = connect();
            let stopping = thread::spawn(move || stop(&worker, Vec::new()));
            if follows_a_signal {
                send_stray_signal(&mut outbox);
            }
            assert_eq!(send_and_stop(outbox) + stopping.join().unwrap(), 1);
        });
    }
}

#[test]
fn a_thief_does_not_spoil_a_stopping_workers_last_look() {
    loom::model(|| {
        let (mut outbox, worker) = connect();
        send_stray_signal(&mut outbox);
        // Claim the lane now. A later claim would take the lock that the thief takes, which would
        // order the two and hide the race.
        let mut readers = Vec::new();
        worker.claim_lanes(&mut readers);
        let victim = Arc::clone(&worker);
        let thief = thread::spawn(move || steal(&victim));
        let taken = send_and_stop(outbox) + stop(&worker, readers);
        assert_eq!(taken + thief.join().unwrap(), 1);
    });
}
