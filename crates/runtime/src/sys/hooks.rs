//! Calls by which the C library follows the runtime's kernel threads and stack switches, so that it can
//! tell a sanitizer of them, and switch what C expects each thread to keep.

use std::sync::OnceLock;

static HOOKS: OnceLock<Hooks> = OnceLock::new();

static AROUND_INDEPENDENT_SWITCH: OnceLock<fn(&mut dyn FnMut())> = OnceLock::new();

/// They hold for the whole process, and must be set before a runtime is built.
pub struct Hooks {
    /// Runs first on each kernel thread that this crate starts.
    pub on_kernel_thread: fn(),
    /// Must call its argument once, which suspends a light thread until it is resumed.
    pub around_switch: fn(&mut dyn FnMut()),
}

impl Hooks {
    /// Only the first call counts.
    pub fn install(self) {
        HOOKS.get_or_init(|| self);
    }
}

pub(crate) fn installed() -> Option<&'static Hooks> {
    HOOKS.get()
}

pub(crate) fn on_kernel_thread() {
    if let Some(hooks) = installed() {
        (hooks.on_kernel_thread)();
    }
}

/// `hook` must call its argument once, which suspends an independent thread of a runtime for C until it is
/// resumed. Only the first call counts.
pub fn around_independent_switch(hook: fn(&mut dyn FnMut())) {
    AROUND_INDEPENDENT_SWITCH.get_or_init(|| hook);
}

pub(crate) fn switch_independent(switch: &mut dyn FnMut()) {
    match AROUND_INDEPENDENT_SWITCH.get() {
        Some(hook) => hook(switch),
        None => switch(),
    }
}
