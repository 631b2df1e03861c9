//! Models of shutdown, which seizes and abandons contexts while their wakers and joiners are
//! active.

use super::*;

#[test]
fn seize_against_wake_yields_one_runnable() {
    loom::model(|| {
        let (runnable, joiner) = new_thread(7);
        let id = runnable.id();
        let run_if_woken = |woken: Option<Woken>| {
            woken
                .inspect(|woken| assert_eq!(woken.worker_id, WORKER))
                .map(|woken| run(woken.runnable))
        };
        let last_write = Arc::new(AtomicBool::new(false));
        let seen = Arc::clone(&last_write);
        let seizer = thread::spawn(move || {
            let seized = pool::seize(id.context, |worker_id, _| worker_id == WORKER);
            assert!(seized.is_none() || seen.load(Relaxed));
            run_if_woken(seized).is_some()
        });
        let waker = thread::spawn(move || run_if_woken(id.wake(WakeReasons::SIGNAL)).is_some());
        last_write.store(true, Relaxed);
        let refused = runnable.park(WakeReasons::SIGNAL, WORKER).map(run).is_some();
        let runs = [refused, seizer.join().unwrap(), waker.join().unwrap()];
        assert_eq!(runs.into_iter().filter(|&ran| ran).count(), 1);
        assert!(matches!(joiner.release(), (Some(Ok(7)), Some(_))));
    });
}

/// Cancels a thread as if it had started. Returns whether that freed its context.
fn abandon(thread: Runnable) -> bool {
    let flags = thread.flags() | SchedFlags::STARTED | SchedFlags::LIGHT;
    // SAFETY: C3; the new `Runnable` replaces `thread`. Its `STARTED` flag is untrue, but
    // abandoning a light thread does not read its payload.
    let started = unsafe { Runnable::new(thread.context(), flags) };
    let Ended { joiner, vacant } = started.cancel();
    joiner.into_iter().for_each(Waker::wake);
    vacant.is_some()
}

#[test]
fn the_joiner_of_an_abandoned_thread_is_ready_or_its_latest_waker_is_woken() {
    loom::model(|| {
        let (runnable, mut joiner) = new_thread(());
        let worker = thread::spawn(move || abandon(runnable));
        let wakers = [(); 2].map(|()| Arc::new(Count::default()));
        let is_ready = (wakers.iter())
            .any(|waker| joiner.poll_finished(&Waker::from(Arc::clone(waker))).is_ready());
        let released = if is_ready { Ok(joiner.release()) } else { Err(joiner) };
        assert!(!worker.join().unwrap());
        assert_eq!(wakers[1].0.load(SeqCst), usize::from(!is_ready));
        let released = released.unwrap_or_else(Joiner::release);
        assert!(matches!(released, (Some(Err(Failure::Cancelled)), None)));
        assert!(wakers.iter().all(|waker| Arc::strong_count(waker) == 1));
    });
}

#[test]
fn detach_against_abandon_never_frees_the_context() {
    loom::model(|| {
        let (runnable, mut joiner) = new_thread(());
        let waker = Arc::new(Count::default());
        assert!(joiner.poll_finished(&Waker::from(Arc::clone(&waker))).is_pending());
        let worker = thread::spawn(move || abandon(runnable));
        assert!(matches!(joiner.release(), (None | Some(Err(Failure::Cancelled)), None)));
        assert!(!worker.join().unwrap());
        assert_eq!(Arc::strong_count(&waker), 1);
    });
}
