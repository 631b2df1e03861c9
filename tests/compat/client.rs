//! Passes one core from a runtime to a user of the arbiter's client library, and back.
//!
//! `.ci/compat client` builds this with the release's crates, and runs it against today's
//! daemon. That daemon has one core to grant and never takes it by force, so the core moves only if
//! the old clients understand the new daemon's orders.

use std::time::{Duration, Instant};
use std::{fs, thread};

use arachne::{Runtime, UseArbiter, current_core};
use arachne_arbiter::{Client, Priority};

/// Only a hang takes this long, however busy the machine.
const PATIENCE: Duration = Duration::from_secs(60);

fn main() {
    let client = Client::connect().expect("the library connects");
    let cpu = client.grantable_cpus().iter().next().expect("the daemon has a core to grant");
    let settings = Runtime::builder().arbiter(UseArbiter::Required).priority(4).min_cores(1);
    let runtime = settings.build().expect("the runtime connects");
    let runtime_has_core = || {
        runtime.run(|| current_core().is_some_and(|core| core.number() == cpu) && is_pinned_to(cpu))
    };
    wait_until("the runtime runs on the core", runtime_has_core);

    let mut thread = client.enroll_current_thread().expect("the library enrolls a thread");
    client.request(1, Priority::HIGHEST);
    let core = thread.wait_for_core_timeout(PATIENCE).expect("the daemon keeps the connection");
    let core = core.expect("the runtime gives the core up to the library");
    assert!(core.cpu() == cpu && !core.must_release());
    wait_until("the library's thread runs on the core", || is_pinned_to(cpu));
    wait_until("the runtime has no core", || runtime.metrics().cores() == 0);

    client.request(1, Priority::LOWEST);
    wait_until("the library is told to release the core", || core.must_release());
    drop(core);
    wait_until("the runtime runs on the core again", runtime_has_core);
    assert!(runtime.metrics().has_arbiter(), "the runtime has fallen back to cores of its own");
}

/// Whether the kernel lets the calling thread run on `cpu` alone.
fn is_pinned_to(cpu: usize) -> bool {
    let status = fs::read_to_string("/proc/thread-self/status").unwrap();
    status.lines().any(|line| line == format!("Cpus_allowed_list:\t{cpu}"))
}

#[track_caller]
fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < PATIENCE, "timed out waiting until {what}");
        thread::sleep(Duration::from_millis(1));
    }
    println!("{what}");
}
