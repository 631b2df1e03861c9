//! Futures that are not `Send`.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::mpsc;
use std::time::Duration;

use arachne::task::{self, spawn_local};
use arachne::{Builder, wait};
use support::process::kernel_thread;
use support::{PATIENCE, cores, fixed, hold_until, message};

/// Reports the kernel thread that drops it.
struct Dropped(mpsc::Sender<i32>);

impl Drop for Dropped {
    fn drop(&mut self) {
        let _ = self.0.send(kernel_thread());
    }
}

#[test]
fn a_local_task_stays_on_its_worker_through_takeovers_and_long_queues() {
    let runtime = support::light(cores(0, 4))
        .takeover_after(Some(Duration::from_micros(50)))
        .build()
        .unwrap();
    runtime.run(|| {
        let (home, turns) = (kernel_thread(), Rc::new(Cell::new(0)));
        let start = |_| {
            let turns = Rc::clone(&turns);
            spawn_local(async move {
                for _ in 0..20 {
                    task::spawn(async {}).await.unwrap();
                    assert_eq!(kernel_thread(), home);
                    turns.set(turns.get() + 1);
                    std::thread::sleep(Duration::from_micros(100));
                }
                turns
            })
        };
        let tasks: Vec<_> = (0..20).map(start).collect();
        assert!(tasks.into_iter().all(|task| Rc::ptr_eq(&wait(task).unwrap(), &turns)));
        assert_eq!(turns.get(), 400);
    });
}

#[test]
fn a_spare_lives_for_as_long_as_its_local_task() {
    let runtime = cores(1, 1).takeover_after(Some(Duration::from_micros(100))).build().unwrap();
    let (report, reports) = mpsc::channel();
    let task = runtime.run(move || {
        task::spawn(async move {
            let (spare, nap) = (kernel_thread(), arachne::time::sleep(Duration::from_millis(800)));
            report.send(spawn_local(async move { (nap.await, kernel_thread() == spare).1 }))
        });
        reports.recv_timeout(PATIENCE).unwrap()
    });
    assert!(wait(task).unwrap());
}

#[test]
fn shutdown_drops_a_local_task_on_its_worker_or_not_at_all() {
    for is_stuck in [false, true] {
        let (runtime, (report, reports), (release, released)) =
            (support::light(cores(1, 1)).build().unwrap(), mpsc::channel(), mpsc::channel::<()>());
        let (start, started) = mpsc::channel();
        runtime.spawn(move || {
            let dropped = Dropped(report);
            let task =
                spawn_local(async move { (std::future::pending::<()>().await, drop(dropped)).0 });
            arachne::yield_now();
            start.send((kernel_thread(), task)).unwrap();
            is_stuck.then(|| released.recv());
        });
        let (home, task) = started.recv().unwrap();
        runtime.shutdown_timeout(if is_stuck { Duration::from_millis(10) } else { PATIENCE });
        drop(release);
        hold_until("it is cancelled", || task.is_finished());
        let dropped_on = reports.try_recv().ok();
        assert!(dropped_on == Some(home) || is_stuck && dropped_on.is_none(), "{dropped_on:?}");
    }
}

#[test]
fn spawn_local_names_why_it_is_refused() {
    let (runtime, call) = (fixed(1), || drop(spawn_local(async {})));
    // SAFETY: the thread holds nothing, and never blocks.
    let movable = unsafe { Builder::new().light().movable() };
    let start = |builder: Builder| builder.spawn_on(&runtime.handle(), call).unwrap().join();
    for (refused, cause) in [
        (start(movable), "in a movable thread"),
        (runtime.spawn_blocking(call).join(), "off a worker"),
        (std::panic::catch_unwind(|| runtime.block_on(async { call() })), "off a worker"),
    ] {
        assert!(message(&*refused.unwrap_err()).contains(cause), "{cause}");
    }
    let named = || task::Builder::new().name("local").spawn_local(async { arachne::current() });
    assert_eq!(runtime.run(|| wait(named().unwrap())).unwrap().name(), Some("local"));
}

