//! A hosted tokio's tasks go on while others are stuck.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, mpsc};
use std::task::{Context, Poll, Wake, Waker};
use std::time::{Duration, Instant};

use arachne::{Runtime, TokioMetrics};
use support::child::isolated;
use support::process::{arachne_sleeps, kernel_thread};
use support::stall::{Stall, Stalls};
use support::{PATIENCE, compute_for, cores, hold_until};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::runtime::Handle;
use tokio::task::{block_in_place, yield_now};

fn hosting(count: usize) -> (Runtime, Handle) {
    let runtime = cores(count, count).independent_threads(true).tokio(true).build().unwrap();
    let handle = runtime.run(Handle::current);
    (runtime, handle)
}

fn of_tokio(runtime: &Runtime) -> TokioMetrics {
    *runtime.metrics().tokio().unwrap()
}

fn stall(tokio: &Handle, how: Stall, count: usize) -> Stalls {
    let stalls = Stalls::default();
    (0..count).map(|_| stalls.job(how)).for_each(|job| drop(tokio.spawn(async { job() })));
    stalls.await_started(count);
    stalls
}

/// Needs a new task, a timer and a socket to be served.
fn get_past(tokio: &Handle) {
    let (done, is_done) = mpsc::channel();
    tokio.spawn(async move {
        let (mut reader, mut writer) = tokio::net::UnixStream::pair().unwrap();
        let reading = tokio::spawn(async move { reader.read_u8().await.unwrap() });
        tokio::time::sleep(Duration::from_millis(2)).await;
        writer.write_u8(7).await.unwrap();
        done.send(reading.await.unwrap())
    });
    assert_eq!(is_done.recv_timeout(PATIENCE), Ok(7));
}

#[test]
fn work_gets_past_more_stuck_tasks_than_workers_and_the_spares_are_held_again() {
    for (count, how, stuck) in [
        (1, Stall::Blocked, 1),
        (2, Stall::Blocked, 30),
        (1, Stall::Computing, 1),
        (2, Stall::Computing, 5),
    ] {
        let (runtime, tokio) = hosting(count);
        for round in 1..=2 {
            let stalls = stall(&tokio, how, stuck);
            get_past(&tokio);
            hold_until("they are counted", || of_tokio(&runtime).stalls >= round * stuck as u64);
            assert!(of_tokio(&runtime).spares_in_use + count > stuck);
            drop(stalls);
            hold_until("all are held", || {
                (get_past(&tokio), of_tokio(&runtime).spares_in_use == 0).1
            });
        }
        let page = runtime.metrics().prometheus().to_string();
        assert!(page.contains(&format!("\narachne_tokio_workers {count}\n")), "{page}");
    }
}

#[test]
fn the_driver_is_polled_while_the_worker_that_had_it_is_stuck() {
    let (_runtime, tokio) = hosting(2);
    for how in [Stall::Blocked, Stall::Computing] {
        let (stalls, (fire, fired)) = (Stalls::default(), mpsc::channel());
        let job = stalls.job(how);
        tokio.spawn(async { (tokio::time::sleep(Duration::from_millis(30)).await, job()) });
        tokio.spawn(
            async move { (tokio::time::sleep(Duration::from_millis(60)).await, fire.send(())) },
        );
        fired.recv_timeout(PATIENCE).unwrap();
    }
}

#[test]
fn no_task_is_left_on_a_worker_that_is_held() {
    let (runtime, tokio) = hosting(2);
    let counts: Arc<[AtomicUsize]> = (0..6).map(|_| 0.into()).collect();
    for index in 0..counts.len() {
        let counts = Arc::clone(&counts);
        tokio.spawn(async move {
            loop {
                match index % 3 {
                    0 => yield_now().await,
                    1 => tokio::spawn(async {}).await.unwrap(),
                    _ => tokio::time::sleep(Duration::from_millis(1)).await,
                }
                counts[index].fetch_add(1, SeqCst);
            }
        });
    }
    for _ in 0..5 {
        drop(stall(&tokio, Stall::Blocked, 12));
        hold_until("most are held", || of_tokio(&runtime).spares_in_use <= 4);
        for count in &*counts {
            let before = count.load(SeqCst);
            hold_until("it has run", || count.load(SeqCst) > before);
        }
    }
}

#[test]
fn with_takeover_off_there_are_no_spares() {
    let runtime = cores(1, 1).tokio(true).takeover_after(None).build().unwrap();
    assert_eq!(runtime.run(|| Handle::current().metrics().num_workers()), 1);
}

