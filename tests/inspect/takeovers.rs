//! A takeover shows in the metrics, the trace and the log.

use serde_json::Value;
use support::stall::{Stall, Stalls};
use support::{child, fixed, hold_until};

#[test]
fn each_is_counted_and_traced_and_the_first_is_logged_with_its_spawn_site() {
    child::isolated(&[], || {
        let (log, runtime, stalls) = (support::log::capture(), fixed(2), Stalls::default());
        let trace = runtime.handle().trace();
        let site = format!("{}:{}", file!(), line!() + 1);
        (0..8).for_each(|_| drop(runtime.spawn(stalls.job(Stall::Blocked))));
        stalls.await_started(8);
        hold_until("all are counted", || runtime.metrics().takeovers() >= 6);

        hold_until("it is logged", || log.text().contains("took over"));
        let lines = log.text();
        let lines: Vec<_> = lines.lines().filter(|line| line.contains("took over")).collect();
        assert!(lines.len() < 6 && lines[0].contains(&site), "{lines:#?}");

        let mut json = Vec::new();
        trace.write_to(&mut json).unwrap();
        let json: Value = serde_json::from_slice(&json).unwrap();
        let is_mark = |event: &&Value| {
            event["name"] == "takeover" && event["args"]["spawned"].to_string().contains(&site)
        };
        assert!(json["traceEvents"].as_array().unwrap().iter().any(|it| is_mark(&it)), "{json}");
    });
}
