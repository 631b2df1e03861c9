//! Values that are set for the length of a call.

use std::any::Any;
use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::{mem, ptr};

use scopeguard::{defer, guard};

use crate::context::current::{self, Current};

pub(crate) type Value = Arc<dyn Any + Send + Sync>;

/// Each key and its value, innermost last.
pub(super) type Bindings = Vec<(usize, Value)>;

/// Whether the program has ever set a key. Its address is the key under which a context stores its [`Bindings`].
static IS_USED: AtomicBool = AtomicBool::new(false);

/// Only the caller can have set its own keys, so the load needs no ordering.
#[inline]
pub(super) fn may_have_values(current: Current) -> bool {
    current.may_have_locals() && IS_USED.load(Relaxed)
}

fn with_bindings<R>(access: impl FnOnce(&mut Bindings) -> R) -> R {
    let key = ptr::from_ref(&IS_USED).addr();
    current::get().with_local(key, RefCell::default, |it| access(&mut it.borrow_mut()))
}

/// As [`with_bindings`], but gives a context that has no locals none.
fn read_bindings<R: Default>(read: impl FnOnce(&Bindings) -> R) -> R {
    if may_have_values(current::get()) { with_bindings(|it| read(it)) } else { R::default() }
}

/// Runs `body` with these keys set.
pub(crate) fn bind<R>(
    bindings: impl IntoIterator<Item = (usize, Value)>,
    body: impl FnOnce() -> R,
) -> R {
    if !IS_USED.load(Relaxed) {
        IS_USED.store(true, Relaxed);
    }
    let outer = with_bindings(|all| (all.len(), all.extend(bindings)).0);
    // A value's destructor may read a key, so it runs after the borrow has ended.
    defer!(while let Some(_value) = with_bindings(|all| (all.len() > outer).then(|| all.pop())) {});
    body()
}

/// Runs `body` with no key set, for code that may belong to another request.
#[inline]
pub(super) fn hide<R>(body: impl FnOnce() -> R) -> R {
    let restore = |mut hidden| with_bindings(|all| mem::swap(all, &mut hidden));
    let _hidden = may_have_values(current::get()).then(|| guard(with_bindings(mem::take), restore));
    body()
}

pub(crate) fn get(key: usize) -> Option<Value> {
    read_bindings(|all| all.iter().rfind(|(it, _)| *it == key).map(|(_, value)| Arc::clone(value)))
}

pub(super) fn all() -> Bindings {
    read_bindings(Bindings::clone)
}
