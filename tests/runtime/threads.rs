//! Spawning, joining, signalling and sleeping.

use std::cell::Cell;
use std::collections::HashSet;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, mpsc};
use std::time::{Duration, Instant};

use arachne::Builder;
use support::{fixed, hold_until, serial};

#[test]
fn closures_and_results_of_any_size_and_alignment_arrive_whole() {
    #[derive(Clone, Copy, Debug, PartialEq)]
    #[repr(align(256))]
    struct Aligned(u8);

    fn round_trip<T: Copy + PartialEq + std::fmt::Debug + Send + 'static>(value: T) {
        for core in 0..2 {
            let thread = Builder::new().on_core(core).spawn(move || value).unwrap();
            assert_eq!(thread.join().unwrap(), value);
        }
    }
    fixed(2).run(|| {
        round_trip(());
        round_trip([7u8; 40]);
        round_trip([9u8; 41]);
        round_trip([u128::MAX; 500]);
        round_trip(Aligned(3));
    });
}

#[test]
fn one_core_runs_threads_and_tasks_in_the_order_they_became_runnable() {
    let order = Arc::new(Mutex::new(Vec::new()));
    serial().run(|| {
        let log = |entry| {
            let order = Arc::clone(&order);
            move || order.lock().unwrap().push(entry)
        };
        let (first, again, second) = (log(1), log(5), log(2));
        arachne::spawn(move || {
            first();
            arachne::yield_now();
            again();
        });
        arachne::task::spawn(async move { second() });
        Builder::new().on_core(0).spawn(log(3)).unwrap();
        arachne::yield_now();
        log(4)();
        arachne::yield_now();
    });
    assert_eq!(*order.lock().unwrap(), [1, 2, 3, 4, 5]);
}

#[test]
fn a_detached_result_is_dropped_whichever_ends_first() {
    let token = Arc::new(());
    fixed(1).run(|| {
        let (early, late) = (Arc::clone(&token), Arc::clone(&token));
        drop(arachne::spawn(move || early));
        let finished = arachne::spawn(move || late);
        arachne::yield_now();
        assert!(finished.is_finished());
        assert_eq!(Arc::strong_count(&token), 2);
        drop(finished);
        assert_eq!(Arc::strong_count(&token), 1);
    });
}

#[test]
fn signals_leave_one_token_that_other_waits_do_not_take() {
    let check = || {
        (0..3).for_each(|_| arachne::current().signal());
        arachne::sleep(Duration::from_millis(1));
        arachne::spawn(|| ()).join().unwrap();
        arachne::wait(arachne::task::yield_now());
        arachne::block();
        let start = Instant::now();
        arachne::block_timeout(Duration::from_millis(20));
        assert!(start.elapsed() >= Duration::from_millis(20));
    };
    let runtime = fixed(1);
    runtime.run(check);
    runtime.handle().enter(check);
}

/// Takes every other turn, and signals `peer` for the rest.
fn rally(turn: &AtomicUsize, parity: usize, peer: &arachne::Thread) {
    for expected in (parity..2000).step_by(2) {
        while turn.load(SeqCst) != expected {
            arachne::block();
        }
        turn.store(expected + 1, SeqCst);
        peer.signal();
    }
}

#[test]
fn signals_pass_between_cores_runtimes_and_os_threads() {
    let (near, far) = (fixed(2), fixed(1));
    let play_against = |handle: arachne::Handle, core| {
        let (turn, me) = (Arc::new(AtomicUsize::new(0)), arachne::current());
        let theirs = Arc::clone(&turn);
        let peer =
            Builder::new().on_core(core).spawn_on(&handle, move || rally(&theirs, 1, &me)).unwrap();
        rally(&turn, 0, &peer.thread());
        peer.join().unwrap();
        assert_eq!(turn.load(SeqCst), 2000);
    };
    near.run(|| (0..2).for_each(|core| play_against(near.handle(), core)));
    near.run(|| play_against(far.handle(), 0));
    play_against(near.handle(), 1);
}

#[test]
fn a_handle_to_an_ended_thread_disturbs_no_later_one() {
    fixed(1).run(|| {
        let mut ids = HashSet::new();
        let first = arachne::spawn(|| ());
        let stale = first.thread();
        first.join().unwrap();
        let blocked = arachne::spawn(arachne::block);
        for _ in 0..100 {
            stale.signal();
            let id = arachne::spawn(|| arachne::current().id()).join().unwrap();
            assert!(id != stale.id() && ids.insert(id));
        }
        assert!(!blocked.is_finished());
        blocked.thread().signal();
        blocked.join().unwrap();
    });
}

#[test]
fn sleeps_are_never_early_and_extreme_timeouts_work() {
    let check = || {
        for micros in [0, 1, 10, 63, 100, 1000, 4100] {
            let (start, duration) = (Instant::now(), Duration::from_micros(micros));
            arachne::sleep(duration);
            assert!(start.elapsed() >= duration);
        }
        let me = arachne::current();
        let signaller = std::thread::spawn(move || me.signal());
        arachne::block_timeout(Duration::MAX);
        signaller.join().unwrap();
    };
    fixed(1).run(check);
    check();
}

