//! The standard classes, as every built-in policy treats them.

use crate::{Class, CoreId, CoreUse, Plan, Priority, Tenant};

pub(crate) fn declare_classes(plan: &mut Plan) {
    plan.dedicate(Class::EXCLUSIVE);
    plan.dedicate(Class::SOLITARY);
    plan.share(Class::BACKGROUND);
    plan.set_priority(Class::BACKGROUND, Priority::Low);
}

/// The cores that tenants need: one each, plus the hypertwins that solitary ones keep idle.
pub(crate) fn cores_for_tenants(plan: &Plan) -> usize {
    plan.tenants().len() + idle_twins(plan).len()
}

/// Reopens the cores that tenants have left, then seats waiting tenants on the newest open cores,
/// which have the fewest started threads to leave behind.
pub(crate) fn seat_tenants(plan: &mut Plan) {
    for core in plan.cores().to_vec() {
        if plan.use_of(core) == Some(CoreUse::Idle) {
            plan.reopen(core);
        }
    }
    for tenant in plan.tenants() {
        idle_twins(plan).into_iter().for_each(|twin| plan.drain(twin));
        if let Some(core) = plan.seat_of(tenant).or_else(|| best_seat(plan, tenant)) {
            plan.seat(tenant, core);
        }
    }
    let twins = idle_twins(plan);
    twins.iter().for_each(|&twin| plan.drain(twin));
    if let Some(&open) = plan.open_cores().last().filter(|_| !twins.is_empty()) {
        plan.release_first(open);
    }
    plan.prefer(twins);
}

fn is_solitary(plan: &Plan, tenant: Tenant) -> bool {
    plan.class_of(tenant) == Some(Class::SOLITARY)
}

/// The hypertwins of the cores on which solitary tenants are seated.
fn idle_twins(plan: &Plan) -> Vec<CoreId> {
    let solitary = plan.tenants().into_iter().filter(|&tenant| is_solitary(plan, tenant));
    solitary
        .filter_map(|tenant| plan.seat_of(tenant))
        .flat_map(|seat| plan.twins_of(seat))
        .collect()
}

/// The newest open core. For a solitary tenant, no hypertwin may have a tenant, and a core whose
/// hypertwins are all held already is preferred.
fn best_seat(plan: &Plan, tenant: Tenant) -> Option<CoreId> {
    let mut open = plan.open_cores();
    if !is_solitary(plan, tenant) {
        return open.pop();
    }
    let uses_of_twins = |core| plan.twins_of(core).into_iter().map(|twin| plan.use_of(twin));
    open.retain(|&core| {
        !uses_of_twins(core).any(|using| matches!(using, Some(CoreUse::Seated(_))))
    });
    open.into_iter().max_by_key(|&core| uses_of_twins(core).all(|using| using.is_some()))
}
