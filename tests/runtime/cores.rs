//! Gaining and losing cores, and what moves when that happens.

use std::collections::HashSet;
use std::rc::Rc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use arachne::{Builder, Class, Error, Runtime, task};
use support::process::{allowed_cpus, kernel_thread};
use support::{cores, fixed, hold_until, spin_for};

#[test]
fn a_burst_spreads_to_every_core_and_calm_returns_them() {
    for min in [0, 1] {
        // A spare could run the last thread before its core has come.
        let runtime = cores(min, 4).takeover_after(None).build().unwrap();
        let running = AtomicUsize::new(0);
        assert_eq!(runtime.metrics().cores(), min);
        runtime.run(|| {
            arachne::scope(|scope| {
                for _ in 0..4 {
                    scope.spawn(|| {
                        running.fetch_add(1, SeqCst);
                        while running.load(SeqCst) < 4 {}
                    });
                }
            });
        });
        assert!(runtime.metrics().cores_gained() >= 4);
        hold_until("the cores are back", || runtime.metrics().cores() == min);
    }
}

#[test]
fn work_behind_a_stuck_thread_is_stolen_from_queue_lane_inbox_and_timer() {
    let runtime = cores(2, 2).takeover_after(None).build().unwrap();
    let done = Arc::new(AtomicUsize::new(0));
    let count = || {
        let done = Arc::clone(&done);
        move || _ = done.fetch_add(1, SeqCst)
    };
    // SAFETY: the thread holds only a `Send` closure, and uses no thread-local.
    let (movable, after_sleep) = (unsafe { Builder::new().light().movable() }, count());
    runtime.run(|| {
        movable.spawn(move || (arachne::sleep(Duration::from_millis(5)), after_sleep())).unwrap();
        arachne::yield_now();
        (0..100).for_each(|_| drop(arachne::spawn(count())));
        let others = (0..100).map(|_| count());
        others.for_each(|count| drop(task::spawn(async move { count() })));
        std::thread::scope(|scope| {
            scope.spawn(|| (0..100).for_each(|_| drop(runtime.spawn(count()))));
        });
        let from_other_worker: Vec<_> = (0..100).map(|_| count()).collect();
        arachne::spawn(|| {
            from_other_worker.into_iter().for_each(|count| drop(arachne::spawn(count)))
        });
        hold_until("all have run", || done.load(SeqCst) == 401);
    });
}

#[test]
fn work_sent_to_a_named_core_is_never_stolen() {
    let runtime = fixed(2);
    let on_first = || Builder::new().on_core(0);
    let hog = move || {
        let own = arachne::current_core();
        let waiting: Vec<_> =
            (0..50).map(|_| on_first().spawn(arachne::current_core).unwrap()).collect();
        spin_for(Duration::from_millis(20));
        waiting.into_iter().all(|thread| thread.join().unwrap() == own)
    };
    assert!(on_first().spawn_on(&runtime.handle(), hog).unwrap().join().unwrap());
    assert!(runtime.metrics().workers().iter().all(|worker| worker.stolen == 0));
}

/// Starts an exclusive thread that ends when the sender is dropped.
fn occupy(runtime: &Runtime) -> Result<(mpsc::Sender<()>, arachne::JoinHandle<()>), Error> {
    let (release, released) = mpsc::channel();
    let exclusive = Builder::new().class(Class::EXCLUSIVE);
    Ok((release, exclusive.spawn_on(&runtime.handle(), move || _ = released.recv())?))
}

#[test]
fn a_started_thread_keeps_its_kernel_thread_when_its_core_is_taken() {
    thread_local!(static SHARED: Rc<u8> = Rc::new(1));
    let runtime = fixed(1);
    runtime.run(|| {
        let (held, before) = (SHARED.with(Rc::clone), kernel_thread());
        let (release, tenant) = occupy(&runtime).unwrap();
        arachne::sleep(Duration::from_millis(1));
        assert_eq!((arachne::current_core(), kernel_thread()), (None, before));
        assert!(SHARED.with(|shared| Rc::ptr_eq(shared, &held)));
        drop(release);
        tenant.join().unwrap();
        assert!(arachne::current_core().is_some());
    });
}

#[test]
fn tasks_and_movable_threads_leave_a_worker_that_loses_its_core() {
    let (runtime, stop) = (fixed(2), Arc::new(AtomicBool::new(false)));
    let places = Arc::new([(); 8].map(|()| AtomicUsize::new(0)));
    let note = |slot: usize| {
        let (places, stop) = (Arc::clone(&places), Arc::clone(&stop));
        move || {
            places[slot].store(arachne::current_core().map_or(0, |core| core.number() + 1), SeqCst);
            !stop.load(SeqCst)
        }
    };
    for slot in 0..4 {
        let (in_thread, in_task) = (note(slot), note(slot + 4));
        // SAFETY: the thread holds only a `Send` closure, and uses no thread-local itself.
        let movable = unsafe { Builder::new().light().movable() };
        let yielder = move || std::iter::from_fn(|| in_thread().then(arachne::yield_now)).count();
        movable.spawn_on(&runtime.handle(), yielder).unwrap();
        runtime.spawn_task(async move {
            while in_task() {
                task::yield_now().await;
            }
        });
    }
    let seen = || places.iter().map(|place| place.load(SeqCst)).collect::<HashSet<_>>();
    hold_until("both cores are in use", || seen().len() == 2 && !seen().contains(&0));
    let _tenant = occupy(&runtime).unwrap();
    hold_until("all are on the open core", || seen().len() == 1 && !seen().contains(&0));
    stop.store(true, SeqCst);
}

