//! loom models of the waiter queue and of what stands on it. A lost wake-up shows as a deadlock.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use loom::cell::Cell;
use loom::future::block_on;
use loom::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use loom::thread;

use super::channel::gate::Gate;
use super::wait_queue::WaitQueue;
use super::{Condvar, Mutex, Semaphore};
use crate::context::models::bounded;

fn poll_once<F: Future>(future: std::pin::Pin<&mut F>) -> Poll<F::Output> {
    future.poll(&mut Context::from_waker(Waker::noop()))
}

fn spawn<T: 'static>(shared: &Arc<T>, body: impl FnOnce(&T) + 'static) -> thread::JoinHandle<()> {
    let shared = Arc::clone(shared);
    thread::spawn(move || body(&shared))
}

#[test]
fn a_waiter_that_leaves_as_it_is_chosen_can_pass_its_turn_on() {
    loom::model(|| {
        let queue = Arc::new(WaitQueue::<(), ()>::new(()));
        let [first, second] = [(); 2].map(|()| queue.lock().push_back(Waker::noop(), ()));
        let chooser = spawn(&queue, |queue| assert!(queue.lock().choose_front().is_some()));
        let leaver = spawn(&queue, move |queue| {
            let mut waiters = queue.lock();
            if waiters.leave(first).1 {
                waiters.choose_front();
            }
        });
        let mut second = Some(second);
        block_on(poll_fn(|cx| {
            queue.lock().poll(&mut second, cx.waker()).map_or(Poll::Pending, Poll::Ready)
        }));
        [chooser, leaver].into_iter().for_each(|thread| thread.join().unwrap());
        assert!(queue.lock().is_empty());
    });
}

fn increment(mutex: &Mutex<Cell<u32>>) {
    let count = block_on(mutex.lock_async());
    count.set(count.get() + 1);
}

#[test]
fn the_mutex_excludes_and_wakes_through_barging_and_handoff() {
    bounded(3, || {
        let mutex = Arc::new(Mutex::new(Cell::new(0)));
        let other = spawn(&mutex, increment);
        (0..3).for_each(|_| increment(&mutex));
        other.join().unwrap();
        assert_eq!(mutex.try_lock().unwrap().get(), 4);
    });
}

#[test]
fn a_cancelled_lock_passes_its_wake_up_on() {
    bounded(2, || {
        let mutex = Arc::new(Mutex::new(Cell::new(0)));
        let guard = mutex.try_lock().unwrap();
        let quitter = spawn(&mutex, |mutex| drop(poll_once(pin!(mutex.lock_async()))));
        let stayer = spawn(&mutex, increment);
        drop(guard);
        [quitter, stayer].into_iter().for_each(|thread| thread.join().unwrap());
        assert_eq!(mutex.try_lock().unwrap().get(), 1);
    });
}

#[test]
fn a_notification_survives_a_waiter_that_gives_up() {
    bounded(2, || {
        let pair = Arc::new((Mutex::new(false), Condvar::new()));
        let mut quitter = Box::pin(pair.1.wait_async(pair.0.try_lock().unwrap()));
        assert!(poll_once(quitter.as_mut()).is_pending());
        let stayer = spawn(&pair, |(ready, changed)| {
            let mut ready = block_on(ready.lock_async());
            while !*ready {
                ready = block_on(changed.wait_async(ready));
            }
        });
        let notifier = spawn(&pair, |(ready, changed)| {
            *block_on(ready.lock_async()) = true;
            changed.notify_one();
        });
        drop(quitter);
        [stayer, notifier].into_iter().for_each(|thread| thread.join().unwrap());
        assert!(*pair.0.try_lock().unwrap());
    });
}

#[test]
fn a_cancelled_request_neither_keeps_permits_nor_blocks_the_queue() {
    bounded(2, || {
        let semaphore = Arc::new(Semaphore::new(2));
        let held = semaphore.try_acquire().unwrap();
        let quitter = spawn(&semaphore, |it| drop(poll_once(pin!(it.acquire_many_async(2)))));
        let stayer = spawn(&semaphore, |it| drop(block_on(it.acquire_many_async(2))));
        drop(held);
        [quitter, stayer].into_iter().for_each(|thread| thread.join().unwrap());
        assert!(semaphore.try_acquire_many(2).is_some());
    });
}

#[test]
fn a_gate_lets_each_waiter_have_what_is_added() {
    fn take((gate, items): &(Gate, AtomicUsize)) {
        let attempt = || items.fetch_update(Relaxed, Relaxed, |count| count.checked_sub(1)).ok();
        let mut turn = gate.turn();
        block_on(poll_fn(|cx| turn.poll(cx.waker(), attempt)));
    }
    bounded(2, || {
        let shared = Arc::new((Gate::new(), AtomicUsize::new(0)));
        let takers = [(); 2].map(|()| spawn(&shared, take));
        for _ in 0..2 {
            shared.1.fetch_add(1, Relaxed);
            shared.0.notify();
        }
        takers.into_iter().for_each(|thread| thread.join().unwrap());
        assert!(shared.0.is_clear());
    });
}
