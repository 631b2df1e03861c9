//! A preemption shows in the metrics, the trace and a dump.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use arachne::inspect::{Entry, State, dump};
use serde_json::Value;
use support::{cores, hold_until};

#[test]
fn each_is_counted_and_traced_and_the_thread_is_runnable_meanwhile() {
    let runtime = cores(1, 1).preempt_after(Duration::from_micros(100)).build().unwrap();
    let trace = runtime.handle().trace();
    let site = format!("{}:{}", file!(), line!() + 4);
    let sees_a_hog_wait = || {
        let is_hogging = AtomicBool::new(false);
        arachne::scope(|scope| {
            let hog = scope.spawn(|| {
                is_hogging.store(true, SeqCst);
                while is_hogging.load(SeqCst) {
                    std::hint::spin_loop()
                }
            });
            while !is_hogging.load(SeqCst) {
                arachne::yield_now();
            }
            let dump = dump();
            is_hogging.store(false, SeqCst);
            let is_hog = |it: &&Entry| it.id() == hog.thread().id();
            dump.entries().iter().find(is_hog).unwrap().state() == State::Runnable
        })
    };
    // On a slow machine a turn may be left to takeover, so each try has a new one.
    hold_until("one is seen to wait", || {
        runtime.run(sees_a_hog_wait) && runtime.metrics().preemptions() > 0
    });

    let metrics = runtime.metrics();
    let count = metrics.preemptions();
    assert!(
        metrics.prometheus().to_string().contains(&format!("arachne_preemptions_total {count}"))
    );
    let mut json = Vec::new();
    trace.write_to(&mut json).unwrap();
    let json: Value = serde_json::from_slice(&json).unwrap();
    let is_mark = |it: &Value| it["name"] == "preemption" && it["args"].to_string().contains(&site);
    assert!(json["traceEvents"].as_array().unwrap().iter().any(is_mark), "{json}");
}
