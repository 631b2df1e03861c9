//! Each mistake gets an error that names its cause.

use std::panic::catch_unwind;
use std::time::Duration;

use arachne::policy::Estimator;
use arachne::{Builder, Class, Error, Runtime, RuntimeBuilder};
use support::child::isolated;
use support::{fixed, message};

#[track_caller]
fn assert_refused(settings: RuntimeBuilder, expected: &str) {
    let text = settings.build().unwrap_err().to_string();
    assert!(text.contains(expected), "{text}");
}

#[test]
fn runtime_settings() {
    let new = Runtime::builder;
    assert_refused(new().max_cores(0), "max_cores = 0");
    assert_refused(new().min_cores(3).max_cores(2), "min_cores = 3: it is above max_cores = 2");
    assert_refused(new().min_cores(100_000), "min_cores = 100000");
    assert_refused(new().stack_size(0), "stack_size = 0");
    assert_refused(new().stack_size(usize::MAX), "stack_size = 18446744073709551615");
    assert_refused(new().priority(8), "priority = 8");
    assert_refused(
        new().arbiter(arachne::UseArbiter::Required).socket("/nowhere"),
        "no arbiter answers at /nowhere",
    );
    assert_refused(new().max_blocking_threads(0), "max_blocking_threads = 0");
    assert_refused(new().estimator(Estimator::new().load_factor(0.0)), "load_factor = 0");
    assert_eq!(new().max_cores(usize::MAX).build().unwrap().run(|| 1), 1);
}

#[test]
fn a_variable_that_is_no_number_is_refused_unless_code_overrides_it() {
    isolated(&[("ARACHNE_MAX_CORES", "four")], || {
        assert_refused(Runtime::builder(), "ARACHNE_MAX_CORES = \"four\"");
        assert!(message(&*catch_unwind(|| arachne::run(|| ())).unwrap_err()).contains("four"));
        assert!(Runtime::builder().max_cores(1).build().is_ok());
    });
}

#[test]
fn variables_may_have_spaces_and_are_named_when_they_conflict() {
    isolated(&[("ARACHNE_MIN_CORES", " 1\n"), ("ARACHNE_MAX_CORES", "\t1 ")], || {
        let metrics = Runtime::new().unwrap().metrics();
        assert_eq!((metrics.cores(), metrics.workers().len()), (1, 1));
        assert_refused(Runtime::builder().min_cores(2), "above ARACHNE_MAX_CORES = 1");
    });
}

#[test]
fn thread_options() {
    let check = || {
        let new = Builder::new;
        for (builder, expected) in [
            (new().stack_size(1 << 50), "stack_size = 1125899906842624"),
            (new().stack_size(64), "stack_size = 64"),
            (new().class(Class::new(9)), "class = 9"),
            (new().class(Class::new(64)), "class = 64"),
            (new().class(Class::new(255)), "class = 255"),
            (new().on_core(1), "on_core = 1: the runtime holds 1"),
            (new().class(Class::EXCLUSIVE).on_core(0), "on_core = 0"),
        ] {
            let text = builder.spawn(|| ()).unwrap_err().to_string();
            assert!(text.contains(expected), "{text}");
        }
    };
    let runtime = fixed(1);
    runtime.run(check);
    runtime.handle().enter(check);
}

#[test]
fn calls_that_need_a_runtime_say_so() {
    let calls: [fn(); 6] = [
        || drop(arachne::spawn(|| ())),
        || drop(arachne::try_spawn(|| ())),
        || drop(arachne::spawn_blocking(|| ())),
        || drop(arachne::task::spawn(async {})),
        || drop(arachne::Handle::current()),
        || arachne::scope(|_| ()),
    ];
    for call in calls {
        assert!(message(&*catch_unwind(call).unwrap_err()).contains("needs an Arachne runtime"));
    }
    assert!(matches!(Builder::new().spawn(|| ()), Err(Error::NoRuntime)));
}

#[test]
fn a_blocking_call_in_a_task_panics_even_if_it_would_not_wait() {
    let calls: [(&str, fn()); 8] = [
        ("`join`", || drop(arachne::spawn(|| ()).join())),
        ("`block`", || {
            arachne::current().signal();
            arachne::block();
        }),
        ("`block_timeout`", || arachne::block_timeout(Duration::ZERO)),
        ("`sleep`", || arachne::sleep(Duration::ZERO)),
        ("`yield_now`", arachne::yield_now),
        ("`wait`", || arachne::wait(async {})),
        ("`block_on`", || arachne::Handle::current().block_on(async {})),
        ("`scope`", || arachne::scope(|_| ())),
    ];
    let runtime = fixed(1);
    for (name, call) in calls {
        let task = runtime.spawn_task(async move { call() });
        let text = runtime.block_on(task).unwrap_err().to_string();
        assert!(text.contains(name) && text.contains("_async"), "{text}");
    }
}
