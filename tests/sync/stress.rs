//! Threads, tasks and OS threads of two runtimes share each primitive, while cores come and go.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use arachne::sync::{Barrier, Condvar, Mutex, RwLock, Semaphore, SpinLock, channel};
use arachne::{task, time};
use fastrand::Rng;
use support::random_policy::RandomPolicy;

const PARTIES: usize = 10;
const ROUNDS: usize = 300;

/// Runs each party's future as a task, on a thread or on an OS thread. It is told its number, and
/// whether it may block.
fn mix<F: Future<Output = ()> + Send + 'static>(party: impl Fn(usize, bool) -> F) {
    let runtimes =
        [1, 2].map(|seed| support::cores(0, 3).policy(RandomPolicy::new(seed)).build().unwrap());
    let start = |number: usize| -> Box<dyn FnOnce()> {
        let (runtime, future) = (&runtimes[number / 5], party(number, number % 5 > 1));
        match number % 5 {
            0 | 1 => Box::new({
                let task = runtime.spawn_task(future);
                || arachne::wait(task).unwrap()
            }),
            2 | 3 => Box::new({
                let thread = runtime.spawn(|| arachne::wait(future));
                || thread.join().unwrap()
            }),
            _ => Box::new({
                let thread = std::thread::spawn(|| arachne::wait(future));
                || thread.join().unwrap()
            }),
        }
    };
    (0..PARTIES).map(start).collect::<Vec<_>>().into_iter().for_each(|join| join());
}

fn brief(random: &mut Rng) -> Duration {
    Duration::from_micros(random.u64(..60))
}

#[test]
fn locks_exclude_despite_timeouts_and_cancellation() {
    let shared = Arc::new((
        Mutex::new(0),
        RwLock::new([0; 2]),
        Semaphore::new(3),
        SpinLock::new(0),
        AtomicUsize::new(0),
    ));
    mix(|number, may_block| {
        let (shared, mut random) = (Arc::clone(&shared), Rng::with_seed(number as u64));
        async move {
            let (mutex, pair, semaphore, spin, inside) = &*shared;
            for _ in 0..ROUNDS {
                let mut count = loop {
                    let limit = brief(&mut random);
                    let guard = if may_block {
                        mutex.lock_timeout(limit)
                    } else {
                        time::timeout(limit, mutex.lock_async()).await.ok()
                    };
                    if let Some(guard) = guard {
                        break guard;
                    }
                };
                let seen = *count;
                task::yield_now().await;
                *count = seen + 1;
                drop(count);

                let mut halves = if may_block { pair.write() } else { pair.write_async().await };
                halves[0] += 1;
                task::yield_now().await;
                halves[1] += 1;
                drop(halves);
                if let Ok(halves) = time::timeout(brief(&mut random), pair.read_async()).await {
                    assert_eq!(halves[0], halves[1]);
                }

                let _permit =
                    if may_block { semaphore.acquire() } else { semaphore.acquire_async().await };
                assert!(inside.fetch_add(1, SeqCst) < 3);
                task::yield_now().await;
                inside.fetch_sub(1, SeqCst);
                *spin.lock() += 1;
            }
        }
    });
    let total = PARTIES * ROUNDS;
    assert_eq!((*shared.0.lock(), *shared.1.read(), *shared.3.lock()), (total, [total; 2], total));
    assert_eq!(shared.2.available_permits(), 3);
}

#[test]
fn a_condition_variable_and_a_barrier_keep_parties_in_step() {
    let shared =
        Arc::new((Mutex::new(0), Condvar::new(), Barrier::new(PARTIES), AtomicUsize::new(0)));
    mix(|number, may_block| {
        let shared = Arc::clone(&shared);
        async move {
            let (turn, changed, barrier, leaders) = &*shared;
            for round in 0..ROUNDS / 3 {
                let mut turn = turn.lock_async().await;
                while *turn != round * PARTIES + number {
                    turn =
                        if may_block { changed.wait(turn) } else { changed.wait_async(turn).await };
                }
                *turn += 1;
                drop(turn);
                changed.notify_all();
                let passed = if may_block { barrier.wait() } else { barrier.wait_async().await };
                leaders.fetch_add(passed.is_leader().into(), SeqCst);
            }
        }
    });
    assert_eq!(shared.3.load(SeqCst), ROUNDS / 3);
}

#[test]
fn each_message_arrives_once_and_in_its_senders_order() {
    for (sender, receiver) in
        [channel::bounded(0), channel::bounded(1), channel::bounded(7), channel::unbounded()]
    {
        let senders = SpinLock::new(vec![sender; PARTIES / 2]);
        let received = Arc::new(SpinLock::new(Vec::new()));
        mix(|number, may_block| {
            let sender = number.is_multiple_of(2).then(|| senders.lock().pop().unwrap());
            let (receiver, received, mut random) =
                (receiver.clone(), Arc::clone(&received), Rng::with_seed(number as u64));
            async move {
                if let Some(sender) = sender {
                    for message in (0..ROUNDS).map(|round| (number, round)) {
                        if !may_block {
                            sender.send_async(message).await.unwrap();
                        } else if let Err(unsent) = sender.send_timeout(message, brief(&mut random))
                        {
                            sender.send(unsent.into_inner()).unwrap();
                        }
                    }
                    return;
                }
                let mut latest = [None; PARTIES];
                loop {
                    let next = match time::timeout(brief(&mut random), receiver.recv_async()).await
                    {
                        Ok(next) => next,
                        Err(_) if may_block => receiver.recv(),
                        Err(_) => continue,
                    };
                    let Ok((from, round)) = next else { return };
                    assert!(latest[from].replace(round) < Some(round));
                    received.lock().push((from, round));
                }
            }
        });
        received.lock().sort_unstable();
        let sent =
            (0..PARTIES).step_by(2).flat_map(|from| (0..ROUNDS).map(move |round| (from, round)));
        assert!(received.lock().iter().copied().eq(sent));
    }
}
