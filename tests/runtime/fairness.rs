//! A loop whose waits are always ready still lets its neighbours, and its own timeout, have a turn.

use std::future::{pending, poll_fn, ready};
use std::io::{Read, Write};
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use arachne::delegate::Delegate;
use arachne::net::{UnixDatagram, UnixStream};
use arachne::sync::channel::{self, Receiver, Sender};
use arachne::sync::{Barrier, Condvar, Mutex, OnceCell, RwLock, Semaphore};
use arachne::time::{self, timeout};
use arachne::{Runtime, task};
use futures::FutureExt;
use futures::future::{BoxFuture, Either, select};
use support::{PATIENCE, serial};

const ZERO: Duration = Duration::ZERO;
const SOON: Duration = Duration::from_millis(2);

/// Things to wait for, none of which is ever contended.
struct Ready {
    mutex: Mutex<()>,
    rwlock: RwLock<()>,
    semaphore: Semaphore,
    condvar: Condvar,
    barrier: Barrier,
    once: OnceCell<()>,
    open: (Sender<()>, Receiver<()>),
    closed: (Sender<()>, Receiver<()>),
    ended_stream: UnixStream,
    datagrams: (UnixDatagram, UnixDatagram),
    delegate: Delegate<()>,
}

impl Ready {
    fn new(runtime: &Runtime) -> Arc<Ready> {
        Arc::new(Ready {
            mutex: Mutex::new(()),
            rwlock: RwLock::new(()),
            semaphore: Semaphore::new(9),
            condvar: Condvar::new(),
            barrier: Barrier::new(1),
            once: OnceCell::new(),
            open: channel::unbounded(),
            closed: (channel::bounded(1).0, channel::bounded(1).1),
            ended_stream: UnixStream::pair().unwrap().0,
            datagrams: UnixDatagram::pair().unwrap(),
            delegate: runtime.run(|| Delegate::designated(0, ()).unwrap()),
        })
    }
}

fn closed_oneshot() -> channel::OneshotReceiver<()> {
    channel::oneshot().1
}

type Call = fn(&Ready);
type Wait = for<'a> fn(&'a Ready) -> BoxFuture<'a, ()>;

macro_rules! calls {
    ($it:ident: $($call:expr,)*) => {
        &[$((stringify!($call), |$it| _ = ($it, $call)),)*]
    };
}

macro_rules! waits {
    ($it:ident: $($wait:expr,)*) => {
        &[$((stringify!($wait), |$it| async move { _ = ($it, $wait) }.boxed()),)*]
    };
}

const CALLS: &[(&str, Call)] = calls![it:
    it.mutex.lock(),
    it.mutex.lock_timeout(ZERO),
    it.rwlock.read(),
    it.rwlock.write(),
    it.semaphore.acquire(),
    it.semaphore.acquire_timeout(ZERO),
    it.condvar.wait_timeout(it.mutex.try_lock().unwrap(), ZERO),
    it.barrier.wait(),
    it.once.get_or_init(|| ()),
    (it.open.0.try_send(()), it.open.1.recv()),
    it.open.1.recv_timeout(ZERO),
    it.closed.0.send(()),
    it.closed.1.recv(),
    closed_oneshot().recv(),
    (&it.ended_stream).read(&mut [0]),
    (&it.ended_stream).write(&[0]),
    it.ended_stream.readable(),
    (it.datagrams.0.send(&[0]), it.datagrams.1.recv(&mut [0])),
    it.delegate.call(|()| ()),
    arachne::sleep(ZERO),
    arachne::block_timeout(ZERO),
    (arachne::current().signal(), arachne::block()),
    arachne::wait(async {}),
    arachne::scope(|_| ()),
];

const WAITS: &[(&str, Wait)] = waits![it:
    it.mutex.lock_async().await,
    it.rwlock.read_async().await,
    it.rwlock.write_async().await,
    it.semaphore.acquire_async().await,
    it.barrier.wait_async().await,
    it.once.get_or_init_async(|| async {}).await,
    (it.open.0.try_send(()), it.open.1.recv_async().await),
    it.closed.0.send_async(()).await,
    it.closed.1.recv_async().await,
    closed_oneshot().recv_async().await,
    it.ended_stream.read_async(&mut [0]).await,
    it.ended_stream.write_async(&[0]).await,
    it.ended_stream.readable_async().await,
    it.delegate.call_async(|()| ()).await,
    time::sleep(ZERO).await,
    time::interval(SOON).tick().await,
    timeout(ZERO, pending::<()>()).await,
];

#[derive(Clone, Copy, Debug)]
enum Combinator {
    Alone,
    SelectOfTwo,
    SelectWithIdle,
    Timeout,
    ExpiredTimeout,
}

