//! Plain OS threads on cores from the arbiter, without the runtime.
//!
//! Start `arachne-arbiter serve`, then `cargo run --release --example os_threads [SECONDS]`.

use std::process::ExitCode;
use std::thread;
use std::time::{Duration, Instant};

use arachne_arbiter::{Client, Error, Priority};

fn main() -> ExitCode {
    let seconds = std::env::args().nth(1).map_or(Ok(5), |text| text.trim().parse::<u32>());
    let Ok(seconds) = seconds else {
        eprintln!("usage: os_threads [SECONDS]");
        return ExitCode::from(2);
    };
    if let Err(error) = run(Instant::now() + Duration::from_secs(seconds.into())) {
        eprintln!("os_threads: {error}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}

fn run(end: Instant) -> Result<(), Error> {
    let client = Client::connect()?;
    let cores = client.grantable_cpus().len();
    client.request(cores, Priority::DEFAULT);
    thread::scope(|scope| {
        let workers: Vec<_> = (0..cores).map(|_| scope.spawn(|| work(&client, end))).collect();
        workers.into_iter().try_for_each(|worker| worker.join().unwrap())
    })
}

fn work(client: &Client, end: Instant) -> Result<(), Error> {
    let mut thread = client.enroll_current_thread()?;
    while let Some(left) = end.checked_duration_since(Instant::now())
        && let Some(core) = thread.wait_for_core_timeout(left)?
    {
        println!("granted CPU {}", core.cpu());
        let mut steps = 0u64;
        while !core.must_release() && Instant::now() < end {
            steps += 1;
        }
        println!("releasing CPU {} after {steps} steps", core.cpu());
    }
    Ok(())
}