#[test]
fn n_cores_seat_n_exclusive_threads_and_normal_threads_still_run() {
    let runtime = cores(0, 3).build().unwrap();
    let mut tenants: Vec<_> = (0..3).map(|_| occupy(&runtime).unwrap()).collect();
    assert_eq!(runtime.metrics().cores(), 3);
    let refusal = occupy(&runtime).unwrap_err();
    assert!(matches!(refusal, Error::NoCoreAvailable(Class::EXCLUSIVE)), "{refusal}");
    assert_eq!(runtime.run(|| arachne::spawn(arachne::current_core).join().unwrap()), None);
    let named = Builder::new().on_core(0).spawn_on(&runtime.handle(), || ());
    assert!(matches!(named, Err(Error::CoreNotOpen(0))));

    let (release, tenant) = tenants.pop().unwrap();
    drop(release);
    tenant.join().unwrap();
    assert!(occupy(&runtime).is_ok());
    drop(tenants);
    hold_until("the cores are back", || runtime.metrics().cores() == 0);
    assert_eq!(runtime.metrics().workers().len(), 6);
}

#[test]
fn the_children_of_an_exclusive_thread_run_elsewhere() {
    for max in [1, 2] {
        let runtime = cores(0, max).build().unwrap();
        let parent = || {
            let children: Vec<_> = (0..100).map(|_| arachne::spawn(kernel_thread)).collect();
            let task = arachne::wait(task::spawn(async { kernel_thread() })).unwrap();
            let threads = children.into_iter().map(|child| child.join().unwrap());
            threads.chain([task]).all(|place| place != kernel_thread())
        };
        let exclusive = Builder::new().class(Class::EXCLUSIVE).spawn_on(&runtime.handle(), parent);
        assert!(exclusive.unwrap().join().unwrap());
    }
}

#[test]
fn connections_opened_at_idle_use_every_core_once_they_are_busy() {
    // Workers are told apart by their kernel threads, so there must be no spare.
    let settings = support::light(cores(0, 4)).takeover_after(None);
    let (runtime, busy) = (settings.build().unwrap(), AtomicBool::new(true));
    let workers = runtime.run(|| {
        arachne::scope(|scope| {
            let serve = || {
                arachne::block();
                while busy.load(SeqCst) {
                    spin_for(Duration::from_micros(20));
                    arachne::yield_now();
                }
                kernel_thread()
            };
            let accept = |_| (scope.spawn(serve), arachne::sleep(Duration::from_millis(2))).0;
            let connections: Vec<_> = (0..24).map(accept).collect();
            connections.iter().for_each(|connection| connection.thread().signal());
            while runtime.metrics().cores() < 4 {
                arachne::sleep(Duration::from_millis(1));
            }
            busy.store(false, SeqCst);
            connections.into_iter().map(|c| c.join().unwrap()).collect::<HashSet<_>>()
        })
    });
    assert_eq!(workers.len(), 4);
}

#[test]
fn a_pinned_worker_is_on_its_core_and_its_helpers_are_not() {
    let (all, runtime) = (allowed_cpus(), Runtime::builder().pin(true).build().unwrap());
    runtime.run(|| {
        for _ in 0..2 {
            let (release, tenant) = occupy(&runtime).unwrap();
            drop(release);
            tenant.join().unwrap();
            // The core can change between the two readings, but not for ever.
            hold_until("the worker is on the core that it is told it has", || {
                arachne::current_core().is_some_and(|core| allowed_cpus() == [core.number()])
            });
        }
        assert_eq!(arachne::spawn_blocking(allowed_cpus).join().unwrap(), all);
        let helper = arachne::spawn_os_thread(std::thread::Builder::new(), allowed_cpus);
        assert_eq!(helper.unwrap().join().unwrap(), all);
        assert_eq!(Runtime::new().unwrap().run(allowed_cpus), all);
    });
    assert_eq!(Runtime::new().unwrap().run(allowed_cpus), all);
}

#[test]
fn the_affinity_mask_caps_the_cores() {
    support::process::confine_to(&allowed_cpus()[..1]);
    assert_eq!(Runtime::builder().max_cores(8).build().unwrap().metrics().workers().len(), 1);
    assert!(Runtime::builder().min_cores(2).build().is_err());
}

#[test]
fn a_worker_that_other_threads_preempt_still_calls_for_a_core() {
    use std::io::{Read, Write};
    support::child::isolated(&[], || {
        // Everything shares one CPU with the clients, which never sleep.
        support::process::confine_to(&support::process::allowed_cpus()[..1]);
        let runtime = cores(0, 2).build().unwrap();
        let mut clients: Vec<_> = (0..32)
            .map(|_| {
                let (client, mut server) = arachne::net::UnixStream::pair().unwrap();
                runtime.spawn(move || {
                    while server.read(&mut [0]).unwrap_or(0) > 0 {
                        support::spin_for(Duration::from_micros(50));
                    }
                });
                client
            })
            .collect();
        let start = std::time::Instant::now();
        while runtime.metrics().cores() < 2 {
            assert!(start.elapsed() < support::PATIENCE);
            clients.iter_mut().for_each(|client| client.write_all(&[0]).unwrap());
            support::spin_for(Duration::from_millis(4));
        }
    });
}
