//! The trace of turns and cores.

use arachne::Builder;
use arachne::inspect::Trace;
use serde_json::Value;
use support::{cores, fixed, hold_until};

fn events(trace: &Trace) -> Vec<Value> {
    let mut json = Vec::new();
    trace.write_to(&mut json).unwrap();
    serde_json::from_slice::<Value>(&json).unwrap()["traceEvents"].as_array().unwrap().clone()
}

#[test]
fn it_has_each_turn_in_order_and_each_change_of_cores() {
    const AWKWARD: &str = "say \"\\\n\u{1F577}";
    let runtime = cores(0, 1).takeover_after(None).build().unwrap();
    let trace = runtime.handle().trace();
    runtime.run(|| {
        let start = |name| Builder::new().name(name).spawn(arachne::yield_now).unwrap();
        [start("first"), start(AWKWARD)].map(|thread| thread.join().unwrap())
    });
    hold_until("the core has gone back", || runtime.metrics().cores_released() > 0);

    let events = events(&trace);
    let turns: Vec<_> = events.iter().filter(|it| it["cat"] == "thread").collect();
    let names: Vec<_> = turns.iter().map(|it| it["name"].as_str().unwrap()).collect();
    assert!(names[0].starts_with(file!()), "{names:?}");
    // The spawner has a further turn if its first is slow.
    let named: Vec<_> = names.iter().copied().filter(|it| !it.starts_with(file!())).collect();
    assert_eq!(named, ["first", AWKWARD, "first", AWKWARD]);
    let number = |event: &Value, field| event[field].as_f64().unwrap();
    for pair in turns.windows(2) {
        assert!(number(pair[0], "ts") + number(pair[0], "dur") <= number(pair[1], "ts") + 0.0005);
    }
    let held =
        events.iter().filter(|it| it["ph"] == "C").map(|it| it["args"]["held"].as_u64().unwrap());
    let mut held: Vec<_> = held.collect();
    held.dedup();
    assert_eq!(held[..3], [0, 1, 0]);
    assert!(events.iter().any(|it| it["cat"] == "core"));
}

#[test]
fn it_keeps_only_the_latest_turns_and_starts_afresh_after_its_end() {
    let runtime = fixed(1);
    let trace = runtime.handle().trace();
    runtime.run(|| (0..140_000).for_each(|_| arachne::yield_now()));
    let count = |trace: &Trace| events(trace).iter().filter(|it| it["cat"] == "thread").count();
    assert!((131_000..=131_072).contains(&count(&trace)));
    hold_until("the thread has finished", || runtime.metrics().finished() == 1);
    drop(trace);
    assert_eq!(count(&runtime.handle().trace()), 0);
}
