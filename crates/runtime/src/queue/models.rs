//! loom models of lanes, inboxes, stealing and sleep. In these builds a lane has two slots, and so
//! has a steal queue until it grows.

use std::sync::Arc;

use loom::thread;

use super::*;
use crate::context::models::{bounded, new_thread, run};
use crate::context::{Joiner, Runnable, WakeReasons};

/// Makes `count` threads, each of which returns its own index.
fn numbered(count: usize) -> (Vec<Runnable>, Vec<Joiner<usize>>) {
    (0..count).map(new_thread).unzip()
}

/// A thread that ran twice, or from the wrong copy of its job, fails either these assertions or the
/// access checks of loom's `UnsafeCell`.
fn assert_each_ran_once(joiners: Vec<Joiner<usize>>, ran: usize) {
    assert_eq!(ran, joiners.len());
    for (number, joiner) in joiners.into_iter().enumerate() {
        assert!(matches!(joiner.release().0, Some(Ok(value)) if value == number));
    }
}

fn run_all(threads: impl IntoIterator<Item = Runnable>) -> usize {
    threads.into_iter().map(run).count()
}

fn run_messages(messages: Vec<Message>) -> usize {
    run_all(messages.into_iter().map(|message| match message {
        Message::Ready(runnable) => runnable,
        Message::Signal(..) => panic!("no signal was sent"),
    }))
}

fn run_one(arrival: Option<Arrival<'_>>) -> usize {
    match arrival {
        Some(Arrival::Thread(thread)) => drop(thread.run_on_kernel_thread()),
        Some(Arrival::Other(_)) => panic!("a thread came without its job"),
        None => return 0,
    }
    1
}

fn take_ahead(reader: &LaneReader) -> Option<Arrival<'_>> {
    reader.claim_ahead()?.take().ok()
}

fn run_rest(reader: &mut LaneReader, inbox: &Inbox) -> usize {
    let (mut messages, mut overflow) = (Vec::new(), Vec::new());
    reader.take_all(&mut messages);
    inbox.take_all(&mut overflow);
    run_messages(messages) + run_all(overflow)
}

fn send_or_overflow(sender: &mut LaneSender, inbox: &Inbox, runnable: Runnable) {
    if let Err(Message::Ready(runnable)) = sender.send(Message::Ready(runnable)) {
        assert!(inbox.push(runnable).is_ok());
    }
}

#[test]
fn a_lane_wraps_or_overflows_and_loses_nothing() {
    bounded(4, || {
        let ((mut sender, mut reader), inbox) = (Lane::open(), Arc::new(Inbox::new()));
        let ((threads, joiners), overflow) = (numbered(4), Arc::clone(&inbox));
        let sending = thread::spawn(move || {
            threads.into_iter().for_each(|thread| send_or_overflow(&mut sender, &overflow, thread));
        });
        let mut ran = run_one(reader.take_one())
            + run_rest(&mut reader, &inbox)
            + run_one(take_ahead(&reader));
        sending.join().unwrap();
        ran += run_rest(&mut reader, &inbox);
        assert_each_ran_once(joiners, ran);
    });
}

#[test]
fn a_thief_and_the_reader_share_a_lane_while_it_refills() {
    share_a_lane(LaneReader::take_one);
    share_a_lane(take_ahead);
}

fn share_a_lane(take: fn(&LaneReader) -> Option<Arrival<'_>>) {
    bounded(3, move || {
        let ((mut sender, mut reader), inbox) = (Lane::open(), Arc::new(Inbox::new()));
        let ((mut threads, joiners), overflow) = (numbered(3), Arc::clone(&inbox));
        let (last, lane) = (threads.pop().unwrap(), Arc::clone(sender.lane()));
        threads.into_iter().for_each(|thread| send_or_overflow(&mut sender, &inbox, thread));
        let sending = thread::spawn(move || send_or_overflow(&mut sender, &overflow, last));
        let stealing = thread::spawn(move || {
            let mut stolen = Vec::new();
            lane.take_all(&mut stolen);
            run_messages(stolen)
        });
        let mut ran = run_one(take(&reader)) + run_rest(&mut reader, &inbox);
        sending.join().unwrap();
        ran += stealing.join().unwrap() + run_rest(&mut reader, &inbox);
        assert_each_ran_once(joiners, ran);
    });
}

#[test]
fn a_signal_in_a_lane_keeps_its_generation() {
    loom::model(|| {
        let (mut sender, reader) = Lane::open();
        let mut id = new_thread(()).0.id();
        id.generation = (1 << 26) - 1;
        let sending = thread::spawn(move || {
            assert!(sender.send(Message::Signal(id, WakeReasons::NOTIFY)).is_ok())
        });
        let early = reader.take_one();
        sending.join().unwrap();
        let arrival = early.or_else(|| reader.take_one());
        assert!(
            matches!(arrival, Some(Arrival::Other(Message::Signal(sent, WakeReasons::NOTIFY))) if sent == id)
        );
    });
}

