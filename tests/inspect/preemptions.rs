//! A preemption shows in the metrics, the trace and a dump.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use arachne::inspect::{State, dump};
use serde_json::Value;
use support::{PATIENCE, cores, hold_until};

#[test]
fn each_is_counted_and_traced_and_the_thread_is_runnable_meanwhile() {
    static STOP: AtomicBool = AtomicBool::new(false);
    // A thread that was taken over would leave the worker for good, and never be preempted.
    let runtime = cores(1, 1).takeover_after(Some(PATIENCE));
    let runtime = runtime.preempt_after(Duration::from_micros(100)).build().unwrap();
    let trace = runtime.handle().trace();
    let hog = || {
        while !STOP.load(SeqCst) {
            std::hint::spin_loop()
        }
    };
    let site = format!("{}:{}", file!(), line!() + 1);
    let hogs = [(); 2].map(|()| runtime.spawn(hog));
    hold_until("one is counted", || runtime.metrics().preemptions() > 0);
    let is_waiting = |it: &arachne::inspect::Entry| {
        it.state() == State::Runnable && hogs.iter().any(|hog| hog.thread().id() == it.id())
    };
    hold_until("one is seen to wait", || runtime.run(dump).entries().iter().any(is_waiting));
    STOP.store(true, SeqCst);
    hogs.into_iter().for_each(|hog| hog.join().unwrap());

    let (metrics, count) = (runtime.metrics(), runtime.metrics().preemptions());
    assert!(
        metrics.prometheus().to_string().contains(&format!("arachne_preemptions_total {count}"))
    );
    let mut json = Vec::new();
    trace.write_to(&mut json).unwrap();
    let json: Value = serde_json::from_slice(&json).unwrap();
    let is_mark = |it: &Value| it["name"] == "preemption" && it["args"].to_string().contains(&site);
    assert!(json["traceEvents"].as_array().unwrap().iter().any(is_mark), "{json}");
}
