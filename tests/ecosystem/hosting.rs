//! A runtime that hosts tokio: where tokio's calls work, what its threads count for, and how they end.

use std::collections::HashSet;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use arachne::inspect::Kind;
use arachne::{Builder, Runtime, task, wait};
use support::child::isolated;
use support::process::{
    arachne_sleeps, descriptors, kernel_thread, kernel_threads, start_fallback_driver,
};
use support::{PATIENCE, cores, hold_until, message};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

fn hosting(count: usize) -> Runtime {
    cores(count, count).tokio(true).build().unwrap()
}

/// Uses tokio's sockets, timers, spawns and handle, and our spawns and futures inside its task.
async fn use_both() -> u8 {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    tokio::runtime::Handle::current().spawn(async move {
        arachne::time::sleep(Duration::from_millis(1)).await;
        let byte = arachne::spawn(|| 40).await.unwrap() + task::spawn(async { 1 }).await.unwrap();
        let stream = arachne::net::TcpStream::connect_async(address).await.unwrap();
        stream.write_all_async(&[byte]).await.unwrap();
    });
    tokio::time::sleep(Duration::from_millis(1)).await;
    let (mut stream, _) = listener.accept().await.unwrap();
    let one = tokio::task::spawn_blocking(|| arachne::spawn(|| 1).join().unwrap());
    stream.shutdown().await.unwrap();
    stream.read_u8().await.unwrap() + one.await.unwrap()
}

#[test]
fn tokios_calls_work_in_every_kind_of_thread_and_task() {
    let runtime = hosting(2);
    let call = || wait(use_both());
    assert_eq!(runtime.block_on(use_both()), 42);
    assert_eq!(runtime.run(call), 42);
    assert_eq!(wait(runtime.spawn_task(use_both())).unwrap(), 42);
    assert_eq!(runtime.spawn_blocking(call).join().unwrap(), 42);
    assert_eq!(runtime.run(|| arachne::run_blocking(call)), 42);
    assert_eq!(runtime.run(|| wait(tokio::spawn(use_both()))).unwrap(), 42);
    for builder in [Builder::new().independent(), Builder::new().class(arachne::Class::EXCLUSIVE)] {
        assert_eq!(builder.spawn_on(&runtime.handle(), call).unwrap().join().unwrap(), 42);
    }
    assert!(tokio::runtime::Handle::try_current().is_err());
}

#[test]
fn tokios_calls_work_on_a_spare() {
    let runtime =
        cores(1, 1).takeover_after(Some(Duration::from_micros(100))).tokio(true).build().unwrap();
    let (report, reported) = mpsc::channel();
    let answer = runtime.run(move || {
        task::spawn(async move { report.send(use_both().await) });
        reported.recv_timeout(PATIENCE)
    });
    assert_eq!(answer, Ok(42));
    assert!(runtime.metrics().takeovers() > 0);
}

#[test]
fn the_bridge_uses_the_hosted_runtime() {
    hosting(3).run(|| {
        let workers = async { tokio::runtime::Handle::current().metrics().num_workers() };
        assert!(wait(arachne::compat::tokio::bridge(workers)) >= 3);
        assert_eq!(wait(arachne::compat::tokio::bridge(use_both())), 42);
    });
}

#[test]
fn tokios_own_variable_limits_its_workers() {
    isolated(&[("TOKIO_WORKER_THREADS", " 2")], || {
        assert_eq!([1, 3].map(|count| hosting(count).metrics().tokio().unwrap().workers), [1, 2]);
    });
}

#[test]
fn without_the_setting_tokios_panic_names_it() {
    let runtime = support::fixed(1);
    let nap = || async { tokio::time::sleep(Duration::ZERO).await };
    let catch =
        |body: &dyn Fn()| std::panic::catch_unwind(std::panic::AssertUnwindSafe(body)).unwrap_err();
    for payload in [
        wait(runtime.spawn_task(nap())).unwrap_err().into_panic(),
        runtime.spawn(|| drop(tokio::spawn(async {}))).join().unwrap_err(),
        catch(&|| runtime.run(|| wait(nap()))),
        catch(&|| runtime.block_on(nap())),
    ] {
        assert_eq!(message(&*payload).matches(".tokio(true)").count(), 1);
    }
}

/// Keeps `count` of tokio's workers computing, until it is dropped.
struct Computing(Arc<AtomicBool>);

impl Computing {
    fn start(
        runtime: &Runtime,
        count: usize,
        step: impl FnMut() + Clone + Send + 'static,
    ) -> Computing {
        let goes_on = Arc::new(AtomicBool::new(true));
        for _ in 0..count {
            let (goes_on, mut step) = (Arc::clone(&goes_on), step.clone());
            runtime.handle().enter(|| {
                tokio::spawn(async move {
                    while goes_on.load(Relaxed) {
                        step();
                    }
                })
            });
        }
        Computing(goes_on)
    }
}

impl Drop for Computing {
    fn drop(&mut self) {
        self.0.store(false, Relaxed);
    }
}

