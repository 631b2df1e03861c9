//! A program with a deadlock and a stall, and what the runtime can say about them.
//!
//! `cargo run --release --example inspect -- trace.json`

use std::error::Error;
use std::fs::File;
use std::sync::mpsc;
use std::time::Duration;

use arachne::sync::Mutex;
use arachne::{Builder, Runtime, inspect};

static ACCOUNTS: [Mutex<u64>; 2] = [const { Mutex::new(100) }; 2];

fn transfer(from: usize, to: usize) {
    let mut source = ACCOUNTS[from].lock();
    arachne::sleep(Duration::from_millis(10));
    *ACCOUNTS[to].lock() += std::mem::take(&mut *source);
}

#[inline(never)]
fn write_audit_log() {
    std::thread::sleep(Duration::from_secs(60));
    println!("the audit log is written");
}

fn main() -> Result<(), Box<dyn Error>> {
    let (report, stalls) = mpsc::channel();
    let runtime = Runtime::builder()
        .stall_after(Duration::from_millis(50))
        .stall_backtraces(true)
        .on_stall(move |stall| _ = report.send(stall.clone()))
        .build()?;
    let (handle, trace) = (runtime.handle(), runtime.handle().trace());

    Builder::new().name("pay").spawn_on(&handle, || transfer(0, 1))?;
    Builder::new().name("refund").spawn_on(&handle, || transfer(1, 0))?;
    runtime.run(|| {
        let request = || support::spin_for(Duration::from_micros(100));
        arachne::scope(|scope| (0..400).for_each(|_| drop(scope.spawn(request))));
    });
    Builder::new().name("audit").spawn_on(&handle, write_audit_log)?;

    println!("{}\n\n{}", stalls.recv()?, inspect::dump());
    print!("{}", runtime.metrics().prometheus());
    if let Some(path) = std::env::args_os().nth(1) {
        trace.write_to(File::create(path)?)?;
    }
    runtime.shutdown_timeout(Duration::ZERO);
    Ok(())
}
