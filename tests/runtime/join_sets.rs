//! `JoinSet`.

use std::future::pending;
use std::sync::Arc;

use arachne::sync::channel;
use arachne::task::{self, JoinSet};
use futures::FutureExt;
use support::{fixed, hold_until};

#[test]
fn results_come_in_the_order_of_ending_whatever_the_outcome() {
    fixed(2).block_on(async {
        let (mut set, (release, released)) = (JoinSet::new(), channel::oneshot());
        set.spawn(async { released.await.unwrap() });
        let never = set.spawn(pending());
        assert!(set.try_join_next().is_none() && set.join_next().now_or_never().is_none());
        set.spawn_blocking(|| panic!("on purpose"));
        assert!(set.join_next().await.unwrap().unwrap_err().is_panic());
        never.abort();
        assert!(set.join_next().await.unwrap().unwrap_err().is_cancelled());
        let ended = task::spawn(async { 1 });
        hold_until("it has ended", || ended.is_finished());
        set.insert(ended);
        release.send(2).unwrap();
        assert_eq!(set.join_all().await, [1, 2]);
    });
}

#[test]
fn every_result_of_many_is_taken_once() {
    let total: u64 = fixed(3).block_on(async {
        (1..=20_000).map(async |it: u64| it).collect::<JoinSet<_>>().join_all().await.iter().sum()
    });
    assert_eq!(total, 20_000 * 20_001 / 2);
}

#[test]
fn a_drop_or_a_shutdown_aborts_the_tasks_and_detaching_does_not() {
    fixed(2).block_on(async {
        let held = Arc::new(());
        let holder = || {
            let held = Arc::clone(&held);
            async move { (pending::<()>().await, drop(held)).0 }
        };
        let mut set: JoinSet<()> = [holder(), holder()].into_iter().collect();
        set.shutdown().await;
        assert!(set.is_empty() && Arc::strong_count(&held) == 1);
        let detached = set.spawn(holder());
        set.detach_all();
        set.spawn(holder());
        drop(set);
        hold_until("one is dropped", || Arc::strong_count(&held) == 2);
        assert!(!detached.is_finished());
    });
}
