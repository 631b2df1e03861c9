//! What a runtime uses while it is busy, while it is idle, and after it has gone.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use arachne::Builder;
use support::child::isolated;
use support::{cores, fixed, hold_until, process};

struct Counting;

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

// SAFETY: it passes every call to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn spawns_and_signals_between_cores_do_not_allocate() {
    static RAN: AtomicUsize = AtomicUsize::new(0);
    let on = |core| Builder::new().on_core(core);
    let round = move || {
        let count =
            || [0, 1].map(|core| on(core).spawn(|| ALLOCATIONS.get()).unwrap().join().unwrap());
        let before = count();
        for _ in 0..500 {
            let (captured, me) = ([1usize; 2], arachne::current());
            on(1).spawn(|| RAN.fetch_add(1, SeqCst)).unwrap();
            let child = on(1).spawn(move || (me.signal(), captured).1).unwrap();
            arachne::block();
            child.join().unwrap();
        }
        count() == before
    };
    // Buffers grow to their working size in the first rounds.
    let runtime = fixed(2);
    let settles = on(0).spawn_on(&runtime.handle(), move || (0..20).any(|_| round()));
    assert!(settles.unwrap().join().unwrap());
}

#[test]
fn an_idle_runtime_holds_no_core_and_never_wakes() {
    isolated(&[], || {
        let runtime = cores(0, 4).build().unwrap();
        let sleeper = runtime.spawn(|| arachne::block_timeout(Duration::from_secs(3600)));
        runtime.run(|| arachne::scope(|scope| (0..1000).for_each(|_| drop(scope.spawn(|| ())))));
        hold_until("nothing wakes for 300 ms", || {
            let before = process::arachne_sleeps();
            std::thread::sleep(Duration::from_millis(300));
            process::arachne_sleeps() == before
        });
        assert_eq!(runtime.metrics().cores(), 0);
        sleeper.thread().signal();
        sleeper.join().unwrap();
    });
}

#[test]
fn many_workers_under_a_trickle_sleep_instead_of_spinning() {
    let runtime = fixed(16);
    for _ in 0..200 {
        runtime.spawn(|| ()).join().unwrap();
        std::thread::sleep(Duration::from_millis(1));
    }
    let sleeps = || runtime.metrics().workers().iter().map(|worker| worker.sleeps).sum::<u64>();
    assert!((100..=300).contains(&sleeps()), "about one for each request, not {}", sleeps());
}

#[test]
fn runtimes_leave_no_threads_descriptors_or_mappings() {
    isolated(&[], || {
        let cycle = || {
            let runtime = cores(0, 3).build().unwrap();
            runtime.spawn_task(std::future::pending::<()>());
            runtime.run(|| {
                Builder::new()
                    .class(arachne::Class::EXCLUSIVE)
                    .spawn(|| ())
                    .unwrap()
                    .join()
                    .unwrap();
                arachne::spawn_blocking(|| ()).join().unwrap();
            });
        };
        cycle();
        hold_until("the threads are gone", || process::arachne_threads().is_empty());
        let (descriptors, mapped) = (process::descriptors(), process::memory("VmSize"));
        (0..100).for_each(|_| cycle());
        hold_until("the threads are gone", || process::arachne_threads().is_empty());
        assert_eq!(process::descriptors(), descriptors);
        // One leaked slab for each runtime would be 3 GiB. The allocator may add a few arenas.
        assert!(process::memory("VmSize") < mapped + (1 << 30));
    });
}