fn independent() -> arachne::Runtime {
    let policy = support::random_policy::RandomPolicy::new(3);
    let settings = cores(0, 3).policy(policy).independent_threads(true);
    settings.takeover_after(Some(Duration::from_micros(50))).build().unwrap()
}

#[test]
fn a_threads_local_tasks_have_its_thread_locals_and_never_run_during_its_turn() {
    thread_local!(static IS_IN_TURN: Cell<bool> = const { Cell::new(false) });
    let take_turn = || {
        assert!(!IS_IN_TURN.replace(true));
        std::thread::sleep(Duration::from_micros(100));
        IS_IN_TURN.set(false);
    };
    let host = move || {
        let (turns, own) = (Rc::new(Cell::new(0)), std::thread::current().id());
        for turns in vec![Rc::clone(&turns); 5] {
            spawn_local(async move {
                for _ in 0..20 {
                    task::spawn(async {}).await.unwrap();
                    assert_eq!(std::thread::current().id(), own);
                    take_turn();
                    turns.set(turns.get() + 1);
                }
            });
        }
        // Each kind of wait lets them run.
        for wait in
            [arachne::yield_now, || arachne::sleep(Duration::from_micros(50))].iter().cycle()
        {
            if turns.get() == 100 {
                break;
            }
            take_turn();
            wait();
        }
    };
    independent().run(|| arachne::scope(|scope| (0..4).for_each(|_| drop(scope.spawn(host)))));
}

#[test]
fn a_local_task_runs_while_its_thread_waits_for_a_signal_which_it_does_not_end() {
    independent().run(|| {
        let (own, is_done) = (arachne::current(), Rc::new(Cell::new(false)));
        let done = Rc::clone(&is_done);
        spawn_local(async move {
            arachne::time::sleep(Duration::from_millis(2)).await;
            done.set(true);
            own.signal();
        });
        arachne::block();
        assert!(is_done.get());
    });
}

#[test]
fn a_local_task_outlives_its_thread_and_keeps_the_thread_locals_to_itself() {
    thread_local!(static OWNER: Cell<usize> = const { Cell::new(0) });
    independent().run(|| {
        let (release, released) = arachne::sync::channel::oneshot();
        let start = || {
            OWNER.set(1);
            spawn_local(async {
                (released.await.unwrap(), spawn_local(async { OWNER.get() }).await)
            })
        };
        let task = arachne::spawn(start).join().unwrap();
        (0..100).for_each(|_| arachne::spawn(|| OWNER.set(2)).join().unwrap());
        release.send(7).unwrap();
        let (sent, owner) = wait(task).unwrap();
        assert_eq!((sent, owner.unwrap()), (7, 1));

        let endless = arachne::spawn(|| spawn_local(std::future::pending::<()>())).join().unwrap();
        endless.abort();
        assert!(wait(endless).unwrap_err().is_cancelled());
    });
}

#[test]
fn shutdown_drops_a_threads_local_tasks_with_its_thread_locals() {
    struct Reports(mpsc::Sender<std::thread::ThreadId>);
    impl Drop for Reports {
        fn drop(&mut self) {
            self.0.send(std::thread::current().id()).unwrap();
        }
    }
    for has_ended in [false, true] {
        let (runtime, (report, reports), (start, started)) =
            (independent(), mpsc::channel(), mpsc::channel());
        runtime.spawn(move || {
            let held = Reports(report);
            let task =
                spawn_local(async move { (std::future::pending::<()>().await, drop(held)).0 });
            start.send((std::thread::current().id(), task)).unwrap();
            if !has_ended {
                arachne::block();
            }
        });
        let (home, task) = started.recv().unwrap();
        drop(runtime);
        assert!(wait(task).unwrap_err().is_cancelled());
        assert_eq!(reports.recv_timeout(PATIENCE), Ok(home));
    }
}
