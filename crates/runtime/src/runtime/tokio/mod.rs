//! Hosting a tokio runtime.
//!
//! tokio's scheduler and driver are private, so it keeps threads of its own. Its hooks make those
//! part of this runtime, and every thread that this runtime starts enters its context.

mod probe;
mod spares;
mod stalls;
mod threads;

use std::pin::Pin;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;
use std::{io, mem, panic};

use probe::Probes;
use spares::{SPARES, Spares};
use stalls::Stalls;
use threads::{Hooks, WORKER_NAME};
use tokio::runtime::{Builder, Handle, Runtime, RuntimeMetrics};

use crate::sched::{HostedTokio, LONG_TURN, Scheduler, TokioMetrics, TokioProgress};
use crate::sys::affinity::{CpuMask, Tid};
use crate::sys::atomics::lock;
use crate::sys::clock::{self, MILLISECOND, NEVER, Nanos};
use crate::sys::threads::ThreadFactory;

/// It is the resolution of the delay by which tokio's tasks are shed.
const BETWEEN_PROBES: Nanos = MILLISECOND;
/// So many probes are few beside the backlog that holds them up.
const LONGEST_PROBED_DELAY: Nanos = 1000 * MILLISECOND;

pub(crate) struct Tokio {
    pub(crate) handle: Handle,
    metrics: RuntimeMetrics,
    /// `None` once shut down.
    runtime: Mutex<Option<Arc<Runtime>>>,
    hooks: Arc<Hooks>,
    /// How many workers it has while no task is stuck, and how many more.
    core_count: usize,
    spare_count: usize,
    spares: Arc<Spares>,
    stalls: Mutex<Stalls>,
    stall_count: AtomicU64,
    for_shedding: Arc<Probes>,
}

/// Gives `scheduler` a tokio runtime. Call it before the scheduler has any threads. With no `workers`, tokio's tasks run only
/// in [`HostedTokio::block_on`].
pub(super) fn host(scheduler: &Arc<Scheduler>, workers: usize) -> io::Result<()> {
    let threads = &scheduler.settings.threads;
    let start =
        |spares| Tokio::start(Arc::downgrade(scheduler), Arc::clone(threads), workers, spares);
    let has_spares = workers > 0 && scheduler.takeover.threshold() != NEVER;
    // A tight limit on threads is no reason to fail.
    let tokio = Arc::new(if has_spares { start(SPARES).or_else(|_| start(0)) } else { start(0) }?);
    let hosted = Arc::downgrade(&tokio);
    // tokio's guards must be dropped in order, so none can be held across a stack switch. This one
    // needs no drop: the thread's exit releases what it has set.
    threads.on_start(move || {
        if let Some(hosted) = hosted.upgrade() {
            mem::forget(hosted.handle.enter());
        }
    });
    scheduler.tokio.get_or_init(|| tokio);
    Ok(())
}

impl Tokio {
    pub(crate) fn start(
        host: Weak<Scheduler>,
        threads: Arc<ThreadFactory>,
        core_count: usize,
        spare_count: usize,
    ) -> io::Result<Tokio> {
        let hooks = Arc::new(Hooks { host, threads, workers: Mutex::default() });
        let hook = |call: fn(&Hooks)| {
            let hooks = Arc::clone(&hooks);
            move || call(&hooks)
        };
        // tokio starts its workers first. Its later threads are for `spawn_blocking`.
        let (started, workers) = (AtomicUsize::new(0), core_count + spare_count);
        let name = move || match started.fetch_add(1, Relaxed) < workers {
            true => WORKER_NAME.to_owned(),
            false => "arachne-blocking".to_owned(),
        };
        let mut builder =
            if workers > 0 { Builder::new_multi_thread() } else { Builder::new_current_thread() };
        builder.enable_all().worker_threads(workers.max(1)).thread_name_fn(name);
        builder.on_thread_start(hook(Hooks::start)).on_thread_stop(hook(Hooks::stop));
        builder.on_thread_park(hook(Hooks::park)).on_thread_unpark(hook(Hooks::unpark));
        // tokio panics if the kernel refuses its first thread.
        let built = panic::catch_unwind(panic::AssertUnwindSafe(|| builder.build()));
        let runtime = built.unwrap_or(Err(io::Error::from_raw_os_error(libc::EAGAIN)))?;
        let (handle, metrics) = (runtime.handle().clone(), runtime.metrics());
        let spares = Spares::hold_all(&handle, &hooks, spare_count);
        let (runtime, spare_count) = (Mutex::new(Some(Arc::new(runtime))), spares.held());
        let (stalls, stall_count, for_shedding) = Default::default();
        Ok(Tokio {
            handle,
            metrics,
            runtime,
            hooks,
            core_count,
            spare_count,
            spares,
            stalls,
            stall_count,
            for_shedding,
        })
    }
}

