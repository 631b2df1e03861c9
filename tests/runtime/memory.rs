//! What a burst took goes back to the kernel.

use std::time::Duration;

use support::bench::bursts::{self, used};
use support::child::isolated;
use support::{fixed, hold_until, process};

/// Nine tenths of what the burst takes must come back, and after that nothing may wake.
fn assert_comes_back(name: &str) {
    isolated(&[], || {
        let (_, burst) = bursts::ALL.into_iter().find(|&(it, _)| it == name).unwrap();
        // The program's code is paged in as it first runs, megabytes at a time, and stays.
        let data = || used() - process::memory("RssFile");
        let (runtime, before) = (fixed(2), data());
        let taken = runtime.run(burst) - process::memory("RssFile") - before;
        assert!(taken > 20 << 20, "it took only {taken} bytes");
        hold_until("the memory is back", || data() <= before + taken / 10);
        hold_until("nothing wakes for 300 ms", || {
            let before = process::arachne_sleeps();
            std::thread::sleep(Duration::from_millis(300));
            process::arachne_sleeps() == before
        });
    });
}

#[test]
fn after_many_stacks() {
    assert_comes_back("many stacks");
}

#[test]
fn after_large_stacks() {
    assert_comes_back("large stacks");
}

#[test]
fn after_timers() {
    assert_comes_back("timers");
}

#[test]
fn after_a_channel() {
    assert_comes_back("a channel");
}

#[test]
fn after_delegated_sends() {
    assert_comes_back("delegated sends");
}
