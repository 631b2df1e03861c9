//! What becomes of work when its runtime goes.

use std::future;
use std::net::{TcpListener, TcpStream};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use arachne::{Builder, Error};
use support::{PATIENCE, cores, fixed, hold_until, serial};

#[track_caller]
fn assert_cancelled<T>(thread: arachne::JoinHandle<T>) {
    let payload = thread.join().err().expect("it ran to its end");
    assert!(matches!(payload.downcast_ref(), Some(Error::ShutDown)));
}

#[test]
fn tasks_and_unstarted_threads_are_dropped_and_their_joiners_told() {
    let (runtime, token) = (serial(), Arc::new(()));
    let (for_task, for_thread) = (Arc::clone(&token), Arc::clone(&token));
    let idle = runtime.spawn_task(async move {
        future::pending::<()>().await;
        drop(for_task);
    });
    let (handle, (give, unstarted)) = (runtime.handle(), mpsc::channel());
    let hog = runtime.spawn(move || {
        give.send(arachne::spawn(move || drop(for_thread))).unwrap();
        let is_closing = || matches!(Builder::new().spawn(|| ()), Err(Error::ShutDown));
        hold_until("shutdown begins", is_closing);
    });
    let unstarted = unstarted.recv().unwrap();
    runtime.shutdown_timeout(PATIENCE);
    assert_eq!(Arc::strong_count(&token), 1);
    assert!(hog.join().is_ok());
    assert!(arachne::wait(idle).unwrap_err().is_cancelled());
    assert_cancelled(unstarted);
    assert_cancelled(handle.spawn(|| ()));
    assert_cancelled(handle.spawn_blocking(|| ()));
    assert!(handle.try_spawn(|| ()).is_err());
}

#[test]
fn a_timeout_lets_a_sleeping_thread_finish() {
    let (runtime, (started, has_started)) = (fixed(1), mpsc::channel());
    let sleeper = runtime.spawn(move || {
        started.send(()).unwrap();
        arachne::sleep(Duration::from_millis(30));
    });
    has_started.recv().unwrap();
    runtime.shutdown_timeout(Duration::MAX);
    assert!(sleeper.join().is_ok());
}

#[test]
fn the_deadline_holds_against_a_spinner_a_stuck_job_and_a_blocked_accept() {
    static RELEASED: AtomicBool = AtomicBool::new(false);
    let runtime = cores(2, 2).max_blocking_threads(1).build().unwrap();
    let (handle, (started, has_started)) = (runtime.handle(), mpsc::channel());
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    let stuck = move |started: mpsc::Sender<()>| {
        move || {
            started.send(()).unwrap();
            hold_until("it is released", || RELEASED.load(SeqCst));
        }
    };
    let on = |core| Builder::new().on_core(core);
    let blocked = on(0).spawn_on(&handle, arachne::block).unwrap();
    let spinner = on(0).spawn_on(&handle, stuck(started.clone())).unwrap();
    let job = runtime.spawn_blocking(stuck(started.clone()));
    let acceptor = on(1).spawn_on(&handle, move || (started.send(()), listener.accept().is_ok()).1);
    has_started.iter().take(3).for_each(drop);
    let behind = (runtime.spawn(|| ()), runtime.spawn_blocking(|| ()));

    runtime.shutdown_timeout(Duration::from_millis(20));
    assert_eq!(handle.metrics().cores(), 0);
    assert_cancelled(blocked);
    assert_cancelled(behind.0);
    assert_cancelled(behind.1);
    RELEASED.store(true, SeqCst);
    TcpStream::connect(address).unwrap();
    assert!(spinner.join().is_ok() && job.join().is_ok() && acceptor.unwrap().join().unwrap());
}

#[test]
fn an_abandoned_threads_stack_and_thread_locals_stay_valid_for_borrowers() {
    thread_local!(static ON_WORKER: Box<u64> = Box::new(0xFEED));
    let (runtime, (started, has_started)) = (fixed(1), mpsc::channel());
    let ((ask, asked), (answer, answered)) = (mpsc::channel(), mpsc::channel());
    let lender = runtime.spawn(move || {
        let on_stack = [0xBEEF_u64; 32];
        ON_WORKER.with(|on_worker| {
            std::thread::scope(|scope| {
                let on_stack = &on_stack;
                scope
                    .spawn(move || asked.recv().map(|()| answer.send((**on_worker, on_stack[31]))));
                started.send(()).unwrap();
                arachne::block();
            });
        });
    });
    has_started.recv().unwrap();
    drop(runtime);
    let thread = lender.thread();
    assert_cancelled(lender);
    thread.signal();
    fixed(1).run(|| std::hint::black_box([0u64; 1000]));
    ask.send(()).unwrap();
    assert_eq!(answered.recv().unwrap(), (0xFEED, 0xBEEF));
}