#[test]
fn tokios_load_takes_cores_and_gives_them_back() {
    let runtime = cores(0, 3).tokio(true).build().unwrap();
    for _ in 0..2 {
        hold_until("it is idle", || runtime.metrics().cores() == 0);
        std::thread::sleep(Duration::from_millis(50));
        let (report, reports) = mpsc::sync_channel(0);
        let _computing =
            Computing::start(&runtime, 3, move || _ = report.try_send(kernel_thread()));
        let mut threads = HashSet::new();
        hold_until("three run", || (threads.insert(reports.recv().unwrap()), threads.len() == 3).1);
        hold_until("it has three cores", || runtime.metrics().cores() == 3);
    }
}

#[test]
fn a_stalled_task_of_tokios_is_reported_with_its_stack() {
    #[inline(never)]
    fn the_culprit() {
        support::spin_for(Duration::from_millis(1));
    }
    let (report, reports) = mpsc::channel();
    let builder =
        cores(1, 1).tokio(true).stall_after(Duration::from_millis(50)).stall_backtraces(true);
    let runtime = builder.on_stall(move |stall| _ = report.send(stall.clone())).build().unwrap();
    let _computing = Computing::start(&runtime, 1, the_culprit);
    let mut stalls = std::iter::from_fn(|| reports.recv_timeout(PATIENCE).ok());
    let stall = stalls
        .find(|it| {
            it.culprit().kind() == Kind::TokioTask
                && it.backtrace().is_some_and(|it| it.contains("hosting::Computing"))
        })
        .unwrap();
    assert!(stall.to_string().contains("without yielding: tokio task"), "{stall}");
}

#[test]
fn our_futures_yield_in_a_task_of_tokios() {
    hosting(1).block_on(async {
        let stop = Arc::new(arachne::sync::Mutex::new(false));
        let looping = tokio::spawn(async move {
            let stopper = Arc::clone(&stop);
            tokio::spawn(async move { *stopper.lock_async().await = true });
            while !*stop.lock_async().await {}
        });
        arachne::time::timeout(PATIENCE, looping).await.unwrap().unwrap();
    });
}

#[test]
fn an_idle_runtime_with_tokio_never_wakes() {
    isolated(&[], || {
        let runtime = Runtime::builder().tokio(true).build().unwrap();
        assert_eq!(runtime.block_on(tokio_spawned(use_both())), 42);
        hold_until("nothing wakes", || {
            let before = arachne_sleeps();
            std::thread::sleep(Duration::from_millis(300));
            arachne_sleeps() == before
        });
    });
}

async fn tokio_spawned<T: Send + 'static>(future: impl Future<Output = T> + Send + 'static) -> T {
    tokio::spawn(future).await.unwrap()
}

#[test]
fn no_way_of_ending_or_nesting_leaks_a_thread_or_a_descriptor() {
    struct Counted;
    static DROPPED: AtomicUsize = AtomicUsize::new(0);
    impl Drop for Counted {
        fn drop(&mut self) {
            DROPPED.fetch_add(1, Relaxed);
        }
    }
    let under_way = || {
        hosting(2).run(|| {
            for _ in 0..100 {
                let counted = Counted;
                tokio::spawn(async move {
                    let _counted = counted;
                    loop {
                        use_both().await;
                    }
                });
            }
        });
    };
    let panics = || {
        let runtime = hosting(1);
        assert!(
            runtime
                .run(|| wait(tokio::spawn(async { panic!("on purpose") })))
                .unwrap_err()
                .is_panic()
        );
        assert_eq!(runtime.block_on(tokio_spawned(use_both())), 42);
    };
    let dropped_by_its_own_task = || {
        let (runtime, (done, is_done)) = (hosting(1), mpsc::channel());
        runtime.handle().enter(|| tokio::spawn(async move { (drop(runtime), done.send(())) }));
        is_done.recv_timeout(PATIENCE).unwrap();
    };
    let ours_in_tokio = || {
        let outer = tokio::runtime::Runtime::new().unwrap();
        let nested =
            || async { hosting(1).run(|| wait(use_both())) + hosting(1).block_on(use_both()) };
        assert_eq!(outer.block_on(nested()) + outer.block_on(tokio_spawned(nested())), 168);
    };
    let tokio_in_ours = || {
        let nested = || {
            tokio::runtime::Runtime::new()
                .unwrap()
                .block_on(async { tokio::spawn(async { 1 }).await })
        };
        hosting(1).run(|| assert_eq!(nested().unwrap() + wait(use_both()), 43));
    };
    let ours_in_ours = || assert_eq!(hosting(1).run(|| hosting(1).run(|| wait(use_both()))), 42);
    isolated(&[], || {
        start_fallback_driver();
        // Tokio's first runtime opens descriptors that stay.
        panics();
        let count = || (kernel_threads().len(), descriptors());
        let before = count();
        for case in
            [under_way, panics, dropped_by_its_own_task, ours_in_tokio, tokio_in_ours, ours_in_ours]
        {
            case();
            hold_until("all has ended", || count().0 <= before.0 && count().1 <= before.1);
        }
        assert_eq!(DROPPED.load(Relaxed), 100);
    });
}

#[test]
fn shutdown_keeps_its_deadline_beside_a_stuck_task_of_tokios() {
    let (runtime, (report, reports)) = (hosting(1), mpsc::sync_channel(0));
    let _computing = Computing::start(&runtime, 1, move || _ = report.try_send(()));
    reports.recv().unwrap();
    runtime.shutdown_timeout(Duration::from_millis(10));
    assert_eq!(reports.recv(), Ok(()), "it runs on, and shutdown has returned");
}
