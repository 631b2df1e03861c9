//! Values that belong to one thread or task, as thread-locals belong to a kernel thread.

use std::any::Any;
use std::ptr::NonNull;

use super::Context;
use super::state::EXTRAS;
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
    struct Borrow<'a>(&'a Context);
    impl Drop for Borrow<'_> {
        fn drop(&mut self) {
            // SAFETY: C3; the context is still running `with`.
            unsafe { table(self.0, |locals| locals.get_or_insert_default().borrows -= 1) };
        }
    }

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
    let _borrow = Borrow(context);
    borrower(value.downcast_ref().expect("a key has one type"))
}

/// # Safety
/// The caller has the rights of C3.
pub(super) unsafe fn any_borrowed(context: &Context) -> bool {
    // SAFETY: C3.
    unsafe { table(context, |locals| locals.as_ref().is_some_and(|locals| locals.borrows > 0)) }
}

/// Drops the values, newest first.
///
/// # Safety
/// The caller has the rights of C3, and no value is borrowed.
#[cold]
pub(super) unsafe fn drop_all(context: &Context) {
    for round in 0.. {
        // SAFETY: C3.
        let Some(locals) = (unsafe { table(context, Option::take) }) else { return };
        if round < DESTRUCTOR_ROUNDS {
            for (_, value) in locals.values.into_iter().rev() {
                // SAFETY: C3; `with` leaked this box, and it has left the table.
                contain(|| drop(unsafe { Box::from_raw(value.as_ptr()) }));
            }
        }
    }
}