#[test]
fn names_reach_the_thread_and_its_handle_and_no_later_thread() {
    fixed(1).run(|| {
        let name = || arachne::current().name().map(str::to_owned);
        let named = Builder::new().name("weaver").spawn(name).unwrap();
        assert_eq!(named.thread().name(), Some("weaver"));
        assert_eq!(named.join().unwrap().as_deref(), Some("weaver"));
        assert_eq!(arachne::spawn(name).join().unwrap(), None);
    });
}

#[test]
fn locals_belong_to_one_thread_or_task_and_are_dropped_before_the_join() {
    static DROPS: AtomicUsize = AtomicUsize::new(0);
    struct Tracked(Cell<usize>);
    impl Drop for Tracked {
        fn drop(&mut self) {
            DROPS.fetch_add(self.0.get(), SeqCst);
        }
    }
    arachne::local!(static VALUE: Tracked = Tracked(Cell::new(0)));

    let thread = |number| {
        move || {
            VALUE.with(|value| {
                value.0.set(number);
                arachne::yield_now();
                assert_eq!(value.0.get(), number);
            });
        }
    };
    fixed(1).run(|| {
        let threads = [1, 10].map(|number| arachne::spawn(thread(number)));
        let task = arachne::task::spawn(async {
            VALUE.with(|value| value.0.set(100));
            arachne::task::yield_now().await;
            VALUE.with(|value| value.0.get())
        });
        assert_eq!(arachne::wait(task).unwrap(), 100);
        threads.into_iter().for_each(|thread| thread.join().unwrap());
    });
    std::thread::spawn(thread(1000)).join().unwrap();
    assert_eq!(DROPS.load(SeqCst), 1111);
}

#[test]
fn try_spawn_returns_the_closure_from_a_full_core_and_ignores_blocked_threads() {
    let runtime = support::serial();
    runtime.run(|| {
        let blocked: Vec<_> = (0..1000).map(|_| arachne::spawn(arachne::block)).collect();
        arachne::yield_now();
        let refused =
            (0..1000).find_map(|number| arachne::try_spawn(move || number).err()).unwrap();
        assert_eq!(refused.into_inner()(), 256);
        arachne::yield_now();
        assert!(arachne::try_spawn(|| ()).is_ok());
        blocked.iter().for_each(|thread| thread.thread().signal());
        blocked.into_iter().for_each(|thread| thread.join().unwrap());
    });

    let (release, held) = mpsc::channel::<()>();
    runtime.spawn(move || held.recv());
    let accepted: Vec<_> =
        (0..1000).map_while(|_| runtime.handle().try_spawn(|| ()).ok()).collect();
    assert!((250..=257).contains(&accepted.len()), "{}", accepted.len());
    drop(release);
    accepted.into_iter().for_each(|thread| thread.join().unwrap());
}

#[test]
fn every_worker_spawns_past_its_capacity_at_once() {
    let (ran, arrived) = (Arc::new(AtomicUsize::new(0)), AtomicUsize::new(0));
    // A spare would empty the lanes that this is to fill.
    let runtime = support::cores(4, 4).takeover_after(None).build().unwrap();
    runtime.run(|| {
        arachne::scope(|scope| {
            for core in 0..4 {
                let (ran, arrived) = (&ran, &arrived);
                let flood = move || {
                    arrived.fetch_add(1, SeqCst);
                    hold_until("all have started", || arrived.load(SeqCst) >= 4);
                    for _ in 0..10_000 {
                        let (ran, next) = (Arc::clone(ran), Builder::new().on_core((core + 1) % 4));
                        next.spawn(move || ran.fetch_add(1, SeqCst)).unwrap();
                    }
                    arrived.fetch_add(1, SeqCst);
                    hold_until("all have spawned", || arrived.load(SeqCst) == 8);
                };
                Builder::new().on_core(core).spawn_scoped(scope, flood).unwrap();
            }
        });
    });
    hold_until("all have run", || ran.load(SeqCst) == 40_000);
    assert!(runtime.metrics().workers().iter().all(|worker| worker.overflows > 0));
}

#[test]
fn a_flood_of_signals_to_a_stuck_worker_wakes_its_target() {
    let runtime = fixed(2);
    let on = |core| Builder::new().on_core(core);
    let flooded = Arc::new(AtomicBool::new(false));
    let flood = move || {
        let target = on(1).spawn(arachne::block).unwrap();
        on(1).spawn(|| ()).unwrap().join().unwrap();
        let is_over = Arc::clone(&flooded);
        on(1).spawn(move || hold_until("the flood is over", || is_over.load(SeqCst))).unwrap();
        (0..100_000).for_each(|_| target.thread().signal());
        flooded.store(true, SeqCst);
        target.join().is_ok()
    };
    assert!(on(0).spawn_on(&runtime.handle(), flood).unwrap().join().unwrap());
}

#[test]
fn metrics_count_what_ran() {
    let runtime = fixed(2);
    runtime.run(|| (0..100).for_each(|_| arachne::spawn(|| ()).join().unwrap()));
    hold_until("the last exit is counted", || runtime.metrics().finished() == 101);
    let metrics = runtime.metrics();
    assert_eq!((metrics.spawned(), metrics.cores(), metrics.cores_gained()), (101, 2, 2));
    assert_eq!(metrics.workers().iter().map(|worker| worker.spawned).sum::<u64>(), 100);
    assert!(metrics.workers().iter().any(|worker| worker.busy_time > Duration::ZERO));
    assert!(metrics.workers().iter().all(|worker| worker.core_time > Duration::ZERO));
}
