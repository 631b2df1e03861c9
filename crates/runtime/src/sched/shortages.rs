//! Which kinds of fiber the workers cannot get, so that a spawn that may fail does so at once.

use std::sync::Mutex;

use crate::stack::{Shortage, StackSize};
use crate::sys::atomics::lock;

/// What a thread needs before it can start.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct FiberKind {
    pub(crate) size: StackSize,
    pub(crate) is_light: bool,
}

/// The size of a stack, for a thread that does not set its own.
#[derive(Clone, Copy)]
pub(crate) struct StackSizes {
    pub(crate) independent: StackSize,
    pub(crate) light: StackSize,
}

impl StackSizes {
    /// `setting` is the program's, and applies to both kinds.
    pub(crate) fn new(setting: Option<StackSize>) -> StackSizes {
        StackSizes {
            independent: setting.unwrap_or(StackSize::INDEPENDENT),
            light: setting.unwrap_or(StackSize::LIGHT),
        }
    }

    pub(crate) fn of(self, is_light: bool) -> StackSize {
        if is_light { self.light } else { self.independent }
    }
}

/// Has an entry for each worker and each kind that threads are waiting for there.
#[derive(Default)]
pub(super) struct Shortages(Mutex<Vec<(FiberKind, Shortage)>>);

impl Shortages {
    pub(super) fn add(&self, kind: FiberKind, shortage: Shortage) {
        lock(&self.0).push((kind, shortage));
    }

    pub(super) fn remove(&self, kind: FiberKind) {
        let mut all = lock(&self.0);
        if let Some(at) = all.iter().position(|&(lacking, _)| lacking == kind) {
            all.remove(at);
        }
    }

    /// Why a new thread that needs a fiber of this kind would probably have to wait.
    pub(super) fn of(&self, needed: FiberKind) -> Option<Shortage> {
        let holds_up = |&(lacking, shortage): &(FiberKind, Shortage)| match shortage {
            Shortage::Stacks => lacking.size <= needed.size,
            Shortage::KernelThreads(_) => !needed.is_light,
        };
        lock(&self.0).iter().copied().find(holds_up).map(|(_, shortage)| shortage)
    }
}
