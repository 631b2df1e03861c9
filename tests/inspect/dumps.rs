//! The dump. It covers the whole process, so each test picks out its own entries.

use std::io::Read;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use arachne::inspect::{Entry, Kind, State, dump};
use arachne::net::UnixStream;
use arachne::sync::{Barrier, Condvar, Mutex, RwLock, channel};
use arachne::{Builder, ThreadId, task, time};
use support::{PATIENCE, fixed, hold_until, serial};

fn entry_of(id: ThreadId) -> Option<Entry> {
    dump().entries().iter().find(|entry| entry.id() == id).cloned()
}

#[track_caller]
fn await_wait(id: ThreadId, expected: &str) {
    hold_until(&format!("it waits for {expected}"), || {
        entry_of(id).is_some_and(|it| it.to_string().contains(&format!("; waits for {expected}")))
    });
}

#[test]
fn each_kind_of_wait_is_named_for_threads_and_for_tasks() {
    static MUTEX: Mutex<u64> = Mutex::new(0);
    static FREE: Mutex<()> = Mutex::new(());
    static RWLOCK: RwLock<u64> = RwLock::new(0);
    static CONDVAR: Condvar = Condvar::new();
    static BARRIER: Barrier = Barrier::new(3);
    let runtime = fixed(2);
    let _held = (MUTEX.lock(), RWLOCK.write());
    let thread = |expected: &str, body: Box<dyn FnOnce() + Send>| {
        await_wait(runtime.spawn(body).thread().id(), expected);
    };
    let task = |expected: &str, body: futures::future::BoxFuture<'static, ()>| {
        let (report, id) = channel::oneshot();
        runtime.spawn_task(async {
            report.send(arachne::current().id()).unwrap();
            body.await;
        });
        id.recv().inspect(|&id| await_wait(id, expected)).unwrap()
    };
    macro_rules! both {
        ($expected:expr, $blocking:expr, $future:expr) => {
            thread(&$expected, Box::new(move || _ = $blocking));
            task(&$expected, Box::pin(async move { _ = $future.await }));
        };
    }
    both!(
        format!("mutex {:p}", &MUTEX),
        drop(MUTEX.lock()),
        time::timeout(PATIENCE, MUTEX.lock_async())
    );
    both!(format!("semaphore or rwlock {:p}", &RWLOCK), drop(RWLOCK.read()), RWLOCK.read_async());
    both!(format!("barrier {:p}", &BARRIER), BARRIER.wait(), BARRIER.wait_async());
    both!("a condition", CONDVAR.wait(FREE.lock()), CONDVAR.wait_async(FREE.lock_async().await));
    both!("a timer", arachne::sleep(PATIENCE), time::sleep(PATIENCE));
    both!("a future", arachne::wait(std::future::pending::<()>()), std::future::pending::<()>());
    let (sender, receiver) =
        &*Box::leak(Box::new((channel::bounded(0), channel::unbounded::<()>())));
    both!("room in channel", sender.0.send(()), sender.0.send_async(()));
    both!("a message on channel", receiver.1.recv(), receiver.1.recv_async());
    let (socket, _peer) = UnixStream::pair().unwrap();
    let (input, socket) =
        (format!("input on descriptor {};", socket.as_raw_fd()), Arc::new(socket));
    let again = Arc::clone(&socket);
    both!(input, (&*socket).read(&mut [0]), again.read_async(&mut [0]));
    both!("the end of 0x", arachne::spawn(arachne::block).join(), arachne::spawn(arachne::block));
    let once_contended = Arc::new(Mutex::new(()));
    let (held, wanted) = (once_contended.lock(), Arc::clone(&once_contended));
    let holder = task(
        &format!("mutex {:p}", once_contended),
        Box::pin(async move {
            let _guard = wanted.lock_async().await;
            time::sleep(PATIENCE).await;
        }),
    );
    drop(held);
    await_wait(holder, "a timer");
    thread("a signal", Box::new(|| arachne::block_timeout(PATIENCE)));
    thread("the threads of", Box::new(|| arachne::scope(|s| drop(s.spawn(arachne::block)))));
    runtime.shutdown_timeout(Duration::ZERO);
}

