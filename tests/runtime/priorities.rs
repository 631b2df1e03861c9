//! Higher priorities run first, however they become runnable, and lower ones still get turns.

use std::io::{Read, Write};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use arachne::Priority::{High, Low, Normal};
use arachne::net::UnixStream;
use arachne::sync::channel;
use arachne::{Builder, Priority, current_priority, scope, spawn, task, wait, yield_now};
use support::{cores, fixed, hold_until, serial, spin_for};

const BACKLOG: usize = 1000;

fn at(priority: Priority) -> Builder {
    Builder::new().priority(priority)
}

#[test]
fn threads_and_tasks_run_by_priority_and_then_in_order() {
    let order = Arc::new(Mutex::new(Vec::new()));
    serial().run(|| {
        let (ended, all_ended) = channel::unbounded::<()>();
        for (index, priority) in [Low, Normal, High].repeat(4).into_iter().enumerate() {
            let (order, ended) = (Arc::clone(&order), ended.clone());
            let note = move || (order.lock().unwrap().push(index), drop(ended)).0;
            match index < 6 {
                true => drop(at(priority).spawn(note).unwrap()),
                false => drop(task::Builder::new().priority(priority).spawn(async { note() })),
            }
        }
        drop(ended);
        all_ended.recv().unwrap_err();
    });
    assert_eq!(*order.lock().unwrap(), [2, 5, 8, 11, 1, 4, 7, 10, 0, 3, 6, 9]);
}

#[test]
fn what_is_spawned_inherits_it() {
    let runtime = fixed(2);
    for priority in [High, Normal, Low] {
        let seen = at(priority).spawn_on(&runtime.handle(), || {
            [
                spawn(current_priority).join().unwrap(),
                scope(|scope| scope.spawn(current_priority).join().unwrap()),
                arachne::join(yield_now, current_priority).1,
                wait(task::spawn(async { spawn(current_priority).await.unwrap() })).unwrap(),
                wait(task::spawn(async {
                    task::spawn(async { current_priority() }).await.unwrap()
                }))
                .unwrap(),
            ]
        });
        assert_eq!(seen.unwrap().join().unwrap(), [priority; 5]);
    }
}

/// Has a high thread block in `wait`, and the tenth of many jobs call `wake`. Returns how many jobs
/// had started by the time that it ran again.
fn jobs_before_waking(wait: impl FnOnce() + Send, wake: impl Fn() + Sync) -> usize {
    let started = AtomicUsize::new(0);
    let job = || {
        (started.fetch_add(1, SeqCst) == 10).then(&wake);
        spin_for(Duration::from_micros(50));
    };
    serial().run(|| {
        scope(|scope| {
            let high = at(High).spawn_scoped(scope, || (wait(), started.load(SeqCst)).1).unwrap();
            yield_now();
            (0..BACKLOG).for_each(|_| drop(scope.spawn(job)));
            high.join().unwrap()
        })
    })
}

#[test]
fn it_holds_after_a_wait_for_a_channel_a_socket_a_timer_or_a_lock() {
    let (sender, receiver) = channel::unbounded();
    assert_eq!(jobs_before_waking(|| receiver.recv().unwrap(), || sender.send(()).unwrap()), 11);

    let lock = arachne::sync::Mutex::new(());
    let guard = Mutex::new(lock.try_lock());
    assert_eq!(jobs_before_waking(|| drop(lock.lock()), || *guard.lock().unwrap() = None), 11);

    let (near, far) = UnixStream::pair().unwrap();
    let read = || (&near).read_exact(&mut [0]).unwrap();
    assert!(jobs_before_waking(read, || (&far).write_all(&[0]).unwrap()) < 20);

    // A slow machine only makes fewer jobs fit into the sleep.
    let nap = || (receiver.recv().unwrap(), arachne::sleep(Duration::from_micros(500))).0;
    assert!(jobs_before_waking(nap, || sender.send(()).unwrap()) < 40);
}

#[test]
fn it_holds_from_another_thread_and_on_two_cores() {
    let runtime = cores(2, 2).takeover_after(None).build().unwrap();
    let (started, may_run) = (Arc::new(AtomicUsize::new(0)), Arc::new(AtomicBool::new(false)));
    for _ in 0..BACKLOG {
        let (started, may_run) = (Arc::clone(&started), Arc::clone(&may_run));
        runtime.spawn(move || {
            started.fetch_add(1, SeqCst);
            hold_until("all are queued", || may_run.load(SeqCst));
            spin_for(Duration::from_micros(200));
        });
    }
    let thread = at(High).spawn_on(&runtime.handle(), move || started.load(SeqCst)).unwrap();
    may_run.store(true, SeqCst);
    assert!(thread.join().unwrap() < BACKLOG / 2);
}

#[test]
fn a_low_holder_of_a_lock_runs_beside_higher_work_that_never_ends() {
    let (lock, is_over) = (arachne::sync::Mutex::new(()), AtomicBool::new(false));
    let busy = || (0..).take_while(|_| !is_over.load(SeqCst)).for_each(|_| yield_now());
    serial().run(|| {
        let guard = lock.lock();
        scope(|scope| {
            at(Low)
                .spawn_scoped(scope, || ((0..5).for_each(|_| yield_now()), drop(guard)))
                .unwrap();
            at(High)
                .spawn_scoped(scope, || (drop(lock.lock()), is_over.store(true, SeqCst)))
                .unwrap();
            for priority in [High, High, Normal] {
                at(priority).spawn_scoped(scope, busy).unwrap();
            }
        });
    });
}

#[test]
fn the_guard_gives_a_small_share() {
    let turns = [(); 2].map(|()| AtomicUsize::new(0));
    let take_turns = |own: &AtomicUsize| {
        while turns[0].load(SeqCst) < 3200 {
            own.fetch_add(1, SeqCst);
            yield_now();
        }
    };
    serial().run(|| {
        scope(|scope| {
            scope.spawn(|| take_turns(&turns[0]));
            at(Low).spawn_scoped(scope, || take_turns(&turns[1])).unwrap();
        });
    });
    assert!((90..=110).contains(&turns[1].load(SeqCst)), "{turns:?}");
}

#[test]
fn low_threads_count_as_load() {
    let (runtime, is_over) = (cores(1, 2).build().unwrap(), Arc::new(AtomicBool::new(false)));
    for is_over in vec![Arc::clone(&is_over); 8] {
        let busy = move || (0..).take_while(|_| !is_over.load(SeqCst)).for_each(|_| yield_now());
        at(Low).spawn_on(&runtime.handle(), busy).unwrap();
    }
    hold_until("a core is added", || runtime.metrics().cores() == 2);
    is_over.store(true, SeqCst);
}
