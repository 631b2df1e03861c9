//! A runtime in this process, and requests for it that only compute.

use std::sync::atomic::{
    AtomicU64, AtomicUsize, Ordering::AcqRel, Ordering::Acquire, Ordering::Relaxed,
};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use nix::time::{ClockId, clock_gettime};
use support::bench::{go, on_cpus};
use support::process::cpu_time;
use support::{PATIENCE, compute_for};

use crate::arrivals::{Outcome, poisson};

pub const ARACHNE: &str = "Arachne";
pub const NO_SPIN: &str = "no idle spin";
pub const PREEMPTING: &str = "preempting";
pub const TOKIO: &str = "tokio";
pub const OS_THREADS: &str = "OS threads";

type Request = Box<dyn FnOnce() + Send>;

pub enum Service {
    Arachne(arachne::Runtime),
    Tokio(tokio::runtime::Runtime),
    /// To a thread on the service's CPUs, which starts one for each request.
    OsThreads(mpsc::Sender<Request>),
}

/// The requests, and where the generator runs.
#[derive(Clone, Copy)]
pub struct Work<'a> {
    pub usual: Duration,
    /// The share and the length of long requests.
    pub long: (f64, Duration),
    /// The mean number of cores that the requests would keep busy.
    pub busy_cores: f64,
    pub length: Duration,
    /// The load is on for this long, and then off for as long, again and again.
    pub spell: Duration,
    pub generator: Generator<'a>,
}

#[derive(Clone, Copy)]
pub enum Generator<'a> {
    /// It spins on a CPU of its own.
    Apart(usize),
    /// It sleeps between requests on the service's CPUs, and preempts it as an interrupt would.
    Among(&'a [usize]),
}

impl Work<'_> {
    pub fn per_second(&self) -> f64 {
        let (long_share, long) = self.long;
        let mean = self.usual.mul_f64(1.0 - long_share) + long.mul_f64(long_share);
        self.busy_cores / mean.as_secs_f64()
    }

    /// Returns the short requests' p99, the long ones' p50 and p99, requests a second, the CPUs used, and the
    /// short ones' p50. Long requests take 1 ms, and the generator must be apart.
    pub fn offer_to_go(&self, cpus: &[usize]) -> [f64; 6] {
        let Generator::Apart(generator) = self.generator else { panic!("it must be apart") };
        let [length, usual] = [self.length, self.usual].map(|it| it.as_nanos() as f64);
        let numbers = [self.per_second(), length, generator as f64, usual, self.long.0];
        on_cpus(cpus, || go::figures("long", &numbers))
    }
}

impl Service {
    pub fn start(name: &str, cpus: &[usize]) -> Service {
        on_cpus(cpus, || match name {
            TOKIO => {
                let mut builder = tokio::runtime::Builder::new_multi_thread();
                Service::Tokio(builder.worker_threads(cpus.len()).enable_io().build().unwrap())
            }
            OS_THREADS => {
                let (sender, requests) = mpsc::channel::<Request>();
                thread::spawn(|| {
                    requests.into_iter().for_each(|request| drop(thread::spawn(request)))
                });
                Service::OsThreads(sender)
            }
            PREEMPTING => {
                let builder = arachne::Runtime::builder().preempt_after(Duration::from_micros(100));
                Service::Arachne(builder.build().unwrap())
            }
            NO_SPIN => Service::Arachne(
                arachne::Runtime::builder().idle_spin(Duration::ZERO).build().unwrap(),
            ),
            _ => Service::Arachne(arachne::Runtime::new().unwrap()),
        })
    }

    /// Also returns the CPU time that all but the generator used.
    pub fn offer(&self, work: Work) -> (Outcome, Duration) {
        let (cpus, is_apart) = match &work.generator {
            Generator::Apart(cpu) => (std::slice::from_ref(cpu), true),
            Generator::Among(cpus) => (*cpus, false),
        };
        on_cpus(cpus, || {
            if !is_apart {
                wake_promptly();
            }
            let own = || Duration::from(clock_gettime(ClockId::CLOCK_THREAD_CPUTIME_ID).unwrap());
            let (all_before, own_before) = (cpu_time(), own());
            let outcome = self.generate(work, is_apart);
            (outcome, (cpu_time() - all_before).saturating_sub(own() - own_before))
        })
    }

    fn generate(&self, work: Work, spins: bool) -> Outcome {
        let (long_share, long) = work.long;
        let per_second = work.per_second();
        let room = (2.0 * per_second * work.length.as_secs_f64()) as usize + 1000;
        let results = Results::leak(room);
        let (mut outcome, mut random) = (Outcome::default(), fastrand::Rng::with_seed(1));
        let began = Instant::now();
        let is_on = |due: &Instant| ((*due - began).as_nanos() / work.spell.as_nanos()) & 1 == 0;
        let mut are_long = Vec::with_capacity(room);
        for due in poisson(per_second, work.length, 2).filter(is_on).take(room) {
            while let Some(left) = due.checked_duration_since(Instant::now()) {
                if !spins {
                    thread::sleep(left);
                }
            }
            outcome.lateness.add(due.elapsed());
            let (is_long, slot) = (random.f64() < long_share, &results.latencies[are_long.len()]);
            let length = if is_long { long } else { work.usual };
            self.spawn(move || {
                compute_for(length);
                slot.store(due.elapsed().as_nanos() as u64, Relaxed);
                results.finished.fetch_add(1, AcqRel);
            });
            are_long.push(is_long);
        }
        // A last spell without load is part of the run.
        thread::sleep(work.length.saturating_sub(began.elapsed()));
        while results.finished.load(Acquire) < are_long.len() {
            thread::sleep(Duration::from_millis(1));
            assert!(began.elapsed() < PATIENCE, "some requests never ran");
        }
        outcome.took = began.elapsed();
        for (slot, is_long) in results.latencies.iter().zip(are_long) {
            let delays = if is_long { &mut outcome.long_latency } else { &mut outcome.latency };
            delays.add(Duration::from_nanos(slot.load(Relaxed)));
        }
        outcome
    }

    pub fn spawn(&self, request: impl FnOnce() + Send + 'static) {
        match self {
            Service::Arachne(runtime) => drop(runtime.spawn(request)),
            Service::Tokio(runtime) => drop(runtime.spawn(async { request() })),
            Service::OsThreads(sender) => sender.send(Box::new(request)).unwrap(),
        }
    }

    /// The same, but on Arachne as a task.
    pub fn spawn_task(&self, request: impl FnOnce() + Send + 'static) {
        match self {
            Service::Arachne(runtime) => drop(runtime.spawn_task(async { request() })),
            _ => self.spawn(request),
        }
    }
}

struct Results {
    latencies: Vec<AtomicU64>,
    finished: AtomicUsize,
}

impl Results {
    /// A count of references would be one more line that every request moves.
    fn leak(room: usize) -> &'static Results {
        let latencies = (0..room).map(|_| AtomicU64::new(0)).collect();
        Box::leak(Box::new(Results { latencies, finished: AtomicUsize::new(0) }))
    }
}

/// Without the right to real-time priority, the generator is later, and reports that.
fn wake_promptly() {
    let policy = libc::SCHED_FIFO | libc::SCHED_RESET_ON_FORK;
    let above_boosts = libc::sched_param { sched_priority: 3 };
    // SAFETY: both calls change only the calling thread, and `above_boosts` outlives its call.
    unsafe {
        libc::prctl(libc::PR_SET_TIMERSLACK, 1 as libc::c_ulong);
        libc::sched_setscheduler(0, policy, &above_boosts);
    }
}