impl HostedTokio for Tokio {
    fn enter(&self, body: &mut dyn FnMut()) {
        let _entered = self.handle.enter();
        body();
    }

    fn workers(&self) -> Vec<TokioProgress> {
        let of_worker = |index| TokioProgress {
            busy: clock::span(self.metrics.worker_total_busy_duration(index)),
            parks_and_wakes: self.metrics.worker_park_unpark_count(index),
        };
        (0..self.metrics.num_workers()).map(of_worker).collect()
    }

    fn block_on(&self, future: Pin<&mut dyn Future<Output = ()>>) {
        let runtime = lock(&self.runtime).clone().expect("it has not been shut down");
        let _signal_stack = self.hooks.enlarge_signal_stack();
        runtime.block_on(future);
    }

    fn held(&self) -> usize {
        self.spares.held()
    }

    fn attend(&self, scheduler: &Scheduler, now: Nanos) -> Nanos {
        // A probe is work itself, so one at every tick would keep an idle runtime awake.
        let is_busy = || {
            self.metrics().busy_workers > 0
                && self.threads().iter().any(|&(_, since)| since < now.saturating_sub(LONG_TURN))
        };
        if scheduler.settings.shed_above.is_some()
            && self.delay(now) < LONGEST_PROBED_DELAY
            && is_busy()
        {
            self.for_shedding.send(&self.handle, now, true);
        }
        let next = if self.spare_count > 0 {
            lock(&self.stalls).attend(self, scheduler, now)
        } else {
            NEVER
        };
        if scheduler.settings.shed_above.is_some() { next.min(now + BETWEEN_PROBES) } else { next }
    }

    fn delay(&self, now: Nanos) -> Nanos {
        self.for_shedding.delay(now)
    }

    fn metrics(&self) -> TokioMetrics {
        let spares_in_use = self.spare_count - self.held();
        let awake = self.workers().iter().filter(|it| it.is_awake()).count();
        TokioMetrics {
            workers: self.core_count,
            spares_in_use,
            busy_workers: awake.saturating_sub(self.held()),
            queued: self.metrics.global_queue_depth(),
            stalls: self.stall_count.load(Relaxed),
        }
    }

    fn threads(&self) -> Vec<(Tid, Nanos)> {
        lock(&self.hooks.workers).iter().map(|it| (it.tid, it.awake_since.load(Relaxed))).collect()
    }

    fn confine_workers_to(&self, cpus: &CpuMask) {
        // A failure means that the cpuset has lost those CPUs, and the next tick will have others.
        lock(&self.hooks.workers).iter().for_each(|worker| _ = cpus.apply_to(worker.tid));
    }

    fn shut_down(&self, timeout: Duration) {
        self.spares.close();
        let runtime = lock(&self.runtime).take().and_then(Arc::into_inner);
        match runtime {
            Some(runtime) if timeout < Duration::MAX => runtime.shutdown_timeout(timeout),
            runtime => drop(runtime),
        }
    }
}

impl Drop for Tokio {
    /// tokio's own drop would wait, and so panic inside one of its tasks.
    fn drop(&mut self) {
        self.shut_down(Duration::ZERO);
    }
}
