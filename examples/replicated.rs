//! A store whose writes wait a few microseconds for replicas, as RAMCloud's do. A kernel thread is
//! too slow to block for so short a time, so such workers spin. An Arachne thread blocks.
//!
//! `cargo run --release --example replicated [ROUNDS]`

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::mpsc::{self, TryRecvError};
use std::time::{Duration, Instant};
use std::{hint, thread};

use arachne::sync::channel::oneshot;
use support::bench::runtimes::pinned;
use support::bench::{Comparison, Goal, Table, measure_in_full, on_cpu, two_cpus};
use support::process::confine_to;
use support::spin_for;

const KEYS: usize = 1024;
const REPLICAS: usize = 3;
const CLIENTS: usize = 16;
const REQUESTS: usize = 32_000;
const READ_WORK: Duration = Duration::from_micros(1);
const WRITE_WORK: Duration = Duration::from_micros(2);
/// The replicas are called in parallel, so this is the wait for all of them.
const ROUND_TRIP: Duration = Duration::from_micros(5);

struct Call {
    key: usize,
    version: u64,
    due: Instant,
    reply: Reply,
}

type Reply = Box<dyn FnOnce() + Send>;
/// Makes a call, and waits for its reply.
type Wait = fn(call: &dyn Fn(Reply));

fn spin(call: &dyn Fn(Reply)) {
    let is_answered = Arc::new(AtomicBool::new(false));
    let flag = Arc::clone(&is_answered);
    call(Box::new(move || flag.store(true, Release)));
    while !is_answered.load(Acquire) {}
}

fn block(call: &dyn Fn(Reply)) {
    let (reply, answer) = oneshot();
    call(Box::new(move || reply.send(()).unwrap()));
    answer.recv().unwrap();
}

struct Master {
    versions: Vec<AtomicU64>,
    network: mpsc::Sender<Call>,
}

impl Master {
    fn read(&self, key: usize) {
        spin_for(READ_WORK);
        hint::black_box(self.versions[key].load(Relaxed));
    }

    fn write(&self, key: usize, wait: Wait) {
        spin_for(WRITE_WORK);
        let version = self.versions[key].fetch_add(1, Relaxed) + 1;
        let due = Instant::now() + ROUND_TRIP;
        wait(&|reply| self.network.send(Call { key, version, due, reply }).unwrap());
    }

    fn serve(&self, request: Request, wait: Wait) {
        if request.is_write { self.write(request.key, wait) } else { self.read(request.key) }
    }
}

#[derive(Clone, Copy)]
struct Request {
    key: usize,
    is_write: bool,
}

/// Plays the network and the replicas, until the master has gone. Returns what each holds.
fn replicate(calls: mpsc::Receiver<Call>) -> [Vec<u64>; REPLICAS] {
    let mut replicas = [(); REPLICAS].map(|()| vec![0; KEYS]);
    loop {
        match calls.try_recv() {
            Ok(Call { key, version, due, reply }) => {
                replicas.iter_mut().for_each(|held| held[key] = held[key].max(version));
                while Instant::now() < due {}
                reply();
            }
            Err(TryRecvError::Empty) => hint::spin_loop(),
            Err(TryRecvError::Disconnected) => return replicas,
        }
    }
}

/// One worker for the core, which takes the requests in turn.
fn spinning_worker(master: &Master, requests: &[Request]) -> Duration {
    let began = Instant::now();
    requests.iter().for_each(|&request| master.serve(request, spin));
    began.elapsed()
}

/// A thread for each request, with as many at once as there are clients.
fn blocking_threads(master: &Master, requests: &[Request]) -> Duration {
    let client = |own: &[Request]| {
        for &request in own {
            arachne::scope(|scope| _ = scope.spawn(move || master.serve(request, block)));
        }
    };
    pinned(1).run(|| {
        let began = Instant::now();
        arachne::scope(|scope| {
            requests.chunks(REQUESTS / CLIENTS).for_each(|own| _ = scope.spawn(|| client(own)));
        });
        began.elapsed()
    })
}

/// Returns the nanoseconds for each write, having checked that the replicas hold them all.
fn measure(write_share: f64, serve: fn(&Master, &[Request]) -> Duration) -> f64 {
    let mut random = fastrand::Rng::with_seed(1);
    let request = |_| Request { key: random.usize(..KEYS), is_write: random.f64() < write_share };
    let requests: Vec<_> = (0..REQUESTS).map(request).collect();
    let writes = requests.iter().filter(|request| request.is_write).count();

    let ([masters_cpu, replicas_cpu], (network, calls)) = (two_cpus(), mpsc::channel());
    let replicas = thread::spawn(move || {
        confine_to(&[replicas_cpu]);
        replicate(calls)
    });
    let master = Master { versions: (0..KEYS).map(|_| AtomicU64::new(0)).collect(), network };
    let elapsed = on_cpu(masters_cpu, || serve(&master, &requests));

    drop(master.network);
    let versions: Vec<_> = master.versions.into_iter().map(AtomicU64::into_inner).collect();
    assert_eq!(versions.iter().sum::<u64>(), writes as u64);
    assert!(replicas.join().unwrap().iter().all(|replica| *replica == versions));
    elapsed.as_nanos() as f64 / writes as f64
}

fn main() {
    measure_in_full();
    let Ok(rounds @ 1..) = std::env::args().nth(1).map_or(Ok(9), |text| text.parse()) else {
        eprintln!("usage: replicated [ROUNDS], with at least one round");
        std::process::exit(2);
    };
    let (mut table, mut comparison) =
        (Table::new(&["blocking", "spinning"]), Comparison::default());
    for (name, write_share, limit) in
        [("5% writes", 0.05, None), ("50% writes", 0.5, Some(0.5)), ("all writes", 1.0, Some(0.5))]
    {
        (comparison.local(name, Goal::Peer("spinning", limit)))
            .with("blocking", move || vec![measure(write_share, blocking_threads)])
            .with("spinning", move || vec![measure(write_share, spinning_worker)]);
    }
    comparison.run(rounds, &mut table);
    println!("The time between writes, on one core.\n\n{table}");
}
