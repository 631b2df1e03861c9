//! What the runtime does for a hosted tokio runtime: it measures its load, and keeps its workers on
//! the runtime's cores.

use std::mem;
use std::sync::Arc;

use arachne_policy::{Class, Load};
use rustc_hash::FxHashMap;

use crate::sched::{HostedTokio, Layout, TokioProgress};
use crate::sys::affinity::{CpuMask, Tid};
use crate::sys::clock::Nanos;
use crate::sys::thread_state::cpu_time;

pub(crate) struct TokioWatch {
    tokio: Arc<dyn HostedTokio>,
    /// Its workers' totals at the last sample, and at the last check for work.
    sampled: Vec<TokioProgress>,
    checked: Vec<TokioProgress>,
    /// When tokio's workers were last confined, and the CPU time of ours then.
    cpu_times: (Nanos, FxHashMap<Tid, Nanos>),
}

impl TokioWatch {
    pub(crate) fn new(tokio: Arc<dyn HostedTokio>) -> TokioWatch {
        TokioWatch {
            sampled: tokio.workers(),
            checked: Vec::new(),
            cpu_times: Default::default(),
            tokio,
        }
    }

    /// The load over the `elapsed` time since the last call.
    pub(super) fn sample(&mut self, elapsed: Nanos) -> Load {
        let before = mem::replace(&mut self.sampled, self.tokio.workers());
        let busy = |(now, before): (&TokioProgress, TokioProgress)| match now.busy - before.busy {
            0 if now.is_awake() && *now == before => elapsed,
            busy => busy.min(elapsed),
        };
        let busy: Nanos = self.sampled.iter().zip(before).map(busy).sum();
        let (held, metrics) = (self.tokio.held() as f64, self.tokio.metrics());
        let utilization =
            (busy as f64 / elapsed.max(1) as f64 - held).clamp(0.0, metrics.workers.max(1) as f64);
        Load::new(utilization, utilization + metrics.queued as f64)
    }

    /// Whether any worker is awake, or has been since the last call.
    pub(crate) fn has_worked(&mut self) -> bool {
        let before = mem::replace(&mut self.checked, self.tokio.workers());
        before != self.checked
            || self.checked.iter().filter(|worker| worker.is_awake()).count() > self.tokio.held()
    }

    /// Gives tokio's workers the CPUs of the workers that take normal work, whoever has pinned those.
    /// Returns those CPUs. An isolating arbiter undoes this whenever cores move, so call it on each tick.
    ///
    /// A boosted worker would starve them. So under a boost they also get the `shared` CPUs, and leave those where one is busy.
    pub(super) fn confine(&mut self, layout: &Layout, shared: CpuMask, now: Nanos) -> CpuMask {
        let serving = layout.serving().filter(|it| it.serves.contains(Class::NORMAL));
        let threads = serving.map(|it| it.worker.debug_info.tid());
        let cpu_times =
            threads.map(|tid| (tid, if layout.may_be_boosted { cpu_time(tid) } else { 0 }));
        let (then, before) = mem::replace(&mut self.cpu_times, (now, cpu_times.collect()));
        let has_room = |&(tid, time): &(&Tid, &Nanos)| {
            before.get(tid).is_none_or(|earlier| 2 * time.saturating_sub(*earlier) <= now - then)
        };
        let masks = self
            .cpu_times
            .1
            .iter()
            .filter(has_room)
            .filter_map(|(&tid, _)| CpuMask::of_thread(tid).ok());
        let masks = masks.chain(layout.may_be_boosted.then_some(shared));
        let cpus = CpuMask::of(masks.flat_map(|mask| mask.cpus()));
        self.tokio.confine_workers_to(&cpus);
        cpus
    }
}
