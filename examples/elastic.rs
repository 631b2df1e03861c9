//! Offers microsecond requests at a rate that rises and falls, and shows the cores following it.
//!
//! `cargo run --release -p arachne-demo [SECONDS]`, or with `--example elastic`, which builds more.

use std::f64::consts::TAU;
use std::process::ExitCode;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use arachne::Runtime;
use hdrhistogram::Histogram;

const REQUEST: Duration = Duration::from_micros(5);
/// At its peak, the load would keep this share of the cores busy.
const PEAK_UTILIZATION: f64 = 0.6;
/// One generator cannot offer much more than this many cores' worth.
const MOST_CORES: usize = 8;
const LINES: u32 = 40;

/// Delays before requests started, in nanoseconds. There is one for each core, to spare the lock.
type Delays = Arc<[Mutex<Histogram<u64>>]>;

fn main() -> ExitCode {
    let seconds = std::env::args().nth(1).map_or(Ok(10.0), |text| text.trim().parse::<f64>());
    let Some(length) = seconds.ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok())
    else {
        eprintln!("usage: elastic [SECONDS]");
        return ExitCode::FAILURE;
    };
    match Runtime::new() {
        Ok(runtime) => demonstrate(&runtime, length),
        Err(error) => {
            eprintln!("elastic: {error}");
            return ExitCode::FAILURE;
        }
    }
    ExitCode::SUCCESS
}

fn demonstrate(runtime: &Runtime, length: Duration) {
    let cores = runtime.metrics().workers().len().min(MOST_CORES);
    let peak_rate = PEAK_UTILIZATION * cores as f64 / REQUEST.as_secs_f64();
    let delays: Delays = (0..cores).map(|_| Mutex::new(Histogram::new(2).unwrap())).collect();
    println!("Requests of {REQUEST:?} arrive at random, and each runs as a new thread.");
    println!("The delay runs from when a request was due until its thread starts.\n");
    println!("  time  offered load                     cores held   p50 delay   p99 delay");

    let (start, recorded) = (Instant::now(), Arc::clone(&delays));
    let generator = runtime.spawn(move || offer(start, length, peak_rate, &recorded));
    for line in 1..=LINES {
        std::thread::sleep((length * line / LINES).saturating_sub(start.elapsed()));
        let mut recent = Histogram::<u64>::new(2).unwrap();
        for histogram in delays.iter() {
            let mut histogram = histogram.lock().unwrap();
            recent.add(&*histogram).unwrap();
            histogram.reset();
        }
        let rate = recent.len() as f64 / (length / LINES).as_secs_f64();
        show(start.elapsed(), rate, peak_rate, runtime.metrics().cores(), &recent);
    }
    generator.join().unwrap();

    std::thread::sleep(Duration::from_millis(50));
    let metrics = runtime.metrics();
    println!(
        "\n{} requests served. Now idle, holding {} cores.",
        metrics.finished() - 1,
        metrics.cores()
    );
}

/// Two waves of arrivals. The schedule does not wait for requests, so a backlog shows as delay.
fn offer(start: Instant, length: Duration, peak_rate: f64, delays: &Delays) {
    let mut offset = Duration::ZERO;
    while offset < length {
        let due = start + offset;
        arachne::sleep(due.saturating_duration_since(Instant::now()));
        let delays = Arc::clone(delays);
        arachne::spawn(move || serve(due, &delays));

        let wave = (1.0 - (2.0 * TAU * offset.div_duration_f64(length)).cos()) / 2.0;
        let rate = peak_rate * wave.max(0.01);
        offset += Duration::from_secs_f64(-(1.0 - fastrand::f64()).ln() / rate);
    }
}

fn serve(due: Instant, delays: &Delays) {
    let started = Instant::now();
    let core = arachne::current_core().map_or(0, |core| core.number());
    let delay = started.saturating_duration_since(due).as_nanos() as u64;
    delays[core % delays.len()].lock().unwrap().record(delay).unwrap();
    while started.elapsed() < REQUEST {}
}

fn show(time: Duration, rate: f64, peak_rate: f64, cores: usize, delays: &Histogram<u64>) {
    let bar = "▇".repeat((20.0 * rate / peak_rate).min(20.0).ceil() as usize);
    let micros = |quantile| delays.value_at_quantile(quantile) as f64 / 1e3;
    println!(
        "{:5.1}s  {:7.0}/s {bar:<20}   {cores} {:<8} {:8.1} µs {:8.1} µs",
        time.as_secs_f64(),
        rate,
        "●".repeat(cores),
        micros(0.5),
        micros(0.99),
    );
}
