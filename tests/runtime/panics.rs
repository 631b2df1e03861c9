//! User code that panics, wherever the runtime calls it.

use std::panic::{self, catch_unwind};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};

use arachne::task;
use support::{fixed, message, serial};

struct PanicsOnDrop;

impl Drop for PanicsOnDrop {
    fn drop(&mut self) {
        panic::panic_any(PanicsOnDrop);
    }
}

#[test]
fn a_panic_reaches_the_joiner_and_the_caller_of_run() {
    let runtime = fixed(1);
    let payload = runtime.spawn(|| panic!("in a thread")).join().unwrap_err();
    assert_eq!(message(&*payload), "in a thread");
    let error = runtime.block_on(runtime.spawn_task(async { panic!("in a task") })).unwrap_err();
    assert_eq!(error.to_string(), "the task panicked: in a task");
    let payload = catch_unwind(|| runtime.run(|| panic!("in run"))).unwrap_err();
    assert_eq!(message(&*payload), "in run");
}

#[test]
fn the_worker_survives_results_payloads_and_locals_that_panic_on_drop() {
    arachne::local!(static BOMB: PanicsOnDrop = PanicsOnDrop);
    fixed(1).run(|| {
        arachne::spawn(|| PanicsOnDrop);
        arachne::spawn(|| panic::panic_any(PanicsOnDrop));
        task::spawn(async { PanicsOnDrop });
        assert!(arachne::spawn(|| BOMB.with(|_| ())).join().is_ok());
    });
}

#[test]
fn a_future_that_panics_on_drop_still_answers_its_joiner() {
    struct Stubborn(PanicsOnDrop);
    impl Future for Stubborn {
        type Output = ();
        fn poll(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<()> {
            Poll::Pending
        }
    }
    let runtime = fixed(1);
    let task = runtime.spawn_task(Stubborn(PanicsOnDrop));
    task.abort();
    assert!(runtime.block_on(task).unwrap_err().is_cancelled());
}

#[test]
fn the_worker_survives_a_waker_that_panics() {
    struct Fragile;
    impl Wake for Fragile {
        fn wake(self: Arc<Self>) {
            panic!("in a waker");
        }
    }
    fixed(1).run(|| {
        let mut thread = pin!(arachne::spawn(|| 4));
        let waker = Waker::from(Arc::new(Fragile));
        assert!(thread.as_mut().poll(&mut Context::from_waker(&waker)).is_pending());
        arachne::yield_now();
        assert_eq!(arachne::wait(thread).unwrap(), 4);
    });
}

#[test]
fn two_threads_may_block_in_destructors_while_both_unwind() {
    struct YieldsOnDrop;
    impl Drop for YieldsOnDrop {
        fn drop(&mut self) {
            arachne::yield_now();
        }
    }
    serial().run(|| {
        let threads = ["first", "second"].map(|text| {
            arachne::spawn(move || {
                let _guard = YieldsOnDrop;
                panic::resume_unwind(Box::new(text))
            })
        });
        let texts =
            threads.map(|thread: arachne::JoinHandle<()>| message(&*thread.join().unwrap_err()));
        assert_eq!(texts, ["first", "second"]);
        assert!(!std::thread::panicking());
    });
}