#[test]
fn nothing_wakes_after_stalls_block_in_place_and_shedding() {
    isolated(&[], || {
        let runtime =
            Runtime::builder().tokio(true).shed_above(Duration::from_millis(5)).build().unwrap();
        let tokio = runtime.run(Handle::current);
        drop(stall(&tokio, Stall::Blocked, 8));
        tokio
            .block_on(
                tokio.spawn(async {
                    block_in_place(|| std::thread::sleep(Duration::from_millis(20)))
                }),
            )
            .unwrap();
        // tokio keeps the thread that gave its worker away for 10 s.
        let began = Instant::now();
        hold_until("nothing wakes", || {
            let before = arachne_sleeps();
            std::thread::sleep(Duration::from_millis(300));
            arachne_sleeps() == before
        });
        assert!(began.elapsed() < Duration::from_secs(9));
    });
}

#[test]
fn admit_refuses_tokios_tasks_while_they_wait_long_in_either_of_its_queues() {
    for spawns_locally in [false, true] {
        let runtime = cores(1, 1).tokio(true).shed_above(Duration::from_millis(2)).build().unwrap();
        let (tokio, is_refused) = (runtime.run(Handle::current), Arc::new(AtomicBool::new(false)));
        let request = |is_refused: Arc<AtomicBool>| async move {
            while !is_refused.fetch_or(arachne::admit().is_err(), SeqCst) {
                compute_for(Duration::from_micros(200));
                let mut has_yielded = false;
                poll_fn(|cx| match std::mem::replace(&mut has_yielded, true) {
                    true => Poll::Ready(()),
                    false => (cx.waker().wake_by_ref(), Poll::Pending).1,
                })
                .await;
            }
        };
        let requests = vec![Arc::clone(&is_refused); if spawns_locally { 100 } else { 2000 }];
        let spawn_all = move || requests.into_iter().for_each(|it| drop(tokio::spawn(request(it))));
        match spawns_locally {
            true => drop(tokio.spawn(async { spawn_all() })),
            false => runtime.handle().enter(spawn_all),
        }
        hold_until("one is refused", || is_refused.load(SeqCst));
        hold_until("one is admitted", || {
            tokio.block_on(tokio.spawn(async { arachne::admit() })).unwrap().is_ok()
        });
    }
}

/// What the spares lean on, in tokio alone.
mod tokio_still {
    use super::*;

    #[derive(Default)]
    struct IsWoken(AtomicBool);

    impl Wake for IsWoken {
        fn wake(self: Arc<Self>) {
            self.0.store(true, SeqCst);
        }
    }

    fn poll_a_yield() -> Arc<IsWoken> {
        let is_woken = Arc::<IsWoken>::default();
        assert!(
            pin!(yield_now())
                .poll(&mut Context::from_waker(&Waker::from(Arc::clone(&is_woken))))
                .is_pending()
        );
        is_woken
    }

    fn in_a_task<T: Send + 'static>(
        workers: usize,
        body: impl FnOnce() -> T + Send + 'static,
    ) -> T {
        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(workers).build().unwrap();
        runtime.block_on(runtime.spawn(async { body() })).unwrap()
    }

    #[test]
    fn wakes_tasks_that_have_yielded_in_block_in_place() {
        in_a_task(1, || {
            let is_woken = poll_a_yield();
            assert!(!is_woken.0.load(SeqCst));
            block_in_place(|| ());
            assert!(is_woken.0.load(SeqCst));
        });
    }

    #[test]
    fn ends_a_yield_at_once_on_a_thread_that_has_lost_its_worker() {
        in_a_task(1, || {
            let (report, reports) = mpsc::channel();
            tokio::spawn(async move { report.send(kernel_thread()) });
            assert_ne!(block_in_place(|| reports.recv().unwrap()), kernel_thread());
            assert!(poll_a_yield().0.load(SeqCst));
        });
    }

    #[test]
    fn lets_a_peer_steal_all_but_the_last_spawn() {
        in_a_task(2, || {
            let (report, reports) = mpsc::channel();
            for (number, report) in vec![report; 9].into_iter().enumerate() {
                tokio::spawn(async move { report.send(number) });
            }
            let mut stolen: Vec<_> =
                (0..8).map(|_| reports.recv_timeout(PATIENCE).unwrap()).collect();
            stolen.sort_unstable();
            assert_eq!(stolen, Vec::from_iter(0..8));
        });
    }

    #[test]
    fn shows_a_worker_as_awake_by_an_even_count() {
        in_a_task(2, || {
            let metrics = Handle::current().metrics();
            let awake = || {
                Vec::from_iter(
                    (0..2).map(|it| metrics.worker_park_unpark_count(it)).filter(|it| it % 2 == 0),
                )
            };
            hold_until("the other has parked", || awake().len() == 1);
        });
    }
}