#[test]
fn an_entry_follows_its_thread_from_spawn_to_end() {
    let (runtime, is_released) = (serial(), Arc::new(AtomicBool::new(false)));
    let (handle, released) = (runtime.handle(), Arc::clone(&is_released));
    let hold = move || hold_until("it is released", || released.load(SeqCst));
    let (hog, line) = (Builder::new().name("hog").spawn_on(&handle, hold).unwrap(), line!());
    let (hog_id, queued) = (hog.thread().id(), runtime.spawn(arachne::block).thread().id());
    hold_until("it runs", || entry_of(hog_id).unwrap().state() == State::Running);

    let (running, waiting) = (entry_of(hog_id).unwrap(), entry_of(queued).unwrap());
    let site = running.spawned_at().unwrap();
    assert_eq!((running.name(), site.file(), site.line()), (Some("hog"), file!(), line));
    assert_eq!((running.worker(), running.core()), (Some(0), runtime.metrics().workers()[0].core));
    assert_eq!(
        (waiting.state(), waiting.kind(), waiting.name()),
        (State::Runnable, Kind::Thread, None)
    );

    is_released.store(true, SeqCst);
    hog.join().unwrap();
    assert!(entry_of(hog_id).is_none());
    await_wait(queued, "a signal");
    drop(runtime);
    assert_eq!(entry_of(queued).unwrap().state(), State::Abandoned);
}

#[test]
fn every_way_to_spawn_gives_the_callers_line() {
    fn seen() -> (Kind, u32) {
        let id = arachne::current().id();
        entry_of(id).map(|it| (it.kind(), it.spawned_at().unwrap().line())).unwrap()
    }
    let runtime = fixed(1);
    let (handle, thread, job) = (runtime.handle(), Kind::Thread, Kind::BlockingJob);
    assert_eq!(runtime.run(seen), (thread, line!()));
    runtime.run(|| {
        let check =
            |found: std::thread::Result<_>, kind, line| assert_eq!(found.unwrap(), (kind, line));
        check(arachne::spawn(seen).join(), thread, line!());
        check(arachne::try_spawn(seen).unwrap().join(), thread, line!());
        check(Builder::new().spawn(seen).unwrap().join(), thread, line!());
        check(handle.spawn(seen).join(), thread, line!());
        check(arachne::scope(|s| s.spawn(seen).join()), thread, line!());
        check(arachne::spawn_blocking(seen).join(), job, line!());
        check(Ok(arachne::run_blocking(seen)), job, line!());
        check(Ok(arachne::wait(task::spawn(async { seen() })).unwrap()), Kind::Task, line!());
    });
}

#[test]
fn dumps_that_race_with_spawns_and_ends_show_whole_names() {
    let runtime = fixed(2);
    let churn = runtime.spawn(|| {
        for number in 0..20_000 {
            let named = Builder::new().name(format!("churn {number} {number}"));
            named.spawn(arachne::yield_now).unwrap().join().unwrap();
        }
    });
    while !churn.is_finished() {
        for name in dump().entries().iter().filter_map(|it| it.name()?.strip_prefix("churn ")) {
            assert!(name.split_once(' ').is_some_and(|(first, second)| first == second), "{name}");
        }
    }
    churn.join().unwrap();
}

#[test]
fn a_lock_is_shown_with_its_holder() {
    let (runtime, mutex, rwlock) = (fixed(1), Mutex::new(()), RwLock::new(()));
    runtime.run(|| {
        arachne::scope(|scope| {
            let _held = (mutex.lock(), rwlock.write());
            for waiter in [scope.spawn(|| drop(mutex.lock())), scope.spawn(|| drop(rwlock.read()))]
            {
                await_wait(waiter.thread().id(), "");
                let entry = entry_of(waiter.thread().id()).unwrap();
                assert_eq!(entry.lock_holder(), Some(arachne::current().id()));
                assert!(entry.to_string().contains("; held by 0x"));
            }
        });
    });
}
