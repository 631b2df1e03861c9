//! The three standard classes, as every built-in policy treats them.

use crate::{Class, CoreUse, Plan, Priority};

pub(crate) fn declare_classes(plan: &mut Plan) {
    plan.dedicate(Class::EXCLUSIVE);
    plan.share(Class::BACKGROUND);
    plan.set_priority(Class::BACKGROUND, Priority::Low);
}

/// Reopens the cores that tenants have left, then seats waiting tenants on the newest open cores,
/// which have the fewest started threads to leave behind.
pub(crate) fn seat_tenants(plan: &mut Plan) {
    for core in plan.cores().to_vec() {
        if plan.use_of(core) == Some(CoreUse::Idle) {
            plan.reopen(core);
        }
    }
    let mut waiting = plan.tenants();
    waiting.retain(|&tenant| plan.seat_of(tenant).is_none());
    for (tenant, core) in waiting.into_iter().zip(plan.open_cores().into_iter().rev()) {
        plan.seat(tenant, core);
    }
}
