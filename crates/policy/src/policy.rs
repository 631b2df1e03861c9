//! The trait that every policy implements.

use std::time::Duration;

use crate::estimator::DEFAULT_INTERVAL;
use crate::{CoreId, InvalidSetting, Plan, Sample, Tenant};

/// Decides how many cores a program asks for, and what runs on each.
///
/// The plan that each method receives already reflects the event. Calls come one at a time, from
/// whichever thread noticed the event, so they should be brief and must not call the runtime. A
/// policy that panics is replaced by [`DefaultPolicy`](crate::DefaultPolicy).
#[allow(unused_variables)]
pub trait Policy: Send + 'static {
    /// Called once, before any core is held: declare classes and make the first request.
    ///
    /// # Errors
    /// If the policy's settings are unusable. The runtime then fails to build.
    fn start(&mut self, plan: &mut Plan) -> Result<(), InvalidSetting>;

    /// The time between calls to [`sample`](Policy::sample) while the program has work.
    fn interval(&self) -> Duration {
        DEFAULT_INTERVAL
    }

    /// A core has been granted.
    fn core_added(&mut self, core: CoreId, plan: &mut Plan) {}

    /// A core has gone, because it was surplus or because it was taken away.
    fn core_removed(&mut self, core: CoreId, plan: &mut Plan) {}

    /// An interval has ended, and `sample` has the load during it.
    fn sample(&mut self, sample: &Sample, plan: &mut Plan) {}

    /// Work is waiting on every open core right now, or has arrived when no core is open.
    fn backlog(&mut self, plan: &mut Plan) {}

    /// The program has run out of work. No sample comes until it has some again.
    fn idle(&mut self, plan: &mut Plan) {}

    /// A thread of a dedicated class is being spawned. The spawn fails unless the policy gives it a
    /// core with [`Plan::seat`], now or when the cores requested in this call arrive.
    fn tenant_arrived(&mut self, tenant: Tenant, plan: &mut Plan) {}

    /// A tenant has ended or was refused. If it had a core, that core is now idle.
    fn tenant_left(&mut self, tenant: Tenant, plan: &mut Plan) {}
}
