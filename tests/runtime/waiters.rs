//! One waiter neither holds up the others nor wakes them all.

use std::os::unix::net::UnixDatagram;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, mpsc};

use arachne::Builder;
use arachne::delegate::Delegate;
use arachne::io::Waitable;
use arachne::sync::{Mutex, RwLock, Semaphore, channel};
use support::{fixed, hold_until, serial};

/// Two light threads on different cores `wait`, and the first one's core gets stuck. One `release` must
/// then get through to the second. Another is made for the first, afterwards.
fn assert_second_waiter_proceeds(wait: impl Fn() + Sync, mut release: impl FnMut()) {
    let runtime = fixed(2);
    runtime.handle().enter(|| {
        arachne::scope(|scope| {
            let on = |core| support::light_thread().on_core(core);
            let [_first, second] = [0, 1].map(|core| {
                let waiter = on(core).spawn_scoped(scope, &wait).unwrap();
                on(core).spawn(|| ()).unwrap().join().unwrap();
                waiter
            });
            let ((_unstick, stuck), (started, has_started)) =
                (mpsc::channel::<()>(), mpsc::channel());
            on(0).spawn(move || (started.send(()), stuck.recv())).unwrap();
            has_started.recv().unwrap();
            release();
            hold_until("the second waiter has proceeded", || second.is_finished());
            release();
        })
    });
}

#[test]
fn a_waiter_on_a_stuck_core_holds_up_no_other() {
    let (sender, receiver) = channel::unbounded();
    assert_second_waiter_proceeds(|| receiver.recv().unwrap(), || sender.send(()).unwrap());

    let (sender, receiver) = channel::bounded(1);
    sender.send(()).unwrap();
    assert_second_waiter_proceeds(|| sender.send(()).unwrap(), || receiver.recv().unwrap());

    let mutex = Mutex::new(());
    let mut guard = Some(mutex.lock());
    assert_second_waiter_proceeds(|| drop(mutex.lock()), || guard = None);

    let rwlock = RwLock::new(());
    let mut guard = Some(rwlock.write());
    assert_second_waiter_proceeds(|| drop(rwlock.write()), || guard = None);

    let semaphore = Semaphore::new(0);
    assert_second_waiter_proceeds(|| semaphore.acquire().forget(), || semaphore.add_permits(1));

    let (sender, receiver) = arachne::net::UnixDatagram::pair().unwrap();
    let receive = || assert_eq!(receiver.recv(&mut [0]).unwrap(), 1);
    assert_second_waiter_proceeds(receive, || assert_eq!(sender.send(&[0]).unwrap(), 1));
}

#[test]
fn an_event_makes_few_of_a_descriptors_waiters_try_again() {
    const WAITERS: usize = 1000;
    let (sender, receiver) = UnixDatagram::pair().unwrap();
    let (receiver, calls) = (Waitable::new(receiver).unwrap(), AtomicUsize::new(0));
    let receive = |socket: &UnixDatagram| (calls.fetch_add(1, SeqCst), socket.recv(&mut [0])).1;
    let (done, finished) = channel::unbounded();
    serial().run(|| {
        arachne::scope(|scope| {
            for _ in 0..WAITERS {
                scope.spawn(|| done.send(receiver.read_with(receive).unwrap()));
            }
            for _ in 0..WAITERS {
                sender.send(&[0]).unwrap();
                assert_eq!(finished.recv(), Ok(1));
            }
        })
    });
    assert!(calls.load(SeqCst) < 10 * WAITERS, "{calls:?}");
}

#[test]
fn back_pressure_holds_beside_a_stuck_worker() {
    let (runtime, (_unstick, stuck)) = (fixed(2), mpsc::channel::<()>());
    Builder::new().on_core(0).spawn_on(&runtime.handle(), move || stuck.recv()).unwrap();
    let (finished, mut accepted) = (Arc::new(AtomicUsize::new(0)), 0);
    while finished.load(SeqCst) < 2000 {
        let finished_here = Arc::clone(&finished);
        let job = move || {
            support::spin_for(std::time::Duration::from_micros(100));
            finished_here.fetch_add(1, SeqCst);
        };
        accepted += usize::from(runtime.handle().try_spawn(job).is_ok());
        assert!(accepted - finished.load(SeqCst) < 4000);
    }
}

#[test]
fn a_chain_of_sends_between_delegates_does_not_nest() {
    fn pass_on(mut rest: Vec<Delegate<()>>, done: channel::Sender<()>) {
        match rest.pop() {
            Some(next) => next.send(|()| pass_on(rest, done)),
            None => done.try_send(()).unwrap(),
        }
    }
    fixed(1).run(|| {
        let chain: Vec<_> = (0..5000).map(|_| Delegate::designated(0, ()).unwrap()).collect();
        chain.iter().for_each(|delegate| delegate.call(|()| ()));
        let (done, finished) = channel::bounded(1);
        pass_on(chain.clone(), done);
        assert_eq!(finished.recv(), Ok(()));
    });
}
