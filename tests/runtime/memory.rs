//! What a burst took goes back to the kernel.

use std::time::Duration;

use support::bench::bursts::{self, used};
use support::child::isolated;
use support::{fixed, hold_until, process};

#[test]
fn nine_tenths_of_each_burst_come_back_and_then_nothing_wakes() {
    isolated(&[], || {
        let (runtime, before) = (fixed(2), used());
        for (name, burst) in bursts::ALL {
            let taken = runtime.run(burst) - before;
            assert!(taken > 20 << 20, "{name} took only {taken} bytes");
            hold_until(&format!("the memory for {name} is back"), || used() <= before + taken / 10);
        }
        hold_until("nothing wakes for 300 ms", || {
            let before = process::arachne_sleeps();
            std::thread::sleep(Duration::from_millis(300));
            process::arachne_sleeps() == before
        });
    });
}
