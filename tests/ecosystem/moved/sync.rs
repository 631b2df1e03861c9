use std::any::Any;
use std::sync::Arc;

use fastrand::Rng;
use futures::FutureExt;
use futures::future::LocalBoxFuture;

use super::runtime::sync::{Mutex, RwLock, Semaphore};
use super::{Log, Pending, poll_once};

type Guard = Box<dyn Any>;

fn boxed(guard: impl Any) -> Guard {
    Box::new(guard)
}

/// Takes, tries for and releases guards, of the kinds that the two functions tell apart by a number.
fn take_guards(
    random: &mut Rng,
    log: &mut Log,
    wait: impl Fn(u32) -> LocalBoxFuture<'static, Guard>,
    try_take: impl Fn(u32) -> Option<Guard>,
) {
    let (mut pending, mut guards) = (Pending::new(), Vec::new());
    for step in 0..60 {
        let (action, kind) = (random.u8(..7), random.u32(1..4));
        log.add("step", (step, action, kind));
        match action {
            0..3 => pending.start(step, wait(kind)),
            3 => guards.extend(try_take(kind)),
            4 => {}
            _ if guards.is_empty() => {}
            _ => drop(guards.remove(random.usize(..guards.len()))),
        }
        if action == 4 || random.u8(..5) == 0 {
            pending.drop_one(random, log);
        }
        for (step, guard) in pending.settle() {
            log.add("acquired", step);
            guards.push(guard);
        }
        log.add("guards", guards.len());
    }
}

pub(crate) async fn mutex(random: &mut Rng, log: &mut Log) {
    let mutex = Arc::new(Mutex::new(()));
    let own = || Arc::clone(&mutex);
    let wait = |_| pick!(own().lock_owned(), own().lock_owned_async()).map(boxed).boxed_local();
    take_guards(random, log, wait, |_| {
        pick!(own().try_lock_owned().ok(), own().try_lock_owned()).map(boxed)
    });
}

pub(crate) async fn rwlock(random: &mut Rng, log: &mut Log) {
    let lock = Arc::new(RwLock::new(()));
    let own = || Arc::clone(&lock);
    let wait = |kind| match kind {
        1 => pick!(own().write_owned(), own().write_owned_async()).map(boxed).boxed_local(),
        _ => pick!(own().read_owned(), own().read_owned_async()).map(boxed).boxed_local(),
    };
    take_guards(random, log, wait, |kind| match kind {
        1 => pick!(own().try_write_owned().ok(), own().try_write_owned()).map(boxed),
        _ => pick!(own().try_read_owned().ok(), own().try_read_owned()).map(boxed),
    });
}

pub(crate) async fn semaphore(random: &mut Rng, log: &mut Log) {
    let semaphore = Arc::new(Semaphore::new(3));
    let own = || Arc::clone(&semaphore);
    own().add_permits(random.usize(..3));
    let wait = |count| {
        pick!(own().acquire_many_owned(count), own().acquire_many_owned_async(count as usize))
            .map(boxed)
            .boxed_local()
    };
    take_guards(random, log, wait, |count| {
        pick!(
            own().try_acquire_many_owned(count).ok(),
            own().try_acquire_many_owned(count as usize)
        )
        .map(boxed)
    });
    log.add("left", semaphore.available_permits());
}

pub(crate) async fn channels(random: &mut Rng, log: &mut Log) {
    let capacity = random.usize(1..4);
    let (sender, receiver) =
        pick!(tokio::sync::mpsc::channel(capacity), arachne::sync::channel::bounded(capacity));
    let (mut sender, mut receiver, mut sends) = (Some(sender), Some(receiver), Pending::new());
    for step in 0..50 {
        let action = random.u8(..40);
        log.add("step", (step, action));
        match (action, sender.clone(), &mut receiver) {
            (0, ..) => sender = None,
            (1, ..) => receiver = None,
            (2..14, Some(own), _) => sends.start(step, async move {
                pick!(own.send(step), own.send_async(step)).await.map_err(|it| it.0)
            }),
            (14..18, Some(own), _) => log.add(
                "tried",
                (
                    own.try_send(step).map_err(|it| it.into_inner()),
                    pick!(own.is_closed(), own.is_disconnected()),
                ),
            ),
            (18..28, _, Some(own)) => {
                log.add("received", poll_once(pick!(own.recv(), own.recv_async().map(Result::ok))))
            }
            (28..34, _, Some(own)) => log.add("tried", (own.try_recv(), own.len())),
            _ => {}
        }
        if random.u8(..5) == 0 {
            sends.drop_one(random, log);
        }
        log.add("sent", (sends.settle(), sends.len()));
    }
}

pub(crate) async fn oneshots(random: &mut Rng, log: &mut Log) {
    let (sender, receiver) =
        pick!(tokio::sync::oneshot::channel(), arachne::sync::channel::oneshot());
    let (mut sender, mut receiver, mut pending) = (Some(sender), Some(receiver), Pending::new());
    for step in 0..6 {
        match random.u8(..6) {
            0 => sender = None,
            1 => log.add("sent", sender.take().map(|it| it.send(step).is_ok())),
            2 => receiver
                .take()
                .into_iter()
                .for_each(|it| pending.start(step, pick!(it, it.recv_async()).map(Result::ok))),
            3 => pending.drop_one(random, log),
            4 => log.add("tried", receiver.take().map(|mut it| it.try_recv().ok())),
            _ => log.add(
                "closed",
                sender.as_ref().map(|it| pick!(it.is_closed(), it.is_disconnected())),
            ),
        }
        log.add("received", pending.settle());
    }
}

/// `watch`, `broadcast`, `Notify`, `select!` and `join!`, in each runtime's tasks.
pub(crate) async fn tokios_own(random: &mut Rng, log: &mut Log) {
    use tokio::sync::{Notify, broadcast, watch};
    let (count, stop) = (random.usize(..400), Arc::new(Notify::new()));
    let ((changer, mut watcher), (sender, mut receiver)) =
        (watch::channel(0), broadcast::channel(512));
    let stopper = Arc::clone(&stop);
    let listener = super::runtime::task::spawn(async move {
        let mut sum = 0;
        loop {
            tokio::select! {
                biased;
                Ok(number) = receiver.recv() => sum += number,
                () = stop.notified() => return sum + std::iter::from_fn(|| receiver.try_recv().ok()).sum::<usize>(),
            }
        }
    });
    let last = super::runtime::task::spawn(async move {
        while watcher.changed().await.is_ok() {}
        *watcher.borrow()
    });
    (0..count).for_each(|number| _ = (sender.send(number), changer.send(number)));
    drop(changer);
    stopper.notify_one();
    let (sum, last) = tokio::join!(listener, last);
    log.add("heard", (sum.unwrap(), last.unwrap()));
}
