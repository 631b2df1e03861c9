use std::sync::{Arc, Mutex, mpsc};

use fastrand::Rng;
use tokio::sync::oneshot;

use super::runtime::task::{self, JoinError, JoinSet};
use super::{Log, poll_once};

/// Work that waits until it is told to return or to panic, and says when it has been dropped.
fn controlled(
    number: usize,
) -> (impl Future<Output = usize>, oneshot::Sender<bool>, oneshot::Receiver<()>) {
    let ((order, orders), (alive, is_dropped)) = (oneshot::channel(), oneshot::channel());
    let work = async move {
        let _alive = alive;
        match orders.await {
            Ok(true) => std::panic::resume_unwind(Box::new(number)),
            Ok(false) => number,
            Err(_) => std::future::pending().await,
        }
    };
    (work, order, is_dropped)
}

fn outcome(result: Result<usize, JoinError>) -> String {
    let describe = |error: JoinError| {
        (error.is_cancelled(), error.try_into_panic().ok().map(|it| it.downcast::<usize>().ok()))
    };
    format!("{:?}", result.map_err(describe))
}

pub(crate) async fn spawns(random: &mut Rng, log: &mut Log) {
    let (work, order, is_dropped) = controlled(random.usize(..9));
    let mut handle = if random.bool() { task::spawn(work) } else { task::spawn_local(work) };
    for _ in 0..random.u8(..3) {
        log.add("early", (poll_once(&mut handle).map(outcome), handle.is_finished()));
        task::yield_now().await;
    }
    let (abort, is_joined) = (handle.abort_handle(), random.bool());
    let handle = is_joined.then_some(handle);
    match random.u8(..3) {
        0 => abort.abort(),
        ending => order.send(ending == 1).unwrap(),
    }
    let _ = is_dropped.await;
    while !abort.is_finished() {
        task::yield_now().await;
    }
    if let Some(handle) = handle {
        handle.abort();
        log.add("joined", outcome(handle.await));
    }
    log.add("ended", is_joined);
}

pub(crate) async fn join_sets(random: &mut Rng, log: &mut Log) {
    let (mut set, mut running) = (JoinSet::new(), Vec::new());
    for step in 0..random.usize(1..20) {
        match random.u8(..4) {
            0 | 1 => {
                let (work, order, is_dropped) = controlled(step);
                running.push((
                    if random.bool() { set.spawn(work) } else { set.spawn_local(work) },
                    order,
                    is_dropped,
                ));
            }
            2 if !running.is_empty() => {
                let (abort, order, _) = running.remove(random.usize(..running.len()));
                if random.bool() {
                    abort.abort()
                } else {
                    order.send(random.bool()).unwrap()
                }
                log.add("joined", set.join_next().await.map(outcome));
            }
            _ => log.add(
                "early",
                (
                    poll_once(set.join_next()).map(|it| it.map(outcome)),
                    set.try_join_next().map(outcome),
                    set.len(),
                ),
            ),
        }
    }
    let ending = random.u8(..4);
    match ending {
        0 => set.shutdown().await,
        1 => set.abort_all(),
        2 => set.detach_all(),
        _ => set = JoinSet::new(),
    }
    while let Some(result) = set.join_next().await {
        log.add("left", outcome(result));
    }
    for (_, order, is_dropped) in running {
        log.add("goes on", ending == 2 && order.send(false).is_ok());
        let _ = is_dropped.await;
    }
    log.add("ended", set.len());
}

pub(crate) async fn blocking_jobs(random: &mut Rng, log: &mut Log) {
    let ((go, goes), (done, is_done)) = (mpsc::channel(), oneshot::channel());
    let job = move || {
        let panics = goes.recv().unwrap();
        done.send(()).unwrap();
        if panics { std::panic::resume_unwind(Box::new(())) } else { 7 }
    };
    let mut handle = pick!(task::spawn_blocking(job), arachne::spawn_blocking(job));
    log.add("early", (poll_once(&mut handle).is_some(), handle.is_finished()));
    let handle = random.bool().then_some(handle);
    go.send(random.bool()).unwrap();
    log.add("has run", is_done.await);
    if let Some(handle) = handle {
        log.add("joined", handle.await.ok());
    }
}

pub(crate) async fn task_locals(random: &mut Rng, log: &mut Log) {
    super::runtime::task_local!(
        static VALUE: usize;
    );
    struct Notes(Arc<Mutex<Vec<Option<usize>>>>);
    impl Notes {
        fn add(&self) {
            self.0.lock().unwrap().push(VALUE.try_with(|it| *it).ok());
        }
    }
    impl Drop for Notes {
        fn drop(&mut self) {
            self.add();
        }
    }
    let (notes, [outer, inner]) = (Arc::default(), [random.usize(..9), random.usize(..9)]);
    let [own, nested, spawned] = [(); 3].map(|()| Notes(Arc::clone(&notes)));
    let mut scope = Box::pin(VALUE.scope(outer, async move {
        own.add();
        futures::pending!();
        VALUE.scope(inner, async move { (nested.add(), futures::pending!()) }).await;
        VALUE.sync_scope(inner + 1, || own.add());
        futures::pending!();
        task::spawn(async move { drop(spawned) }).await.unwrap();
    }));
    let polls = random.usize(..4);
    (0..polls)
        .for_each(|_| log.add("outside", (poll_once(&mut scope), VALUE.try_with(|it| *it).ok())));
    if polls == 3 && random.bool() {
        scope.await
    } else {
        drop(scope)
    }
    log.add("seen", notes.lock().unwrap());
}