#[test]
fn a_push_to_a_closing_inbox_is_taken_or_refused() {
    loom::model(|| {
        let ((threads, joiners), inbox) = (numbered(2), Arc::new(Inbox::new()));
        let senders: Vec<_> = (threads.into_iter())
            .map(|thread| (thread, Arc::clone(&inbox)))
            .map(|(thread, inbox)| thread::spawn(move || run_all(inbox.push(thread).err())))
            .collect();
        let mut taken = Vec::new();
        inbox.take_all(&mut taken);
        inbox.close(&mut taken);
        let ran = run_all(taken) + senders.into_iter().map(|s| s.join().unwrap()).sum::<usize>();
        assert_each_ran_once(joiners, ran);
        assert_eq!(inbox.len(), 0);
    });
}

#[test]
fn thieves_take_from_a_queue_that_wraps_and_grows() {
    bounded(3, || {
        let ((threads, joiners), mut owner) = (numbered(4), QueueOwner::new());
        let mut threads = threads.into_iter();
        owner.push(threads.next().unwrap());
        let thieves = [(); 2].map(|()| {
            let queue = Arc::clone(owner.queue());
            thread::spawn(move || {
                let mut stolen = Vec::new();
                queue.steal(2, &mut stolen);
                run_all(stolen)
            })
        });
        threads.for_each(|thread| _ = owner.push(thread));
        let mut ran = run_all(std::iter::from_fn(|| owner.pop()));
        ran += thieves.into_iter().map(|thief| thief.join().unwrap()).sum::<usize>();
        assert_each_ran_once(joiners, ran);
    });
}

#[test]
fn a_thief_takes_from_a_queue_that_shrinks() {
    bounded(3, || {
        let ((threads, joiners), mut owner) = (numbered(6), QueueOwner::new());
        let mut threads = threads.into_iter();
        threads.by_ref().take(5).for_each(|thread| _ = owner.push(thread));
        let queue = Arc::clone(owner.queue());
        let thief = thread::spawn(move || {
            let mut stolen = Vec::new();
            queue.steal(3, &mut stolen);
            run_all(stolen)
        });
        let mut ran = run_all((0..4).filter_map(|_| owner.pop()));
        owner.shrink();
        threads.for_each(|thread| _ = owner.push(thread));
        ran += run_all(std::iter::from_fn(|| owner.pop())) + thief.join().unwrap();
        assert_each_ran_once(joiners, ran);
    });
}

#[test]
fn a_worker_that_sleeps_with_work_on_its_way_is_unparked_once() {
    bounded(3, || {
        let (state, inbox) = (Arc::new(SleepState::new()), Arc::new(Inbox::new()));
        let senders = [(); 2].map(|()| {
            let (state, inbox, (runnable, _)) =
                (Arc::clone(&state), Arc::clone(&inbox), new_thread(()));
            thread::spawn(move || {
                assert!(inbox.push(runnable).is_ok());
                state.notify()
            })
        });
        state.announce();
        let sleeps = inbox.is_empty() && state.commit();
        let unparks =
            senders.into_iter().map(|s| s.join().unwrap()).filter(|&n| n == AfterNotify::Unpark);
        assert_eq!(unparks.count(), usize::from(sleeps));
    });
}

#[test]
fn the_monitors_last_check_covers_an_unfenced_hand_off() {
    loom::model(|| {
        let (mut sender, reader) = Lane::open();
        let lane = Arc::clone(sender.lane());
        let states = Arc::new([SleepState::new(), SleepState::new()]);
        let (for_sender, for_receiver) = (Arc::clone(&states), Arc::clone(&states));
        let sending = thread::spawn(move || {
            assert!(sender.send(Message::Ready(new_thread(()).0)).is_ok());
            let _ = for_sender[1].notify_unfenced();
            for_sender[0].announce();
            assert!(for_sender[0].commit());
        });
        let receiving = thread::spawn(move || {
            for_receiver[1].announce();
            if !(reader.is_empty() && for_receiver[1].commit()) {
                for_receiver[1].wake_up();
            }
        });
        if states.iter().all(SleepState::is_asleep) {
            assert!(!lane.is_empty(), "the monitor would sleep with a message unread");
        }
        sending.join().unwrap();
        receiving.join().unwrap();
    });
}

#[test]
fn the_monitor_does_not_sleep_while_a_worker_is_awake() {
    loom::model(|| {
        let (monitor, worker) = (Arc::new(SleepState::new()), Arc::new(SleepState::new()));
        worker.announce();
        assert!(worker.commit());
        let (its_monitor, itself) = (Arc::clone(&monitor), Arc::clone(&worker));
        let waking = thread::spawn(move || {
            itself.wake_up();
            its_monitor.notify()
        });
        monitor.announce();
        let sleeps = worker.is_asleep() && monitor.commit();
        assert_eq!(sleeps, waking.join().unwrap() == AfterNotify::Unpark);
    });
}
