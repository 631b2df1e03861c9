//! The runtime's counters.

use std::ffi::{c_int, c_void};
use std::ptr::NonNull;
use std::time::Duration;

use crate::boundary::{INVALID, Required, Result, status};
use crate::runtime;

/// The runtime's state and running totals. Later versions may add fields at the end.
#[repr(C)]
pub struct arachne_metrics {
    /// Cores held now.
    pub cores: u64,
    /// Kernel threads that run Arachne threads, with a core or without.
    pub workers: u64,
    /// 1 if the cores come from the arbiter now.
    pub has_arbiter: u64,
    pub cores_gained: u64,
    pub cores_released: u64,
    pub threads_created: u64,
    pub threads_finished: u64,
    /// Pthreads now in the pool of arachne_run_blocking().
    pub blocking_threads: u64,
    /// Stalls reported. See arachne_set_stall_report().
    pub stalls: u64,
    /// Times that a spare kernel thread took over a core. See --takeoverAfter.
    pub takeovers: u64,
    /// Requests that arachne_admit() has refused.
    pub refusals: u64,
    /// The values of --minNumCores, --maxNumCores and --stackSize that are in force.
    pub min_cores: u64,
    pub max_cores: u64,
    pub stack_bytes: u64,
    /// Times that a thread was suspended in a long turn. See --preemptAfter.
    pub preemptions: u64,
}

/// One worker's state and running totals. Later versions may add fields at the end.
#[repr(C)]
pub struct arachne_worker_metrics {
    /// The core that it holds now, or -1.
    pub core: i64,
    /// About how many threads are waiting to run on it now.
    pub waiting: u64,
    /// Time for which it has held a core.
    pub core_ns: u64,
    pub busy_ns: u64,
    pub idle_ns: u64,
    /// The sum, and the number, of samples of how long a runnable thread waited.
    pub queue_delay_ns: u64,
    pub queue_delay_samples: u64,
    /// Times that it started or resumed a thread.
    pub turns: u64,
    /// Threads that it took from other workers.
    pub stolen: u64,
    /// Times that it slept in the kernel.
    pub sleeps: u64,
}

/// Fills `*metrics`. Pass its sizeof as `size`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn arachne_get_metrics(metrics: *mut arachne_metrics, size: usize) -> c_int {
    status(|| {
        let handle = runtime::handle()?;
        let (all, (min_cores, max_cores, stack_bytes)) =
            (handle.metrics(), arachne::internal::limits(handle));
        let figures = arachne_metrics {
            cores: all.cores() as u64,
            workers: all.workers().len() as u64,
            has_arbiter: all.has_arbiter().into(),
            cores_gained: all.cores_gained(),
            cores_released: all.cores_released(),
            threads_created: all.spawned(),
            threads_finished: all.finished(),
            blocking_threads: all.blocking_threads() as u64,
            stalls: all.stalls(),
            takeovers: all.takeovers(),
            refusals: all.refusals(),
            min_cores: min_cores as u64,
            max_cores: max_cores as u64,
            stack_bytes: stack_bytes as u64,
            preemptions: all.preemptions(),
        };
        // SAFETY: F1.
        unsafe { copy_out(&figures, metrics.cast(), size) }
    })
}

/// Fills `*metrics` for the worker on which arachne_thread_getid() returns `worker`. Pass the
/// sizeof of `*metrics` as `size`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn arachne_get_worker_metrics(
    worker: c_int,
    metrics: *mut arachne_worker_metrics,
    size: usize,
) -> c_int {
    status(|| {
        let (all, nanos) = (runtime::handle()?.metrics(), |time: Duration| time.as_nanos() as u64);
        let one = all.workers().get(worker as usize).ok_or(INVALID)?;
        let figures = arachne_worker_metrics {
            core: one.core.map_or(-1, |core| core.number() as i64),
            waiting: one.waiting as u64,
            core_ns: nanos(one.core_time),
            busy_ns: nanos(one.busy_time),
            idle_ns: nanos(one.idle_time),
            queue_delay_ns: nanos(one.scheduling_delay.sum()),
            queue_delay_samples: one.scheduling_delay.count(),
            turns: one.turns,
            stolen: one.stolen,
            sleeps: one.sleeps,
        };
        // SAFETY: F1.
        unsafe { copy_out(&figures, metrics.cast(), size) }
    })
}

/// Copies `figures` to a struct of `size` bytes. A caller with an older header gets the fields that
/// it knows, and one with a newer header gets zeros in the rest.
///
/// # Safety
/// F1.
unsafe fn copy_out<T>(figures: &T, out: *mut c_void, size: usize) -> Result<()> {
    let out = NonNull::new(out).required("the place for the metrics")?.cast::<u8>();
    // SAFETY: F1.
    unsafe {
        out.write_bytes(0, size);
        out.copy_from(NonNull::from(figures).cast(), size.min(size_of::<T>()));
    }
    Ok(())
}
