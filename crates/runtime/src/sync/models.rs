//! loom models of the waiter queue and the primitives built on it. A lost wake-up shows as a
//! deadlock.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};

use loom::cell::Cell;
use loom::future::block_on;
use loom::sync::atomic::AtomicUsize;
use loom::sync::atomic::Ordering::Relaxed;
use loom::thread;

use super::channel::waiters::{ChannelWaiters, Supply};
use super::condvar::SlotWait;
use super::wait_queue::WaitQueue;
use super::{Condvar, Mutex, Semaphore};
use crate::context::models::{Count, bounded};
use crate::ops::wake::ThreadWaker;

fn poll_once<F: Future>(future: std::pin::Pin<&mut F>) -> Poll<F::Output> {
    future.poll(&mut Context::from_waker(Waker::noop()))
}

/// Blocks and wakes a loom thread, in place of a `BlockingScope`.
struct Parker(thread::Thread);

impl Wake for Parker {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

impl Parker {
    fn for_this_thread() -> (&'static Waker, ThreadWaker) {
        let waker = Box::leak(Box::new(Waker::from(Arc::new(Parker(thread::current())))));
        (waker, ThreadWaker::modelled(waker))
    }

    fn until(mut is_ready: impl FnMut() -> bool) {
        while !is_ready() {
            thread::park();
        }
    }
}

fn spawn<T: 'static>(shared: &Arc<T>, body: impl FnOnce(&T) + 'static) -> thread::JoinHandle<()> {
    let shared = Arc::clone(shared);
    thread::spawn(move || body(&shared))
}

#[test]
fn a_waiter_that_leaves_as_it_is_chosen_can_pass_its_wake_up_on() {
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
fn a_backup_takes_a_lock_that_was_meant_for_a_waiter_that_cannot_run() {
    // After one loss, the lock is handed to that waiter instead of being freed.
    for losses in 0..2 {
        bounded(2, move || {
            let mutex = Arc::new(Mutex::new(Cell::new(0)));
            let mut guard = mutex.try_lock().unwrap();
            let mut slow = Box::pin(mutex.lock_async());
            assert!(poll_once(slow.as_mut()).is_pending());
            for _ in 0..losses {
                drop(guard);
                guard = mutex.try_lock().unwrap();
                assert!(poll_once(slow.as_mut()).is_pending());
            }
            // Not a `Parker`: in the `join` below, loom would take an unpark for the join's end.
            let wake_ups = Arc::new(Count::default());
            let waker = Waker::from(Arc::clone(&wake_ups));
            let (mut backup, mut cx) = (Box::pin(mutex.lock_async()), Context::from_waker(&waker));
            assert!(backup.as_mut().poll(&mut cx).is_pending());
            drop(guard);
            let timer = spawn(&mutex, |mutex| mutex.raw.waiters.expire_watchdog());
            let barger =
                spawn(&mutex, |it| it.try_lock().iter().for_each(|it| it.set(it.get() + 1)));
            let early = backup.as_mut().poll(&mut cx).map(|count| count.set(count.get() + 1));
            [timer, barger].into_iter().for_each(|thread| thread.join().unwrap());
            let is_woken = wake_ups.0.load(Relaxed) > 0;
            assert!(early.is_ready() || (is_woken && backup.as_mut().poll(&mut cx).is_ready()));
            assert!(poll_once(slow.as_mut()).is_ready());
        });
    }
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
fn a_waiter_in_the_slot_and_a_queued_one_are_each_notified() {
    bounded(2, || {
        let pair = Arc::new((Mutex::new(0), Condvar::new()));
        let (_, thread_waker) = Parker::for_this_thread();
        assert!(pair.1.try_occupy_slot(thread_waker));
        let queued = spawn(&pair, |(count, changed)| {
            let mut count = block_on(count.lock_async());
            while *count < 2 {
                count = block_on(changed.wait_async(count));
            }
        });
        let notifier = spawn(&pair, |(count, changed)| {
            for _ in 0..2 {
                *block_on(count.lock_async()) += 1;
                changed.notify_one();
            }
        });
        Parker::until(|| pair.1.slot_occupant() != Some(thread_waker));
        [queued, notifier].into_iter().for_each(|thread| thread.join().unwrap());
    });
}

#[test]
fn a_waiter_that_is_unwound_from_the_slot_passes_its_notification_on() {
    bounded(3, || {
        let pair = Arc::new((Mutex::new(()), Condvar::new()));
        let (_, thread_waker) = Parker::for_this_thread();
        assert!(pair.1.try_occupy_slot(thread_waker));
        let mut queued = pin!(pair.1.wait_async(pair.0.try_lock().unwrap()));
        assert!(poll_once(queued.as_mut()).is_pending());
        let notifier = spawn(&pair, |(_, changed)| changed.notify_one());
        drop(SlotWait { condvar: &pair.1, thread: Some(thread_waker) });
        drop(block_on(queued));
        notifier.join().unwrap();
    });
}

/// A minimal channel: its waiting receivers, and the number of items that they may take.
type Items = (ChannelWaiters, AtomicUsize);

impl Supply for &Items {
    fn available(&self) -> usize {
        self.1.load(Relaxed)
    }
}

fn attempt(items: &Items) -> Option<usize> {
    items.1.fetch_update(Relaxed, Relaxed, |count| count.checked_sub(1)).ok()
}

fn take_as_future(items: &Items) {
    let mut waiter = items.0.waiter(items, None);
    block_on(poll_fn(|cx| waiter.poll(cx.waker(), || attempt(items))));
}

fn take_as_thread(items: &Items) {
    let (waker, thread_waker) = Parker::for_this_thread();
    let mut waiter = items.0.waiter(items, Some(thread_waker));
    Parker::until(|| waiter.poll(waker, || attempt(items)).is_ready());
}

fn occupy_slot_and_give_up(items: &Items) {
    let (waker, thread_waker) = Parker::for_this_thread();
    assert!(items.0.waiter(items, Some(thread_waker)).poll(waker, || None::<()>).is_pending());
}

#[test]
fn each_channel_waiter_gets_an_item_that_is_added() {
    type Taker = fn(&Items);
    let cases: [([Taker; 2], usize); 4] = [
        ([take_as_future, take_as_future], 2),
        ([take_as_thread, take_as_future], 2),
        ([take_as_thread, take_as_thread], 2),
        ([occupy_slot_and_give_up, take_as_future], 1),
    ];
    for (takers, count) in cases {
        bounded(2, move || {
            let items = Arc::new((ChannelWaiters::new(), AtomicUsize::new(0)));
            let takers = takers.map(|taker| spawn(&items, taker));
            for _ in 0..count {
                items.1.fetch_add(1, Relaxed);
                items.0.notify(&*items);
            }
            takers.into_iter().for_each(|thread| thread.join().unwrap());
            assert!(items.0.is_empty());
        });
    }
}

#[test]
fn a_backup_and_an_overdue_channel_waiter_each_get_an_item() {
    bounded(2, || {
        let items = Arc::new((ChannelWaiters::new(), AtomicUsize::new(0)));
        let takers = [take_as_future as fn(&Items); 2].map(|taker| spawn(&items, taker));
        for _ in 0..2 {
            items.1.fetch_add(1, Relaxed);
            items.0.notify(&*items);
            items.0.queue.expire_watchdog();
        }
        takers.into_iter().for_each(|thread| thread.join().unwrap());
        assert!(items.0.is_empty());
    });
}
