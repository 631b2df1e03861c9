//! The functions with which a policy in C reads and edits its plan.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::{ptr, slice};

use arachne::policy::{CoreId, CoreUse, Plan, Priority, Tenant};

use crate::boundary::{Errno, INVALID, Required, Result, class_of, invalid, or_else, status};

/// The core takes new threads. Every core arrives open.
pub const ARACHNE_CORE_OPEN: c_int = 0;
/// The core takes no new threads, but those that started on it still run there.
pub const ARACHNE_CORE_CLOSED: c_int = 1;
/// Nothing runs on the core. Its threads that cannot move carry on without a core.
pub const ARACHNE_CORE_IDLE: c_int = 2;
/// A tenant, a thread of a dedicated class, has the core to itself.
pub const ARACHNE_CORE_SEATED: c_int = 3;

/// The cores that the program holds and wants, and the use of each. Naming a core that is not held,
/// or a tenant that has left, fails with EINVAL.
pub struct arachne_plan {
    _opaque: (),
}

impl arachne_plan {
    pub(super) fn from_plan(plan: &mut Plan) -> *mut arachne_plan {
        ptr::from_mut(plan).cast()
    }
}

/// # Safety
/// F1.
unsafe fn query(
    plan: *mut arachne_plan,
    question: impl FnOnce(&mut Plan) -> Result<usize>,
) -> c_int {
    or_else(-1, || {
        // SAFETY: F1; `plan` came from `from_plan`.
        question(unsafe { plan.cast::<Plan>().as_mut() }.required("the plan")?)
            .map(|it| it as c_int)
    })
}

/// # Safety
/// F1.
unsafe fn edit(plan: *mut arachne_plan, edit: impl FnOnce(&mut Plan) -> Result<()>) -> c_int {
    // SAFETY: F1; `plan` came from `from_plan`.
    status(|| edit(unsafe { plan.cast::<Plan>().as_mut() }.required("the plan")?))
}

/// Checks that the program holds `core`.
fn held(plan: &Plan, core: c_int) -> Result<CoreId> {
    Some(CoreId::new(core as usize)).filter(|&core| plan.use_of(core).is_some()).ok_or(INVALID)
}

/// Finds the tenant with this number, unless it has left.
fn live(plan: &Plan, tenant: u64) -> Result<Tenant> {
    plan.tenants().into_iter().find(|it| it.number() == tenant).ok_or(INVALID)
}

/// Returns the fewest cores that the program asks for.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn arachne_plan_min_cores(plan: *mut arachne_plan) -> c_int {
    // SAFETY: F1.
    unsafe { query(plan, |plan| Ok(plan.min_cores())) }
}

/// Returns the most cores that the program asks for.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn arachne_plan_max_cores(plan: *mut arachne_plan) -> c_int {
    // SAFETY: F1.
    unsafe { query(plan, |plan| Ok(plan.max_cores())) }
}

/// Returns the number of cores asked for. Fewer may be granted.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn arachne_plan_requested(plan: *mut arachne_plan) -> c_int {
    // SAFETY: F1.
    unsafe { query(plan, |plan| Ok(plan.requested())) }
}

/// Returns the number of cores held.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn arachne_plan_core_count(plan: *mut arachne_plan) -> c_int {
    // SAFETY: F1.
    unsafe { query(plan, |plan| Ok(plan.cores().len())) }
}

/// Returns the held core at `index`, counted from 0, oldest first.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn arachne_plan_core(plan: *mut arachne_plan, index: c_int) -> c_int {
    // SAFETY: F1.
    unsafe {
        query(plan, |plan| {
            plan.cores().get(index as usize).map(|core| core.number()).ok_or(INVALID)
        })
    }
}

/// Returns what a core is used for, as an ARACHNE_CORE_ value.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn arachne_plan_core_use(plan: *mut arachne_plan, core: c_int) -> c_int {
    // SAFETY: F1.
    unsafe {
        query(plan, |plan| {
            Ok(match plan.use_of(held(plan, core)?) {
                Some(CoreUse::Open) => ARACHNE_CORE_OPEN,
                Some(CoreUse::Closed) => ARACHNE_CORE_CLOSED,
                Some(CoreUse::Seated(_)) => ARACHNE_CORE_SEATED,
                _ => ARACHNE_CORE_IDLE,
            } as usize)
        })
    }
}

/// Returns the number of tenants, seated or not.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn arachne_plan_tenant_count(plan: *mut arachne_plan) -> c_int {
    // SAFETY: F1.
    unsafe { query(plan, |plan| Ok(plan.tenants().len())) }
}

/// Stores in `*tenant` the tenant at `index`, counted from 0, oldest first.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn arachne_plan_tenant(
    plan: *mut arachne_plan,
    index: c_int,
    tenant: Option<&mut MaybeUninit<u64>>,
) -> c_int {
    // SAFETY: F1.
    unsafe {
        edit(plan, |plan| {
            let found = plan.tenants().get(index as usize).copied();
            let place = tenant.required("the place for the tenant")?;
            found.map(|found| _ = place.write(found.number())).ok_or(INVALID)
        })
    }
}

/// Returns the class that a tenant was created in.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn arachne_plan_class_of(plan: *mut arachne_plan, tenant: u64) -> c_int {
    // SAFETY: F1.
    unsafe {
        query(plan, |plan| {
            plan.class_of(live(plan, tenant)?).map(|class| class.number().into()).ok_or(INVALID)
        })
    }
}

