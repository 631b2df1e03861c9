//! The eight priorities.

use std::fmt;

/// How a request ranks against other programs': from 0, the highest, to 7.
///
/// Every request at one priority is served, as far as it fits, before any at the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Priority(u8);

impl Priority {
    /// The number of priorities.
    pub const COUNT: usize = 8;
    /// Level 0.
    pub const HIGHEST: Priority = Priority(0);
    /// Level 4, which leaves room for others on both sides.
    pub const DEFAULT: Priority = Priority(4);
    /// Level 7.
    pub const LOWEST: Priority = Priority(7);

    /// `None` if `level` is above 7.
    pub const fn new(level: u8) -> Option<Priority> {
        if (level as usize) < Self::COUNT { Some(Priority(level)) } else { None }
    }

    /// The number given to [`new`](Self::new).
    pub const fn level(self) -> u8 {
        self.0
    }

    /// The index of this priority in an array that has an entry for each.
    pub(crate) const fn index(self) -> usize {
        self.0 as usize
    }
}

impl fmt::Display for Priority {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
