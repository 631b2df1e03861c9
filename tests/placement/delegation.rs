//! Each closure runs once, in order, on its server.

use std::collections::HashSet;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use arachne::delegate::Delegate;
use arachne::{Builder, Error, current_core, task, wait};
use support::process::{self, kernel_thread};
use support::random_policy::RandomPolicy;
use support::{child, cores, fixed, hold_until, message, spin_for};

const CLIENTS: usize = 12;
const CALLS: usize = 1500;

/// For each client, how many of its calls have run.
type Counts = [usize; CLIENTS];

/// Clients of every kind make calls of every kind. Each closure checks that it is its client's next
/// on that shard.
fn exercise(delegate: &Delegate<Counts>) {
    let step = |client: usize, expected: usize| {
        move |counts: &mut Counts| {
            counts[client] += if counts[client] == expected { 1 } else { 1 << 30 };
            counts[client]
        }
    };
    let blocking = |client: usize| {
        let (shard, mut random) = (delegate.shard(client), fastrand::Rng::with_seed(client as u64));
        for call in 0..CALLS {
            let step = step(client, call);
            // Long runs of sends overflow the ring.
            match if call % 500 < 300 { 0 } else { random.u8(..3) } {
                0 => shard.send(move |counts| _ = step(counts)),
                1 => assert_eq!(shard.call(step), call + 1),
                _ => assert_eq!(wait(shard.call_async(step)), call + 1),
            }
        }
    };
    let in_task = |client: usize| {
        let delegate = delegate.clone();
        task::spawn(async move {
            for call in 0..CALLS {
                assert_eq!(delegate.shard(client).call_async(step(client, call)).await, call + 1);
            }
        })
    };
    let tasks: Vec<_> = (0..3).map(in_task).collect();
    arachne::scope(|scope| {
        scope.spawn(|| arachne::run_blocking(|| blocking(3)));
        (4..CLIENTS).for_each(|client| _ = scope.spawn(move || blocking(client)));
    });
    tasks.into_iter().for_each(|task| wait(task).unwrap());
    for client in 0..CLIENTS {
        assert_eq!(delegate.shard(client).call(|counts| counts[client]), CALLS);
    }
}

#[test]
fn every_form_runs_each_call_once_and_in_order() {
    for count in [1, 3] {
        fixed(count).run(|| {
            exercise(&Delegate::designated(2, Counts::default()).unwrap());
            exercise(&Delegate::flat(|_| Counts::default()).unwrap());
            exercise(&Delegate::elastic(5, |_| Counts::default()).unwrap());
            exercise(&Delegate::dedicated(Counts::default()).unwrap());
        });
    }
}

#[test]
fn nothing_is_lost_or_repeated_while_servers_and_cores_change() {
    let runtime = cores(0, 4).policy(RandomPolicy::new(11)).build().unwrap();
    hold_until("cores have come and gone", || {
        runtime.run(|| {
            exercise(&Delegate::flat(|_| Counts::default()).unwrap());
            exercise(&Delegate::elastic(6, |_| Counts::default()).unwrap());
        });
        runtime.metrics().cores_released() > 20
    });
}

#[test]
fn servers_are_where_their_form_says() {
    let runtime = fixed(3);
    let on = |core| {
        Builder::new()
            .on_core(core)
            .spawn_on(&runtime.handle(), current_core)
            .unwrap()
            .join()
            .unwrap()
    };
    let flat = runtime.run(|| Delegate::flat(|_| ()).unwrap());
    hold_until("each shard has its core", || {
        flat.shards().map(|it| it.call(|()| current_core())).eq((0..3).map(on))
    });
    // The short cut runs the closure as the caller.
    let local = move || flat.shard(1).call(|()| arachne::current().id()) == arachne::current().id();
    assert!(Builder::new().on_core(1).spawn_on(&runtime.handle(), local).unwrap().join().unwrap());

    runtime.run(|| {
        let dedicated = Delegate::dedicated(()).unwrap();
        let server = dedicated.call(|()| kernel_thread());
        assert!((0..200).all(|_| arachne::spawn(kernel_thread).join().unwrap() != server));
    });
}