/// Returns a tenant's core. Errors: ENOENT if it has none.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn arachne_plan_seat_of(plan: *mut arachne_plan, tenant: u64) -> c_int {
    // SAFETY: F1.
    unsafe {
        query(plan, |plan| {
            plan.seat_of(live(plan, tenant)?).map(CoreId::number).ok_or(Errno(libc::ENOENT))
        })
    }
}

/// Asks for this many cores in all, within the program's minimum and maximum.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn arachne_plan_request(plan: *mut arachne_plan, cores: c_int) -> c_int {
    // SAFETY: F1.
    unsafe {
        edit(plan, |plan| {
            usize::try_from(cores)
                .map(|cores| plan.request(cores))
                .map_err(|_| invalid("a request for cores is negative"))
        })
    }
}

/// Names the core to give up when the request next falls below the number held.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn arachne_plan_release_first(plan: *mut arachne_plan, core: c_int) -> c_int {
    // SAFETY: F1.
    unsafe { edit(plan, |plan| held(plan, core).map(|core| plan.release_first(core))) }
}

/// Lets a class run on any open core. Classes are below 64, and a policy's own start at 8.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn arachne_plan_share(plan: *mut arachne_plan, thread_class: c_int) -> c_int {
    // SAFETY: F1.
    unsafe { edit(plan, |plan| class_of(thread_class).map(|class| plan.share(class))) }
}

/// Keeps a class on these cores. While none of them is open, the class runs where normal threads
/// do.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn arachne_plan_share_on(
    plan: *mut arachne_plan,
    thread_class: c_int,
    cores: *const c_int,
    count: usize,
) -> c_int {
    // SAFETY: F1.
    unsafe {
        edit(plan, |plan| {
            let cores = match count {
                0 => &[],
                _ if cores.is_null() => return Err(invalid("the array of cores is NULL")),
                _ => slice::from_raw_parts(cores, count),
            };
            let cores = cores.iter().map(|&core| held(plan, core)).collect::<Result<Vec<_>>>()?;
            class_of(thread_class).map(|class| plan.share_on(class, cores))
        })
    }
}

/// Makes each later thread of a class a tenant, which needs a core to itself. The class cannot be
/// 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn arachne_plan_dedicate(
    plan: *mut arachne_plan,
    thread_class: c_int,
) -> c_int {
    // SAFETY: F1.
    unsafe {
        edit(plan, |plan| {
            class_of(thread_class)
                .ok()
                .filter(|_| thread_class != 0)
                .map(|class| plan.dedicate(class))
                .ok_or_else(|| invalid(format_args!("class {thread_class} cannot be dedicated")))
        })
    }
}

/// Sets whether a shared class runs only while its core has no other work.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn arachne_plan_set_low_priority(
    plan: *mut arachne_plan,
    thread_class: c_int,
    is_low: c_int,
) -> c_int {
    // SAFETY: F1.
    unsafe {
        edit(plan, |plan| {
            let priority = if is_low == 0 { Priority::Normal } else { Priority::Low };
            class_of(thread_class).map(|class| plan.set_priority(class, priority))
        })
    }
}

/// Sets a core's use to ARACHNE_CORE_OPEN, ARACHNE_CORE_CLOSED or ARACHNE_CORE_IDLE.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn arachne_plan_set_core_use(
    plan: *mut arachne_plan,
    core: c_int,
    new_use: c_int,
) -> c_int {
    // SAFETY: F1.
    unsafe {
        edit(plan, |plan| {
            let change = match new_use {
                ARACHNE_CORE_OPEN => Plan::reopen,
                ARACHNE_CORE_CLOSED => Plan::close,
                ARACHNE_CORE_IDLE => Plan::drain,
                _ => return Err(invalid("a core can be set only to open, closed or idle")),
            };
            held(plan, core).map(|core| change(plan, core))
        })
    }
}

/// Empties a core and gives it to a tenant. A core that the tenant had before is left idle.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn arachne_plan_seat(
    plan: *mut arachne_plan,
    tenant: u64,
    core: c_int,
) -> c_int {
    // SAFETY: F1.
    unsafe {
        edit(plan, |plan| {
            let tenant = live(plan, tenant)?;
            held(plan, core).map(|core| plan.seat(tenant, core))
        })
    }
}

/// Sets whether new threads of a class start on their creator's NUMA node.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn arachne_plan_keep_on_node(
    plan: *mut arachne_plan,
    thread_class: c_int,
    keeps: c_int,
) -> c_int {
    // SAFETY: F1.
    unsafe {
        edit(plan, |plan| class_of(thread_class).map(|class| plan.keep_on_node(class, keeps != 0)))
    }
}

/// Returns a core's NUMA node.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn arachne_plan_node_of(plan: *mut arachne_plan, core: c_int) -> c_int {
    // SAFETY: F1.
    unsafe { query(plan, |plan| Ok(plan.node_of(held(plan, core)?))) }
}

/// Returns the hypertwin of `core` at `index`, counted from 0, whether or not it is held. A core is
/// not its own twin. Errors: ENOENT if `index` is past the last.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn arachne_plan_twin_of(
    plan: *mut arachne_plan,
    core: c_int,
    index: c_int,
) -> c_int {
    let twin = |plan: &mut Plan| {
        Ok(plan.twins_of(held(plan, core)?).get(index as usize).map(|it| it.number()))
    };
    // SAFETY: F1.
    unsafe { query(plan, |plan| twin(plan).and_then(|twin| twin.ok_or(Errno(libc::ENOENT)))) }
}
