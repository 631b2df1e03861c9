//! A built-in policy, with thresholds that the program may change at any time.

use std::sync::Mutex;
use std::time::Duration;

use arachne::policy::{Class, CoreId, Estimator, InvalidSetting, Plan, Policy, Sample, Tenant};

use crate::boundary::{invalid, lock, or_else};

/// New thresholds from C, which the policy adopts at its next sample.
pub(super) static PENDING_ESTIMATOR: Mutex<Option<Estimator>> = Mutex::new(None);

/// Makes the built-in policies ask for another core when the mean utilization of those held reaches
/// `utilization`, instead of by load factor. The value is above 0 and at most 1. This may be called
/// before or after arachne_init(). A bad value is reported to the error stream and ignored, and
/// sets errno to EINVAL.
#[unsafe(no_mangle)]
pub extern "C" fn arachne_set_maxutil(utilization: f64) {
    set_pending_estimator(Estimator::new().max_utilization(utilization));
}

/// Makes the built-in policies ask for another core when the mean number of runnable threads on a
/// core reaches `load_factor`, which is above 0. The default is 1.5. For when to call it and for
/// bad values, see arachne_set_maxutil().
#[unsafe(no_mangle)]
pub extern "C" fn arachne_set_loadfactor(load_factor: f64) {
    set_pending_estimator(Estimator::new().load_factor(load_factor));
}

/// Makes the built-in policies hold as many cores as keep the mean wait of a runnable thread under
/// `nanoseconds`, which is above 0, instead of using thresholds. For when to call it and for bad
/// values, see arachne_set_maxutil().
#[unsafe(no_mangle)]
pub extern "C" fn arachne_set_delay_target(nanoseconds: u64) {
    set_pending_estimator(Estimator::new().queue_delay(Duration::from_nanos(nanoseconds)));
}

fn set_pending_estimator(estimator: Estimator) {
    or_else((), || {
        estimator.validate().map_err(invalid)?;
        *lock(&PENDING_ESTIMATOR) = Some(estimator);
        Ok(())
    });
}

/// Settings that apply to every built-in policy.
#[derive(Clone, Copy)]
pub(super) struct BuiltinOptions {
    pub(super) ignores_load: bool,
    pub(super) stays_on_node: bool,
}

type Setter<P> = fn(&mut P, Estimator) -> Result<(), InvalidSetting>;

/// Wraps a built-in policy, to apply [`BuiltinOptions`] and pending thresholds to it.
pub(super) struct Tuned<P> {
    policy: P,
    set_estimator: Setter<P>,
    options: BuiltinOptions,
}

impl<P> Tuned<P> {
    pub(super) fn new(policy: P, set_estimator: Setter<P>, options: BuiltinOptions) -> Tuned<P> {
        Tuned { policy, set_estimator, options }
    }

    /// Under `--disableLoadEstimation`, replaces the policy's request with a fixed one: the minimum
    /// or one core, plus the tenants' cores and the hypertwins kept idle for them.
    fn override_request(&self, plan: &mut Plan) {
        if self.options.ignores_load {
            plan.request(plan.min_cores().max(1) + plan.tenants().len() + plan.preferred().len());
        }
    }
}

impl<P: Policy> Policy for Tuned<P> {
    fn start(&mut self, plan: &mut Plan) -> Result<(), InvalidSetting> {
        self.policy.start(plan)?;
        plan.keep_on_node(Class::NORMAL, self.options.stays_on_node);
        self.override_request(plan);
        Ok(())
    }

    fn interval(&self) -> Duration {
        self.policy.interval()
    }

    fn sample(&mut self, sample: &Sample, plan: &mut Plan) {
        if let Some(estimator) = lock(&PENDING_ESTIMATOR).take() {
            (self.set_estimator)(&mut self.policy, estimator).expect("it was checked");
        }
        self.policy.sample(sample, plan);
        self.override_request(plan);
    }

    fn core_added(&mut self, core: CoreId, plan: &mut Plan) {
        self.policy.core_added(core, plan);
        self.override_request(plan);
    }

    fn core_removed(&mut self, core: CoreId, plan: &mut Plan) {
        self.policy.core_removed(core, plan);
        self.override_request(plan);
    }

    fn backlog(&mut self, plan: &mut Plan) {
        self.policy.backlog(plan);
        self.override_request(plan);
    }

    fn idle(&mut self, plan: &mut Plan) {
        self.policy.idle(plan);
        self.override_request(plan);
    }

    fn tenant_arrived(&mut self, tenant: Tenant, plan: &mut Plan) {
        self.policy.tenant_arrived(tenant, plan);
        self.override_request(plan);
    }

    fn tenant_left(&mut self, tenant: Tenant, plan: &mut Plan) {
        self.policy.tenant_left(tenant, plan);
        self.override_request(plan);
    }
}
