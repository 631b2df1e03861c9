//! Values and spans that follow a request.

use arachne::{task, wait};
use futures::future::join;
use support::{fixed, message};

arachne::task_local! {
    static REQUEST: u32;
    static USER: String;
}

#[test]
fn requests_on_one_task_never_see_each_others_values() {
    let serve = |id| {
        REQUEST.scope(id, async move {
            task::yield_now().await;
            assert_eq!(REQUEST.scope(0, async { REQUEST.get() }).await, 0);
            assert!(task::spawn(async { REQUEST.try_get() }).await.unwrap().is_err());
            (REQUEST.get(), arachne::spawn_blocking(|| REQUEST.get()).await.unwrap())
        })
    };
    let connection = async move { (join(serve(1), serve(2)).await, REQUEST.try_get().is_err()) };
    assert_eq!(wait(fixed(2).spawn_task(connection)).unwrap(), (((1, 1), (2, 2)), true));
}

#[test]
fn threads_keep_their_values_across_a_block_and_into_blocking_jobs() {
    let serve = |id: u32| {
        let read = || (REQUEST.get(), USER.get());
        let body = move || (arachne::yield_now(), arachne::run_blocking(read)).1;
        arachne::spawn(move || REQUEST.sync_scope(id, || USER.sync_scope(id.to_string(), body)))
    };
    fixed(1).run(|| {
        assert_eq!(
            [1, 2].map(serve).map(|it| it.join().unwrap()),
            [(1, "1".into()), (2, "2".into())]
        );
        assert!(arachne::run_blocking(|| REQUEST.try_get()).is_err());
    });
}

#[test]
fn both_closures_of_a_join_see_the_value() {
    let read = || REQUEST.try_get().ok();
    let join =
        || REQUEST.sync_scope(5, || arachne::join(|| (arachne::yield_now(), read()).1, read));
    let runtime = fixed(1);
    assert_eq!([runtime.run(join), runtime.handle().enter(join)], [(Some(5), Some(5)); 2]);
}

#[test]
fn a_value_is_set_for_a_destructor_and_unset_after_a_panic() {
    struct Reads;
    impl Drop for Reads {
        fn drop(&mut self) {
            assert_eq!(REQUEST.get(), 3);
        }
    }
    let reads = Reads;
    drop(REQUEST.scope(3, async move { drop(reads) }));
    let unset = std::panic::catch_unwind(|| REQUEST.sync_scope(4, || USER.get())).unwrap_err();
    assert!(message(&*unset).contains("is not set here") && REQUEST.try_get().is_err());
}

#[test]
fn the_span_carries_into_blocking_jobs() {
    support::child::isolated(&[], || {
        let log = support::log::capture();
        fixed(1).run(|| {
            tracing::info_span!("request", id = 7).in_scope(|| {
                arachne::run_blocking(|| tracing::info!("first"));
                arachne::spawn_blocking(|| tracing::info!("second")).join().unwrap();
            });
            arachne::run_blocking(|| tracing::info!("third"));
        });
        let in_span =
            |word| log.text().lines().any(|it| it.ends_with(word) && it.contains("request"));
        assert_eq!(["first", "second", "third"].map(in_span), [true, true, false]);
    });
}
