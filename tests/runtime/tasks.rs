//! Futures, and how they mix with threads.

use std::future::{self, poll_fn};
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::task::Poll;

use arachne::task;
use futures::channel::oneshot;
use support::{fixed, serial};

#[test]
fn threads_and_tasks_await_each_other() {
    let runtime = fixed(2);
    let task = runtime.spawn_task(async {
        let inner = || arachne::wait(task::spawn(async { [1u64; 100] })).unwrap();
        arachne::spawn(inner).await.unwrap().iter().sum::<u64>()
    });
    assert_eq!(arachne::wait(task).unwrap(), 100);
}

#[test]
fn block_on_takes_a_future_that_borrows_and_is_not_send() {
    let (runtime, shared) = (fixed(1), Rc::new(40));
    assert_eq!(runtime.block_on(async { *shared + task::spawn(async { 2 }).await.unwrap() }), 42);
    assert!(arachne::Handle::try_current().is_err());
}

#[test]
fn block_on_enters_another_runtime_for_its_caller_alone() {
    let (outer, inner) = (fixed(1), fixed(1));
    outer.run(|| {
        let neighbour = arachne::spawn(|| arachne::spawn(|| ()).join().unwrap());
        inner.block_on(async {
            neighbour.await.unwrap();
            arachne::spawn(|| ()).await.unwrap();
        });
        arachne::spawn(|| ()).join().unwrap();
    });
    assert_eq!((outer.metrics().spawned(), inner.metrics().spawned()), (4, 1));
}

#[test]
fn wakes_between_two_polls_cause_one_poll() {
    serial().run(|| {
        let (polls, (give_waker, waker)) =
            (Arc::new(AtomicUsize::new(0)), std::sync::mpsc::channel());
        let counter = Arc::clone(&polls);
        let task = task::spawn(poll_fn(move |cx| {
            counter.fetch_add(1, SeqCst);
            give_waker.send(cx.waker().clone()).unwrap();
            Poll::<()>::Pending
        }));
        arachne::yield_now();
        let waker = waker.recv().unwrap();
        (0..5).for_each(|_| waker.wake_by_ref());
        (0..5).for_each(|_| arachne::yield_now());
        assert_eq!(polls.load(SeqCst), 2);
        task.abort();
        assert!(arachne::wait(task).unwrap_err().is_cancelled());
        waker.wake();
        arachne::yield_now();
        assert_eq!(polls.load(SeqCst), 2);
    });
}

#[test]
fn abort_drops_the_future_before_the_join_and_spares_a_finished_task() {
    serial().run(|| {
        let token = Arc::new(());
        for lets_it_start in [false, true] {
            let held = Arc::clone(&token);
            let task = task::spawn(async move {
                future::pending::<()>().await;
                drop(held);
            });
            if lets_it_start {
                arachne::yield_now();
            }
            let aborter = task.abort_handle();
            aborter.abort();
            assert!(arachne::wait(task).unwrap_err().is_cancelled());
            assert!(aborter.is_finished() && Arc::strong_count(&token) == 1);
        }
        let finished = task::spawn(async { 5 });
        arachne::yield_now();
        finished.abort();
        assert_eq!(arachne::wait(finished).unwrap(), 5);
    });
}

#[test]
fn a_wait_inside_a_wait_leaves_the_outer_its_wake_up() {
    fixed(1).run(|| {
        let (sender, receiver) = oneshot::channel();
        let (mut sender, mut receiver) = (Some(sender), pin!(receiver));
        let outer = poll_fn(|cx| {
            let polled = receiver.as_mut().poll(cx);
            if let Some(sender) = sender.take() {
                arachne::wait(task::spawn(async { sender.send(3).unwrap() })).unwrap();
            }
            polled
        });
        assert_eq!(arachne::wait(outer), Ok(3));
    });
}

#[test]
fn a_waker_outlives_its_runtime() {
    let (give_waker, waker) = std::sync::mpsc::channel();
    let runtime = fixed(1);
    let task = runtime.spawn_task(poll_fn(move |cx| {
        give_waker.send(cx.waker().clone()).unwrap();
        Poll::<()>::Pending
    }));
    let waker = waker.recv().unwrap();
    drop(runtime);
    let next = fixed(1);
    waker.wake();
    assert!(next.block_on(task).unwrap_err().is_cancelled());
}

#[test]
fn a_wake_up_is_not_lost_to_the_route_of_a_thread_65536_generations_earlier() {
    let runtime = fixed(2);
    let on_core = |core| arachne::Builder::new().on_core(core);
    let main = move || {
        let blocker = on_core(0).spawn(arachne::block).unwrap();
        arachne::yield_now();
        blocker.thread().signal();
        blocker.join().unwrap();
        // The context that was freed last is used first, so these all have the blocker's.
        (0..65_535).for_each(|_| on_core(0).spawn(|| ()).unwrap().join().unwrap());
        let woken_from_afar = on_core(0).spawn(move || {
            let mut is_first = true;
            arachne::wait(std::future::poll_fn(|cx| {
                if !std::mem::take(&mut is_first) {
                    return std::task::Poll::Ready(());
                }
                let waker = cx.waker().clone();
                on_core(1).spawn(|| waker.wake()).unwrap();
                std::task::Poll::Pending
            }));
        });
        woken_from_afar.unwrap().join().unwrap();
    };
    let main = on_core(0).spawn_on(&runtime.handle(), main).unwrap();
    support::hold_until("the wake-up has arrived", || main.is_finished());
}
