//! loom models of waking, joining and reuse, and the fixtures that other models share.

mod kernel;
mod routes;
mod shutdown;

use std::future;
use std::sync::Arc;
use std::task::{Poll, Wake, Waker};

use arachne_policy::Class;
use loom::sync::atomic::Ordering::{Relaxed, SeqCst};
use loom::sync::atomic::{AtomicBool, AtomicUsize};
use loom::thread;

use super::*;

const WORKER: WorkerId = WorkerId(3);

pub(crate) fn vacant() -> Vacant {
    // SAFETY: C2; the context is new.
    unsafe { Vacant::new(Box::leak(Box::new(Context::new()))) }
}

pub(crate) fn new_thread<T: Send + 'static>(value: T) -> (Runnable, Joiner<T>) {
    vacant().thread(SchedFlags::of(Class::NORMAL), ThreadOptions::default(), move || value)
}

pub(crate) fn run(thread: Runnable) -> Ended {
    thread.into_unstarted().ok().expect("an unstarted thread").run_on_kernel_thread()
}

/// Runs `body` with a current context that sleeps on the modelled futex. All the threads of a model
/// share one `running`, so `body` must get its context before its first atomic operation, at which
/// loom may switch threads.
pub(crate) fn as_kernel_thread<R>(body: impl FnOnce() -> R) -> R {
    current::set(Some(Tagged::new(vacant().kernel_thread(), SchedFlags::KERNEL.0)));
    let result = body();
    current::set(None);
    result
}

/// Checks `model` with a limit on preemptions, for one that has too many interleavings to try all.
pub(crate) fn bounded(preemptions: usize, model: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(preemptions);
    builder.check(model);
}

/// Counts wake-ups as a `Waker`, or drops through [`CountsDrop`].
#[derive(Default)]
pub(crate) struct Count(pub(crate) AtomicUsize);

impl Wake for Count {
    fn wake(self: Arc<Self>) {
        self.0.fetch_add(1, Relaxed);
    }
}

struct CountsDrop(Arc<Count>);

impl Drop for CountsDrop {
    fn drop(&mut self) {
        self.0.0.fetch_add(1, SeqCst);
    }
}

#[test]
fn signal_against_block_wakes_once_and_publishes() {
    loom::model(|| {
        let (runnable, _joiner) = new_thread(());
        let (id, written) = (runnable.id(), Arc::new(AtomicBool::new(false)));
        let writer = Arc::clone(&written);
        let signaller = thread::spawn(move || {
            writer.store(true, Relaxed);
            id.wake(WakeReasons::SIGNAL)
        });
        let refused = runnable.park(WakeReasons::SIGNAL, WORKER);
        if refused.is_some() {
            assert_eq!(id.context.state.take(WakeReasons::SIGNAL), WakeReasons::SIGNAL);
            assert!(written.load(Relaxed));
        }
        let woken = signaller.join().unwrap();
        assert_ne!(refused.is_some(), woken.is_some());
        assert!(woken.is_none_or(|woken| woken.worker_id == WORKER));
        assert_eq!(id.context.state.take(WakeReasons::SIGNAL), WakeReasons::NONE);
    });
}

#[test]
fn one_kind_of_wait_swallows_no_other_reason() {
    loom::model(|| {
        let (runnable, _joiner) = new_thread(());
        let id = runnable.id();
        let others =
            thread::spawn(move || id.wake(WakeReasons::SIGNAL).or(id.wake(WakeReasons::WAKE)));
        let notifier = thread::spawn(move || id.wake(WakeReasons::NOTIFY));
        let refused = runnable.park(WakeReasons::NOTIFY, WORKER);
        assert!(others.join().unwrap().is_none());
        assert_ne!(refused.is_some(), notifier.join().unwrap().is_some());
        let both = WakeReasons::SIGNAL | WakeReasons::WAKE;
        assert_eq!(id.context.state.take(both), both);
    });
}

/// Polls as a worker does, until the task ends or parks.
fn drive(mut task: Runnable) -> Option<Ended> {
    loop {
        match task.poll(Waker::noop()) {
            Ok(ended) => return Some(ended),
            Err(pending) => task = pending.park(WakeReasons::WAKE, WORKER)?,
        }
    }
}

#[test]
fn several_cores_wake_a_task_while_it_blocks_again() {
    bounded(2, || {
        let events = Arc::new([AtomicBool::new(false), AtomicBool::new(false)]);
        let seen = Arc::clone(&events);
        let all_seen =
            future::poll_fn(move |_| match seen.iter().all(|event| event.load(Relaxed)) {
                true => Poll::Ready(()),
                false => Poll::Pending,
            });
        let (task, joiner) = vacant().task(SchedFlags::of(Class::NORMAL), all_seen);
        let id = task.id();
        let wakers = [0, 1].map(|which| {
            let events = Arc::clone(&events);
            thread::spawn(move || {
                events[which].store(true, Relaxed);
                id.wake(WakeReasons::WAKE).and_then(|woken| drive(woken.runnable)).is_some()
            })
        });
        let mut endings = usize::from(drive(task).is_some());
        endings +=
            wakers.into_iter().map(|waker| usize::from(waker.join().unwrap())).sum::<usize>();
        assert_eq!(endings, 1);
        assert!(joiner.is_finished());
    });
}