/// Repeats `wait` until `stop` is set.
async fn repeat(wait: Wait, under: Combinator, it: Arc<Ready>, stop: Arc<AtomicBool>) {
    let start = Instant::now();
    while !stop.load(SeqCst) {
        assert!(start.elapsed() < PATIENCE, "nothing else had a turn");
        match under {
            Combinator::Alone => wait(&it).await,
            Combinator::SelectOfTwo => drop(select(wait(&it), wait(&it)).await),
            Combinator::SelectWithIdle => drop(select(pin!(pending::<()>()), wait(&it)).await),
            Combinator::Timeout => drop(timeout(PATIENCE, wait(&it)).await),
            Combinator::ExpiredTimeout => drop(timeout(ZERO, wait(&it)).await),
        }
    }
}

/// Returns a flag that a thread, bound to the same worker, sets after a sleep.
fn set_by_neighbour() -> Arc<AtomicBool> {
    let flag = Arc::new(AtomicBool::new(false));
    let set = Arc::clone(&flag);
    let neighbour = move || (arachne::sleep(Duration::from_micros(100)), set.store(true, SeqCst));
    arachne::Builder::new().on_core(0).spawn(neighbour).unwrap();
    flag
}

fn each_wait(mut check: impl FnMut(&Runtime, Wait, Combinator, Arc<Ready>)) {
    use Combinator::*;
    let runtime = serial();
    for (name, wait) in WAITS {
        for under in [Alone, SelectOfTwo, SelectWithIdle, Timeout, ExpiredTimeout] {
            println!("{name}, {under:?}");
            check(&runtime, *wait, under, Ready::new(&runtime));
        }
    }
}

#[test]
fn a_neighbour_of_any_blocking_call_gets_a_turn() {
    let runtime = serial();
    for (name, call) in CALLS {
        let it = Ready::new(&runtime);
        runtime.run(|| {
            let (stop, start) = (set_by_neighbour(), Instant::now());
            while !stop.load(SeqCst) {
                assert!(start.elapsed() < PATIENCE, "{name} starves its neighbour");
                call(&it);
            }
        });
    }
}

#[test]
fn a_neighbour_of_any_future_gets_a_turn() {
    each_wait(|runtime, wait, under, it| {
        let looping = || repeat(wait, under, Arc::clone(&it), set_by_neighbour());
        runtime.run(|| {
            arachne::wait(task::spawn(looping())).unwrap();
            arachne::wait(looping());
            runtime.block_on(looping());
        });
    });
}

#[test]
fn a_timer_that_races_any_future_fires() {
    each_wait(|runtime, wait, under, it| {
        let looping = || repeat(wait, under, Arc::clone(&it), Arc::default());
        let race = || {
            let (limited, raced) = (timeout(SOON, looping()), looping().boxed());
            async { (limited.await.unwrap_err(), drop(select(raced, time::sleep(SOON)).await)) }
        };
        runtime.block_on(runtime.spawn_task(race())).unwrap();
        runtime.run(|| arachne::wait(race()));
        runtime.block_on(race());
    });
}

#[test]
fn a_turn_of_few_calls_that_are_far_apart_ends_too() {
    serial().run(|| {
        let (stop, mutex) = (set_by_neighbour(), Mutex::new(()));
        let has_stopped = |_| {
            std::thread::sleep(Duration::from_millis(50));
            drop(mutex.lock());
            stop.load(SeqCst)
        };
        // That is fewer calls than would spend the budget.
        assert!((0..100).any(has_stopped));
    });
}

#[test]
fn a_future_that_computes_before_its_call_in_every_poll_ends() {
    let receives = || async {
        let (sender, receiver) = channel::bounded(1);
        sender.send_async(7).await.unwrap();
        let (mut limit, mut polls) = (pin!(time::sleep(PATIENCE)), 0);
        poll_fn(|cx| {
            polls += 1;
            assert!(polls < 20 && limit.poll_unpin(cx).is_pending());
            std::thread::sleep(Duration::from_millis(30));
            pin!(receiver.recv_async()).poll(cx)
        })
        .await
    };
    let runtime = serial();
    assert_eq!(runtime.block_on(runtime.spawn_task(receives())).unwrap(), Ok(7));
    assert_eq!(runtime.run(|| arachne::wait(receives())), Ok(7));
    assert_eq!(runtime.block_on(receives()), Ok(7));
}

#[test]
fn a_task_of_few_calls_that_are_far_apart_yields_too() {
    let runtime = serial();
    let looping = runtime.spawn_task(async {
        let mutex = Mutex::new(());
        let calls = async {
            for _ in 0..100 {
                std::thread::sleep(Duration::from_millis(50));
                drop(mutex.lock_async().await);
            }
        };
        // The second future is ready, but is polled only once the first has yielded.
        matches!(select(pin!(calls), ready(())).await, Either::Right(_))
    });
    assert!(runtime.block_on(looping).unwrap());
}
