//! The pool behind `spawn_blocking`.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Barrier};
use std::time::Duration;

use support::{cores, fixed, hold_until};

#[test]
fn the_pool_grows_to_its_bound_and_shrinks_when_idle() {
    let settings =
        cores(1, 1).max_blocking_threads(3).blocking_keep_alive(Duration::from_millis(20));
    let runtime = settings.build().unwrap();
    let (together, running) = (Arc::new(Barrier::new(3)), Arc::new(AtomicUsize::new(0)));
    let job = move || {
        let at_once = running.fetch_add(1, SeqCst) + 1;
        together.wait();
        running.fetch_sub(1, SeqCst);
        at_once
    };
    let most = runtime.run(|| {
        let jobs: Vec<_> = (0..30).map(|_| arachne::spawn_blocking(job.clone())).collect();
        assert!(runtime.metrics().blocking_threads() <= 3);
        jobs.into_iter().map(|job| job.join().unwrap()).max()
    });
    assert_eq!(most, Some(3));
    hold_until("the pool is empty", || runtime.metrics().blocking_threads() == 0);
    assert_eq!(runtime.spawn_blocking(|| 1).join().unwrap(), 1);
}

#[test]
fn a_job_can_spawn_be_signalled_and_panic() {
    let runtime = fixed(1);
    let job = runtime.spawn_blocking(|| {
        arachne::block();
        arachne::spawn(|| 8).join().unwrap()
    });
    job.thread().signal();
    assert_eq!(runtime.block_on(job).unwrap(), 8);
    assert!(runtime.spawn_blocking(|| panic!("in the pool")).join().is_err());
    assert_eq!(runtime.spawn_blocking(arachne::current_core).join().unwrap(), None);
}
