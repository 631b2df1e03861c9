//! `#[arachne::main]` and `#[arachne::test]`.

use std::cell::RefCell;
use std::error::Error;
use std::rc::Rc;
use std::time::{Duration, Instant};

use arachne::sync::{Mutex, channel};
use arachne::{task, time};
use support::{child, message};

const HOUR: Duration = Duration::from_secs(3600);

#[arachne::main(min_cores = 3, max_cores = 3, oversubscribe, crate = "arachne")]
async fn cores_after<T: Send>(text: &str, value: T) -> (usize, T) {
    let shared = Rc::new(text.len());
    task::yield_now().await;
    (*shared + arachne::Handle::current().metrics().cores(), value)
}

#[test]
fn a_function_keeps_its_signature_and_gets_its_settings() {
    assert_eq!(cores_after(&String::from("web"), 'x'), (6, 'x'));
}

#[test]
fn the_body_runs_on_the_calling_thread_and_its_local_tasks_are_dropped_there() {
    #[arachne::main]
    async fn body(shared: Rc<RefCell<Vec<i32>>>) -> Rc<i32> {
        let [ends, never_ends] = [(); 2].map(|()| Rc::clone(&shared));
        task::spawn_local(async move { (time::sleep(HOUR).await, drop(never_ends)) });
        let note = async move {
            task::spawn(async {}).await.unwrap();
            ends.borrow_mut().push(support::process::kernel_thread());
        };
        task::spawn_local(note).await.unwrap();
        Rc::new(support::process::kernel_thread())
    }
    let (shared, caller) = (Rc::default(), support::process::kernel_thread());
    assert_eq!(*body(Rc::clone(&shared)), caller);
    assert_eq!(Rc::into_inner(shared).unwrap().into_inner(), [caller]);
}

#[arachne::test(max_cores = 1, takeover_after = None)]
async fn a_stuck_worker_does_not_hold_up_the_body() {
    let stalls = support::stall::Stalls::default();
    arachne::spawn(stalls.job(support::stall::Stall::Blocked));
    stalls.await_started(1);
    time::sleep(Duration::from_millis(1)).await;
    assert_eq!(task::spawn_local(async { 7 }).await.unwrap(), 7);
}

#[arachne::test]
async fn a_test_may_return_an_error_that_is_not_send() -> Result<(), Box<dyn Error>> {
    assert_eq!(tokio::spawn(async { "7".parse::<u8>() }).await??, 7);
    Ok(())
}

#[arachne::test]
#[should_panic = "`lock` may block"]
async fn an_async_body_obeys_the_rules_of_a_task() {
    drop(Mutex::new(()).lock());
}

#[arachne::test(stack_size = 1)]
#[should_panic = "invalid stack_size"]
fn a_bad_setting_is_named() {}

#[arachne::test(start_paused = true)]
async fn a_paused_clock_jumps_to_each_timer_exactly() {
    let (start, order) = (time::now(), Rc::new(RefCell::new(Vec::new())));
    for delay in [3 * HOUR, HOUR + Duration::from_nanos(1), HOUR] {
        let order = Rc::clone(&order);
        task::spawn_local(async move {
            time::sleep(delay).await;
            order.borrow_mut().push(time::now() - start);
        });
    }
    let mut ticks = time::interval(2 * HOUR);
    for hours in [0, 2, 4] {
        assert_eq!(ticks.tick().await - start, hours * HOUR);
    }
    assert_eq!(*order.borrow(), [HOUR, HOUR + Duration::from_nanos(1), 3 * HOUR]);
    assert!(time::timeout(HOUR, std::future::pending::<()>()).await.is_err());
    assert_eq!(time::now() - start, 5 * HOUR);
}

