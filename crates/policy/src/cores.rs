//! Cores, and what each is used for.

use std::fmt;

/// Names a core for as long as the program holds it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct CoreId(usize);

impl CoreId {
    /// The core with this number.
    pub const fn new(number: usize) -> CoreId {
        CoreId(number)
    }

    /// The core's number. If workers are pinned, it is the kernel's CPU number.
    pub const fn number(self) -> usize {
        self.0
    }
}

impl fmt::Display for CoreId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A thread of a [dedicated](crate::Plan::dedicate) class, which needs a core to itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Tenant(pub(crate) u64);

impl Tenant {
    /// A number that no other tenant of the program has had.
    pub const fn number(self) -> u64 {
        self.0
    }
}

/// What a held core is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum CoreUse {
    /// The core takes spawns of the classes that are placed on it. A newly granted core is open.
    Open,
    /// The core takes no new work, but the threads that started on it still run there.
    Closed,
    /// Nothing runs on the core.
    Idle,
    /// This tenant has the core to itself.
    Seated(Tenant),
}
