//! What the runtime does for a hosted tokio runtime: it measures its load, and keeps its workers on
//! the runtime's cores.

use std::sync::Arc;

use arachne_policy::{Class, Load};

use crate::sched::{HostedTokio, Layout, TokioProgress};
use crate::sys::affinity::CpuMask;
use crate::sys::clock::Nanos;

pub(crate) struct TokioWatch {
    tokio: Arc<dyn HostedTokio>,
    /// Its workers' totals at the last sample, and at the last check for work.
    sampled: Vec<TokioProgress>,
    checked: Vec<TokioProgress>,
}

impl TokioWatch {
    pub(crate) fn new(tokio: Arc<dyn HostedTokio>) -> TokioWatch {
        TokioWatch { sampled: tokio.workers(), checked: Vec::new(), tokio }
    }

    /// The load over the `elapsed` time since the last call.
    pub(super) fn sample(&mut self, elapsed: Nanos) -> Load {
        let before = std::mem::replace(&mut self.sampled, self.tokio.workers());
        let busy = |(now, before): (&TokioProgress, TokioProgress)| match now.busy - before.busy {
            0 if now.is_awake() && *now == before => elapsed,
            busy => busy.min(elapsed),
        };
        let busy: Nanos = self.sampled.iter().zip(before).map(busy).sum();
        let utilization = busy as f64 / elapsed.max(1) as f64;
        Load::new(utilization, utilization + self.tokio.queued() as f64)
    }

    /// Whether any worker is awake, or has been since the last call.
    pub(crate) fn has_worked(&mut self) -> bool {
        let before = std::mem::replace(&mut self.checked, self.tokio.workers());
        before != self.checked || self.checked.iter().any(|worker| worker.is_awake())
    }

    /// Gives tokio's workers the CPUs of the workers that take normal work, whoever has pinned those.
    /// Returns those CPUs. An isolating arbiter undoes this whenever cores move, so call it on each tick.
    pub(super) fn confine(&self, layout: &Layout) -> CpuMask {
        let serving = layout.serving().filter(|it| it.serves.contains(Class::NORMAL));
        let masks = serving.filter_map(|it| CpuMask::of_thread(it.worker.debug_info.tid()).ok());
        let cpus = CpuMask::of(masks.flat_map(|mask| mask.cpus()));
        self.tokio.confine_workers_to(&cpus);
        cpus
    }
}
