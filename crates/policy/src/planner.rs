//! Records each event in the plan, and then passes it to the policy.

use std::fmt;
use std::mem;
use std::panic::{self, AssertUnwindSafe};
use std::time::Duration;

use crate::estimator::DEFAULT_INTERVAL;
use crate::{
    Class, CoreId, CpuLocation, DefaultPolicy, InvalidSetting, Plan, Policy, Sample, Tenant,
};

/// A policy together with its plan. A runtime, test or simulation reports events to it, and reads
/// the plan back.
pub struct Planner {
    policy: Box<dyn Policy>,
    plan: Plan,
    interval: Duration,
    next_tenant: u64,
    failed: bool,
}

impl Planner {
    /// Starts a policy for a program with these limits.
    ///
    /// # Errors
    /// If the minimum exceeds the maximum, or the policy rejects its settings or panics.
    pub fn start(
        policy: Box<dyn Policy>,
        min_cores: usize,
        max_cores: usize,
    ) -> Result<Planner, InvalidSetting> {
        Planner::start_on([], policy, min_cores, max_cores)
    }

    /// As [`start`](Self::start), on a machine whose cores have these locations.
    ///
    /// # Errors
    /// As `start`.
    pub fn start_on(
        locations: impl IntoIterator<Item = (CoreId, CpuLocation)>,
        mut policy: Box<dyn Policy>,
        min_cores: usize,
        max_cores: usize,
    ) -> Result<Planner, InvalidSetting> {
        if min_cores > max_cores {
            let reason = format!("it is above max_cores = {max_cores}");
            return Err(InvalidSetting::new("min_cores", min_cores, reason));
        }
        let mut plan = Plan::new(min_cores, max_cores, locations.into_iter().collect());
        let interval = catch_panic(|| policy.start(&mut plan).map(|()| policy.interval()))
            .ok_or_else(|| InvalidSetting::new("policy", "(custom)", "it panicked at start"))??;
        Ok(Planner { policy, plan, interval, next_tenant: 0, failed: false })
    }

    /// What the policy wants now.
    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// The policy's time between samples.
    pub fn interval(&self) -> Duration {
        self.interval
    }

    /// Whether the policy has panicked and been replaced by the default one.
    pub fn has_failed(&self) -> bool {
        self.failed
    }

    /// Reports that the program may now have this many cores. A lower number is ignored: a runtime
    /// that has lost CPUs grants fewer cores than the plan requests.
    pub fn raise_max_cores(&mut self, max_cores: usize) {
        self.plan.raise_max_cores(max_cores);
    }

    /// Reports a granted core. One that is held already is ignored.
    pub fn core_added(&mut self, core: CoreId) {
        if self.plan.use_of(core).is_none() {
            self.plan.add_core(core);
            self.dispatch(|policy, plan| policy.core_added(core, plan));
        }
    }

    /// Reports that a core has gone. One that is not held is ignored.
    pub fn core_removed(&mut self, core: CoreId) {
        if self.plan.use_of(core).is_some() {
            self.plan.remove_core(core);
            self.dispatch(|policy, plan| policy.core_removed(core, plan));
        }
    }

    /// See [`Policy::sample`].
    pub fn sample(&mut self, sample: &Sample) {
        self.dispatch(|policy, plan| policy.sample(sample, plan));
    }

    /// See [`Policy::backlog`].
    pub fn backlog(&mut self) {
        self.dispatch(|policy, plan| policy.backlog(plan));
    }

    /// See [`Policy::idle`].
    pub fn idle(&mut self) {
        self.dispatch(|policy, plan| policy.idle(plan));
    }

    /// Reports a spawn in a dedicated class, and returns the new thread's [`Tenant`].
    pub fn tenant_arrived(&mut self, class: Class) -> Tenant {
        let tenant = Tenant(self.next_tenant);
        self.next_tenant += 1;
        self.plan.add_tenant(tenant, class);
        self.dispatch(|policy, plan| policy.tenant_arrived(tenant, plan));
        tenant
    }

    /// See [`Policy::tenant_left`].
    pub fn tenant_left(&mut self, tenant: Tenant) {
        self.plan.remove_tenant(tenant);
        self.dispatch(|policy, plan| policy.tenant_left(tenant, plan));
    }

    fn dispatch(&mut self, event: impl FnOnce(&mut dyn Policy, &mut Plan)) {
        let result = catch_panic(|| {
            event(self.policy.as_mut(), &mut self.plan);
            self.policy.interval()
        });
        match result {
            Some(interval) => self.interval = interval,
            None => self.fall_back(),
        }
    }

    fn fall_back(&mut self) {
        self.failed = true;
        self.interval = DEFAULT_INTERVAL;
        self.plan.reset();
        let broken = mem::replace(&mut self.policy, DefaultPolicy::take_over(&mut self.plan));
        catch_panic(|| drop(broken));
    }
}

impl fmt::Debug for Planner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Planner").field("plan", &self.plan).finish_non_exhaustive()
    }
}

/// Returns `None` if `call` panics. The panic hook has printed the message, and the payload is
/// leaked, as dropping it could panic too.
fn catch_panic<T>(call: impl FnOnce() -> T) -> Option<T> {
    panic::catch_unwind(AssertUnwindSafe(call)).map_err(mem::forget).ok()
}
