//! The policy that follows load.

use std::time::Duration;

use crate::standard::{cores_for_tenants, declare_classes, seat_tenants};
use crate::{Class, CoreId, Estimator, InvalidSetting, Load, Plan, Policy, Sample, Tenant};

/// Asks for as many cores as the [`Estimator`] wants for shared work, plus one for each exclusive
/// thread.
///
/// An exclusive thread takes an open core at once, and a replacement is requested. If the
/// replacement cannot be had, shared work makes do with fewer cores, or with none.
#[derive(Clone, Debug, Default)]
pub struct DefaultPolicy {
    estimator: Estimator,
    /// Cores wanted for work other than tenants.
    shared: usize,
    stays_on_node: bool,
    /// Set if the program's maximum is one core. It then requests that core as work arrives, and
    /// samples hardly matter.
    has_nothing_to_estimate: bool,
}

/// The shortest interval for a program with one core. Each sample takes some microseconds from a
/// CPU that may be the worker's, so such a program samples less often.
const SINGLE_CORE_INTERVAL: Duration = Duration::from_millis(20);

impl DefaultPolicy {
    /// The policy with these thresholds.
    pub fn new(estimator: Estimator) -> DefaultPolicy {
        DefaultPolicy { estimator, ..DefaultPolicy::default() }
    }

    /// The policy that holds as many cores as keep the mean wait of runnable work under `target`.
    /// See [`Estimator::queue_delay`].
    pub fn with_delay_target(target: Duration) -> DefaultPolicy {
        DefaultPolicy::new(Estimator::new().queue_delay(target))
    }

    /// Starts normal work on its spawner's NUMA node. See [`Plan::keep_on_node`].
    #[must_use]
    pub fn stay_on_node(self, stays_on_node: bool) -> DefaultPolicy {
        DefaultPolicy { stays_on_node, ..self }
    }

    /// Uses the thresholds of `estimator` from the next sample on.
    ///
    /// # Errors
    /// If a threshold is out of range. The old ones then stay.
    pub fn set_estimator(&mut self, estimator: Estimator) -> Result<(), InvalidSetting> {
        estimator.validate().map(|()| self.estimator = estimator)
    }

    /// Creates the replacement for a policy that has panicked, starting from that policy's plan.
    pub(crate) fn take_over(plan: &mut Plan) -> Box<dyn Policy> {
        let policy = DefaultPolicy { shared: plan.open_cores().len(), ..Self::default() };
        declare_classes(plan);
        policy.update(plan);
        Box::new(policy)
    }

    fn update(&self, plan: &mut Plan) {
        seat_tenants(plan);
        plan.request(self.shared + cores_for_tenants(plan));
    }
}

impl Policy for DefaultPolicy {
    fn start(&mut self, plan: &mut Plan) -> Result<(), InvalidSetting> {
        declare_classes(plan);
        plan.keep_on_node(Class::NORMAL, self.stays_on_node);
        self.has_nothing_to_estimate = plan.max_cores() == 1;
        self.estimator.validate()
    }

    fn interval(&self) -> Duration {
        let least =
            if self.has_nothing_to_estimate { SINGLE_CORE_INTERVAL } else { Duration::ZERO };
        self.estimator.sample_interval().max(least)
    }

    fn core_added(&mut self, _: CoreId, plan: &mut Plan) {
        self.update(plan);
    }

    fn core_removed(&mut self, _: CoreId, plan: &mut Plan) {
        self.update(plan);
    }

    fn sample(&mut self, sample: &Sample, plan: &mut Plan) {
        self.has_nothing_to_estimate = plan.max_cores() == 1;
        let open: Vec<_> =
            plan.open_cores().into_iter().map(|core| (core, sample.load_on(core))).collect();
        let load = open.iter().map(|&(_, load)| load).sum::<Load>() + sample.coreless;
        self.shared = self.estimator.estimate(open.len(), load);
        let quietest = open.iter().rev().min_by(|a, b| a.1.utilization.total_cmp(&b.1.utilization));
        if let Some(&(core, _)) = quietest {
            plan.release_first(core);
        }
        self.update(plan);
    }

    fn backlog(&mut self, plan: &mut Plan) {
        self.shared = self.estimator.burst(plan.open_cores().len());
        self.update(plan);
    }

    fn idle(&mut self, plan: &mut Plan) {
        self.shared = 0;
        self.update(plan);
    }

    fn tenant_arrived(&mut self, _: Tenant, plan: &mut Plan) {
        self.update(plan);
    }

    fn tenant_left(&mut self, _: Tenant, plan: &mut Plan) {
        self.update(plan);
    }
}
