//! Timers fire, and never early.

use std::time::{Duration, Instant};

use arachne::time::{self, MissedTickBehavior};
use arachne::{Builder, Class, task};
use support::fixed;

use crate::poll;

async fn sleep_many(seed: u64) {
    let mut random = fastrand::Rng::with_seed(seed);
    for _ in 0..100 {
        let scale = random.u32(10..21);
        let (start, duration) = (Instant::now(), Duration::from_nanos(random.u64(..1 << scale)));
        time::sleep(duration).await;
        assert!(start.elapsed() >= duration);
    }
}

/// With no spin, the shortest of these expire just as the worker goes to sleep.
#[test]
fn sleeps_end_and_are_never_early_wherever_they_are_polled() {
    let runtime = support::cores(0, 2).idle_spin(Duration::ZERO).build().unwrap();
    let (task, thread) =
        (runtime.spawn_task(sleep_many(1)), runtime.spawn(|| arachne::wait(sleep_many(2))));
    arachne::wait(sleep_many(3));
    futures::executor::block_on(sleep_many(4));
    assert!(arachne::wait(task).is_ok() && thread.join().is_ok());
}

#[test]
fn zero_and_the_maximum_work() {
    fixed(1).block_on(task_of(async {
        time::sleep(Duration::ZERO).await;
        time::sleep_until(Instant::now() - Duration::from_secs(1)).await;
        assert_eq!(time::timeout(Duration::ZERO, async { 1 }).await, Ok(1));
        assert!(time::timeout(Duration::ZERO, time::sleep(Duration::MAX)).await.is_err());
        assert!(time::timeout(Duration::MAX, time::sleep(Duration::from_millis(1))).await.is_ok());
        let mutex = arachne::sync::Mutex::new(());
        for _ in 0..200 {
            assert!(
                time::timeout(Duration::ZERO, mutex.lock_async()).await.is_ok(),
                "the budget won"
            );
        }
        let (mut never, mut always) =
            (time::interval(Duration::MAX), time::interval(Duration::ZERO));
        never.tick().await;
        assert!(time::timeout(Duration::from_millis(1), never.tick()).await.is_err());
        assert_eq!(always.tick().await, always.tick().await);
    }));
}

async fn task_of(body: impl Future<Output = ()> + Send + 'static) {
    task::spawn(body).await.unwrap();
}

#[test]
fn an_interval_keeps_its_schedule_and_handles_missed_ticks_as_told() {
    let period = Duration::from_millis(2);
    for behavior in [MissedTickBehavior::Burst, MissedTickBehavior::Skip, MissedTickBehavior::Delay]
    {
        let start = Instant::now() - 5 * period - period / 2;
        let mut interval = time::interval_at(start, period);
        interval.set_missed_tick_behavior(behavior);
        assert_eq!(arachne::wait(interval.tick()), start);
        let gap = arachne::wait(interval.tick()) - start;
        assert!(match behavior {
            MissedTickBehavior::Burst => gap == period,
            MissedTickBehavior::Skip =>
                gap >= 6 * period && gap.as_nanos().is_multiple_of(period.as_nanos()),
            _ => gap >= 6 * period + period / 2,
        });
    }
}

#[test]
fn a_timer_survives_the_loss_of_its_workers_core_and_of_its_runtime() {
    let (runtime, duration, start) = (fixed(1), Duration::from_millis(30), Instant::now());
    let sleeper = runtime.spawn_task(time::sleep(duration));
    let mut orphan = time::sleep(3 * duration);
    runtime.run(|| _ = poll(&mut orphan));
    let tenant =
        Builder::new().class(Class::EXCLUSIVE).spawn_on(&runtime.handle(), arachne::block).unwrap();
    arachne::wait(sleeper).unwrap();
    tenant.thread().signal();
    tenant.join().unwrap();
    drop(runtime);
    arachne::wait(orphan);
    assert!(start.elapsed() >= 3 * duration);
}

#[test]
fn a_loop_of_waits_that_are_too_short_to_block_lets_its_neighbours_run() {
    use arachne::sync::{Condvar, Mutex, channel};
    let waits: [fn(); 4] = [
        || arachne::sleep(Duration::ZERO),
        || arachne::block_timeout(Duration::ZERO),
        || _ = channel::oneshot::<()>().1.recv_timeout(Duration::ZERO),
        || drop(Condvar::new().wait_timeout(Mutex::new(()).lock(), Duration::ZERO)),
    ];
    support::serial().run(|| {
        for wait in waits {
            let neighbour = arachne::spawn(|| ());
            assert!((0..10_000_000).any(|_| (wait(), neighbour.is_finished()).1));
        }
    });
}

#[test]
fn a_timer_that_expires_just_as_its_worker_goes_to_sleep_fires() {
    for spin in [0, 20].map(Duration::from_micros) {
        let runtime = support::cores(1, 1).idle_spin(spin).build().unwrap();
        // Nothing else would wake the worker, and the deadlines sweep across the end of its spin.
        let sleeper = runtime
            .spawn(|| (0..4000).for_each(|step| arachne::sleep(Duration::from_nanos(10 * step))));
        support::hold_until("every sleep has ended", || sleeper.is_finished());
    }
}
