//! The policy that ignores load.

use crate::standard::{declare_classes, seat_tenants};
use crate::{CoreId, InvalidSetting, Plan, Policy, Tenant};

/// Asks for the program's maximum at all times, busy or idle.
///
/// It knows the same classes as [`DefaultPolicy`](crate::DefaultPolicy). An exclusive thread
/// takes one of the cores held.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct FixedPolicy;

impl FixedPolicy {
    /// The policy. Set the number of cores with the runtime's `max_cores`.
    pub fn new() -> FixedPolicy {
        FixedPolicy
    }
}

impl Policy for FixedPolicy {
    fn start(&mut self, plan: &mut Plan) -> Result<(), InvalidSetting> {
        declare_classes(plan);
        plan.request(usize::MAX);
        Ok(())
    }

    fn core_added(&mut self, _: CoreId, plan: &mut Plan) {
        seat_tenants(plan);
    }

    fn core_removed(&mut self, _: CoreId, plan: &mut Plan) {
        seat_tenants(plan);
    }

    fn tenant_arrived(&mut self, _: Tenant, plan: &mut Plan) {
        seat_tenants(plan);
    }

    fn tenant_left(&mut self, _: Tenant, plan: &mut Plan) {
        seat_tenants(plan);
    }
}