#[test]
fn a_thread_that_yields_for_ever_is_stopped() {
    let (runtime, (started, has_started)) = (fixed(1), mpsc::channel());
    let endless = runtime.spawn(move || {
        started.send(()).unwrap();
        loop {
            arachne::yield_now();
        }
    });
    has_started.recv().unwrap();
    runtime.shutdown_timeout(Duration::ZERO);
    assert_cancelled::<()>(endless);
}

#[test]
fn a_scope_whose_thread_is_cancelled_panics() {
    let (runtime, (started, has_started)) = (serial(), mpsc::channel());
    let parent = runtime.spawn(move || {
        started.send(()).unwrap();
        hold_until("shutdown begins", || Builder::new().spawn(|| ()).is_err());
        arachne::scope(|scope| drop(scope.spawn(|| ())));
    });
    has_started.recv().unwrap();
    runtime.shutdown_timeout(PATIENCE);
    assert!(support::message(&*parent.join().unwrap_err()).contains("shut down"));
}

#[test]
fn a_destructor_cannot_block_the_worker_that_cancels_it() {
    struct BlocksOnDrop;
    impl Drop for BlocksOnDrop {
        fn drop(&mut self) {
            arachne::block();
        }
    }
    let (runtime, guard) = (serial(), BlocksOnDrop);
    let task = runtime.spawn_task(async move { (future::pending::<()>().await, guard).0 });
    runtime.shutdown_timeout(Duration::MAX);
    assert!(arachne::wait(task).unwrap_err().is_cancelled());
}

#[test]
fn a_runtime_can_be_dropped_by_its_own_thread() {
    let runtime = fixed(1);
    let handle = runtime.handle();
    handle.spawn(move || drop(runtime)).join().unwrap();
    hold_until("the cores are back", || handle.metrics().cores() == 0);
}

#[test]
fn spawns_that_race_with_shutdown_all_get_an_answer() {
    for round in 0..50 {
        let runtime = fixed(2);
        let handle = runtime.handle();
        let spawner = std::thread::spawn(move || {
            let work = || arachne::spawn(arachne::yield_now);
            (0..200).map(|_| handle.spawn(work)).collect::<Vec<_>>()
        });
        std::thread::sleep(Duration::from_micros(round * 10));
        runtime.shutdown_timeout(Duration::ZERO);
        for parent in spawner.join().unwrap() {
            hold_until("the parent ends", || parent.is_finished());
            if let Ok(child) = parent.join() {
                hold_until("the child ends", || child.is_finished());
            }
        }
    }
}

#[test]
fn the_deadline_holds_against_a_destructor_that_never_returns() {
    struct Stuck(std::sync::mpsc::Receiver<()>);
    impl Drop for Stuck {
        fn drop(&mut self) {
            let _ = self.0.recv();
        }
    }
    let (runtime, (_release, held)) = (fixed(1), std::sync::mpsc::channel());
    let stuck = Stuck(held);
    let task = runtime.spawn_task(async move { (stuck, std::future::pending::<()>().await).1 });
    runtime.run(|| ());
    runtime.shutdown_timeout(Duration::from_millis(10));
    assert!(!task.is_finished());
}

#[test]
fn what_is_given_up_is_logged_with_a_count_and_its_spawn_site() {
    support::child::isolated(&[], || {
        // The job holds its runtime up to the deadline, past which slow workers' threads are only counted.
        let (log, runtime, held_up) = (support::log::capture(), serial(), serial());
        let (release, held) = std::sync::mpsc::channel::<()>();
        let (started, has_started) = std::sync::mpsc::channel();
        let [first, second] = [started.clone(), started.clone()];
        let block = |it: std::sync::mpsc::Sender<()>| move || (it.send(()), arachne::block());
        let line = line!();
        (0..3).for_each(|_| drop(runtime.spawn_task(std::future::pending::<()>())));
        [first, second].into_iter().for_each(|it| drop(runtime.spawn(block(it))));
        held_up.spawn_blocking(move || (started.send(()), held.recv()));
        (0..3).for_each(|_| has_started.recv().unwrap());
        runtime.run(|| ());
        drop((runtime, held_up));
        let fates = ["cancelled 3 tasks", "abandoned 2 threads", "did not wait for 1 blocking job"];
        for (fate, line) in fates.into_iter().zip(line + 1..) {
            assert!(
                log.text().contains(&format!("{fate} from {}:{line}", file!())),
                "{}",
                log.text()
            );
        }
        drop(release);
    });
}

#[test]
fn a_task_that_drops_another_runtime_does_not_wait_for_its_work() {
    let (outer, inner) = (fixed(1), fixed(1));
    let (release, held) = std::sync::mpsc::channel::<()>();
    let (started, has_started) = std::sync::mpsc::channel();
    let job = inner.spawn_blocking(move || (started.send(()), held.recv()).1);
    has_started.recv().unwrap();
    let task = async move { inner.shutdown_timeout(Duration::MAX) };
    outer.block_on(outer.spawn_task(task)).unwrap();
    release.send(()).unwrap();
    assert_eq!(job.join().unwrap(), Ok(()));
}
