//! A loop on tokio's channels that is always ready starves nothing, wherever it is polled.

use std::time::Duration;

use arachne::{task, wait};
use support::cores;
use tokio::sync::{mpsc, watch};

async fn pass_messages(count: usize) {
    let ((sender, mut receiver), (changer, mut watcher)) = (mpsc::channel(1), watch::channel(0));
    for number in 0..count {
        sender.send(number).await.unwrap();
        changer.send(receiver.recv().await.unwrap()).unwrap();
        watcher.changed().await.unwrap();
    }
}

async fn starves_nothing(hosts_tokio: bool) {
    let (limit, endless) = (Duration::from_millis(2), || pass_messages(usize::MAX));
    assert!(arachne::time::timeout(limit, endless()).await.is_err());
    assert!(!hosts_tokio || tokio::time::timeout(limit, endless()).await.is_err());
    tokio::select! {
        () = endless() => unreachable!(),
        neighbour = task::spawn(async { 7 }) => assert_eq!(neighbour.unwrap(), 7),
    }
}

#[test]
fn in_a_task_a_local_task_or_a_wait() {
    for hosts_tokio in [false, true] {
        let runtime = cores(1, 1)
            .independent_threads(true)
            .takeover_after(None)
            .tokio(hosts_tokio)
            .build()
            .unwrap();
        wait(runtime.spawn_task(starves_nothing(hosts_tokio))).unwrap();
        runtime.run(|| wait(task::spawn_local(starves_nothing(hosts_tokio)))).unwrap();
        runtime.run(|| wait(starves_nothing(hosts_tokio)));
        runtime.block_on(starves_nothing(hosts_tokio));
    }
}

#[test]
fn the_budget_ends_with_the_poll() {
    let spend_and_go_on = || {
        wait(pass_messages(1000));
        futures::executor::block_on(pass_messages(1000));
        assert!(tokio::task::coop::has_budget_remaining());
    };
    support::serial().run(|| {
        wait(task::spawn(pass_messages(1000))).unwrap();
        support::light_thread().spawn(spend_and_go_on).unwrap().join().unwrap();
        spend_and_go_on();
    });
}

#[tokio::test]
async fn a_wait_on_a_worker_of_tokios_outlasts_the_budget() {
    let waiting =
        async { (wait(pass_messages(1000)), tokio::task::coop::has_budget_remaining()).1 };
    assert!(tokio::spawn(waiting).await.unwrap());
}