#[test]
fn elastic_servers_follow_utilization_up_and_down() {
    let (runtime, is_calm) = (fixed(6), AtomicBool::new(false));
    let delegate = runtime.run(|| Delegate::elastic(4, |_| ()).unwrap());
    let places = || {
        delegate
            .shards()
            .map(|shard| shard.call(|()| kernel_thread()))
            .collect::<HashSet<_>>()
            .len()
    };
    assert_eq!(delegate.servers(), 1);
    std::thread::scope(|scope| {
        for shard in delegate.shards() {
            scope.spawn(|| {
                while !is_calm.load(Relaxed) {
                    shard.call(|()| spin_for(Duration::from_millis(1)));
                }
            });
        }
        hold_until("it has spread", || delegate.servers() > 2 && places() > 2);
        is_calm.store(true, Relaxed);
    });
    hold_until("it has gathered", || {
        std::thread::sleep(Duration::from_millis(10));
        places() == 1 && delegate.servers() == 1
    });
}

#[test]
fn a_panic_reaches_its_caller_and_a_closure_cannot_block_or_re_enter() {
    // With one core every call takes the short cut, and with a dedicated server none does.
    for form in [|value| Delegate::designated(0, value), Delegate::dedicated] {
        fixed(1).run(|| {
            let log = form(Vec::new()).unwrap();
            let failure =
                |call: &dyn Fn()| message(&*catch_unwind(AssertUnwindSafe(call)).unwrap_err());
            log.call(|log| log.push(1));
            assert_eq!(failure(&|| log.call(|_| panic!("frayed"))), "frayed");
            assert_eq!(failure(&|| wait(log.call_async(|_| panic!("torn")))), "torn");
            log.send(|_| panic!("unheard"));
            assert!(failure(&|| log.call(|_| arachne::yield_now())).contains("may block"));
            assert!(failure(&|| log.call(|_| log.call(|_| ()))).contains("call_async"));
            log.call(|inside| (log.send(|log| log.push(3)), inside.push(2)));
            assert_eq!(log.call(|log| log.clone()), [1, 2, 3]);
        });
    }
}

#[test]
fn large_closures_work_and_the_last_drop_finishes_what_was_sent() {
    let (runtime, witness) = (fixed(2), Arc::new(()));
    let (finished, has_finished) = std::sync::mpsc::channel();
    let delegate = runtime.run(|| Delegate::dedicated((0u64, Arc::clone(&witness))).unwrap());
    let large = [1; 100];
    assert_eq!(delegate.call(move |_| large), large);
    (0..1000).for_each(|_| delegate.send(move |value| value.0 += large.iter().sum::<u64>()));
    delegate.send(move |value| finished.send(value.0).unwrap());
    drop(delegate);
    assert_eq!(has_finished.recv().unwrap(), 100_000);
    hold_until("the value is dropped", || Arc::strong_count(&witness) == 1);
}

#[test]
fn calls_go_on_working_through_shutdown() {
    assert!(matches!(Delegate::designated(0, ()), Err(Error::NoRuntime)));
    for round in 0..20 {
        let runtime = fixed(2);
        let counter = runtime.run(|| Delegate::designated(round, 0).unwrap());
        std::thread::scope(|scope| {
            (0..3).for_each(|_| {
                _ = scope.spawn(|| (0..500).for_each(|_| counter.call(|count| *count += 1)))
            });
            drop(runtime);
        });
        assert_eq!(counter.call(|count| *count), 1500);
    }
}

#[test]
fn idle_servers_never_wake() {
    child::isolated(&[], || {
        let runtime = cores(0, 3).build().unwrap();
        let delegates = runtime.run(|| {
            [Delegate::dedicated(()), Delegate::flat(|_| ()), Delegate::elastic(4, |_| ())]
        });
        delegates.iter().flatten().flat_map(|it| it.shards()).for_each(|shard| shard.call(|()| ()));
        hold_until("nothing runs or wakes", || {
            let before = (process::arachne_sleeps(), process::cpu_time());
            std::thread::sleep(Duration::from_millis(200));
            process::arachne_sleeps() == before.0
                && process::cpu_time() - before.1 < Duration::from_millis(100)
        });
    });
}
