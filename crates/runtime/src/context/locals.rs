//! Values that belong to one thread or task, as thread-locals belong to a kernel thread.

use std::any::Any;
use std::ptr::NonNull;

use scopeguard::defer;

use super::Context;
use super::state::EXTRAS;
use crate::sys::clock::{NEVER, Nanos};
use crate::unwind::contain;

/// A local's destructor may create new locals. After this many rounds of dropping, any that remain
/// are leaked.
const DESTRUCTOR_ROUNDS: usize = 4;

#[derive(Default)]
pub(super) struct Locals {
    /// Each key and its value. The values are raw boxes, so that a borrow of one stays valid while
    /// others are added.
    values: Vec<(usize, NonNull<dyn Any + Send>)>,
    /// How many calls of [`with`] are lending a value now.
    borrows: usize,
    controls: Controls,
}

/// The runtime's own locals. They are fields, so that a wait finds them without a search.
#[derive(Clone, Copy)]
pub(crate) struct Controls {
    pub(crate) deadline: Nanos,
    /// Whether cancellation is held back.
    pub(crate) is_shielded: bool,
    /// An interrupt that could not unwind it has made one of its calls fail.
    pub(crate) is_cut_short: bool,
    /// Since when the input that the work last read may have been waiting.
    pub(crate) input_since: Nanos,
}

impl Default for Controls {
    fn default() -> Controls {
        Controls { deadline: NEVER, is_shielded: false, is_cut_short: false, input_since: NEVER }
    }
}

/// # Safety
/// The caller has the rights of C3.
#[inline]
pub(super) unsafe fn controls(context: &Context) -> Controls {
    let read = |locals: &mut Option<Box<Locals>>| locals.as_ref().map(|locals| locals.controls);
    // SAFETY: C3.
    let found = context.state.load().has(EXTRAS).then(|| unsafe { table(context, read) });
    found.flatten().unwrap_or_default()
}

/// # Safety
/// The caller has the rights of C2 or C3.
pub(super) unsafe fn set_controls(context: &Context, controls: Controls) {
    if !context.state.load().has(EXTRAS) {
        context.state.set(EXTRAS);
    }
    // SAFETY: C2 or C3.
    unsafe { table(context, |locals| locals.get_or_insert_default().controls = controls) };
}

/// # Safety
/// The caller has the rights of C3, and `access` runs no user code.
unsafe fn table<R>(context: &Context, access: impl FnOnce(&mut Option<Box<Locals>>) -> R) -> R {
    // SAFETY: C3; as no user code runs, this is the only reference.
    context.cold.locals.with_mut(|locals| access(unsafe { &mut *locals }))
}

/// Lends `context`'s value for `key` to `borrower`, creating it with `init` on first use.
///
/// # Safety
/// The caller is the code that `context` is running (C3).
pub(super) unsafe fn with<T: Send + 'static, R>(
    context: &Context,
    key: usize,
    init: fn() -> T,
    borrower: impl FnOnce(&T) -> R,
) -> R {
    let find = |locals: &mut Option<Box<Locals>>| {
        let locals = locals.as_mut()?;
        let &(_, value) = locals.values.iter().find(|&&(id, _)| id == key)?;
        locals.borrows += 1;
        Some(value)
    };
    // SAFETY: C3. A value lives until `drop_all`, which is never called while one is borrowed.
    let value = unsafe {
        let found = table(context, find).unwrap_or_else(|| {
            let value = NonNull::from(Box::<dyn Any + Send>::leak(Box::new(init())));
            context.state.set(EXTRAS);
            table(context, |locals| {
                locals.get_or_insert_default().values.push((key, value));
                find(locals).expect("it was just added")
            })
        });
        found.as_ref()
    };
    let end_borrow = || {
        // SAFETY: C3; the context is still running this call.
        unsafe { table(context, |locals| locals.get_or_insert_default().borrows -= 1) }
    };
    defer!(end_borrow());
    borrower(value.downcast_ref().expect("a key has one type"))
}

/// # Safety
/// The caller has the rights of C3.
pub(super) unsafe fn any_borrowed(context: &Context) -> bool {
    // SAFETY: C3.
    unsafe { table(context, |locals| locals.as_ref().is_some_and(|locals| locals.borrows > 0)) }
}

/// Drops the values, newest first. Their destructors are shielded.
///
/// # Safety
/// The caller has the rights of C3, and no value is borrowed.
#[cold]
pub(super) unsafe fn drop_all(context: &Context) {
    let take_values = |locals: &mut Option<Box<Locals>>| {
        let Locals { values, controls, .. } = &mut **locals.as_mut()?;
        *controls = Controls { is_shielded: true, ..Controls::default() };
        Some(std::mem::take(values)).filter(|values| !values.is_empty())
    };
    for _ in 0..DESTRUCTOR_ROUNDS {
        // SAFETY: C3.
        let Some(values) = (unsafe { table(context, take_values) }) else { break };
        for (_, value) in values.into_iter().rev() {
            // SAFETY: C3; `with` leaked this box, and it has left the table.
            contain(|| drop(unsafe { Box::from_raw(value.as_ptr()) }));
        }
    }
    // SAFETY: C3.
    unsafe { table(context, Option::take) };
}
