//! A policy whose methods are C functions.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr::{self, NonNull};
use std::time::Duration;

use arachne::policy::{CoreId, InvalidSetting, Load, Plan, Policy, Sample, Tenant};

use super::plan::arachne_plan;
use crate::sanitizers;

/// The load on one core over an interval.
#[repr(C)]
pub struct arachne_load {
    /// The core's number, or -1 for the load of threads that had to stay on workers with no core.
    /// That load is unmet demand.
    pub core: i64,
    /// Time spent running threads: 1.0 is a core that was never idle.
    pub utilization: f64,
    /// The mean number of threads that were running or waiting to run.
    pub runnable: f64,
    /// The mean sampled wait of a runnable thread.
    pub queue_delay_ns: u64,
    /// Zeros, which later versions may replace with more figures.
    pub reserved: [u64; 4],
}

/// Decides how many cores the program asks for, and which classes of thread run on each, by editing
/// a plan. Fill it with zeros first: any function may be NULL, and later versions may add fields at
/// the end.
///
/// Each function is given `context` and the plan, which already reflects the event and is valid
/// only during that call. Calls come one at a time, from any thread. They should be brief, and may
/// call only the arachne_plan_ functions of this library.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct arachne_policy {
    pub context: *mut c_void,
    /// The time between samples while the program has work, or 0 for 5 ms.
    pub interval_ns: u64,
    /// Called before any core is held: declare classes, and make the first request. Only class 0
    /// exists at first. A result other than 0 makes arachne_init() fail with EINVAL.
    pub start: Option<unsafe extern "C" fn(context: *mut c_void, plan: *mut arachne_plan) -> c_int>,
    pub core_added:
        Option<unsafe extern "C" fn(context: *mut c_void, plan: *mut arachne_plan, core: c_int)>,
    pub core_removed:
        Option<unsafe extern "C" fn(context: *mut c_void, plan: *mut arachne_plan, core: c_int)>,
    /// Called after each interval, with the load on each core.
    pub sample: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            plan: *mut arachne_plan,
            loads: *const arachne_load,
            count: usize,
        ),
    >,
    /// Called when threads are waiting on every open core, or arrive while no core is open.
    pub backlog: Option<unsafe extern "C" fn(context: *mut c_void, plan: *mut arachne_plan)>,
    /// Called when the program runs out of work. No sample comes until it has some again.
    pub idle: Option<unsafe extern "C" fn(context: *mut c_void, plan: *mut arachne_plan)>,
    /// Called when a tenant, a thread of a dedicated class, is being created. Creation fails unless
    /// the policy gives it a core with arachne_plan_seat(), now or when the cores requested in this
    /// call arrive.
    pub tenant_arrived:
        Option<unsafe extern "C" fn(context: *mut c_void, plan: *mut arachne_plan, tenant: u64)>,
    /// Called when a tenant has ended or was refused. If it had a core, that core is now idle.
    pub tenant_left:
        Option<unsafe extern "C" fn(context: *mut c_void, plan: *mut arachne_plan, tenant: u64)>,
}

#[derive(Clone, Copy)]
pub(super) struct Custom(arachne_policy);

// SAFETY: F1.
unsafe impl Send for Custom {}

impl Custom {
    /// Copies a policy of `size` bytes, which may come from an older or newer header. `None` if
    /// `size` is zero or ends inside a field, or a field that this version does not know is set.
    ///
    /// # Safety
    /// F1.
    pub(super) unsafe fn copy(policy: NonNull<arachne_policy>, size: usize) -> Option<Custom> {
        let mut copy = MaybeUninit::<arachne_policy>::zeroed();
        // SAFETY: F1.
        let is_set = |at| unsafe { policy.cast::<u8>().add(at).read() } != 0;
        let has_unknown = (size_of_val(&copy)..size).any(is_set);
        // SAFETY: F1; zeros are valid for any fields beyond `size`.
        (size > 0 && size.is_multiple_of(8) && !has_unknown).then(|| unsafe {
            copy.as_mut_ptr()
                .cast::<u8>()
                .copy_from(policy.as_ptr().cast(), size.min(size_of_val(&copy)));
            Custom(copy.assume_init())
        })
    }
}

/// The key by which ThreadSanitizer learns that the calls come one at a time.
static ORDER: u64 = 0;

macro_rules! call {
    ($policy:expr, $function:ident, $plan:ident $(, $argument:expr)*) => {
        $policy.0.$function.map(|function| {
            let (context, plan) = ($policy.0.context, arachne_plan::from_plan($plan));
            // SAFETY: F1.
            sanitizers::serve(ptr::from_ref(&ORDER).addr(), || unsafe { function(context, plan $(, $argument)*) })
        })
    };
}

impl Policy for Custom {
    fn start(&mut self, plan: &mut Plan) -> Result<(), InvalidSetting> {
        match call!(self, start, plan) {
            None | Some(0) => Ok(()),
            Some(code) => {
                Err(InvalidSetting::new("policy", "(custom)", format!("its start returned {code}")))
            }
        }
    }

    fn interval(&self) -> Duration {
        Duration::from_nanos(if self.0.interval_ns == 0 { 5_000_000 } else { self.0.interval_ns })
    }

    fn core_added(&mut self, core: CoreId, plan: &mut Plan) {
        call!(self, core_added, plan, core.number() as c_int);
    }

    fn core_removed(&mut self, core: CoreId, plan: &mut Plan) {
        call!(self, core_removed, plan, core.number() as c_int);
    }

    fn sample(&mut self, sample: &Sample, plan: &mut Plan) {
        let convert = |(core, load): (i64, Load)| arachne_load {
            core,
            utilization: load.utilization,
            runnable: load.runnable,
            queue_delay_ns: load.queue_delay.as_nanos() as u64,
            reserved: [0; 4],
        };
        let on_cores = sample.cores.iter().map(|&(core, load)| (core.number() as i64, load));
        let loads: Vec<_> = on_cores.chain([(-1, sample.coreless)]).map(convert).collect();
        call!(self, sample, plan, loads.as_ptr(), loads.len());
    }

    fn backlog(&mut self, plan: &mut Plan) {
        call!(self, backlog, plan);
    }

    fn idle(&mut self, plan: &mut Plan) {
        call!(self, idle, plan);
    }

    fn tenant_arrived(&mut self, tenant: Tenant, plan: &mut Plan) {
        call!(self, tenant_arrived, plan, tenant.number());
    }

    fn tenant_left(&mut self, tenant: Tenant, plan: &mut Plan) {
        call!(self, tenant_left, plan, tenant.number());
    }
}