#[test]
fn abort_against_park_cancels_once() {
    loom::model(|| {
        let (task, joiner) = vacant().task(SchedFlags::of(Class::NORMAL), future::pending::<()>());
        let id = task.id();
        let aborter = thread::spawn(move || id.abort().and_then(|woken| drive(woken.runnable)));
        assert_ne!(drive(task).is_some(), aborter.join().unwrap().is_some());
        assert!(matches!(joiner.release(), (Some(Err(Failure::Cancelled)), Some(_))));
    });
}

#[test]
fn cancel_against_a_wait_is_seen_or_wakes_once() {
    for reason in [WakeReasons::NOTIFY, WakeReasons::SIGNAL] {
        loom::model(move || {
            let (runnable, _joiner) = new_thread(());
            let id = runnable.id();
            let canceller = thread::spawn(move || id.cancel().is_some());
            let success = thread::spawn(move || id.wake(reason).is_some());
            let has_parked = !id.is_cancelled() && runnable.park(reason, WORKER).is_none();
            let wakes = [canceller, success].map(|it| usize::from(it.join().unwrap()));
            assert_eq!(wakes[0] + wakes[1], usize::from(has_parked));
            assert!(id.is_cancelled());
        });
    }
}

#[test]
fn a_wait_that_consumes_a_cancellations_wake_up_sees_the_cancellation() {
    loom::model(|| {
        let waiter = as_kernel_thread(current::get);
        let id = waiter.id();
        let canceller = thread::spawn(move || assert!(id.cancel().is_none()));
        // As a wait does: it takes the reason, checks, and pauses.
        while (waiter.take(WakeReasons::NOTIFY), !waiter.is_cancelled()).1 {
            waiter.pause(WakeReasons::NOTIFY);
        }
        canceller.join().unwrap();
    });
}

#[test]
fn a_joiner_is_ready_or_its_latest_waker_is_woken() {
    loom::model(|| {
        let (runnable, mut joiner) = new_thread(7);
        let worker = thread::spawn(move || {
            let Ended { joiner, vacant } = run(runnable);
            joiner.into_iter().for_each(Waker::wake);
            vacant.is_some()
        });
        let latest = Arc::new(Count::default());
        let is_ready = joiner.poll_finished(Waker::noop()).is_ready()
            || joiner.poll_finished(&Waker::from(Arc::clone(&latest))).is_ready();
        let released = if is_ready { Ok(joiner.release()) } else { Err(joiner) };
        let worker_freed = worker.join().unwrap();
        assert_eq!(latest.0.load(SeqCst), usize::from(!is_ready));
        let (outcome, vacant) = released.unwrap_or_else(Joiner::release);
        assert!(matches!(outcome, Some(Ok(7))));
        assert_ne!(worker_freed, vacant.is_some());
        assert_eq!(Arc::strong_count(&latest), 1);
    });
}

#[test]
fn detach_against_exit_drops_the_result_and_frees_the_context_once() {
    for has_waker in [false, true] {
        loom::model(move || {
            let (drops, waker) = (Arc::new(Count::default()), Arc::new(Count::default()));
            let (runnable, mut joiner) = new_thread(CountsDrop(Arc::clone(&drops)));
            if has_waker {
                assert!(joiner.poll_finished(&Waker::from(Arc::clone(&waker))).is_pending());
            }
            let worker = thread::spawn(move || run(runnable).vacant.is_some());
            let (outcome, vacant) = joiner.release();
            drop(outcome);
            assert_ne!(worker.join().unwrap(), vacant.is_some());
            assert_eq!(drops.0.load(SeqCst), 1);
            assert_eq!(Arc::strong_count(&waker), 1);
        });
    }
}

#[test]
fn a_stale_signal_does_not_reach_the_next_generation() {
    loom::model(|| {
        let (first, joiner) = new_thread(());
        let stale = first.id();
        assert!(joiner.release().1.is_none());
        let signaller = thread::spawn(move || stale.wake(WakeReasons::SIGNAL));
        let reused = run(first).vacant.expect("nobody else had a claim");
        let (second, _joiner) =
            reused.thread(SchedFlags::of(Class::NORMAL), ThreadOptions::default(), || ());
        let id = second.id();
        assert!(second.park(WakeReasons::SIGNAL, WORKER).is_none());
        assert!(signaller.join().unwrap().is_none());
        assert!(stale.is_finished() && id != stale);
        assert!(id.wake(WakeReasons::SIGNAL).is_some());
    });
}
