//! Models of stale signal routes. A route stays in the context after the thread that set it has
//! ended, and a waker has only 16 bits of the generation with which to tell.

use super::*;

const NEXT_WORKER: WorkerId = WorkerId(5);

fn bound_thread(vacant: Vacant) -> Runnable {
    let flags = SchedFlags::of(Class::NORMAL) | SchedFlags::BOUND;
    let (runnable, joiner) = vacant.thread(flags, ThreadOptions::default(), || ());
    assert!(joiner.release().1.is_none());
    runnable
}

fn route(id: ContextId) -> Option<WorkerId> {
    id.route().map(|route| route.worker_id)
}

fn end(thread: Runnable) -> Vacant {
    run(thread).vacant.expect("nobody else had a claim")
}

/// Parks and wakes `thread`, which sets its route to [`WORKER`].
fn with_route(thread: Runnable) -> Runnable {
    let id = thread.id();
    assert!(thread.park(WakeReasons::NOTIFY, WORKER).is_none());
    assert_eq!(route(id), Some(WORKER));
    id.wake(WakeReasons::NOTIFY).expect("it was parked").runnable
}

/// Wakes `word` as a `Waker` on another worker does. Asserts that any route leads to `worker_id`.
fn notify(word: *const (), worker_id: WorkerId) -> Option<Woken> {
    // SAFETY: C1; every caller's word is from `to_word`.
    unsafe {
        let Some((id, route)) = ContextId::route_of_word(word) else {
            return ContextId::wake_word(word, WakeReasons::NOTIFY);
        };
        assert!(route.is_bound && route.worker_id == worker_id);
        id.wake(WakeReasons::NOTIFY)
    }
}

#[test]
fn a_task_that_moves_is_woken_whichever_route_its_waker_reads() {
    loom::model(|| {
        let (task, _joiner) = vacant().task(SchedFlags::of(Class::NORMAL), future::pending::<()>());
        let id = task.id();
        assert!(task.park(WakeReasons::WAKE, WORKER).is_none());
        let task = id.wake(WakeReasons::WAKE).expect("it was parked").runnable;
        let waking = thread::spawn(move || {
            // SAFETY: C1; the word is from `to_word`.
            let (routed, route) = unsafe { ContextId::route_of_word(id.to_word()) }.unwrap();
            assert!(!route.is_bound && [WORKER, NEXT_WORKER].contains(&route.worker_id));
            routed.wake(WakeReasons::WAKE).map(|woken| woken.worker_id)
        });
        let has_parked = task.park(WakeReasons::WAKE, NEXT_WORKER).is_none();
        assert_eq!(waking.join().unwrap(), has_parked.then_some(NEXT_WORKER));
    });
}

#[test]
fn a_stale_waker_does_not_follow_the_next_generations_route() {
    loom::model(|| {
        let first = with_route(bound_thread(vacant()));
        let stale = first.id();
        let waker = thread::spawn(move || {
            assert_ne!(route(stale), Some(NEXT_WORKER));
            notify(stale.to_word(), WORKER)
        });
        let second = bound_thread(end(first));
        let id = second.id();
        assert_eq!(route(id), None);
        assert!(second.park(WakeReasons::NOTIFY, NEXT_WORKER).is_none());
        assert!(waker.join().unwrap().is_none());
        assert_eq!(route(id), Some(NEXT_WORKER));
    });
}

#[test]
fn a_wake_up_is_not_lost_down_a_route_that_is_65536_generations_old() {
    loom::model(|| {
        let aged = end(with_route(bound_thread(vacant())));
        aged.next_id().context.state.skip_to(u16::MAX.into());
        let same_low_bits = bound_thread(end(bound_thread(aged)));
        let word = same_low_bits.id().to_word();
        let waker = thread::spawn(move || notify(word, NEXT_WORKER));
        let refused = same_low_bits.park(WakeReasons::NOTIFY, NEXT_WORKER);
        assert_ne!(refused.is_some(), waker.join().unwrap().is_some());
    });
}
