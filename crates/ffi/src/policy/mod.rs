//! Chooses the runtime's policy before it starts: a built-in one, or one written in C.

mod custom;
mod plan;
mod tuning;

use std::ffi::{CStr, c_char, c_int};
use std::ptr::NonNull;
use std::sync::Mutex;

use arachne::RuntimeBuilder;
use arachne::policy::{DefaultPolicy, Estimator, SetsPolicy, StagePolicy};
use custom::{Custom, arachne_policy};
use tuning::{BuiltinOptions, Tuned};

use crate::boundary::{Errno, Required, Result, invalid, lock, or_else, own_class_of};
use crate::runtime;

enum Kind {
    Default,
    Sets(SetsPolicy),
    Stages(StagePolicy),
    Custom(Custom),
}

/// The policy that `arachne_init` will use.
static CHOICE: Mutex<(Kind, BuiltinOptions)> =
    Mutex::new((Kind::Default, BuiltinOptions { ignores_load: false, stays_on_node: false }));

/// Lets `choose` change the choice of policy, or fails with `EALREADY` if the runtime has started.
fn edit_choice(choose: impl FnOnce(&mut Kind, &mut BuiltinOptions) -> Result<c_int>) -> c_int {
    or_else(-1, || {
        runtime::check_unstarted()?;
        let (kind, options) = &mut *lock(&CHOICE);
        choose(kind, options)
    })
}

fn conflicting_policy() -> Errno {
    invalid(
        "a program can have stages, sets of cores or a policy of its own, but only one of those",
    )
}

/// Installs a policy written in C, in place of the default one and of any stages or core sets. NULL
/// restores the default. `*policy` is copied, and `size` is its sizeof. Errors: EALREADY after
/// arachne_init() has succeeded.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn arachne_set_policy(policy: *const arachne_policy, size: usize) -> c_int {
    edit_choice(|kind, _| {
        let refusal =
            || invalid(format_args!("{size} is not the size of a policy that this version knows"));
        // SAFETY: F1.
        let copy = |policy| unsafe { Custom::copy(policy, size) }.ok_or_else(refusal);
        *kind = NonNull::new(policy.cast_mut())
            .map(copy)
            .transpose()?
            .map_or(Kind::Default, Kind::Custom);
        Ok(0)
    })
}

/// Gives a class, from 8 to 63, a set of cores to itself, which grows and shrinks with that class's
/// load. Errors: EALREADY after arachne_init() has succeeded, and EINVAL if there are stages or a
/// policy in C.
#[unsafe(no_mangle)]
pub extern "C" fn arachne_add_core_set(thread_class: c_int) -> c_int {
    edit_choice(|kind, _| {
        let class = own_class_of(thread_class)?;
        let sets = match kind {
            Kind::Default => SetsPolicy::new(Estimator::new()),
            Kind::Sets(sets) => sets.clone(),
            _ => return Err(conflicting_policy()),
        };
        *kind = Kind::Sets(sets.with(class, Estimator::new()));
        Ok(0)
    })
}

/// Adds a stage, a part of the program that has cores of its own, and returns its number. Use that
/// as the class of a thread to create it in the stage. Errors: EALREADY after arachne_init() has
/// succeeded, and EINVAL if the name is taken, there are 56 stages already, or there are core sets
/// or a policy in C.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn arachne_stage_create(name: *const c_char) -> c_int {
    edit_choice(|kind, _| {
        // SAFETY: F1.
        let name = unsafe {
            CStr::from_ptr(NonNull::new(name.cast_mut()).required("the stage's name")?.as_ptr())
        };
        if let Kind::Default = kind {
            *kind = Kind::Stages(StagePolicy::default());
        }
        let Kind::Stages(stages) = kind else { return Err(conflicting_policy()) };
        Ok(stages.add(&name.to_string_lossy()).map_err(invalid)?.number().into())
    })
}

/// Sets whether the built-in policies start a normal thread on its creator's NUMA node. Errors:
/// EALREADY after arachne_init() has succeeded.
#[unsafe(no_mangle)]
pub extern "C" fn arachne_set_stay_on_node(stays: c_int) -> c_int {
    edit_choice(|_, options| {
        options.stays_on_node = stays != 0;
        Ok(0)
    })
}

pub(crate) fn choose(builder: RuntimeBuilder, ignores_load: bool) -> RuntimeBuilder {
    let (kind, options) = &*lock(&CHOICE);
    let options = BuiltinOptions { ignores_load, ..*options };
    match kind {
        Kind::Default => builder.policy(Tuned::new(
            DefaultPolicy::default(),
            DefaultPolicy::set_estimator,
            options,
        )),
        Kind::Sets(sets) => {
            builder.policy(Tuned::new(sets.clone(), SetsPolicy::set_estimator, options))
        }
        Kind::Stages(stages) => {
            builder.policy(Tuned::new(stages.clone(), StagePolicy::set_estimator, options))
        }
        Kind::Custom(custom) => builder.policy(*custom),
    }
}

pub(crate) fn lock_for_fork() -> impl Sized {
    (lock(&CHOICE), lock(&tuning::PENDING_ESTIMATOR))
}
