//! The parts of a request have its context, and it never succeeds without them.

use std::panic::{self, AssertUnwindSafe};
use std::time::Duration;

use arachne::delegate::Delegate;
use arachne::policy::StagePolicy;
use arachne::stage::Stage;
use arachne::{Builder, JoinErrorExt, Priority, block, scope, sleep, with_deadline, yield_now};
use support::{cores, fixed, message, serial};
use tracing::Span;

use crate::cancel::repeat_until;
use crate::deadlines::{late, soon};

arachne::task_local!(static REQUEST: u32);

fn context() -> (Option<&'static str>, Option<u32>, Priority, bool) {
    let span = Span::current().metadata().map(|it| it.name());
    (span, REQUEST.try_get().ok(), arachne::current_priority(), arachne::time_left().is_some())
}

#[test]
fn each_kind_of_part_has_all_four_and_other_work_does_not() {
    support::child::isolated(&[], || {
        tracing::subscriber::set_global_default(tracing_subscriber::registry()).unwrap();
        let mut policy = StagePolicy::default();
        let stage = Stage::add(&mut policy, "stage").unwrap();
        let request = move || {
            let whole = (Some("request"), Some(7), Priority::High, true);
            assert_eq!(scope(|scope| scope.spawn(context).join().unwrap()), whole);
            assert_eq!(
                scope(|scope| Builder::new().spawn_scoped(scope, context).unwrap().join().unwrap()),
                whole
            );
            assert_eq!(arachne::join(context, context), (whole, whole));
            assert_eq!(arachne::join(|| sleep(Duration::from_millis(1)), context).1, whole);
            assert_eq!((arachne::run_blocking(context), stage.run(context)), (whole, whole));
            for delegate in
                [0, 1].map(|core| Delegate::designated(core, None).unwrap()).iter().cycle().take(20)
            {
                delegate.send(|seen| *seen = Some(context()));
                assert_eq!(
                    delegate.call(|seen| (context(), *seen)),
                    (whole, Some((None, None, Priority::Normal, false)))
                );
                assert_eq!(arachne::wait(delegate.call_async(|_| context())), whole);
            }
            assert_eq!(
                arachne::spawn_blocking(context).join().unwrap(),
                (Some("request"), Some(7), Priority::High, false)
            );
            assert_eq!(
                arachne::spawn(context).join().unwrap(),
                (None, None, Priority::High, false)
            );
            assert_eq!(context(), whole);
        };
        let request = move || {
            REQUEST.sync_scope(7, || {
                tracing::info_span!("request").in_scope(|| with_deadline(late(), request))
            })
        };
        let runtime = cores(2, 2).policy(policy).build().unwrap();
        Builder::new()
            .priority(Priority::High)
            .spawn_on(&runtime.handle(), request)
            .unwrap()
            .join()
            .unwrap()
            .unwrap();
    });
}

fn failure(body: impl FnOnce() + Send) -> String {
    message(&*fixed(2).run(|| panic::catch_unwind(AssertUnwindSafe(body))).unwrap_err()).to_owned()
}

#[test]
fn a_part_that_ran_out_of_time_fails_its_scope_unless_it_is_joined_or_cancelled() {
    let lost = failure(|| scope(|scope| _ = with_deadline(soon(), || scope.spawn(block))));
    assert!(lost.contains("ran out of time"), "{lost}");
    fixed(2).run(|| {
        scope(|scope| {
            let [joined, ended] =
                with_deadline(soon(), || [(); 2].map(|()| scope.spawn(block))).unwrap();
            assert!(joined.join().unwrap_err().is_elapsed());
            repeat_until(|| ended.is_finished());
            ended.cancel();
            scope.spawn(block).cancel();
        });
    });
}

#[test]
fn a_scope_that_is_certain_to_panic_cancels_its_threads() {
    let frayed = || panic::resume_unwind(Box::new("frayed"));
    assert_eq!(failure(|| scope(|scope| (scope.spawn(block), frayed()).1)), "frayed");
    assert_eq!(
        failure(|| scope(|scope| _ = (scope.spawn(block), scope.spawn(frayed)))),
        "a scoped thread panicked"
    );
    let passed_on = failure(|| {
        scope(|scope| {
            scope.spawn(frayed);
            scope.spawn(block).join().unwrap_or_else(|cause| panic::resume_unwind(cause));
        });
    });
    assert_eq!(passed_on, "a scoped thread panicked");
}

#[test]
fn a_panic_that_can_still_be_joined_cancels_nothing() {
    serial().run(|| {
        scope(|scope| {
            let failed = scope.spawn(|| panic::resume_unwind(Box::new(())));
            let sibling = scope.spawn(|| (0..10).for_each(|_| yield_now()));
            assert!(sibling.join().is_ok() && failed.join().is_err());
        });
    });
}
