//! The source of cores that needs no daemon: the CPUs that the process may use.

use arachne_arbiter::internal::Quota;
use arachne_policy::{CoreId, Plan};

use crate::sys::affinity::CpuMask;
use crate::sys::clock::{MILLISECOND, Nanos};

/// The cgroup's CPU quota can change, but reading it takes tens of microseconds.
const BETWEEN_QUOTA_READS: Nanos = 1000 * MILLISECOND;

pub(crate) struct Embedded {
    cpus: Vec<usize>,
    /// `None` if the runtime may oversubscribe, and so ignores the quota.
    quota: Option<Quota>,
    capacity: usize,
    quota_read_at: Nanos,
    pins: bool,
    /// The program's own limit on cores.
    max_setting: usize,
    /// The process's affinity when it was last read. `None` if an arbiter has been setting it since.
    seen_affinity: Option<CpuMask>,
}

impl Embedded {
    pub(crate) fn new(
        cpus: &CpuMask,
        max_cores: Option<usize>,
        pins: bool,
        oversubscribes: bool,
    ) -> Embedded {
        let quota = (!oversubscribes).then(Quota::of_this_process);
        let mut source = Embedded {
            cpus: cpus.cpus(),
            quota,
            capacity: 0,
            quota_read_at: 0,
            pins,
            max_setting: max_cores.unwrap_or(usize::MAX),
            seen_affinity: Some(*cpus),
        };
        source.read_quota();
        source
    }

    pub(crate) fn cpu_count(&self) -> usize {
        self.cpus.len()
    }

    /// The most cores that these CPUs and the program's limit allow, whatever the quota.
    pub(in crate::cores) fn max_cores(&self) -> usize {
        self.max_setting.min(self.cpus.len())
    }

    /// Records a reading of the process's affinity, and returns whether it differs from the last.
    pub(in crate::cores) fn has_changed_to(&mut self, affinity: &CpuMask) -> bool {
        self.seen_affinity.replace(*affinity).is_some_and(|seen| seen != *affinity)
    }

    pub(in crate::cores) fn forget_affinity(&mut self) {
        self.seen_affinity = None;
    }

    pub(in crate::cores) fn set_cpus(&mut self, cpus: &CpuMask) {
        self.cpus = cpus.cpus();
        self.read_quota();
    }

    /// Whether the runtime may go on holding `core`.
    pub(in crate::cores) fn allows(&self, core: CoreId) -> bool {
        self.quota.is_none() || self.cpus.contains(&core.number())
    }

    /// The most cores that it grants at present.
    pub(crate) fn capacity(&self) -> usize {
        self.capacity
    }

    pub(in crate::cores) fn refresh(&mut self, now: Nanos) {
        if now.saturating_sub(self.quota_read_at) >= BETWEEN_QUOTA_READS {
            self.quota_read_at = now;
            self.read_quota();
        }
    }

    fn read_quota(&mut self) {
        self.capacity = match &self.quota {
            Some(quota) => {
                quota.cores().map_or(usize::MAX, |it| it.ceil() as usize).min(self.cpus.len())
            }
            None => usize::MAX,
        };
    }

    /// A core that the plan does not hold yet, if possible one that it prefers. When the runtime
    /// oversubscribes, the extra cores get numbers above the last CPU's.
    pub(in crate::cores) fn free_core(&self, plan: &Plan) -> CoreId {
        let beyond = self.cpus.last().map_or(0, |last| last + 1)..;
        let preferred =
            plan.preferred().iter().map(|core| core.number()).filter(|cpu| self.cpus.contains(cpu));
        let mut cores = preferred.chain(self.cpus.iter().copied()).chain(beyond).map(CoreId::new);
        cores.find(|&core| plan.use_of(core).is_none()).expect("the list has no end")
    }

    /// The CPU to pin the holder of `core` to, if any.
    pub(in crate::cores) fn pin_for(&self, core: CoreId) -> Option<usize> {
        (self.pins && self.cpus.contains(&core.number())).then_some(core.number())
    }
}