#[arachne::test(start_paused)]
fn every_blocking_wait_goes_by_the_paused_clock() {
    let (start, lock, (_sender, receiver)) =
        (time::now(), Mutex::new(()), channel::unbounded::<()>());
    let held = lock.lock();
    let listener = arachne::net::TcpListener::bind("127.0.0.1:0").unwrap();
    listener.set_accept_timeout(Some(HOUR)).unwrap();
    arachne::sleep(HOUR);
    arachne::block_timeout(HOUR);
    assert!(lock.lock_timeout(HOUR).is_none() && receiver.recv_timeout(HOUR).is_err());
    drop(held);
    assert!(listener.accept().is_err());
    assert!(arachne::with_deadline(time::now() + HOUR, || receiver.recv()).is_err());
    arachne::Builder::new().independent().spawn(|| arachne::sleep(HOUR)).unwrap().join().unwrap();
    assert_eq!(time::now() - start, 7 * HOUR);
}

#[arachne::test(start_paused = true)]
async fn a_paused_clock_waits_for_blocking_jobs_and_loopback() {
    let start = time::now();
    let (near, far) = arachne::net::UnixStream::pair().unwrap();
    for _ in 0..200 {
        time::timeout(HOUR, arachne::spawn_blocking(std::thread::yield_now))
            .await
            .unwrap()
            .unwrap();
        let mut byte = [0];
        let both = futures::future::join(far.read_async(&mut byte), near.write_async(b"x"));
        assert!(time::timeout(HOUR, both).await.is_ok());
    }
    assert_eq!(time::now(), start);
}

#[arachne::test(seed = 1)]
async fn a_real_timer_or_a_socket_is_no_deadlock() {
    let (start, pause) = (Instant::now(), Duration::from_millis(700));
    time::sleep(pause).await;
    assert!(start.elapsed() >= pause);
    let (near, far) = arachne::net::UnixStream::pair().unwrap();
    std::thread::spawn(move || (std::thread::sleep(pause), drop(near)));
    assert_eq!(far.read_async(&mut [0]).await.unwrap(), 0);
}

/// What `#[arachne::test(seed = ..)]` expands to.
fn order_under(seed: u64) -> Vec<usize> {
    arachne::entry::simulate(arachne::entry::builder(true), true, Some(seed), || {
        let (log, logged) = channel::unbounded();
        for number in 0..4 {
            let (of_thread, of_task) = (log.clone(), log.clone());
            arachne::spawn(move || {
                for _ in 0..300 {
                    of_thread.send(number).unwrap();
                    arachne::checkpoint();
                    support::spin_for(Duration::from_micros(10));
                }
            });
            task::spawn(async move {
                time::sleep(HOUR).await;
                of_task.send_async(10 + number).await.unwrap();
            });
        }
        drop(log);
        logged.iter().collect()
    })
}

#[test]
fn a_seed_gives_an_order_that_repeats() {
    assert!((0..3).all(|seed| order_under(seed) == order_under(seed)));
    assert!(order_under(0) != order_under(1));
}

#[test]
fn a_deadlock_fails_with_a_dump_and_the_seed() {
    let deadlock = || {
        static LOCK: Mutex<()> = Mutex::new(());
        let _other = support::fixed(1).spawn_task(std::future::pending::<()>());
        let failed = std::panic::catch_unwind(|| {
            arachne::entry::simulate(arachne::entry::builder(true), true, Some(7), || {
                let _held = LOCK.lock();
                arachne::spawn(|| arachne::sleep(Duration::MAX));
                arachne::Builder::new().name("second").spawn(|| drop(LOCK.lock())).unwrap().join()
            })
        });
        let text = message(&*failed.unwrap_err());
        assert!(text.starts_with("deadlock") && text.lines().count() == 4, "{text}");
        assert!(text.contains("\"second\" blocked") && text.contains("waits for mutex"), "{text}");
    };
    if let Some(output) = child::output(&[], deadlock) {
        let log = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success() && log.contains("failed with seed = 7"), "{log}");
    }
}

#[arachne::test(seed = 3)]
#[should_panic = "deadlock"]
async fn a_task_that_nothing_can_wake_is_a_deadlock() {
    std::future::pending().await
}
